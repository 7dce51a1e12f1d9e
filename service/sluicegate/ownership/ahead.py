"""Tasks that a node has claimed ahead of its free workers.

A commit that serves only the free workers is too small for short tasks: most of its cost is fixed.
So a node whose tasks are short also claims those that it will start during the next commit. They
wait here, in the order of their claims, and each starts when a worker is free.

The store reports no attempt for such a task until the node confirms its start, or sends its result.

Only a first attempt is claimed ahead, and never one with a limit, a rate, a group's limit,
`expires`, a process or `rerun=False`. A cancel before its start says `not_started`. A more urgent
task, or a new group's, takes its usual place, within 50 ms if another process submitted it. If a
handler blocks the event loop, the tasks are given back once it is free, and the node claims nothing
ahead for a while. After a crash the store records no attempt or crash for them, and never claims
them ahead again.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Container

from sluicegate.models import machine
from sluicegate.ownership.committer import Commit
from sluicegate.store.commands import Admit, ClaimedTask, ClaimId, Confirm, Steer

MOST_AHEAD = 500
LONGEST_WAIT = 0.05  # A task that has not started by then is given back.
HORIZON = LONGEST_WAIT / 3  # However slow its commits are, a node claims for no longer than this.
REST_FACTOR, LONGEST_REST = 20, 600.0  # See `_give_back_overdue`.


class Pace:
    """Works out from the last commit how many tasks the node will start during the next."""

    def __init__(self) -> None:
        self.tasks = 0
        self._short_runs = 0
        self._began = self._last_end = 0.0
        self._began_on_loop = 0.0  # By the clock of `Run.started_at`.

    def note_end(self, started_at: float) -> None:
        """Counts a run that has ended, if it was short: if it began after the last claim."""
        if started_at >= self._began_on_loop:
            self._short_runs += 1
            self._last_end = machine.current.monotonic()

    def note_claim(self, now_on_loop: float, *, has_free_workers: bool) -> None:
        now = machine.current.monotonic()
        if self._short_runs or not has_free_workers:  # Otherwise the last commit says nothing.
            horizon, busy = min(now - self._began, HORIZON), self._last_end - self._began
            growth = 2 if horizon >= 2 * busy else horizon / busy
            self.tasks = min(int(self._short_runs * growth), MOST_AHEAD)
        self._short_runs, self._began, self._began_on_loop = 0, now, now_on_loop


class TasksAhead:
    def __init__(self, on_given_back: Callable[[ClaimId], None]) -> None:
        self.pace = Pace()
        self.unconfirmed: set[ClaimId] = set()  # Started, but the store has not been told.
        self._on_given_back = on_given_back
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[ClaimedTask, float]] = deque()  # Tasks with their deadlines.
        self._timer: asyncio.TimerHandle | None = None
        self._rests_until = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def wanted(self) -> int:
        """How many tasks to claim next, so that at most two commits' worth are in memory."""
        if machine.current.monotonic() < self._rests_until:
            return 0
        return min(self.pace.tasks, 2 * self.pace.tasks - len(self._waiting))

    def claims(self) -> set[ClaimId]:
        return {(task.seq, task.claim) for task, _ in self._waiting}

    def add(self, tasks: list[ClaimedTask]) -> None:
        if self._waiting and tasks[0].rank < self._waiting[-1][0].rank:
            self.give_back()
        deadline = machine.current.monotonic() + LONGEST_WAIT
        self._waiting.extend([(task, deadline) for task in tasks])
        if self._timer is None:
            self._watch_deadline()

    def take(self, most: int) -> list[ClaimedTask]:
        """The tasks to start now."""
        if self._waiting and self._waiting[0][1] <= machine.current.monotonic():
            self._give_back_overdue()  # The loop was held up, and the timer has yet to fire.
        tasks = [self._waiting.popleft()[0] for _ in range(min(most, len(self._waiting)))]
        self.unconfirmed.update([(task.seq, task.claim) for task in tasks])
        return tasks

    def give_back(self, claims: Container[ClaimId] | None = None) -> None:
        """Gives back the waiting tasks that have these claims, or all of them."""
        waiting, self._waiting = self._waiting, deque()
        for task, deadline in waiting:
            if claims is None or (task.seq, task.claim) in claims:
                self._on_given_back((task.seq, task.claim))
            else:
                self._waiting.append((task, deadline))
        if claims is None:
            self.pace.tasks = 0

    def add_to(self, commit: Commit) -> None:
        if self.unconfirmed:
            started, self.unconfirmed = self.unconfirmed, set()
            commit.add(Confirm(sorted(started)))
            commit.failed.append(lambda _: self.unconfirmed.update(started))

    def are_overtaken_in(self, commit: Commit) -> bool:
        """Whether the commit may hold a waiting task back, or adds one that should start sooner."""
        if not self._waiting:
            return False
        new = [task for admit in commit.commands(Admit) for task in admit.tasks]
        if commit.commands(Steer) or any(-2 * t.priority < self._waiting[-1][0].rank for t in new):
            return True
        groups = {task.group for task, _ in self._waiting} if new else set()
        # A new group waits for one task of each other group, and no more.
        return len(groups) < len(self._waiting) and any(task.group not in groups for task in new)

    def _watch_deadline(self) -> None:
        self._timer = None
        if self._waiting:
            seconds = self._waiting[0][1] - machine.current.monotonic()
            if seconds > 0.001:  # No timer is finer than that.
                self._timer = self._loop.call_later(seconds, self._watch_deadline)
            else:
                self._give_back_overdue()

    def _give_back_overdue(self) -> None:
        """A blocked loop gives tasks back late, and a handler that blocked it is likely to again.

        So the node then claims nothing ahead for many times as long as it was late.
        """
        now = machine.current.monotonic()
        if (late := now - self._waiting[0][1]) > LONGEST_WAIT:
            self._rests_until = now + min(REST_FACTOR * late, LONGEST_REST)
        self.give_back()
