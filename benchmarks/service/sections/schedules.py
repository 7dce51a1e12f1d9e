"""What 10,000 stored schedules cost while idle, and how soon they are submitted when all are due.

Each has a group of its own. The node runs the tasks as it submits them, and the last one's
`accepted_at` ends the measurement.
"""

import asyncio
import time
from contextlib import ExitStack
from datetime import UTC, datetime

from sluicegate.models.tasks import TaskDraft
from sluicegate.schedules.schedule import Schedule
from sluicegate.store import create_store
from sluicegate.store.commands import Define

from ..checks import check, wait_until
from ..contenders import OURS
from ..results import Measure, Target
from .idle import SETTLING, cpu_seconds

SCHEDULES = 10_000
LEAP_DAY = "0 0 29 2 *"
WITH_ONE = Measure("Idle with one schedule", "% of a core")
WITH_MANY = Measure(f"Idle with {SCHEDULES:,} schedules", "% of a core")
SUBMITTED = Measure(f"Submitting {SCHEDULES:,} ticks that fall due together", "s")
NOISE = 1.2  # Two idle nodes that are alike differ by about this much.


def targets(size):
    return [
        target
        for ours in OURS
        for target in (
            Target(
                f"{WITH_MANY.title}, over one, {ours.engine}",
                (WITH_MANY, ours.name),
                over=[(WITH_ONE, ours.name)],
                at_most=NOISE,
            ),
            Target(f"{SUBMITTED.title}, {ours.engine}", (SUBMITTED, ours.name), at_most=5),
        )
    ]


def run(bench):
    for ours in bench.progress(bench.chosen(OURS)):
        with ExitStack() as stack:
            pids = {}
            for measure, count in ((WITH_ONE, 1), (WITH_MANY, SCHEDULES)):
                store = stack.enter_context(bench.store(ours.engine))
                tally = stack.enter_context(bench.tally())
                worker = stack.enter_context(ours.draining(store, tally))
                seeding = _set_all(store, count, LEAP_DAY)
                pids[measure] = [worker.pid, *store.backends()]
            time.sleep(SETTLING)
            for _ in range(bench.size.rounds):
                before = {measure: cpu_seconds(each) for measure, each in pids.items()}
                time.sleep(bench.size.seconds)
                for measure, each in pids.items():
                    used = cpu_seconds(each) - before[measure]
                    bench.results.add(measure, ours.name, 100 * used / bench.size.seconds)
            bench.results.add(SUBMITTED, ours.name, _submit_all(store, tally, seeding))


def _submit_all(store, tally, seeding):
    due = int(time.time() + 1.5 * seeding + 2)
    _set_all(store, SCHEDULES, f"{datetime.fromtimestamp(due, UTC):%S %M %H} * * *")
    check(time.time() < due, "the schedules fell due before all were set")
    check(min(tally.wait_for(range(SCHEDULES))) >= due, "a tick ran early")
    check(store.value("SELECT count(*) FROM tasks") == SCHEDULES, "a tick ran twice")
    return store.value("SELECT max(accepted_at) FROM tasks") / 1e6 - due


def _set_all(store, count, cron):
    """Returns the seconds until a node has worked out every next tick."""

    async def set_all():
        writer = create_store(store.address, "seeder", lambda: None)
        await writer.open()
        for first in range(0, count, 500):
            await writer.commit([Define(schedules[first : first + 500])])
        await writer.close()

    began = time.monotonic()
    schedules = [
        Schedule.checked(
            f"s{number}", TaskDraft("noop", f'"{number}"'), cron=cron, group=number
        ).to_set()
        for number in range(count)
    ]
    asyncio.run(set_all())
    planned = "SELECT count(next_at) FROM schedules"
    wait_until(
        lambda: time.sleep(0.1) or store.value(planned) == count, "no node saw the schedules"
    )
    return time.monotonic() - began
