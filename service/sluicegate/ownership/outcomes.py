"""Tells the `ended` hooks of the outcomes that this node stores, and logs a crash or an expiry.

The hooks are shown what the store holds, which is not always what the node sent: a cancel may have
won. They run in a thread, behind a backlog, so a slow one delays no task.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from sluicegate.context import Context, current_context
from sluicegate.errors import Unavailable
from sluicegate.execution.threads import ThreadPool
from sluicegate.handlers.endings import Ending
from sluicegate.hooks import Hooks
from sluicegate.models.tasks import Attempt, Task, TaskError, TaskId, TaskState
from sluicegate.ownership.setbacks import log_failure
from sluicegate.store.commands import Advanced, ClaimedTask, ClaimId, Crash
from sluicegate.store.constants import CRASH_ERROR, EXPIRED_ERROR
from sluicegate.store.interface import Store
from sluicegate.store.rows import decoded

log = logging.getLogger("sluicegate")

MAX_BACKLOG = 100_000
READ_BATCH = 100
RETRY_INTERVAL = 0.2
STOP_PATIENCE = 5.0

_CRASHED = msgspec.json.decode(CRASH_ERROR, type=TaskError)
_EXPIRED = msgspec.json.decode(EXPIRED_ERROR, type=TaskError)


class _Outcome(NamedTuple):
    id: TaskId
    attempt: int
    is_recovered: bool


class Outcomes:
    def __init__(self, store: Store, hooks: Sequence[Hooks], state: Any) -> None:
        self.hooks = hooks
        self._store = store
        self._state = state
        self._unstored: dict[ClaimId, _Outcome] = {}
        self._backlog: deque[_Outcome] = deque()
        self._dropped = 0
        self._has_backlog = asyncio.Event()
        self._caught_up = asyncio.Event()

    def expect(self, task: ClaimedTask) -> None:
        self._unstored[task.seq, task.claim] = _Outcome(task.id, task.attempt, False)

    def stored(self, claims: Iterable[ClaimId]) -> None:
        for claim in claims:
            if outcome := self._unstored.pop(claim, None):
                self._add(outcome)

    def recovered(self, crash: Crash) -> None:
        """The node that ran it is gone, so the one that found it reports it."""
        if crash.is_final:
            context = self._context(crash.id, crash.kind, crash.attempt)
            log_failure(context, logging.ERROR, _CRASHED, Ending())
        if self.hooks:
            self._add(_Outcome(crash.id, crash.attempt, True))

    def report_expired(self, advanced: Advanced) -> None:
        for id, kind in advanced.expired.items():
            log_failure(self._context(id, kind, 0), logging.ERROR, _EXPIRED, Ending())

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        thread = ThreadPool(loop)
        try:
            while True:
                await self._has_backlog.wait()
                batch = list(islice(self._backlog, READ_BATCH))
                called = asyncio.Queue[None]()
                try:
                    thread.run(self._call, (await self._read(batch),), called.put_nowait)
                except (Unavailable, RuntimeError):  # The store is out, or no thread can be had.
                    await asyncio.sleep(RETRY_INTERVAL)
                    continue
                await called.get()
                for _ in batch:
                    self._backlog.popleft()
                if not self._backlog:
                    self._has_backlog.clear()
                    self._caught_up.set()
                    self._report_missed()
        finally:
            thread.close()

    async def finish(self) -> None:
        if self._backlog:
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_PATIENCE):
                    await self._caught_up.wait()
        self._dropped += len(self._backlog)
        self._report_missed()

    def _add(self, outcome: _Outcome) -> None:
        if len(self._backlog) < MAX_BACKLOG:
            self._backlog.append(outcome)
            self._has_backlog.set()
            self._caught_up.clear()
            return
        if not self._dropped:
            log.warning("the ended hooks are %d attempts behind, and will miss some", MAX_BACKLOG)
        self._dropped += 1

    def _report_missed(self) -> None:
        if self._dropped:
            log.warning("the ended hooks were too slow, and missed up to %d calls", self._dropped)
            self._dropped = 0

    async def _read(self, batch: list[_Outcome]) -> list[tuple[Task, Attempt]]:
        found = await self._store.get(list({outcome.id for outcome in batch}))
        calls = []
        for outcome in batch:
            if stored := found.get(outcome.id):  # Otherwise it has been pruned already.
                attempt = await self._attempt(stored.task, outcome.attempt)
                # If a claim was taken from this node, the node that took it reports the crash.
                if attempt and (attempt.outcome == "crashed") == outcome.is_recovered:
                    calls.append((stored.task, attempt))
        return calls

    async def _attempt(self, task: Task, number: int) -> Attempt | None:
        if task.state is TaskState.SUCCEEDED and task.attempt == number and task.started_at:
            return Attempt(  # Most attempts are like this, and need no read of their own.
                number=number,
                started_at=task.started_at,
                ended_at=task.ended_at,
                outcome="succeeded",
                cleanup=task.cleanup,
            )
        attempts = await self._store.attempts(task.id) or ()
        return next((each for each in attempts if each.number == number and each.outcome), None)

    def _context(self, id: TaskId, kind: str, attempt: int) -> Context:
        return Context(id, kind, attempt, self._state, on_progress=lambda: None)

    def _call(self, calls: list[tuple[Task, Attempt]]) -> None:
        for task, attempt in calls:
            # With a context, its records are labelled, and it may still submit during a drain.
            current_context.set(self._context(task.id, task.kind, attempt.number))
            for each in self.hooks:
                try:
                    each.ended(decoded(task), attempt)
                except BaseException:
                    log.exception("%s.ended failed for %r", type(each).__name__, task.id)
