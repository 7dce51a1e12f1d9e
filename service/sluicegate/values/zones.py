"""Keeps the name of a time's zone, which JSON's RFC 3339 has no room for.

Over HTTP the name is a suffix, as in RFC 9557: `+01:00[Europe/Rome]`. In the store it is in the
input's notes. In between, it travels on a subclass of `str`.
"""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, time, timedelta
from typing import Any, Self
from zoneinfo import ZoneInfo

UNNAMED = "has a time zone that cannot be stored; use a ZoneInfo, or UTC"
_MINUTE = timedelta(minutes=1)
_SECOND_PASS = ""  # In place of a name: a naive time in a repeated hour, with `fold=1`.
_SUFFIX = r"\[!?([A-Za-z][\w+/-]{0,99})\](?:\[u-ca=(?:iso8601|gregory)\])?"
_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_RFC_3339 = rf"(\d{{4}}-\d\d-\d\d[Tt ]{_TIME}(?:[Zz]|[-+]\d\d:\d\d)?|{_TIME})"
_is_time = re.compile(_RFC_3339).fullmatch
_split = re.compile(_RFC_3339 + _SUFFIX).fullmatch
may_have_suffix = re.compile(rb":\d\d(?:\.\d+)?[Zz]?\[").search


class Zoned(str):
    """The RFC 3339 text of a time that has a zone. `zone` is None if the zone has no name."""

    zone: str | None
    as_text: str  # A handler that takes the value as a string gets this.

    def __new__(cls, text: str, zone: str | None, as_text: str) -> Self:
        self = super().__new__(cls, text)
        self.zone, self.as_text = zone, as_text
        return self


def has_odd_offset(value: datetime | time) -> bool:
    """Whether the offset has seconds, which RFC 3339 cannot write."""
    return bool((value.utcoffset() or _MINUTE) % _MINUTE)


def name_of(value: datetime | time) -> str | None:
    return value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None


def is_offset_enough(value: datetime | time) -> bool:
    """Whether the time is naive or has a fixed offset. A zone of pytz acts as a fixed offset."""
    zone = value.tzinfo
    return zone is None or zone.utcoffset(None) is not None or hasattr(zone, "localize")


def attach(text: str, value: datetime | time) -> str:
    """The JSON text of a time, as a `Zoned` if the text does not say all."""
    if not _is_time(text) or has_odd_offset(value):
        return text  # A serializer wrote the text, or the codec will refuse the value.
    if name := name_of(value):
        return Zoned(text, name, text)
    if value.tzinfo is None and value.fold and isinstance(value, datetime):
        return Zoned(text, _SECOND_PASS, text)
    return text if is_offset_enough(value) else Zoned(text, None, text)


def with_suffixes(data: Any) -> Any:
    """JSON data in which each `Zoned` is written as RFC 9557 has it."""
    return _map_strings(
        data, lambda text: f"{text}[{text.zone}]" if isinstance(text, Zoned) and text.zone else text
    )


def parse_suffixes(data: Any) -> Any:
    """JSON data in which each string of RFC 9557 is a `Zoned`."""
    return _map_strings(
        data, lambda text: Zoned(found[1], found[2], text) if (found := _split(text)) else text
    )


def as_stored(data: Any, times: Iterable[Zoned]) -> Any:
    """JSON data in which only `times` lose their suffixes. The others were declared as strings."""
    ids = set(map(id, times))
    return _map_strings(
        data, lambda text: text.as_text if isinstance(text, Zoned) and id(text) not in ids else text
    )


def _map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {change(key): _map_strings(item, change) for key, item in data.items()}
    if isinstance(data, list):
        return [_map_strings(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def read(text: str, name: str, *, must_agree: bool = False) -> datetime | time:
    """Raises `ValueError`. If the zone's rules have changed, the instant is what is kept."""
    if name == _SECOND_PASS:
        return datetime.fromisoformat(text).replace(fold=1)
    try:
        zone = ZoneInfo(name)
    except (LookupError, OSError, ValueError):
        raise ValueError(f"{name!r} is not a known time zone") from None
    if text[2:3] == ":":
        return time.fromisoformat(text).replace(tzinfo=zone)
    moment = datetime.fromisoformat(text.upper())
    if moment.tzinfo is None:
        return moment.replace(tzinfo=zone)
    for fold in (0, 1):  # The offset tells the two passes of a repeated hour apart.
        if (local := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == moment.utcoffset():
            return local
    if must_agree and not text.endswith(("Z", "z", "-00:00")):  # These give only the instant.
        raise ValueError(f"{name} does not have that offset at that time")
    try:
        return moment.astimezone(zone)
    except OverflowError:
        raise ValueError(f"is out of range in {name}") from None
