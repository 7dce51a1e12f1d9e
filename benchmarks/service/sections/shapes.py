"""The CPU time of a task in a drain of many kinds, or of one key, beside a plain one."""

from typing import NamedTuple

import psutil

from ..contenders import OURS
from ..handlers import KINDS
from ..ours import Ours
from ..results import Measure, Target
from ..seeding import seed
from .drain import drain_rate

CPU = Measure("CPU time of a task, node and database together", "µs")
SHAPES = {
    "one kind": (30_000, {}),
    f"{KINDS} kinds": (30_000, {"kinds": KINDS}),
    "one key": (2000, {"key": "only"}),
}


class Case(NamedTuple):
    ours: Ours
    shape: str

    @property
    def name(self):
        return f"{self.ours.name}, {self.shape}"


def targets(size):
    return [
        Target(
            f"CPU, {ours.engine}, {KINDS} kinds over one",
            (CPU, Case(ours, f"{KINDS} kinds").name),
            over=[(CPU, Case(ours, "one kind").name)],
            at_most=2,
        )
        for ours in OURS
    ]


def run(bench):
    for case in bench.turns([Case(ours, shape) for ours in bench.chosen(OURS) for shape in SHAPES]):
        count, options = SHAPES[case.shape]
        with bench.store(case.ours.engine) as store, bench.tally() as tally:
            seed(store, count, **options)
            with case.ours.draining(store, tally, kinds="kinds" in options) as worker:
                processes = [psutil.Process(pid) for pid in (worker.pid, *store.backends())]
                before, first = _cpu_seconds(processes), _started(tally, count)
                drain_rate(case.ours, store, tally, range(count))
                spent = _cpu_seconds(processes) - before
            bench.results.add(CPU, case.name, 1e6 * spent / (count - first))


def _cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running())


def _started(tally, count):
    return count - tally.starts[:count].tolist().count(0)
