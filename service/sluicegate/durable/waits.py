"""Decides when a handler that only waits gives up its worker, and when it leaves memory.

It gives up its worker as soon as all its durable calls are waits. It then lingers for a moment, so
that a loop of short waits does not replay its whole past for each. After that it is suspended and
its task is parked, unless that would lose something, such as a timer or a thread. Then it stays.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Protocol

from sluicegate.durable.journal import Journal, Suspension
from sluicegate.models.records import RecordKey, StoredRecord
from sluicegate.models.time import to_seconds

RECORDS_THAT_DOUBLE_THE_LINGER = 500  # A longer past costs more to replay.

# Nothing reports that a shield has closed or a thread has gone, so a handler that stays is looked
# at again, at intervals between these in seconds.
FIRST_LOOK, SLOWEST_LOOK = 0.01, 1.0
LONG_STAY = 1.0


class Sleeper(Protocol):
    """The run whose waits these are."""

    def only_waits(self) -> bool:
        """Whether the handler is quiet, and none of its durable calls is at work."""

    def may_leave(self) -> bool: ...

    def rest(self, is_resting: bool) -> None:
        """The handler has given up its worker, or has one again."""

    def suspend(self) -> None: ...


class Waits:
    def __init__(self, journal: Journal, linger: float, sleeper: Sleeper) -> None:
        self._journal = journal
        self._linger = linger
        self._sleeper: Sleeper | None = sleeper
        self._loop = asyncio.get_running_loop()
        self._records: dict[asyncio.Future[None], RecordKey] = {}
        self._by_record: dict[RecordKey, list[asyncio.Future[None]]] = {}
        self._deadlines: dict[asyncio.Future[None], int] = {}
        self._replays: list[asyncio.Future[None]] = []
        self._rested_at: float | None = None
        self._next_look: asyncio.TimerHandle | None = None
        self._suspension = Suspension([])
        self.held: str | None = None

    @property
    def is_resting(self) -> bool:
        return self._rested_at is not None

    @property
    def suspension(self) -> Suspension:
        """What the task waits for, once it has been suspended."""
        return Suspension([], self._journal.now() + 1, self.held) if self.held else self._suspension

    async def take_worker(self) -> None:
        if self._rested_at is not None and self._sleeper:
            await self._journal.take_worker()
            if self._rested_at is not None and self._sleeper:
                self._rested_at = None
                self._stop_looking()
                self._sleeper.rest(False)

    async def until_changed(
        self, key: RecordKey | None, deadline: int | None, on_wait: Callable[[], None]
    ) -> None:
        """Returns when the record is done, or the deadline has come."""
        journal, changed = self._journal, self._loop.create_future()
        journal.follow(self._on_poll)
        if key:
            self._records[changed] = key
            self._by_record.setdefault(key, []).append(changed)
        try:
            if key:
                await journal.refresh()
                if (record := journal.records[key]).ended_at is not None:
                    return
                deadline = record.deadline
            if deadline is not None:
                self._deadlines[changed] = deadline
                seconds = max(to_seconds(deadline - journal.now()), 0.001)
                timer = self._loop.call_later(seconds, _resolve, changed)
                changed.add_done_callback(lambda _: timer.cancel())
            on_wait()
            await changed
        finally:
            self._deadlines.pop(changed, None)
            if key:
                del self._records[changed]
                self._by_record[key].remove(changed)
                if not self._by_record[key]:
                    del self._by_record[key]
            if not (self._records or self._deadlines):
                journal.follow(None)

    async def until_replayed(self) -> None:
        """Returns only if the handler cannot leave memory. A held task always does leave."""
        self._replays.append(never := self._loop.create_future())
        try:
            await never
        finally:
            self._replays.remove(never)

    def settle(self) -> None:
        """Called whenever the handler has gone quiet."""
        if not (self._sleeper and (self._records or self._replays) and self._sleeper.only_waits()):
            return
        if self._rested_at is None:
            self._rested_at = self._loop.time()
            self._journal.free_worker()
            self._sleeper.rest(True)
        if self._next_look is None or self._replays:
            past = len(self._journal.records) / RECORDS_THAT_DOUBLE_THE_LINGER
            self._look_in(0 if self._replays else self._linger * (1 + past))

    def hurry(self) -> None:
        """The node is stopping, so a handler that waits is parked at once."""
        self._linger = 0
        if self._next_look:
            self._look_in(0)

    def interrupt(self) -> None:
        self._sleeper = None  # It would make a cycle with the run.
        self._stop_looking()
        for never in self._replays:
            never.cancel()

    def _on_poll(self, changed: list[RecordKey]) -> None:
        for key in changed:
            if self._journal.records[key].ended_at is not None:
                for future in self._by_record.get(key, ()):
                    _resolve(future)
        now = self._journal.now()  # The store's clock may have run ahead of this machine's.
        for future, deadline in self._deadlines.items():
            if deadline <= now:
                _resolve(future)

    def _look_in(self, seconds: float) -> None:
        self._stop_looking()
        self._next_look = self._loop.call_later(seconds, self._look, context=Variables())

    def _stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None

    def _look(self) -> None:
        assert self._sleeper and self._rested_at is not None
        stay = self._loop.time() - self._rested_at
        self._look_in(min(max(stay / 2, FIRST_LOOK), SLOWEST_LOOK))
        if not self._sleeper.only_waits():
            return
        records = [self._journal.records[key] for key in self._by_record]
        until = min(self._deadlines.values(), default=None)
        if self.held or self._sleeper.may_leave() or self._blocks_its_children(records, stay):
            # A call that lacks only a worker may be what the waits depend on, so the task is ready.
            is_ready = self._replays or any(
                each.done() for each in (*self._records, *self._deadlines)
            )
            self._suspension = (
                Suspension([])
                if is_ready or self._journal.lacks_worker
                else Suspension(records, until)
            )
            return self._sleeper.suspend()
        for never in self._replays:
            _resolve(never)
        if stay >= LONG_STAY:
            self._journal.note_long_stay(until)

    def _blocks_its_children(self, records: list[StoredRecord], stay: float) -> bool:
        """In memory, it counts against limits. Waiting on for its children could be a deadlock."""
        has_children = any(each.type not in ("receive", "delay") for each in records)
        return has_children and stay >= LONG_STAY and self._journal.holds_others_back()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
