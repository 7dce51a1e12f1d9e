"""The writes that no caller asks for: totals for metrics, rollups for charts, and pruning."""

import asyncio
import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import suppress

from sluicegate.errors import Unavailable
from sluicegate.models.tasks import AttemptOutcome
from sluicegate.models.time import to_micros
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.steady_clock import SteadyClock
from sluicegate.store.commands import Prune, RollUp, Tally
from sluicegate.store.interface import DiskFull, Store
from sluicegate.store.statistics import Total

log = logging.getLogger("sluicegate")

BUCKETS = ("0.01", "0.05", "0.25", "1.0", "5.0", "15.0", "60.0", "300.0", "900.0", "3600.0", "+Inf")
FLUSH_INTERVAL = 1.0
FLUSH_TIMEOUT = 1.0
ENDINGS_PER_ROLLUP = 5000
HEARTBEATS_AFTER_A_FAULT = 12
TASKS_PER_PRUNE = 1000

_BOUNDS = tuple(map(float, BUCKETS))


class Totals:
    """Counts attempts and refusals in memory, and adds the counts to the store's in batches.

    The totals are in the store so that a scrape of any node gets the same ones. A batch has a
    number, and is resent unchanged until a commit confirms it, so it never counts twice.
    """

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        # By kind, outcome and bucket: the number of attempts, and their seconds.
        self._attempts: dict[tuple[str, str, int], list[float]] = defaultdict(lambda: [0, 0])
        self._refusals: Counter[str] = Counter()
        self._has_refusals = asyncio.Event()
        self._batches = 0
        self._unconfirmed: Tally | None = None
        self.is_due = False  # The next commit takes the counts.

    def count_attempt(self, kind: str, outcome: AttemptOutcome, seconds: float) -> None:
        # A metrics library's histogram takes two locks, and would cost a sixth of a no-op task.
        counted = self._attempts[kind, outcome, bisect_left(_BOUNDS, seconds)]
        counted[0] += 1
        counted[1] += seconds

    def count_refusal(self, reason: str) -> None:
        self._refusals[reason] += 1
        self._has_refusals.set()

    def add_to(self, commit: Commit) -> None:
        if not (self.is_due and commit.takes_requests):
            return
        self.is_due = False
        if not self._unconfirmed and self._has_counts:
            self._unconfirmed = self._take_batch()
        if self._unconfirmed:
            commit.add(self._unconfirmed, self._confirmed)

    async def flush(self) -> None:
        """Stores what has been counted so far. If the store is slow or away, the counts wait."""
        commits = bool(self._unconfirmed) + self._has_counts
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(FLUSH_TIMEOUT):
                for _ in range(commits):
                    self.is_due = True
                    await self._committer.flush()

    async def keep_flushing(self) -> None:
        """For a connection, which has no heartbeat to carry its refusals."""
        while True:
            if not self._unconfirmed:
                await self._has_refusals.wait()
            await asyncio.sleep(FLUSH_INTERVAL)
            await self.flush()

    @property
    def _has_counts(self) -> bool:
        return bool(self._attempts or self._refusals)

    def _take_batch(self) -> Tally:
        additions = [
            Total("attempts", kind, outcome, BUCKETS[bucket], int(events), to_micros(seconds))
            for (kind, outcome, bucket), (events, seconds) in self._attempts.items()
        ]
        additions += [
            Total("refusals", "", reason, "", events) for reason, events in self._refusals.items()
        ]
        self._attempts.clear()
        self._refusals.clear()
        self._has_refusals.clear()
        self._batches += 1
        return Tally(self._batches, additions)

    def _confirmed(self, *_: object) -> None:
        self._unconfirmed = None


class RollupKeeper:
    """Adds the rollups and the totals to each heartbeat's commit, and never asks for a commit."""

    def __init__(self, lease: Lease, totals: Totals) -> None:
        self._lease = lease
        self._totals = totals
        self._is_behind = False
        # A start, and a heartbeat that follows a fault, must not fail for the sake of a chart.
        self._heartbeats_to_skip = 1

    def add_to(self, commit: Commit) -> None:
        if not commit.takes_requests:
            return
        if self._heartbeats_to_skip:
            self._heartbeats_to_skip -= self._lease.is_due
        elif self._is_behind or self._lease.is_due:
            commit.add(RollUp(ENDINGS_PER_ROLLUP), self._rolled_up)
            commit.failed.append(self._hold_off)
            self._totals.is_due |= self._lease.is_due

    def _rolled_up(self, is_behind: bool, _: int) -> None:
        self._is_behind = is_behind

    def _hold_off(self, _: Unavailable) -> None:
        self._heartbeats_to_skip = HEARTBEATS_AFTER_A_FAULT


class Pruner:
    """Deletes tasks that are past their retention, in separate commits that may fail harmlessly."""

    def __init__(self, store: Store, clock: SteadyClock) -> None:
        self._store = store
        self._clock = clock
        self._is_due = asyncio.Event()

    def wake(self) -> None:
        self._is_due.set()

    def add_to(self, commit: Commit) -> None:
        if commit.is_probe:  # On a full disk, the heartbeat that asks for a prune may fail.
            commit.failed.append(self._note_fault)

    async def run(self) -> None:
        limit, has_warned = TASKS_PER_PRUNE, False
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            try:
                while await self._prune(limit):
                    limit, has_warned = min(2 * limit, TASKS_PER_PRUNE), False
            except Unavailable as fault:
                limit = max(limit // 8, 1)  # A smaller prune may fit the disk, or the timeout.
                if not has_warned:
                    log.warning("old tasks could not be pruned, and will be tried again: %s", fault)
                has_warned = True

    async def _prune(self, limit: int) -> object:
        return (await self._store.commit([Prune(limit, self._clock.expected())])).results[0]

    def _note_fault(self, fault: Unavailable) -> None:
        if isinstance(fault, DiskFull):
            self._is_due.set()
