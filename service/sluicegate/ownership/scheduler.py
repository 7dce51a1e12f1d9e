"""Turns schedules into tasks. A tick's id is its name and instant, so nodes need no leader."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from sluicegate._handlers import check_name
from sluicegate._settings import check_seconds
from sluicegate._time import system_clock, to_datetime, to_micros, to_seconds, to_timestamp
from sluicegate.errors import QueueFull, TaskConflict, Unavailable
from sluicegate.ownership.desk import Desk
from sluicegate.store.interface import NewTask, Store
from sluicegate.tasks import TaskDraft

log = logging.getLogger("sluicegate")

RETRY_INTERVAL = 0.5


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
        return f"schedule:{self.name}"

    def task_for(self, tick: int) -> NewTask:
        instant = to_datetime(tick).isoformat().replace("+00:00", "Z")
        return NewTask(f"{self.name}@{instant}", self.draft, key=self.key)


class Scheduler:
    def __init__(self, desk: Desk, store: Store) -> None:
        self._desk = desk
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._last_reading = (0, 0.0)
        self._interrupted = asyncio.Event()
        self._stopped = False
        self.schedules: Sequence[Schedule] = ()

    def start(self, schedules: Sequence[Schedule], now: int) -> list[Coroutine[None, None, None]]:
        self.schedules = schedules
        return [self._follow(each, now - to_micros(each.catch_up)) for each in schedules]

    def stop(self) -> None:
        self._stopped = True

    def set_time(self, now: int) -> None:
        """The store's clock decides; this machine's only measures the time since its last word."""
        has_jumped = abs(now - self._now()) > to_micros(0.25)
        self._last_reading = (now, self._loop.time())
        if has_jumped:
            self._interrupted.set()
            self._interrupted = asyncio.Event()

    def _now(self) -> int:
        then, read_at = self._last_reading
        return then + to_micros(self._loop.time() - read_at)

    async def _follow(self, schedule: Schedule, settled: int) -> None:
        """Every tick up to `settled` has been submitted or skipped."""
        waiting_since: int | None = None
        while not self._stopped:
            now = self._now()
            due, upcoming = _around(schedule, max(settled, now - to_micros(schedule.catch_up)), now)
            if waiting_since is not None and waiting_since != due:
                log.warning("skipped %r: it could not start in time", _id(schedule, waiting_since))
            waiting_since = None
            if due is not None and await self._submit(schedule, due):
                settled = due
            elif due is not None:
                settled, waiting_since = due - 1, due
                upcoming = min(upcoming, now + to_micros(RETRY_INTERVAL))
            with suppress(TimeoutError):
                async with asyncio.timeout(to_seconds(upcoming - self._now())):
                    await self._interrupted.wait()

    async def _submit(self, schedule: Schedule, tick: int) -> bool:
        """False while the run before is unfinished, the queue is full or the store is out."""
        new = schedule.task_for(tick)
        try:
            if await self._store.key_is_held(schedule.key):
                return bool(await self._store.get([new.id], payloads=False))  # by this very tick?
            await self._desk.submit(new)
        except (QueueFull, Unavailable):
            return False
        except TaskConflict:
            pass  # a node with another version of the schedule made this tick's task
        return True


def _around(schedule: Schedule, after: int, now: int) -> tuple[int | None, int]:
    """The latest tick since `after` that is due, if there is one, and the first that is not."""
    due = None
    for tick in schedule.ticks_after(after):
        if tick > now:
            return due, tick
        due = tick
    return due, now + to_micros(86_400)


def _id(schedule: Schedule, tick: int) -> str:
    return schedule.task_for(tick).id
