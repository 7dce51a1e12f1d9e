"""One seed's run: some seconds of faults, and then a calm in which everything has to end."""

import traceback
from collections import Counter
from itertools import count
from random import Random
from typing import NamedTuple

from . import seams
from .callers import Callers
from .checker import Checker
from .faults import Faults
from .history import History
from .loop import SECOND, Timeline
from .process import Process, declare_service
from .setup import some_setup

START = 1_893_456_000 * SECOND  # It is the first moment of 2030.
PATIENCE = 60  # After the faults, each thing that has to happen gets so many seconds.


class Violation(AssertionError):
    pass


class Outcome(NamedTuple):
    """It refers to nothing of its world, so that all of that can be collected at once."""

    seed: int
    violation: str | None
    events: list
    faults: Counter
    reached: Counter
    commits: int


def simulate(seed, database, is_gentle=False):
    with seams.collecting_afterwards():
        return World(seed, database, is_gentle).run()


class World:
    def __init__(self, seed, database, is_gentle):
        self.seed, self.database = seed, database
        self.random = Random(seed)
        self.setup = some_setup(self.random, is_gentle, has_quota=seed % 4 == 0)
        self.timeline = Timeline(self.random)
        self.history = History(self.timeline)
        self.clock_offset = START + self.random.randrange(60 * SECOND)
        self.new_number = count(1).__next__
        self.faults_made, self.reached = Counter(), Counter()
        self.services = {role: declare_service(self.setup, role) for role in self.setup.roles}
        self.processes = {}  # These are alive.
        self._everyone = []  # Keeping the dead keeps their `finally` blocks from running.
        self._restarts = True
        self._failure = None
        self.checker = Checker(self)
        self.faults = Faults(self)
        self._callers = Callers(self)

    def run(self):
        violation = None
        with self.database.lent_to(self), seams.installed(self):
            try:
                self._run()
            except Violation as error:
                violation = str(error)
            except Exception as error:
                violation = _described(error)
            for process in self._everyone:
                process.loop.is_dead = True
        counts = +self.faults_made, +self.reached, self.checker.commits
        return Outcome(self.seed, violation, self.history.events[:], *counts)

    def wall_clock(self):
        return self.timeline.now + self.clock_offset

    def seems_alive(self, node):
        return node in self.processes or not self.setup.deaths_are_seen

    def committed(self, process, commands, receipt):
        self.checker.commit(process.name, commands, receipt)
        self.raise_failure()
        for other in self.processes.values():
            if other is not process and other.on_hint and not other.is_hinted:
                other.is_hinted = True
                self.timeline.after(0, 0.08, other.hint)

    def remove(self, process, how):
        self.history.add(process.name, how)
        process.loop.is_dead = True
        del self.processes[process.name]
        self.checker.forget(process)
        self.timeline.after(0, 0.05, self._start, process.role)

    def fail(self, promise, error=None):
        """Raising here would only fail a task, so the world stops after this turn."""
        self._failure = self._failure or promise + (f"\n{_described(error)}" if error else "")

    def raise_failure(self):
        if self._failure:
            raise Violation(self._failure)

    def _run(self):
        checker = self.checker
        self.history.add("world", f"begins with {self.setup}")
        for role in self.setup.roles:
            self._start(role)
        for _ in range(self.setup.seconds):
            self.timeline.run_until(self.timeline.now + SECOND)
            checker.compare_tasks()

        self.history.add("world", "has no more faults")
        self.faults.are_on = False
        self._until("everything ends once the faults stop", self._unfinished)
        checker.compare_tasks()

        self.history.add("world", "moves its clock past the retention")
        self.clock_offset += self.setup.settings["retention"] * SECOND
        for process in list(self.processes.values()):  # A node that saw the jump distrusts it.
            process.stop()
        self._until("every ended task is pruned", self._unpruned)

        self._restarts = False
        for process in self.processes.values():
            process.stop()
        self._until("every node stops when it is asked to", lambda: [*self.processes])
        checker.check_at_the_end()
        self.raise_failure()

    def _start(self, role):
        """In the calm, one node is enough to end everything."""
        if self._restarts and (self.faults.are_on or role is self.setup.roles[0]):
            process = Process(self, name := f"n{len(self._everyone) + 1}", role)
            self.processes[name] = process
            self._everyone.append(process)
            self.history.add(name, f"starts in place {self.setup.roles.index(role) + 1}")

    def _unfinished(self):
        self._callers.let_everything_end()
        model, processes = self.checker.model, self.processes.values()
        ticking = [name for name, each in model.schedules.items() if not each.is_paused]
        return [
            *(task.new.id for task in model.where(ended_at=None)),
            *(f"the schedule {name}" for name in ticking),
            *(f"a call on {each.name}" for each in processes if each.calls),
            # A stalled commit can still add a task, after its caller was told that it might.
            *(f"the stall of {each.name}" for each in processes if self._is_stalled(each)),
            *(f"the start of {each.name}" for each in processes if not each.has_started),
            *(f"a handler on {run.process.name}" for run in self.checker.runs),
        ]

    def _unpruned(self):
        self._callers.delete_kept_trees()
        return [*self.checker.model.tasks, *self.checker.model.aliases]

    def _is_stalled(self, process):
        return process.writer and process.writer.stalled_until > self.timeline.now

    def _until(self, promise, find_left):
        deadline = self.timeline.now + PATIENCE * SECOND
        while left := find_left():
            if self.timeline.now > deadline:
                raise Violation(f"{promise}: {', '.join(left)}")
            self.timeline.run_until(self.timeline.now + SECOND // 10)


def _described(error):
    if isinstance(error, AssertionError) and not error.__cause__:
        return str(error)
    return "".join(traceback.format_exception(error))
