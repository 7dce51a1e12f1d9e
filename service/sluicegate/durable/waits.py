"""Decides when a handler that only waits gives up its worker, and when it leaves memory.

The handler gives up its worker as soon as all its durable calls are waits. It then lingers for a
moment, so that a loop of short waits does not replay its whole past for each. After that it is
suspended and its task is parked. If that would lose something, such as a timer or a thread, the
handler stays in memory.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Protocol

from sluicegate.durable.journal import Journal, Suspension
from sluicegate.models.records import WAIT_TYPES, RecordKey, StoredRecord
from sluicegate.models.time import to_seconds

RECORDS_THAT_DOUBLE_THE_LINGER = 500  # A longer past costs more to replay.

# Nothing reports that a shield has closed or a thread has gone, so a handler that stays is checked
# again, at intervals between these in seconds.
FIRST_CHECK, SLOWEST_CHECK = 0.01, 1.0
LONG_STAY = 1.0


class Waiter(Protocol):
    """The replay whose calls are waiting."""

    def only_waits(self) -> bool:
        """Whether the handler is quiet, and none of its durable calls is at work."""

    def runs_a_step(self) -> bool: ...

    def may_leave(self) -> bool: ...

    def rest(self, is_resting: bool) -> None:
        """The handler has given up its worker, or has one again."""

    def suspend(self) -> None: ...


class Waits:
    def __init__(self, journal: Journal, linger: float, waiter: Waiter) -> None:
        self._journal = journal
        self._linger = linger
        self._waiter: Waiter | None = waiter
        self._loop = asyncio.get_running_loop()
        self._records: dict[asyncio.Future[None], RecordKey] = {}
        self._by_record: dict[RecordKey, list[asyncio.Future[None]]] = {}
        self._deadlines: dict[asyncio.Future[None], int] = {}
        self._replays: list[asyncio.Future[None]] = []
        self._rested_at: float | None = None
        self._next_check: asyncio.TimerHandle | None = None
        self._suspension = Suspension([])
        self.held: str | None = None  # Why the task is held. It then leaves memory regardless.

    @property
    def is_resting(self) -> bool:
        return self._rested_at is not None

    @property
    def suspension(self) -> Suspension:
        """What the task waits for, once it has been suspended."""
        return Suspension([], self._journal.now() + 1, self.held) if self.held else self._suspension

    async def take_worker(self) -> None:
        if self._rested_at is not None and self._waiter:
            await self._journal.take_worker()
            if self._rested_at is not None and self._waiter:
                self._rested_at = None
                self._stop_checking()
                self._waiter.rest(False)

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
        """Asks for the handler to leave memory now, and returns only if it cannot."""
        self._replays.append(replayed := self._loop.create_future())
        try:
            await replayed
        finally:
            self._replays.remove(replayed)

    def settle(self) -> None:
        """Called when the handler has gone quiet."""
        if self._replays and not self.held and self._waiter and self._waiter.runs_a_step():
            # That step may end only once the handler has the outcomes that these calls keep back.
            for replayed in self._replays:
                _resolve(replayed)
        if not (self._waiter and (self._records or self._replays) and self._waiter.only_waits()):
            return
        if self._rested_at is None:
            self._rested_at = self._loop.time()
            self._journal.free_worker()
            self._waiter.rest(True)
        if self._next_check is None or self._replays:
            past = len(self._journal.records) / RECORDS_THAT_DOUBLE_THE_LINGER
            self._check_in(0 if self._replays else self._linger * (1 + past))

    def hurry(self) -> None:
        """The node is stopping, so a handler that waits is parked at once."""
        self._linger = 0
        if self._next_check:
            self._check_in(0)

    def interrupt(self) -> None:
        self._waiter = None  # The replay holds this, which would make a reference cycle.
        self._stop_checking()
        for replayed in self._replays:
            replayed.cancel()

    def resume(self, waiter: Waiter) -> None:
        """Lets the handler rest and leave memory again, after `interrupt`."""
        self._waiter = waiter
        self.settle()

    def _on_poll(self, changed: list[RecordKey]) -> None:
        for key in changed:
            record = self._journal.records[key]
            for future in self._by_record.get(key, ()):
                # The store moves a deadline that was set while its clock was ahead.
                is_moved = self._deadlines.get(future, record.deadline) != record.deadline
                if record.ended_at is not None or is_moved:
                    _resolve(future)
        now = self._journal.now()  # The store's clock may have run ahead of this machine's.
        for future, deadline in self._deadlines.items():
            if deadline <= now:
                _resolve(future)

    def _check_in(self, seconds: float) -> None:
        self._stop_checking()
        self._next_check = self._loop.call_later(seconds, self._check, context=Variables())

    def _stop_checking(self) -> None:
        if self._next_check:
            self._next_check.cancel()
            self._next_check = None

    def _check(self) -> None:
        assert self._waiter and self._rested_at is not None
        stay = self._loop.time() - self._rested_at
        self._check_in(min(max(stay / 2, FIRST_CHECK), SLOWEST_CHECK))
        if not self._waiter.only_waits():
            return
        records = [self._journal.records[key] for key in self._by_record]
        until = min(self._deadlines.values(), default=None)
        if self.held or self._waiter.may_leave() or self._blocks_its_children(records, stay):
            # A call that lacks only a worker may be what the waits depend on, so the task is ready.
            is_ready = self._replays or any(
                each.done() for each in (*self._records, *self._deadlines)
            )
            self._suspension = (
                Suspension([])
                if is_ready or self._journal.lacks_worker
                else Suspension(records, until)
            )
            return self._waiter.suspend()
        for replayed in self._replays:
            _resolve(replayed)
        if stay >= LONG_STAY:
            self._journal.note_long_stay(until)

    def _blocks_its_children(self, records: list[StoredRecord], stay: float) -> bool:
        """A parent in memory counts against limits, which may keep its children from starting."""
        has_children = any(each.type not in WAIT_TYPES for each in records)
        return has_children and stay >= LONG_STAY and self._journal.holds_others_back()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
