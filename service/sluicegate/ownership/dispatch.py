"""Claims tasks for free workers, starts them, and owns each until its ending is stored.

No request owns a task, so a caller that goes away changes nothing here.
"""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sluicegate.context import StopReason
from sluicegate.durable.journal import Suspension, Usage
from sluicegate.execution.processes.origin import Origin
from sluicegate.execution.processes.pool import ProcessPool
from sluicegate.execution.run import Environment, Run
from sluicegate.execution.threads import ThreadPool
from sluicegate.handlers.endings import Ending
from sluicegate.handlers.handler import Handler
from sluicegate.models.settings import Settings
from sluicegate.models.tasks import AttemptOutcome, TaskId
from sluicegate.models.time import to_seconds
from sluicegate.ownership.ahead import TasksAhead
from sluicegate.ownership.children import StoredChildren
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.endings import PendingEndings, log_hold, unsuccessful_run
from sluicegate.ownership.hook_calls import EndedHooks
from sluicegate.ownership.journal import Journals, StoredJournal, parking_for
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.watchers import Watchers
from sluicegate.ownership.workers import Workers
from sluicegate.store import commands
from sluicegate.store.commands import (
    Claimed,
    ClaimedTask,
    ClaimId,
    Polled,
    UnsuccessfulRun,
)
from sluicegate.values import payloads

REPORT_INTERVAL = 0.1

