"""Stores the progress of running tasks: the latest report of each, a few times a second."""

import asyncio
import contextvars
from collections.abc import Mapping

from sluicegate.execution.run import Run
from sluicegate.handlers import payloads
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.watchers import Watchers
from sluicegate.store.commands import ClaimedTask, ClaimId, Report

REPORT_INTERVAL = 0.1


class Reports:
    def __init__(
        self, runs: Mapping[ClaimId, Run[ClaimedTask]], committer: Committer, watchers: Watchers
    ) -> None:
        self._runs = runs
        self._committer = committer
        self._watchers = watchers
        self._loop = asyncio.get_running_loop()
        self._reporting: set[ClaimId] = set()
        self._timer: asyncio.TimerHandle | None = None

    def note(self, task: ClaimedTask) -> None:
        self._reporting.add((task.seq, task.claim))
        if self._timer is None:
            # With the handler's variables, the timer would count as the handler's own work.
            self._timer = self._loop.call_later(
                REPORT_INTERVAL, self._ask_for_commit, context=contextvars.Context()
            )

    def add_to(self, commit: Commit) -> None:
        if not self._reporting:
            return
        reports, ids = [], []
        for claim in self._reporting & self._runs.keys():
            if progress := self._runs[claim].context._take_progress():
                reports.append((*claim, payloads.encode(progress)))
                ids.append(self._runs[claim].work.id)
        self._reporting.clear()
        if reports:  # One that the store rejects is dropped, as if a later one had overtaken it.
            commit.add_items(
                reports, Report, lambda *_: self._watchers.changed(ids), lambda *_: None
            )

    def _ask_for_commit(self) -> None:
        self._timer = None
        if self._reporting:
            self._committer.wake()
