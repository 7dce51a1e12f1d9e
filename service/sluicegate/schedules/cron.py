"""Cron expressions and time zones as people write them, and the moments that they name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

_NICKNAMES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_DAYS = ["SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY"]
_MONTHS = [
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE", "JULY", "AUGUST", "SEPTEMBER"),
    *("OCTOBER", "NOVEMBER", "DECEMBER"),
]
_CYCLES = [range(60), range(60), range(24), range(1, 32), range(1, 13), range(7)]
_ZONE_PREFIX = re.compile(r"\s*(?:CRON_)?TZ=(\S+)\s(.*)", re.DOTALL)
_ZONE_NAME = re.compile(r"(?:[A-Za-z][\w+-]*/){0,3}[A-Za-z][\w+-]*")
_OFFSET = re.compile(r"UTC([+-](?:[01][0-9]|2[0-3]):[0-5][0-9])")
_WEEKDAY_NUMBER = re.compile(r"(?<![#/0-9])[0-9]+")
_MINUTE = timedelta(minutes=1)


def split_zone(expression: str) -> tuple[str | None, str]:
    """The zone of `CRON_TZ=Europe/Berlin 0 9 * * *`, if it has one, and the rest."""
    found = _ZONE_PREFIX.fullmatch(expression)
    return (found[1].strip("\"'"), found[2]) if found else (None, expression)


def read_zone(zone: object) -> tzinfo:
    if isinstance(zone, tzinfo):
        # A zone of pytz is right only through its own methods, so it is looked up by its name.
        return read_zone(name) if (name := getattr(zone, "zone", None)) else zone
    if isinstance(zone, str):
        if _ZONE_NAME.fullmatch(zone.strip()):  # zoneinfo imports a package for each part.
            with suppress(LookupError, ValueError, OSError):
                return ZoneInfo(zone.strip())
        if name := _zone_names().get(zone.strip().lower()):
            return ZoneInfo(name)
        if offset := _OFFSET.fullmatch(zone.strip()):
            return timezone(datetime.strptime(offset[1], "%z").utcoffset() or timedelta())
    raise ValueError(
        f"no time zone {zone!r:.100}; give a name such as 'Europe/Berlin', or a tzinfo"
    )


def normalise(expression: str) -> str:
    """The six fields, seconds first, that cronsim reads. Raises `ValueError` with the cause."""
    fields = ["*" if each == "?" else each for each in ["0", *_fields(expression)][-6:]]
    fields[4], fields[5] = _numbered(fields[4], _MONTHS, 1), _numbered(fields[5], _DAYS, 0)
    normal = " ".join(
        ",".join(_unwrapped(term, cycle) for term in field.split(","))
        for field, cycle in zip(fields, _CYCLES, strict=True)
    )
    try:
        next(CronSim(normal, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(str(error).lower() or "it never matches") from None
    return normal


def check_unambiguous(expression: str) -> None:
    """Raises `ValueError` if `normalise` might read a valid expression other than as meant."""
    fields = _fields(expression)
    *times, day, month, weekday = fields
    if "?" in (*times, month):
        raise ValueError("only the day or the weekday can be '?'")
    if len(fields) == 6 and day == "?" and _WEEKDAY_NUMBER.search(weekday):
        raise ValueError("weekday 1 is Sunday in Quartz and Monday in Spring; name it, as in MON")
    if len(fields) == 6 and day[0] not in "*?" and weekday[0] not in "*?":
        raise ValueError(
            "with a day and a weekday, cron runs on either and Spring only on both;"
            " for either, leave out the seconds, and for a first Monday, write MON#1"
        )
    for field, cycle in zip(reversed(fields), reversed(_CYCLES), strict=False):
        for start, step in re.findall(r"([^,]*)/([0-9]+)", field):
            if int(step) > len(cycle) or start in ("L", "LW"):
                raise ValueError(f"the step in {field} never repeats; for an interval, use every=")


def moments_after(normal: str, start: datetime) -> Iterator[datetime]:
    """The moments that match. When the clocks go back, the first may be earlier than `start`."""
    _, minute, hour, *_ = normal.split()
    if minute.startswith("*") or hour.startswith("*"):
        yield from CronSim(normal, start)
        return
    # cronsim treats fixed times as Debian's cron does only when there is no field for seconds.
    for wall in CronSim(normal, start.replace(tzinfo=None)):
        moment = wall.replace(tzinfo=start.tzinfo, fold=0)
        while moment != moment.astimezone(UTC).astimezone(start.tzinfo):  # No such local time.
            moment = moment.replace(second=0) + _MINUTE
        yield moment


def _fields(expression: str) -> list[str]:
    """Minute to weekday, after the second if there is one. AWS's and Quartz's year is taken off."""
    text = re.sub(r"\s#.*", "", expression, flags=re.DOTALL).strip().strip("\"'").upper()
    if text.startswith(("@", "RATE(")) and text not in _NICKNAMES:
        names = ", ".join(_NICKNAMES).lower()
        raise ValueError(f"the names are {names}; for an interval, use every=")
    wrapped = re.fullmatch(r"CRON\((.*)\)", text, re.DOTALL)
    fields = re.sub(r"\s*,\s*", ",", wrapped[1] if wrapped else _NICKNAMES.get(text, text)).split()
    # AWS and Quartz need a '?' for the day or the weekday, so its place shows that a year follows.
    if len(fields) in (6, 7) and (wrapped or "?" in (fields[-4], fields[-2])):
        if (year := fields.pop()) != "*":
            raise ValueError(f"the last field is the year, which must be *, not {year}")
        weekdays = _WEEKDAY_NUMBER.sub(_weekday_name, fields[-1])
        # AWS's week ends on Saturday, but cronsim would count an open step on to Sunday.
        fields[-1] = re.sub(r"(?<![^,])([A-Z]+)/", r"\1-SAT/", weekdays)
    elif wrapped:
        raise ValueError("wrong number of fields: AWS's cron(...) has six")
    if len(fields) not in (5, 6):
        raise ValueError("wrong number of fields: give minute, hour, day, month and weekday")
    return fields


def _weekday_name(number: re.Match[str]) -> str:
    if not 1 <= int(number[0]) <= 7:
        raise ValueError("in AWS and Quartz, weekdays go from 1 for Sunday to 7 for Saturday")
    return _DAYS[int(number[0]) - 1][:3]


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def _numbered(field: str, names: list[str], first: int) -> str:
    def number(found: re.Match[str]) -> str:
        for index, name in enumerate(names, first):
            if name.startswith(found[0]):
                return str(index)
            if found[0] == f"{name[:3]}L":
                return f"{index}L"
        return found[0]

    return re.sub("[A-Z]{3,}", number, field)


def _unwrapped(term: str, cycle: range) -> str:
    """A range that passes the end of its cycle, such as `22-2` or `SAT-SUN`, as a list."""
    if not (found := re.fullmatch(r"([0-9]{1,2})-([0-9]{1,2})(?:/([1-9][0-9]?))?", term)):
        return term
    start, end = int(found[1]), int(found[2])
    if start == 7 and len(cycle) == 7 and end < 7:  # Sunday is both 0 and 7.
        return f"0{term.removeprefix(found[1])}"
    if start <= end or start not in cycle or end not in cycle:
        return term
    values = [*range(start, cycle.stop), *range(cycle.start, end + 1)]
    return ",".join(map(str, values[:: int(found[3] or 1)]))
