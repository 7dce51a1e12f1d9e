"""The time of one durable commit of one small row: the floor under every latency here."""

import time
from statistics import median

from .ours import check_durability
from .results import Measure

COMMITS = 200
COMMIT = Measure("One commit", "ms", charted=False)


def run(bench):
    for engine in bench.engines:
        with bench.store(engine) as store:
            check_durability(store)
            store.execute("CREATE TABLE commits (number integer)")
            for _ in bench.progress(range(bench.size.rounds), f"({engine})"):
                seconds = [_time_one(store) for _ in range(COMMITS)]
                bench.results.add(COMMIT, engine, 1000 * median(seconds))


def _time_one(store):
    began = time.perf_counter()
    store.execute("INSERT INTO commits VALUES (1)")
    return time.perf_counter() - began
