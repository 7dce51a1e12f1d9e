"""How long after its `run_at` a task starts on an idle service."""

import random
import time
from datetime import UTC, datetime

from ..checks import check, wait_until
from ..clients import Client
from ..contenders import OURS
from ..results import Target, latency_measures

TASKS_PER_SECOND = 15  # of a sample's nominal length
LATENESS = latency_measures("Due to start")


def targets(size):
    return [
        Target(f"{LATENESS[1].title}, {ours.engine}", (LATENESS[1], ours.name), at_most=50)
        for ours in OURS
    ]


def run(bench):
    for ours in bench.turns(bench.chosen(OURS)):
        with bench.store(ours.engine) as store, bench.tally() as tally:
            seconds = _lateness(ours, store, tally, TASKS_PER_SECOND * bench.size.seconds)
        bench.results.add_latencies(LATENESS, ours.name, seconds)


def _lateness(ours, store, tally, count):
    delays = random.Random(0)
    seconds = []
    with ours.serving(store, tally, runs=True) as (url, _), Client(url) as client:
        for number in range(count):
            due = time.time() + delays.uniform(0.02, 0.05)
            client.submit(number, run_at=datetime.fromtimestamp(due, UTC).isoformat())
            (started,) = tally.wait_for([number])
            seconds.append(started - due)
        wait_until(lambda: ours.has_finished(store, count), "the end of a task was not stored")
    check(min(seconds) >= 0, "a task started early")
    return seconds
