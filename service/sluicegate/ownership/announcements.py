"""Calls the `done` hooks with the final endings that the store has kept for them.

The commit that ends a task also keeps an announcement of it. A node takes a batch of those, calls
the hooks in a thread, and only then deletes them. If it dies in between, another node takes the
batch, so a hook may be called twice and is never skipped. A batch of slow calls is cut short, and
the store gives the rest again, so that a crash repeats few of them.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sluicegate.context import Context, current_context
from sluicegate.errors import Unavailable
from sluicegate.execution.threads import ThreadPool
from sluicegate.hooks import Hooks
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store import rows
from sluicegate.store.commands import Announce

log = logging.getLogger("sluicegate")

BATCH_SIZE = 100
SECONDS_PER_BATCH = 1.0
STOP_PATIENCE = 5.0

_Batch = list[tuple[int, list[Any]]]


class Announcements:
    def __init__(self, hooks: Sequence[Hooks], committer: Committer, state: Any) -> None:
        self._hooks = hooks
        self._committer = committer
        self._state = state
        self._thread = ThreadPool(asyncio.get_running_loop())
        self._seen: list[int] = []  # The thread adds to it as each call returns.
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

    async def finish(self) -> None:
        """Makes the calls that are due, for a while. The store keeps the rest for another node."""
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(STOP_PATIENCE):
                while self._hooks:
                    await self._idle.wait()
                    await self._committer.flush()
                    if self._idle.is_set() and not self._seen:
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
            task = rows.read_task(row).task
            # With a context, a hook's records are labelled, and it may still submit during a drain.
            context = Context(task.id, task.kind, task.attempt, self._state, lambda: None)
            current_context.set(context)
            for each in self._hooks:
                try:
                    each.done(rows.decoded(task))
                except BaseException:
                    log.exception("%s.done failed for %r", type(each).__name__, task.id)
            self._seen.append(number)
            if time.monotonic() >= deadline:
                return
