"""Accepts and drain on a store that keeps many ended tasks, against one with a tenth of them."""

from contextlib import ExitStack
from typing import NamedTuple

from ..contenders import OURS
from ..ours import Ours
from ..results import RATE, Measure, Target
from ..seeding import seed
from .accept import accept_rate
from .drain import drain_rate

ACCEPTS = Measure("Accepts, by tasks stored", RATE)
DRAIN = Measure("Drain, by tasks stored", RATE)


class Case(NamedTuple):
    ours: Ours
    stored: int

    @property
    def name(self):
        return f"{self.ours.name}, {self.stored:,}"


def targets(size):
    return [
        Target(
            f"{title}, {ours.engine}, {10 * size.stored:,} stored over {size.stored:,}",
            (measure, Case(ours, 10 * size.stored).name),
            over=[(measure, Case(ours, size.stored).name)],
            at_least=0.8,
            aim=0.95,
        )
        for ours in OURS
        for title, measure in (("Accepts", ACCEPTS), ("Drain", DRAIN))
    ]


def cases(bench):
    return [Case(ours, n * bench.size.stored) for ours in bench.chosen(OURS) for n in (1, 10)]


def run(bench):
    with ExitStack() as stack:
        stores = {case: stack.enter_context(bench.store(case.ours.engine)) for case in cases(bench)}
        for case in bench.progress(list(stores), "(seeding)"):
            seed(stores[case], case.stored, kind="earlier", ended=True)
        for case in bench.turns(list(stores)):
            _accept_then_drain(bench, case, stores[case])


def _accept_then_drain(bench, case, store):
    ours = case.ours
    with bench.tally() as tally:
        bench.results.add(ACCEPTS, case.name, accept_rate(ours, store, tally, bench.size.seconds))
        numbers = ours.queued(store)
        with ours.draining(store, tally):
            bench.results.add(DRAIN, case.name, drain_rate(ours, store, tally, numbers))
    for table in ("endings", "tasks", "lanes"):
        store.execute(f"DELETE FROM {table} WHERE kind = 'noop'")
    store.settle()
