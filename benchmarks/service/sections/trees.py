"""Steps, children, waits and cancels, beside DBOS with whichever pool size suits it better."""

import json
import subprocess
import sys

from tests.support.servers import ROOT

from ..results import RATE, Measure, Target
from ..stores import POSTGRES, SQLITE

POOLS = {SQLITE: (1, 4), POSTGRES: (4, 20)}
# Each has its measure, our count, DBOS's count and the least ratio.
COMPARED = {
    "steps": (Measure("One task's steps in a row", RATE), 3000, 600, 2.5),
    "steps_at_once": (Measure("Steps of 100 tasks at once", RATE), 20_000, 1000, 20),
    "map": (Measure("Children of one map", RATE), 20_000, 300, 20),
}
GROWTH = {"steps": 900, "map": 5000, "waits": 300, "replay": 900}
REPLAY = Measure("A wake that replays 1,000 steps", "ms")
TENFOLD = Measure("Time for ten times as many", "×")
SLEEPERS = {
    "megabytes": Measure("Memory added by tasks that wait for a signal", "MB"),
    "idle": Measure("CPU while they wait", "%"),
}
CANCEL = {
    "seconds": Measure("Cancelling 10,000 queued children", "s"),
    "slowest_submit": Measure("The slowest submit meanwhile", "s"),
}


def targets(size):
    for engine, pools in POOLS.items():
        ours = f"Sluicegate, {engine}"
        for measure, *_, least in COMPARED.values():
            peers = [(measure, _dbos(engine, pool)) for pool in pools]
            yield Target(f"{measure.title}, {engine}, over DBOS", (measure, ours), peers, least)
        for measure, most in [(SLEEPERS["megabytes"], 10), (CANCEL["seconds"], 2)]:
            yield Target(f"{measure.title}, {engine}", (measure, ours), at_most=most)


def run(bench):
    for engine in bench.turns(bench.engines):
        for work, (measure, ours, theirs, _) in COMPARED.items():
            rate = _figures(bench, engine, "ours", work, ours)["rate"]
            bench.results.add(measure, f"Sluicegate, {engine}", rate)
            for pool in POOLS[engine] if bench.with_peers else ():
                rate = _figures(bench, engine, "dbos", work, theirs, pool)["rate"]
                bench.results.add(measure, _dbos(engine, pool), rate)
    for engine in bench.turns(bench.engines, rounds=1):
        name = f"Sluicegate, {engine}"
        replayed = _figures(bench, engine, "ours", "replay", 1000)["rate"]
        bench.results.add(REPLAY, name, 10**6 / replayed)
        for work, count in GROWTH.items():
            few, many = (_figures(bench, engine, "ours", work, n * count)["rate"] for n in (1, 10))
            bench.results.add(TENFOLD, f"{name}, {work}", 10 * few / many)
        for work, count, measures in [
            ("sleepers", bench.size.stored, SLEEPERS),
            ("cancel", 10_000, CANCEL),
        ]:
            for figure, value in _figures(bench, engine, "ours", work, count).items():
                bench.results.add(measures[figure], name, value)


def _dbos(engine, pool):
    return f"DBOS, {engine}, pool of {pool}"


def _figures(bench, engine, module, work, *numbers):
    module = f"{__package__.rpartition('.')[0]}.trees.{module}"
    with bench.store(engine) as store:
        command = [sys.executable, "-m", module, work, store.address, *map(str, numbers)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300).splitlines()[-1])
