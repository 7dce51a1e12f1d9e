"""What the rollups cost a drain: the time to roll its endings up, as a share of its own time.

Two drains differ by more than this, so the rollups are done again afterwards, and timed alone.
"""

import asyncio
import time

from sluicegate.ownership.upkeep import ENDINGS_PER_ROLLUP
from sluicegate.store.commands import RollUp

from ..checks import check
from ..contenders import OURS
from ..results import Measure, Target
from ..seeding import open_store
from .drain import drain_rate

SHARE = Measure("Rollups, as a share of a drain", "%")


def targets(size):
    return [
        Target(f"Rollups, {ours.engine}, as a share of a drain", (SHARE, ours.name), at_most=3)
        for ours in OURS
    ]


def run(bench):
    for ours in bench.turns(bench.chosen(OURS)):
        count = ours.backlog_per_second * bench.size.seconds
        with bench.store(ours.engine) as store, bench.tally() as tally:
            with ours.draining(store, tally, count):
                drained_in = count / drain_rate(ours, store, tally, range(count))
            store.execute("DELETE FROM rollups")
            store.execute("UPDATE store SET rolled_up_to = 0")
            rolled_up_in = asyncio.run(_roll_up(store.address))
            counted = store.value("SELECT sum(succeeded) FROM rollups WHERE kind = 'noop'")
            check(counted == count, f"the rollups counted {counted} tasks of {count}")
        bench.results.add(SHARE, ours.name, 100 * rolled_up_in / drained_in)


async def _roll_up(address):
    """A node's rollup joins a commit that it makes anyway, so this overstates the cost."""
    node = await open_store(address)
    await node.commit([])
    began = time.perf_counter()
    while (await node.commit([RollUp(ENDINGS_PER_ROLLUP)])).results[0]:
        pass
    seconds = time.perf_counter() - began
    await node.close()
    return seconds
