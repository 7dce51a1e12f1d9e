"""Deletes tasks that are past their retention, in commits of its own, which may fail harmlessly."""

import asyncio
import logging

from sluicegate.errors import Unavailable
from sluicegate.ownership.committer import Commit
from sluicegate.store.commands import Prune
from sluicegate.store.interface import DiskFull, Store

log = logging.getLogger("sluicegate")

TASKS_PER_PRUNE = 1000


class Pruner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_due = asyncio.Event()

    def wake(self) -> None:
        self._is_due.set()

    def add_to(self, commit: Commit) -> None:
        if commit.is_probe:  # While the disk is full, no heartbeat may get through to say so.
            commit.failed.append(self._note_fault)

    async def run(self) -> None:
        limit, has_warned = TASKS_PER_PRUNE, False
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            try:
                while (await self._store.commit([Prune(limit)])).results[0]:
                    limit, has_warned = min(2 * limit, TASKS_PER_PRUNE), False
            except Unavailable as fault:
                limit = max(limit // 8, 1)  # A smaller one may fit the disk, or a timeout.
                if not has_warned:
                    log.warning("old tasks could not be pruned, and will be tried again: %s", fault)
                has_warned = True

    def _note_fault(self, fault: Unavailable) -> None:
        if isinstance(fault, DiskFull):
            self._is_due.set()
