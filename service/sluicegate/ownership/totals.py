"""Counts attempts and refusals in memory, and adds the counts to the store's totals in batches.

The totals are in the store so that every node gives a scrape the same ones. A batch has a number,
and is sent unchanged until a commit confirms it, so an unknown outcome never counts twice.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import suppress

from sluicegate.errors import Unavailable
from sluicegate.models.tasks import AttemptOutcome
from sluicegate.models.time import to_micros
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store.commands import Tally
from sluicegate.store.statistics import Total

BUCKETS = ("0.01", "0.05", "0.25", "1.0", "5.0", "15.0", "60.0", "300.0", "900.0", "3600.0", "+Inf")
FLUSH_INTERVAL = 1.0
FLUSH_TIMEOUT = 1.0

_BOUNDS = tuple(map(float, BUCKETS))


class Totals:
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
