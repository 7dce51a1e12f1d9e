"""A schedule: when its ticks fall, and the task that each one submits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from sluicegate.common.settings import check_seconds
from sluicegate.common.time import system_clock, to_datetime, to_micros, to_timestamp
from sluicegate.handlers.handler import check_name
from sluicegate.store.commands import NewTask
from sluicegate.tasks import TaskDraft


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    draft: TaskDraft
    cron: str | None
    timezone: str
    every: float | None
    catch_up: float

    def __post_init__(self) -> None:
        check_name("schedule", self.name)
        check_seconds("catch_up", self.catch_up, 1)
        if (self.cron is None) == (self.every is None):
            raise ValueError(f"schedule {self.name!r} needs either cron or every")
        if self.every is not None:
            check_seconds("every", self.every, 0.01)
        try:
            ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"schedule {self.name!r}: no time zone {self.timezone!r}") from None
        try:
            next(self.ticks_after(system_clock()))
        except (CronSimError, StopIteration) as error:
            cause = str(error).lower() or "it never matches"
            raise ValueError(f"schedule {self.name!r}: bad cron {self.cron!r}: {cause}") from None

    def ticks_after(self, timestamp: int) -> Iterator[int]:
        if self.every is not None:
            period = to_micros(self.every)
            return count((timestamp // period + 1) * period, period)
        start = to_datetime(timestamp).astimezone(ZoneInfo(self.timezone))
        ticks = map(to_timestamp, CronSim(self.cron or "", start))
        # Started in a repeated hour, a fixed time comes back as its first, past, occurrence.
        return (tick for tick in ticks if tick > timestamp)

    @property
    def key(self) -> str:
        """A caller's key is trimmed, so the space in front keeps this one out of reach."""
        return f" schedule:{self.name}"

    def task_for(self, tick: int) -> NewTask:
        instant = to_datetime(tick).isoformat().replace("+00:00", "Z")
        return NewTask(f"{self.name}@{instant}", self.draft, key=self.key)
