"""Turns schedules into tasks. A tick's id is its name and instant, so nodes need no leader."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress

from sluicegate.common.time import to_micros, to_seconds
from sluicegate.errors import QueueFull, TaskConflict, Unavailable
from sluicegate.handlers.schedule import Schedule
from sluicegate.ownership.committer import Commit
from sluicegate.ownership.operations import Operations
from sluicegate.store.interface import Store

log = logging.getLogger("sluicegate")

RETRY_INTERVAL = 0.5


class Scheduler:
    def __init__(self, operations: Operations, store: Store) -> None:
        self._operations = operations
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

    def add_to(self, commit: Commit) -> None:
        commit.succeeded.append(self._set_time)

    def _set_time(self, now: int) -> None:
        """The store's clock decides; this machine's only measures the time since its last word."""
        has_jumped = abs(now - self.now()) > to_micros(0.25)
        self._last_reading = (now, self._loop.time())
        if has_jumped:
            self._interrupted.set()
            self._interrupted = asyncio.Event()

    def now(self) -> int:
        """The store's time, reckoned from its last commit."""
        then, read_at = self._last_reading
        return then + to_micros(self._loop.time() - read_at)

    async def _follow(self, schedule: Schedule, settled: int) -> None:
        """Every tick up to `settled` has been submitted or skipped."""
        waiting_since: int | None = None
        while not self._stopped:
            now = self.now()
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
                async with asyncio.timeout(to_seconds(upcoming - self.now())):
                    await self._interrupted.wait()

    async def _submit(self, schedule: Schedule, tick: int) -> bool:
        """False while the run before is unfinished, the queue is full or the store is out."""
        new = schedule.task_for(tick)
        try:
            if await self._store.key_is_taken(schedule.key):
                return bool(await self._store.get([new.id], "none"))  # This tick may be the holder.
            await self._operations.submit(new)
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
