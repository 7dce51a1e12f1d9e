"""The owner of every task that this node has claimed, until its outcome is stored."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec

from sluicegate import _payloads
from sluicegate._context import current_context
from sluicegate._handlers import Handler
from sluicegate._settings import Settings
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.endings import Interruption, given_back
from sluicegate.ownership.processes import ProcessPool
from sluicegate.ownership.queue import BoundedTaskQueue
from sluicegate.ownership.run import Run
from sluicegate.store.interface import Batch, Claim, Outcome, Receipt, Report
from sluicegate.tasks import AttemptOutcome, TaskId

log = logging.getLogger("sluicegate")

REPORT_INTERVAL = 0.1
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")

AttemptObserver = Callable[[str, AttemptOutcome, float], None]


class TaskRegistry:
    """No request owns a task: a caller that goes away changes nothing here."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        settings: Settings,
        committer: Committer,
        processes: ProcessPool,
        state: Any,
        on_attempt: AttemptObserver,
    ) -> None:
        self._handlers = handlers
        self._settings = settings
        self._committer = committer
        self._state = state
        self._on_attempt = on_attempt
        self._loop = asyncio.get_running_loop()
        self._runs: dict[tuple[int, int], Run] = {}
        self._in_processes: set[tuple[int, int]] = set()
        self._queue = BoundedTaskQueue[Run](max(settings.concurrency, 1), self._give_back)
        self._processes = processes
        self._reporting: set[tuple[int, int]] = set()
        self._report_timer: asyncio.TimerHandle | None = None
        self._claiming = True
        # Half the workers can run while the other half's outcomes are being committed.
        self._claims_per_commit = min(max(settings.concurrency // 2, 32), 256)
        self.lease_ends = 0.0  # by the loop's clock
        self.idle = asyncio.Event()  # set while nothing is claimed
        self.idle.set()
        self.endings: Counter[AttemptOutcome | None] = Counter()

    def __len__(self) -> int:
        return len(self._runs)

    def workers(self) -> list[Coroutine[None, None, None]]:
        return [self._work() for _ in range(self._settings.concurrency)]

    def prepare(self, batch: Batch) -> None:
        """Adds progress to a batch, and asks for as many tasks as there will be free workers."""
        for reporter in self._reporting & self._runs.keys():
            if progress := self._runs[reporter].context._take_progress():
                batch.reports.append(Report(*reporter, _payloads.encode(progress)))
        self._reporting.clear()
        if self._claiming and not self._committer.fault:
            ending = {(outcome.seq, outcome.token) for outcome in batch.outcomes}
            free = self._settings.concurrency - len(self._runs.keys() - ending)
            batch.slots = min(free, self._claims_per_commit)
            batch.process_slots = self._settings.processes - len(self._in_processes - ending)

    def committed(self, batch: Batch, receipt: Receipt) -> list[TaskId]:
        """Acts on what the store said. Returns the ids of the claimed tasks that changed."""
        runs = self._runs
        changed = [claim.id for claim in receipt.claims]
        for report in batch.reports:
            if run := runs.get((report.seq, report.token)):
                changed.append(run.claim.id)
        for outcome in batch.outcomes:
            if run := runs.pop((outcome.seq, outcome.token), None):
                self._in_processes.discard((outcome.seq, outcome.token))
                changed.append(run.claim.id)

        self._dispatch(receipt)
        for cancelled in receipt.cancelling:
            if run := runs.get(cancelled):
                run.interrupt("cancelled")
        if batch.heartbeat:
            self._reconcile(set(receipt.held))
        (self.idle.clear if runs else self.idle.set)()
        return changed

    def stop_claiming(self) -> None:
        self._claiming = False
        self._queue.cancel()

    def interrupt_all(self, why: Interruption) -> None:
        for run in self._runs.values():
            run.interrupt(why)

    def claimed_ids(self) -> list[TaskId]:
        return [run.claim.id for run in self._runs.values()]

    def _dispatch(self, receipt: Receipt) -> None:
        for claim in receipt.claims:
            handler = self._handlers[claim.kind]
            run = Run(claim, handler, self._state, self._note_progress, self._loop)
            self._runs[claim.seq, claim.token] = run
            if handler.process:
                self._in_processes.add((claim.seq, claim.token))
            if not self._queue.try_enqueue(run).is_success:  # claiming stopped during the commit
                self._give_back(run)
        if len(receipt.claims) == self._claims_per_commit:
            self._committer.wake()

    def _reconcile(self, held: set[tuple[int, int]]) -> None:
        """Commits are serial, so a difference from the store's list is never one in flight."""
        for unheard_of in held - self._runs.keys():  # claimed by a commit whose answer was lost
            self._committer.record(given_back(*unheard_of))
        for taken_away in self._runs.keys() - held:
            self._runs[taken_away].interrupt("lost")

    def _give_back(self, run: Run) -> None:
        self._committer.record(given_back(run.claim.seq, run.claim.token))

    async def _work(self) -> None:
        while await self._queue.consume_one(self._perform):
            pass

    async def _perform(self, run: Run) -> bool:
        started = self._loop.time()
        if started > self.lease_ends:  # frozen since the claim: the task may be another node's now
            run.interrupt("lost")
        outcome = await run.perform(self._processes)
        self._committer.record(outcome)
        self.endings[outcome.ending] += 1
        if outcome.ending:
            self._on_attempt(run.claim.kind, outcome.ending, self._loop.time() - started)
        if outcome.ending in ("failed", "timeout"):
            _log_failure(run, outcome)
        return True

    def _note_progress(self, claim: Claim) -> None:
        self._reporting.add((claim.seq, claim.token))
        if self._report_timer is None:
            self._report_timer = self._loop.call_later(REPORT_INTERVAL, self._store_progress)

    def _store_progress(self) -> None:
        self._report_timer = None
        if self._reporting:
            self._committer.wake()


def _log_failure(run: Run, outcome: Outcome) -> None:
    claim = run.claim
    trace = msgspec.json.decode(outcome.traceback or '""')
    # The error is JSON and the traceback is indented, so no text of theirs can pose as a record.
    lines = "".join(f"\n    {_CONTROL.sub('?', line)}" for line in trace.splitlines())
    labelled = current_context.set(run.context)
    log.warning(
        "%s %r failed attempt %d: %s%s", claim.kind, claim.id, claim.attempt, outcome.error, lines
    )
    current_context.reset(labelled)
