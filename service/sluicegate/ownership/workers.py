"""Counts a node's workers. A run holds one, unless it is resting: waiting in memory."""

import asyncio
from collections import deque
from collections.abc import Mapping

from sluicegate.execution.run import Run
from sluicegate.ownership.committer import Committer
from sluicegate.store.commands import ClaimedTask, ClaimId


class Workers:
    def __init__(
        self, runs: Mapping[ClaimId, Run[ClaimedTask]], concurrency: int, committer: Committer
    ) -> None:
        self._runs = runs
        self._concurrency = concurrency
        self._committer = committer
        self._loop = asyncio.get_running_loop()
        self._resuming: deque[tuple[ClaimId, asyncio.Future[None]]] = deque()
        self.resting: set[ClaimId] = set()
        # The runs that have rested for longer than `linger`, each with its wait's deadline.
        self.staying: dict[ClaimId, int | None] = {}
        self.asked_for = 0  # The workers reserved for the claim that is in flight.
        self.ended = 0  # The runs whose endings are not yet stored.

    def lose(self, task: ClaimedTask) -> None:
        if run := self._runs.get((task.seq, task.claim)):
            run.interrupt("lost")

    def is_lost(self, task: ClaimedTask) -> bool:
        run = self._runs.get((task.seq, task.claim))
        return run is None or run.is_lost

    def free_worker(self, task: ClaimedTask) -> None:
        was_full = self.free([]) <= self.asked_for
        self.resting.add((task.seq, task.claim))
        if was_full:
            self._committer.wake()

    def note_long_stay(self, task: ClaimedTask, until: int | None) -> None:
        if (task.seq, task.claim) not in self.staying:
            self._committer.wake()
        self.staying[task.seq, task.claim] = until

    async def take_worker(self, task: ClaimedTask) -> None:
        self.staying.pop((task.seq, task.claim), None)
        turn = self._loop.create_future()
        self._resuming.append(((task.seq, task.claim), turn))
        self.resume([])
        if not turn.done():
            self._committer.wake()
        await turn

    def free(self, ending: list[ClaimId]) -> int:
        """How many workers are free once these claims have ended."""
        idle = self._runs.keys() & ending
        return (
            self._concurrency - len(self._runs) + len(idle | self.resting if self.resting else idle)
        )

    def free_now(self) -> int:
        """How many workers can start a task that is already claimed."""
        return 0 if self._resuming else self.free([]) + self.ended - self.asked_for

    def resume(self, ending: list[ClaimId]) -> None:
        if not self._resuming:
            return
        free = self.free(ending) - self.asked_for
        while self._resuming:
            claim, turn = self._resuming[0]
            if not turn.done():
                if claim in self.resting and free <= 0:
                    return
                free -= claim in self.resting
                self.resting.discard(claim)
                turn.set_result(None)
            self._resuming.popleft()