AttemptObserver = Callable[[str, AttemptOutcome, float], None]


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
        ended_hooks: EndedHooks,
        origin: Callable[[], Origin],
    ) -> None:
        self._handlers = handlers
        self._settings = settings
        self._committer = committer
        self._lease = lease
        self._journals = journals
        self._watchers = journals.watchers
        self._on_attempt = on_attempt
        self._ended_hooks = ended_hooks
        loop = self._loop = asyncio.get_running_loop()
        processes = ProcessPool(settings, presence, origin)
        self._runs: dict[ClaimId, Run[ClaimedTask]] = {}
        self._workers = Workers(self._runs, settings.concurrency, committer)
        self._endings = PendingEndings(committer, self._forget)
        self._ahead = TasksAhead(self._give_back)
        self._will_start_ahead = False
        self._bookmarks: commands.Bookmarks | None = None
        self._reports = _ProgressReports(self._runs, committer, journals.watchers)
        self._environment = Environment(
            loop,
            ThreadPool(loop),
            processes,
            state,
            self._reports.note,
            self._end,
            self._open_journal,
            settings.linger,
            settings.kill_after,
            settings.replay,
            journals.catalog.hooks.running,
        )
        self._in_processes: set[ClaimId] = set()
        self._due_timer: asyncio.TimerHandle | None = None
        # Half of the workers can run while the other half's endings are being committed.
        self._claims_per_commit = min(max(settings.concurrency // 2, 32), 256)
        self.is_claiming = settings.concurrency > 0
        self.due_at: int | None = None
        self.idle = asyncio.Event()  # Set while this node has no claim.
        self.idle.set()
        self._has_rested = asyncio.Event()
        self.outcomes: Counter[AttemptOutcome | None] = Counter()  # Of runs ended in the drain.

    def __len__(self) -> int:
        return len(self._runs)

    @property
    def _has_unstarted_claims(self) -> bool:
        return bool(self._ahead) or len(self._endings) > self._workers.ended

    @property
    def has_running_handlers(self) -> bool:
        return not all(run.has_ended for run in self._runs.values())

    @property
    def is_at_rest(self) -> bool:
        """Whether every claimed task has been waiting in memory for longer than `linger`."""
        return len(self._runs) == len(self._workers.staying) and not self._has_unstarted_claims

    @property
    def next_due_at(self) -> int | None:
        times = [self.due_at, *self._workers.staying.values()]
        return min((each for each in times if each is not None), default=None)

    async def until_at_rest(self) -> None:
        self._has_rested.clear()
        await self._has_rested.wait()

    def add_to(self, commit: Commit) -> None:
        self._reports.add_to(commit)
        if is_overtaken := self._ahead.are_overtaken_in(commit):
            self._ahead.give_back()
        self._ahead.add_to(commit)
        ending = self._endings.add_to(commit)
        self._workers.asked_for = 0
        self._workers.resume(ending)  # Handlers that waited in memory go before new claims.
        # A record makes no task ready, so a commit that is only for records claims nothing.
        if not commit.is_probe and not commit.is_for_journals:
            self._claim(commit, ending, may_claim_ahead=not is_overtaken)
        is_renewing = self._lease.is_due
        # Without a poll, a commit of facts needs no lock on PostgreSQL.
        if self._settings.concurrency and not (commit.is_for_journals and commit.has_only_facts):
            following = self._journals.following.copy()
            poll = commands.Poll(
                is_renewing, [(each.task.seq, each.seen_change) for each in following]
            )
            commit.add(poll, partial(self._polled, is_renewing, following))

    def free_slots(self, ending: list[ClaimId]) -> tuple[int, int]:
        """How many tasks to claim, and how many for processes, once these claims have ended."""
        if not self.is_claiming:
            return 0, 0
        busy_processes = self._in_processes and self._in_processes.difference(
            ending, self._workers.staying
        )
        return (
            max(min(self._workers.free(ending) - len(self._ahead), self._claims_per_commit), 0),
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
        self._environment.linger = 0
        self._ahead.give_back()
        for run in self._runs.values():
            run.hurry()

    def interrupt_all(self, why: StopReason) -> None:
        self._ahead.give_back()
        for run in self._runs.values():
            run.interrupt(why)

    def claimed_ids(self) -> list[TaskId]:
        return [run.work.id for run in self._runs.values()]

    def close(self) -> None:
        self.wake_at(None, 0)
        self._environment.processes.close()
        self._environment.threads.close()

    def _open_journal(self, task: ClaimedTask) -> tuple[StoredJournal, StoredChildren]:
        journal = StoredJournal(self._journals, self._workers, task)
        return journal, StoredChildren(self._journals, journal)

    def _claim(self, commit: Commit, ending: list[ClaimId], *, may_claim_ahead: bool) -> None:
        slots, process_slots = self.free_slots(ending)
        self._ahead.pace.note_claim(self._loop.time(), has_free_workers=slots > 0)
        ahead = max(self._ahead.wanted - slots, 0) if may_claim_ahead and self.is_claiming else 0
        bookmarks, self._bookmarks = self._bookmarks, None
        if slots or ahead:
            self._workers.asked_for = slots
            claim = commands.Claim(slots, process_slots, ahead, bookmarks)
            commit.add(claim, partial(self._take, claim))

    def _take(self, claim: commands.Claim, claimed: Claimed, _: int) -> None:
        self._workers.asked_for = 0
        tasks, self._bookmarks = claimed.tasks, claimed.bookmarks
        if tasks:
            self.idle.clear()
            self._watchers.changed(task.id for task in tasks)
        if claim.slots and tasks:
            # The next commit is sent first, so that the store works while the handlers start.
            self._loop.call_soon(self._start, self._add_runs(tasks[: claim.slots]))
        if len(tasks) > claim.slots:
            self._ahead.add(tasks[claim.slots :])
        if (
            claimed.was_cut_short
            or len(tasks) > claim.slots
            or len(tasks) == self._claims_per_commit
        ):
            self._committer.wake()
        elif len(tasks) < claim.slots:  # The backlog is gone, and the next may be of slow tasks.
            self._ahead.pace.tasks = 0

    def _add_runs(self, tasks: list[ClaimedTask]) -> list[Run[ClaimedTask]]:
        runs = [Run(self._environment, self._handlers[task.kind], task) for task in tasks]
        for run in runs:
            claim = run.work.seq, run.work.claim
            self._runs[claim] = run
            if run.handler.process:
                self._in_processes.add(claim)
        return runs

    def _start_ahead_soon(self) -> None:
        if not self._will_start_ahead and self._ahead:
            self._will_start_ahead = True
            # A handler may have called this, and the next must not inherit its context variables.
            self._loop.call_soon(self._start_ahead, context=contextvars.Context())

    def _start_ahead(self) -> None:
        self._will_start_ahead = False
        if not self.is_claiming or self._lease.has_lapsed:
            self._ahead.give_back()
        elif tasks := self._ahead.take(self._workers.free_now()):
            self._start(self._add_runs(tasks))
            self._committer.wake()  # A commit confirms each start, unless the result comes first.

    def _give_back(self, claim: ClaimId) -> None:
        self._endings.append((claim, UnsuccessfulRun(*claim)))
        self._committer.wake()

    def _start(self, runs: list[Run[ClaimedTask]]) -> None:
        now = self._loop.time()
        unwanted: StopReason | None = None
        if not self.is_claiming:  # Claiming stopped during the commit.
            unwanted = "shutdown"
        elif self._lease.has_lapsed:  # After a freeze, the tasks may be another node's.
            unwanted = "lost"
        for run in runs:
            if unwanted:
                run.interrupt(unwanted)
            run.start(now)

    def _end(self, run: Run[ClaimedTask], ending: Ending | Suspension) -> None:
        task = run.work
        claim = task.seq, task.claim
        self._workers.ended += 1
        if run.has_replay:  # Its children, and its own next run, go before any task claimed ahead.
            self._workers.resting.discard(claim)
        else:
            self._ahead.pace.note_end(run.started_at)
        self._start_ahead_soon()
        outcome: AttemptOutcome | None = "succeeded"
        if isinstance(ending, Suspension):
            self._endings.append((claim, parking_for(task, ending)))
            outcome = None
        elif ending.result is not None:  # The work was done, even if it had been asked to stop.
            self._endings.append((claim, ending.result))
            self._ahead.unconfirmed.discard(claim)
        else:
            unsuccessful = unsuccessful_run(run, ending)
            self._endings.append((claim, unsuccessful))
            outcome = unsuccessful.outcome
            if ending.quota_holds:
                journal = StoredJournal(self._journals, self._workers, task)
                journal.quotas.free("", Usage({}, ending.quota_holds))
        if ending.held:
            on_first_hold = partial(log_hold, run.context, ending.held)
            self._endings.hold(claim, ending.held, on_first_hold)
        self._committer.wake()
        if outcome:
            self._on_attempt(task.kind, outcome, self._loop.time() - run.started_at)
            if self._ended_hooks.hooks:
                self._ended_hooks.expect(task)
        if not self.is_claiming:
            self.outcomes[outcome] += 1

    def _forget(self, claims: list[ClaimId]) -> None:
        ended = [self._runs.pop(claim, None) for claim in claims]
        self._workers.ended -= len(ended) - ended.count(None)
        if self._ended_hooks.hooks:
            self._ended_hooks.stored(claims)
        self._in_processes.difference_update(claims if self._in_processes else ())
        for claim in claims if self._workers.staying else ():
            self._workers.staying.pop(claim, None)
        if self._watchers:
            self._watchers.changed(run.work.id for run in ended if run)
            # Others in their trees may have changed too, and a task that was given back has no run.
            if any(run is None or run.work.is_child or run.has_replay for run in ended):
                self._watchers.anything_changed()

    def _polled(
        self, lists_claims: bool, followed: dict[StoredJournal, None], polled: Polled, now: int
    ) -> None:
        if self._journals.following:
            changed = set(polled.changed)
            for journal in list(self._journals.following):
                # A journal that began to wait during this commit may have missed its changes.
                if journal.task.seq in changed or journal not in followed:
                    self._workers.staying.pop((journal.task.seq, journal.task.claim), None)
                    journal.refresh_soon()
                else:
                    journal.note_poll()
        for claim in polled.cancelling:
            if run := self._runs.get(claim):
                run.interrupt("cancelled")
        if polled.cancelling:
            self._ahead.give_back(set(polled.cancelling))
        if lists_claims:
            self._reconcile(set(polled.claims))
        self.wake_at(polled.due_at, now)
        self._start_ahead_soon()
        if not self._runs and not self._has_unstarted_claims:
            self.idle.set()
        if self.is_at_rest:
            self._has_rested.set()

    def _reconcile(self, stored: set[ClaimId]) -> None:
        """Gives back claims that only the store knows, and stops runs that it no longer lists.

        Commits are serial, so no difference is due to a commit in flight.
        """
        waiting = self._ahead.claims()
        for unheard_of in stored - self._runs.keys() - waiting:  # Its commit's answer was lost.
            self._give_back(unheard_of)
        self._ahead.give_back(waiting - stored)
        for taken_away in self._runs.keys() - stored:
            self._runs[taken_away].lose()


class _ProgressReports:
    """Stores the latest progress of each running task, a few times a second."""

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
        if reports:  # A rejected report is dropped, as if a later one had replaced it.
            commit.add_items(
                reports, commands.Report, lambda *_: self._watchers.changed(ids), lambda *_: None
            )

    def _ask_for_commit(self) -> None:
        self._timer = None
        if self._reporting:
            self._committer.wake()
