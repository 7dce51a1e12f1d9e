"""Time zones, which RFC 3339 lacks. RFC 9557 adds one after the offset: `+01:00[Europe/Rome]`."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, time, timedelta
from typing import Any, Self
from zoneinfo import ZoneInfo

_MINUTE = timedelta(minutes=1)
_SECOND_PASS = ""  # In place of a name: a naive time that has `fold=1`.
_SUFFIX = r"\[!?([A-Za-z][\w+/-]{0,99})\](?:\[u-ca=(?:iso8601|gregory)\])?"
_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_RFC_3339 = rf"(\d{{4}}-\d\d-\d\d[Tt ]{_TIME}(?:[Zz]|[-+]\d\d:\d\d)?|{_TIME})"
_is_time = re.compile(_RFC_3339).fullmatch
_split = re.compile(_RFC_3339 + _SUFFIX).fullmatch
may_be_named = re.compile(rb":\d\d(?:\.\d+)?[Zz]?\[").search


class Zoned(str):
    """The RFC 3339 text of a time that has a zone. `zone` is None if the zone has no name."""

    zone: str | None
    as_text: str  # A handler that takes the value as a string gets this.

    def __new__(cls, text: str, zone: str | None, as_text: str) -> Self:
        self = super().__new__(cls, text)
        self.zone, self.as_text = zone, as_text
        return self


def mark(text: str, value: datetime | time) -> str:
    """`text` is the value's JSON, which is enough for a fixed offset. pytz's zones act as one."""
    zone = value.tzinfo
    if not _is_time(text) or (value.utcoffset() or _MINUTE) % _MINUTE:
        return text  # A serialiser wrote it, or `check_arrival` refuses it.
    if isinstance(zone, ZoneInfo) and zone.key:
        return Zoned(text, zone.key, text)
    if zone is None and value.fold and isinstance(value, datetime):
        return Zoned(text, _SECOND_PASS, text)
    is_fixed = zone is None or zone.utcoffset(None) is not None or hasattr(zone, "localize")
    return text if is_fixed else Zoned(text, None, text)


def with_suffixes(data: Any) -> Any:
    """Marked data, with each zone written as RFC 9557 has it."""
    return _map_strings(
        data, lambda text: f"{text}[{text.zone}]" if isinstance(text, Zoned) and text.zone else text
    )


def mark_suffixes(data: Any) -> Any:
    """JSON data in which each string of RFC 9557 is a `Zoned`."""
    return _map_strings(
        data, lambda text: Zoned(found[1], found[2], text) if (found := _split(text)) else text
    )


def as_stored(data: Any, times: Iterable[Zoned]) -> Any:
    """Marked data, in which only `times` have lost their suffixes. The rest are just strings."""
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
