"""Claims tasks for free workers, starts them, and owns each until its ending is stored.

No request owns a task, so a caller that goes away changes nothing here.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sluicegate.common.settings import Settings
from sluicegate.common.time import to_seconds
from sluicegate.execution.endings import Ending, Interruption
from sluicegate.execution.journal import Pause
from sluicegate.execution.processes import ProcessPool
from sluicegate.execution.run import Run, Runner
from sluicegate.execution.threads import ThreadPool
from sluicegate.handlers import payloads
from sluicegate.handlers.handler import Handler
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.journal import Journals, StoredJournal
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.parking import parking_for
from sluicegate.ownership.setbacks import setback_for
from sluicegate.store import commands
from sluicegate.store.commands import Claimed, ClaimedTask, ClaimId, Parking, Polled, Setback
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.tasks import AttemptOutcome, TaskId

REPORT_INTERVAL = 0.1
ENDINGS_PER_COMMIT = 1000

AttemptObserver = Callable[[str, AttemptOutcome, float], None]

_Ended = tuple[ClaimId, str | Setback | Parking]
"""A claim, with its result, its setback or what it waits for."""


class Dispatcher:
    def __init__(
        self,
        handlers: Mapping[str, Handler],
        settings: Settings,
        state: Any,
        presence: Path | None,
        committer: Committer,
        lease: Lease,
        journals: Journals,
        on_attempt: AttemptObserver,
    ) -> None:
        self._handlers = handlers
        self._settings = settings
        self._committer = committer
        self._lease = lease
        self._journals = journals
        self._watchers = journals.watchers
        self._on_attempt = on_attempt
        loop = self._loop = asyncio.get_running_loop()
        processes = ProcessPool(settings.kill_after, presence)
        self._runner = Runner(
            loop,
            ThreadPool(loop),
            processes,
            state,
            self._report,
            self._end,
            partial(StoredJournal, journals, self),
            settings.linger,
            settings.replay,
        )
        self._runs: dict[ClaimId, Run[ClaimedTask]] = {}
        self._in_processes: set[ClaimId] = set()
        self._resting: set[ClaimId] = set()  # These wait in memory, and hold no worker.
        self._resuming: deque[tuple[ClaimId, asyncio.Future[None]]] = deque()
        self._slots_asked_for = 0
        self._unstored: deque[_Ended] = deque()
        self._reporting: set[ClaimId] = set()
        self._report_timer: asyncio.TimerHandle | None = None
        self._due_timer: asyncio.TimerHandle | None = None
        # Half of the workers can run while the other half's endings are being committed.
        self._claims_per_commit = min(max(settings.concurrency // 2, 32), 256)
        self.is_claiming = settings.concurrency > 0
        self.due_at: int | None = None
        self.idle = asyncio.Event()  # It is set while nothing is claimed.
        self.idle.set()
        self.outcomes: Counter[AttemptOutcome | None] = Counter()  # These ended while stopping.

    def __len__(self) -> int:
        return len(self._runs)

    def add_to(self, commit: Commit) -> None:
        self._add_reports(commit)
        ending = self._add_endings(commit)
        self._slots_asked_for = 0
        if self._resuming:  # A handler that is in memory goes before any that is not.
            self._resume(ending)
        if not commit.is_probe:
            commit.add(commands.Release(), self._released)
            slots, process_slots = self.free_slots(ending)
            if slots > 0:
                self._slots_asked_for = slots
                commit.add(commands.Claim(slots, process_slots), self._take)
        is_renewing = self._lease.is_due
        if self._settings.concurrency:
            following = set(self._journals.following)
            poll = commands.Poll(
                is_renewing, [(each.task.seq, each.seen_change) for each in following]
            )
            commit.add(poll, partial(self._polled, is_renewing, following))

    def free_slots(self, ending: list[ClaimId]) -> tuple[int, int]:
        """How many tasks to claim, and how many for processes, once these claims have ended."""
        if not self.is_claiming:
            return 0, 0
        busy_processes = self._in_processes and self._in_processes.difference(ending)
        return (
            min(self._free_workers(ending), self._claims_per_commit),
            self._settings.processes - len(busy_processes),
        )

    def wake_at(self, due_at: int | None, now: int) -> None:
        self.due_at = due_at
        if self._due_timer:
            self._due_timer.cancel()
        self._due_timer = None
        if due_at is not None:
            seconds = to_seconds(max(due_at - now, 0))
            self._due_timer = self._loop.call_later(seconds, self._committer.wake)

    def stop_claiming(self) -> None:
        self.is_claiming = False
        self._runner.linger = 0
        for run in self._runs.values():
            run.hurry()

    def lose(self, task: ClaimedTask) -> None:
        if run := self._runs.get((task.seq, task.claim)):
            run.interrupt("lost")

    def free_worker(self, task: ClaimedTask) -> None:
        was_full = self._free_workers([]) <= self._slots_asked_for
        self._resting.add((task.seq, task.claim))
        if was_full:
            self._committer.wake()

    async def take_worker(self, task: ClaimedTask) -> None:
        turn = self._loop.create_future()
        self._resuming.append(((task.seq, task.claim), turn))
        self._resume([])
        if not turn.done():
            self._committer.wake()
        await turn

    def interrupt_all(self, why: Interruption) -> None:
        for run in self._runs.values():
            run.interrupt(why)

    def claimed_ids(self) -> list[TaskId]:
        return [run.work.id for run in self._runs.values()]

    def close(self) -> None:
        self.wake_at(None, 0)
        self._runner.processes.close()
        self._runner.threads.close()

    def _free_workers(self, ending: list[ClaimId]) -> int:
        idle = self._runs.keys() & ending
        return (
            self._settings.concurrency
            - len(self._runs)
            + len(idle | self._resting if self._resting else idle)
        )

    def _resume(self, ending: list[ClaimId]) -> None:
        free = self._free_workers(ending) - self._slots_asked_for
        while self._resuming:
            claim, turn = self._resuming[0]
            if not turn.done():
                if claim in self._resting and free <= 0:
                    return
                free -= claim in self._resting
                self._resting.discard(claim)
                turn.set_result(None)
            self._resuming.popleft()

    def _released(self, reviewed: int, _: int) -> None:
        if reviewed:
            self._watchers.anything_changed()
            self._committer.wake()

    def _take(self, claimed: Claimed, _: int) -> None:
        self._slots_asked_for = 0
        runs = [Run(self._runner, self._handlers[task.kind], task) for task in claimed.tasks]
        for run in runs:
            claim = run.work.seq, run.work.claim
            self._runs[claim] = run
            if run.handler.process:
                self._in_processes.add(claim)
        if runs:
            self.idle.clear()
            self._watchers.changed(task.id for task in claimed.tasks)
            # The next commit is sent first, so that the store works while the handlers start.
            self._loop.call_soon(self._start, runs)
        if claimed.was_cut_short or len(runs) == self._claims_per_commit:
            self._committer.wake()

    def _start(self, runs: list[Run[ClaimedTask]]) -> None:
        now = self._loop.time()
        unwanted: Interruption | None = None
        if not self.is_claiming:  # Claiming stopped during the commit.
            unwanted = "shutdown"
        elif now > self._lease.ends_at:  # We were frozen, so the tasks may be another node's now.
            unwanted = "lost"
        for run in runs:
            if unwanted:
                run.interrupt(unwanted)
            run.start(now)

    def _end(self, run: Run[ClaimedTask], ending: Ending | Pause) -> None:
        task = run.work
        outcome: AttemptOutcome | None = "succeeded"
        if isinstance(ending, Pause):
            self._unstored.append(((task.seq, task.claim), parking_for(task, ending)))
            outcome = None
        elif ending.result is not None:  # The work was done, even if it had been asked to stop.
            self._unstored.append(((task.seq, task.claim), ending.result))
        else:
            setback = setback_for(run, ending)
            self._unstored.append(((task.seq, task.claim), setback))
            outcome = setback.outcome
        self._committer.wake()
        if outcome:
            self._on_attempt(task.kind, outcome, self._loop.time() - run.started_at)
        if not self.is_claiming:
            self.outcomes[outcome] += 1

    def _add_endings(self, commit: Commit) -> list[ClaimId]:
        taken = self._take_smallest_ending() if commit.is_probe else self._take_endings()
        if not taken:
            return []
        claims = [claim for claim, _ in taken]
        results = [(seq, claim, end) for (seq, claim), end in taken if isinstance(end, str)]
        added: list[commands.Command[None]] = [commands.Succeed(results)] if results else []
        if len(results) < len(taken):
            if setbacks := [end for _, end in taken if isinstance(end, Setback)]:
                added.append(commands.Settle(setbacks))
            if parkings := [end for _, end in taken if isinstance(end, Parking)]:
                added.append(commands.Park(parkings))
        for command in added:
            commit.add(command, partial(self._forget, claims) if command is added[-1] else None)
        # The store refuses an ending whose claim is over, so sending one twice is safe.
        commit.failed.append(lambda _: self._unstored.extendleft(reversed(taken)))
        if self._unstored:
            self._committer.wake()
        return claims

    def _take_endings(self) -> list[_Ended]:
        taken: list[_Ended] = []
        size = 0
        for _ in range(min(len(self._unstored), ENDINGS_PER_COMMIT)):
            taken.append(ended := self._unstored.popleft())
            if (size := size + _size(ended)) >= BYTE_BUDGET:
                break
        return taken

    def _take_smallest_ending(self) -> list[_Ended]:
        """A result that still fits the disk is saved, even while a larger one does not."""
        if not self._unstored:
            return []
        self._unstored.remove(smallest := min(self._unstored, key=_size))
        return [smallest]

    def _forget(self, claims: list[ClaimId], *_: object) -> None:
        ended = [self._runs.pop(claim, None) for claim in claims]
        self._in_processes.difference_update(claims if self._in_processes else ())
        self._resting.difference_update(claims if self._resting else ())
        if self._watchers:
            self._watchers.changed(run.work.id for run in ended if run)
            if any(run and (run.work.is_child or run.has_replay) for run in ended):
                self._watchers.anything_changed()  # Others in their trees may have changed too.

    def _polled(
        self, lists_claims: bool, followed: set[StoredJournal], polled: Polled, now: int
    ) -> None:
        if self._journals.following:
            changed = set(polled.changed)
            for journal in self._journals.following:
                # One that began to follow during this commit may have read the store before it.
                if journal.task.seq in changed or journal not in followed:
                    journal.refresh_soon()
        for claim in polled.cancelling:
            if run := self._runs.get(claim):
                run.interrupt("cancelled")
        if lists_claims:
            self._reconcile(set(polled.claims))
        self.wake_at(polled.due_at, now)
        if not self._runs:
            self.idle.set()

    def _reconcile(self, stored: set[ClaimId]) -> None:
        """Commits are serial, so a difference from the store's list is never one in flight."""
        for unheard_of in stored - self._runs.keys():  # The answer to its commit was lost.
            self._unstored.append((unheard_of, Setback(*unheard_of)))
            self._committer.wake()
        for taken_away in self._runs.keys() - stored:
            self._runs[taken_away].interrupt("lost")

    def _report(self, task: ClaimedTask) -> None:
        self._reporting.add((task.seq, task.claim))
        if self._report_timer is None:
            self._report_timer = self._loop.call_later(REPORT_INTERVAL, self._store_reports)

    def _store_reports(self) -> None:
        self._report_timer = None
        if self._reporting:
            self._committer.wake()

    def _add_reports(self, commit: Commit) -> None:
        if not self._reporting:
            return
        reports, ids = [], []
        for claim in self._reporting & self._runs.keys():
            if progress := self._runs[claim].context._take_progress():
                reports.append((*claim, payloads.encode(progress)))
                ids.append(self._runs[claim].work.id)
        self._reporting.clear()
        commit.add(commands.Report(reports), lambda *_: self._watchers.changed(ids))


def _size(ended: _Ended) -> int:
    end = ended[1]
    return len(end if isinstance(end, str) else getattr(end, "traceback", None) or "")
