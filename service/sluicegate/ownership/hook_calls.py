"""Calls the `ended` and `done` hooks in threads, so that a slow hook delays no task."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from sluicegate.context import current_context
from sluicegate.errors import Unavailable
from sluicegate.execution.threads import ThreadPool
from sluicegate.hooks import Hooks
from sluicegate.models import machine
from sluicegate.models.tasks import Attempt, Task, TaskId, TaskState
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.endings import bare_context
from sluicegate.store.commands import Announce, ClaimedTask, ClaimId, Crash
from sluicegate.store.interface import Store
from sluicegate.store.rows import decoded, read_task

log = logging.getLogger("sluicegate")

MAX_BACKLOG = 100_000
BATCH_SIZE = 100
SECONDS_PER_BATCH = 1.0
RETRY_INTERVAL = 0.2
STOP_PATIENCE = 5.0

_Batch = list[tuple[int, list[Any]]]


class _Outcome(NamedTuple):
    id: TaskId
    attempt: int
    is_recovered: bool


class EndedHooks:
    """Calls the `ended` hooks for each attempt whose outcome this node has stored.

    The hooks get what the store holds, which may not be what the node sent: a cancel may have won.
    """

    def __init__(self, store: Store, hooks: Sequence[Hooks], state: Any) -> None:
        self.hooks = hooks
        self._store = store
        self._state = state
        self._uncommitted: dict[ClaimId, _Outcome] = {}
        self._backlog: deque[_Outcome] = deque()
        self._dropped = 0
        self._has_backlog = asyncio.Event()
        self._caught_up = asyncio.Event()

    def expect(self, task: ClaimedTask) -> None:
        self._uncommitted[task.seq, task.claim] = _Outcome(task.id, task.attempt, False)

    def stored(self, claims: Iterable[ClaimId]) -> None:
        for claim in claims:
            if outcome := self._uncommitted.pop(claim, None):
                self._add(outcome)

    def recovered(self, crash: Crash) -> None:
        if self.hooks:
            self._add(_Outcome(crash.id, crash.attempt, True))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        thread = ThreadPool(loop)
        try:
            while True:
                await self._has_backlog.wait()
                batch = list(islice(self._backlog, BATCH_SIZE))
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
            return Attempt(  # The task itself describes its successful attempt.
                number=number,
                started_at=task.started_at,
                ended_at=task.ended_at,
                outcome="succeeded",
                cleanup=task.cleanup,
                node=machine.current.process_name(),
            )
        attempts = await self._store.attempts(task.id) or ()
        return next((each for each in attempts if each.number == number and each.outcome), None)

    def _call(self, calls: list[tuple[Task, Attempt]]) -> None:
        for task, attempt in calls:
            current_context.set(bare_context(task.id, task.kind, attempt.number, self._state))
            _call_each(self.hooks, "ended", task, attempt)


class DoneHooks:
    """Calls the `done` hooks at least once for each task's final ending.

    The commit that ends a task also stores a copy of it, called an announcement. A node takes a
    batch of those, calls the hooks, and only then deletes them. If it dies in between, another node
    takes the batch. A slow batch is cut short, so that a crash repeats few calls.
    """

    def __init__(self, hooks: Sequence[Hooks], committer: Committer, state: Any) -> None:
        self._hooks = hooks
        self._committer = committer
        self._state = state
        self._thread = ThreadPool(asyncio.get_running_loop())
        self._seen: list[int] = []  # The announcements whose calls have returned.
        self._has_stopped = False
        self._idle = asyncio.Event()
        self._idle.set()

    def add_to(self, commit: Commit) -> None:
        if not self._hooks or commit.is_probe or commit.is_for_journals:
            return
        if self._has_stopped:
            commit.add(Announce(self._seen.copy(), 0))
        elif self._idle.is_set():
            commit.add(Announce(self._seen, BATCH_SIZE), self._take)

    @property
    def is_caught_up(self) -> bool:
        """Whether the last commit found no call due."""
        return self._idle.is_set() and not self._seen

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def finish(self) -> None:
        """Makes the calls that are due, for a while. The store keeps the rest for another node."""
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(STOP_PATIENCE):
                while self._hooks:
                    await self._idle.wait()
                    await self._committer.flush()
                    if self.is_caught_up:
                        break
        self._has_stopped = True

    def close(self) -> None:
        self._has_stopped = True
        self._thread.close()

    def _take(self, batch: _Batch, _: int) -> None:
        self._seen = []
        if batch:
            with suppress(RuntimeError):  # With no thread, the next commit brings the batch again.
                self._thread.run(self._call_hooks, (batch,), self._called)
                self._idle.clear()

    def _called(self, _: None) -> None:
        self._idle.set()
        self._committer.wake()

    def _call_hooks(self, batch: _Batch) -> None:
        deadline = time.monotonic() + SECONDS_PER_BATCH
        for number, row in batch:
            if self._has_stopped:  # The app's resources are closing, and another node has the rest.
                return
            task = read_task(row).task
            current_context.set(bare_context(task.id, task.kind, task.attempt, self._state))
            _call_each(self._hooks, "done", task)
            self._seen.append(number)
            if time.monotonic() >= deadline:
                return


def _call_each(hooks: Sequence[Hooks], method: str, task: Task, *more: Attempt) -> None:
    """Each hook gets its own copy of the payloads, and what it raises is only logged."""
    for each in hooks:
        try:
            getattr(each, method)(decoded(task), *more)
        except BaseException:
            log.exception("%s.%s failed for %r", type(each).__name__, method, task.id)
