"""What groups cost a drain, and how many tasks start before that of a group that has just come."""

import asyncio
from typing import NamedTuple

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft
from sluicegate.store.commands import Admit, Claim, NodeKind, Renew

from ..contenders import OURS
from ..ours import Ours
from ..results import RATE, Measure, Target
from ..seeding import DAY, open_store, seed
from .drain import drain_rate

DRAIN = Measure("Drain, by groups", RATE)
AHEAD = Measure("Tasks that start before a new group's", "tasks")
SLOTS = 50
FEW, MANY = 10, 10_000


class Case(NamedTuple):
    ours: Ours
    groups: int

    @property
    def name(self):
        return f"{self.ours.name}, {f'{self.groups:,}' if self.groups else 'no'} groups"


def targets(size):
    return [
        Target(
            f"Drain, {ours.engine}, {groups:,} groups over none",
            (DRAIN, Case(ours, groups).name),
            over=[(DRAIN, Case(ours, 0).name)],
            at_least=0.75,
            aim=0.9,
        )
        for ours in OURS
        for groups in (FEW, MANY)
    ]


def run(bench):
    count = bench.size.stored
    cases = [Case(ours, groups) for ours in bench.chosen(OURS) for groups in (0, FEW, MANY)]
    for case in bench.turns(cases):
        with bench.store(case.ours.engine) as store, bench.tally() as tally:
            seed(store, count, groups=case.groups)
            with case.ours.draining(store, tally):
                rate = drain_rate(case.ours, store, tally, range(count))
        bench.results.add(DRAIN, case.name, rate)

    for case in bench.progress([case for case in cases if case.groups], "(a new group)"):
        with bench.store(case.ours.engine) as store:
            seed(store, count, groups=case.groups)
            bench.results.add(AHEAD, case.name, asyncio.run(_ahead_of_a_newcomer(store.address)))


async def _ahead_of_a_newcomer(address):
    node = await open_store(address)
    await node.commit([Renew("benchmark", SLOTS, DAY, [NodeKind("noop")]), Claim(SLOTS)])
    await node.commit([Admit([NewTask("new", TaskDraft("noop", '"0"'), group="new")], 10**9)])
    started = []
    while "new" not in started:
        started += [task.id for task in (await node.commit([Claim(SLOTS)])).results[0].tasks]
    await node.close()
    return started.index("new")
