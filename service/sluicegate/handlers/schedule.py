"""A schedule: when its ticks fall, and the task that each one submits."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from itertools import count
from typing import Self

from sluicegate.common.settings import check_seconds
from sluicegate.common.time import to_datetime, to_micros, to_timestamp
from sluicegate.handlers import cron as crontab
from sluicegate.handlers.handler import check_name
from sluicegate.store.commands import NewTask
from sluicegate.tasks import Duration, TaskDraft


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    draft: TaskDraft
    cron: str | None  # This is as it was written, and `fields` is as it is read.
    fields: str | None
    zone: tzinfo
    every: float | None
    catch_up: float

    def __post_init__(self) -> None:
        check_name("schedule", self.name)

    @classmethod
    def declared(
        cls,
        name: str,
        draft: TaskDraft,
        cron: str | None,
        timezone: str | tzinfo,
        every: Duration | None,
        catch_up: Duration,
    ) -> Self:
        """Raises `ValueError` with the cause."""
        if (cron is None) == (every is None):
            raise ValueError(f"schedule {name!r} needs either cron or every")
        fields = None
        if cron is not None:
            own_zone, expression = crontab.split_zone(cron)
            if own_zone and str(timezone) not in ("UTC", own_zone):
                raise ValueError(f"schedule {name!r} has two time zones")
            timezone = own_zone or timezone
            try:
                fields = crontab.normalise(expression)
            except ValueError as error:
                raise ValueError(f"schedule {name!r}: bad cron {cron!r}: {error}") from None
        try:
            zone = crontab.read_zone(timezone)
        except ValueError as error:
            raise ValueError(f"schedule {name!r}: {error}") from None
        seconds = None if every is None else check_seconds("every", every, 0.01)
        return cls(name, draft, cron, fields, zone, seconds, check_seconds("catch_up", catch_up, 1))

    @property
    def timezone(self) -> str:
        return str(self.zone)

    def ticks_after(self, timestamp: int) -> Iterator[int]:
        if self.every is not None:
            period = to_micros(self.every)
            yield from count((timestamp // period + 1) * period, period)
        start = to_datetime(timestamp).astimezone(self.zone)
        for tick in map(to_timestamp, crontab.moments_after(self.fields or "", start)):
            if tick > timestamp:  # Every skipped time falls at the jump, and makes one tick.
                yield (timestamp := tick)

    @property
    def key(self) -> str:
        """A caller's key is trimmed, so the space in front keeps this one out of reach."""
        return f" schedule:{self.name}"

    def task_for(self, tick: int) -> NewTask:
        instant = to_datetime(tick).isoformat().replace("+00:00", "Z")
        return NewTask(f"{self.name}@{instant}", self.draft, key=self.key)
