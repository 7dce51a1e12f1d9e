"""The service's peak resident memory as it works on a long queue and reports on it."""

import time

from ..bench import resident_megabytes
from ..checks import check
from ..clients import Client
from ..contenders import OURS
from ..results import Measure, Target
from ..seeding import seed
from .scale import Case, cases

PAUSE = 0.1  # keeps every worker busy, and the queue nearly as long as it was
MEMORY = Measure("Memory, by tasks queued", "MB")


def targets(size):
    for ours in OURS:
        title = f"Memory, {ours.engine}, {10 * size.stored:,} queued"
        small, large = ((MEMORY, Case(ours, n * size.stored).name) for n in (1, 10))
        yield Target(f"{title} over {size.stored:,}", large, over=[small], at_most=1.2, aim=1.02)
        yield Target(title, large, at_most=150)


def run(bench):
    for case in bench.turns(cases(bench), rounds=1):  # slow to seed, and the same every time
        with bench.store(case.ours.engine) as store, bench.tally() as tally:
            seed(store, case.stored)
            bench.results.add(MEMORY, case.name, _peak(case, store, tally, bench.size.seconds))


def _peak(case, store, tally, seconds):
    samples = []
    with (
        case.ours.serving(store, tally, runs=True, pause=PAUSE) as (url, [server]),
        Client(url) as client,
    ):
        tally.wait_for([0])
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for path in ("/overview", "/metrics", "/tasks"):
                client.ask("GET", path)
            samples.append(resident_megabytes(server, tally))
            time.sleep(0.1)
    queued = store.value("SELECT count(*) FROM live WHERE state = 'Queued'")
    check(case.stored / 2 < queued < case.stored, f"{queued:,} of {case.stored:,} are queued")
    return max(samples)
