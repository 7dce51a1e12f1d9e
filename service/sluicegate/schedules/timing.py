"""When a schedule's ticks fall."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Self

import msgspec

from sluicegate.errors import InvalidRequest
from sluicegate.models.names import invalid
from sluicegate.models.time import to_datetime, to_micros, to_timestamp
from sluicegate.schedules import cron as crontab

COUNTED_TICKS = 1000  # A cron expression's ticks are counted one by one, so only this many are.


class StoredTiming(msgspec.Struct, frozen=True):
    """A timing as the store keeps it."""

    cron: str | None
    timezone: str
    every: float | None


class TickRange(NamedTuple):
    """The ticks between two times."""

    ticks: int
    before_last: int | None
    last: int | None
    following: int | None  # The first tick after the range.


@dataclass(frozen=True, slots=True, eq=False)
class Timing:
    """A cron expression in a zone, or an interval in seconds. Ticks are timestamps."""

    cron: str | None  # As the user wrote it.
    fields: str | None  # The same, as the six fields that cronsim reads.
    zone: tzinfo
    every: float | None

    @classmethod
    def checked(cls, cron: str | None, timezone: str | tzinfo, every: float | None) -> Self:
        """Raises `InvalidRequest`, naming the field at fault."""
        timing = cls.read(cron, timezone, every)
        if cron is not None:
            try:
                crontab.check_unambiguous(crontab.split_zone(cron)[1])
            except ValueError as error:
                raise _bad_cron(cron, error) from None
        elif timing.every and _would_shift(timing.zone, timedelta(seconds=timing.every)):
            raise invalid(
                "timezone",
                "every= counts from 1970 in UTC; for local times, give a cron such as '@daily'",
            )
        return timing

    @classmethod
    def read(cls, cron: str | None, timezone: str | tzinfo, every: float | None) -> Self:
        """Unlike `checked`, accepts an ambiguous timing, which a store of format 2 may hold."""
        if (cron is None) == (every is None):
            raise invalid("cron", "give either cron or every")
        if not isinstance(cron, str | None):
            raise invalid("cron", "must be a string; give an interval as every")
        fields = None
        if cron is not None:
            if len(cron) > 1000:
                raise invalid("cron", f"has {len(cron):,} characters, over the limit of 1,000")
            own_zone, expression = crontab.split_zone(cron)
            if own_zone and str(timezone) not in ("UTC", own_zone):
                raise invalid("timezone", "the schedule has two time zones")
            timezone = own_zone or timezone
            try:
                fields = crontab.normalise(expression)
            except ValueError as error:
                raise _bad_cron(cron, error) from None
        try:
            zone = crontab.read_zone(timezone)
        except ValueError as error:
            raise invalid("timezone", str(error)) from None
        return cls(cron, fields, zone, every)

    @property
    def stored(self) -> str:
        return msgspec.json.encode(StoredTiming(self.cron, str(self.zone), self.every)).decode()

    def ticks_after(self, timestamp: int) -> Iterator[int]:
        if self.every is not None:
            period = to_micros(self.every)
            yield from count((timestamp // period + 1) * period, period)
        start = to_datetime(timestamp).astimezone(self.zone)
        for tick in map(to_timestamp, crontab.moments_after(self.fields or "", start)):
            if tick > timestamp:  # When the clocks go forward, the times skipped make one tick.
                yield (timestamp := tick)

    def span(self, after: int, until: int) -> TickRange:
        """The ticks later than `after`, up to and including `until`."""
        if self.every is not None:
            period = to_micros(self.every)
            ticks = max(until // period - after // period, 0)
            last = max(after, until) // period * period
            return TickRange(
                ticks, last - period if ticks > 1 else None, last if ticks else None, last + period
            )
        span = self._walk(after, until, COUNTED_TICKS + 1)
        if span.following is None or span.following > until:
            return span
        too_late = until  # There are too many ticks to count, so bisect for the last two.
        while too_late - after > to_micros(1):
            middle = (after + too_late) // 2
            has_both = self._walk(middle, until, 2).ticks == 2
            after, too_late = (middle, too_late) if has_both else (after, middle)
        return self._walk(after, until)._replace(ticks=span.ticks)

    def _walk(self, after: int, until: int, most: int | None = None) -> TickRange:
        ticks, before_last, last = 0, None, None
        for tick in self.ticks_after(after):
            if tick > until or ticks == most:
                return TickRange(ticks, before_last, last, tick)
            ticks, before_last, last = ticks + 1, last, tick
        return TickRange(ticks, before_last, last, None)


@lru_cache(maxsize=1024)
def read_timing(stored: str) -> Timing:
    """Raises `InvalidRequest` if this machine does not know the zone."""
    timing = msgspec.json.decode(stored, type=StoredTiming)
    cron = timing.cron and crontab.split_zone(timing.cron)[1]
    return Timing.read(cron, timing.timezone if cron else "UTC", timing.every)


def _would_shift(zone: tzinfo, period: timedelta) -> bool:
    """Whether an interval's ticks, counted in the zone, differ from UTC's in some season."""
    seasons = (datetime.now(UTC) + timedelta(days) for days in range(0, 365, 30))
    return any((each.astimezone(zone).utcoffset() or timedelta()) % period for each in seasons)


def _bad_cron(cron: str, error: ValueError) -> InvalidRequest:
    return InvalidRequest(f"bad cron {cron!r}: {error}", "cron")
