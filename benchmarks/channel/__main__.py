"""Measure kchannel beside its peers, and write a table, JSON and a chart.

The results go to `benchmarks/results/`. The libraries take turns in one process. Rates and round
trips are medians of 21 rounds, and cancellation times of 3.

Overtaking is counted with 8 producers that never pause, at capacity 4, where one starved sender is
overtaken by every later send. Loss is counted over 1,000 trials that send to a waiting receiver and
cancel it in the same tick, half in each order. Waiters are cancelled newest first.

The gain at small capacities comes from handing elements over directly: at capacity 1, two task
switches move three elements, where a queue moves one. Most of the remaining time goes to those
switches, and to creating a coroutine for each call.
"""

import argparse
import asyncio
import gc
import json
import os
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from . import measures, report
from .contenders import CONTENDERS


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable
    target: float | None = None  # the least ratio to the fastest peer that we hold ourselves to
    max_rounds: int | None = None  # for rows that are slow, or the same every time
    needs_rendezvous: bool = False


def throughput(capacity, pairs, target):
    return Row(
        f"capacity {capacity:,}, {pairs} × {pairs}",
        report.RATE,
        partial(measures.throughput, capacity=capacity, pairs=pairs),
        target,
        needs_rendezvous=capacity == 0,
    )


ROWS = [
    throughput(0, 1, target=4),
    throughput(1, 1, target=2.5),
    throughput(64, 1, target=2),
    throughput(1024, 1, target=2),
    throughput(64, 16, target=1.5),
    Row(
        "capacity 1,024, batches",
        report.RATE,
        partial(measures.batch_throughput, capacity=1024),
        target=10,
    ),
    Row("round trip, median", "µs", partial(measures.round_trip, percentile=50)),
    Row("round trip, 99th percentile", "µs", partial(measures.round_trip, percentile=99)),
    Row("sends that overtake", "%", measures.overtaking, max_rounds=1),
    Row("lost under cancellation", "%", measures.loss, max_rounds=1),
    Row("cancel 2,000 waiters", "ms", partial(measures.cancelling, waiters=2000), max_rounds=3),
    Row("cancel 20,000 waiters", "ms", partial(measures.cancelling, waiters=20000), max_rounds=3),
    Row("memory per channel", "bytes", measures.channel_memory, max_rounds=1),
    Row("memory per waiter", "bytes", measures.waiter_memory, max_rounds=1),
]


def schedule(rows, rounds):
    """Contenders take turns, and the first turn rotates, so drift falls on all of them alike."""
    names = list(CONTENDERS)
    for number in range(rounds):
        first = number % len(names)
        for row in rows:
            if number < (row.max_rounds or rounds):
                for name in names[first:] + names[:first]:
                    if CONTENDERS[name].has_rendezvous or not row.needs_rendezvous:
                        yield row, name


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.channel", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--uvloop", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    options = parser.parse_args()
    rows = [row for row in ROWS if options.only in row.name]
    if not rows or options.rounds < 1:
        parser.error("nothing to run: check --only and --rounds")
    if options.uvloop:
        from uvloop import run
    else:
        run = asyncio.run

    load = os.getloadavg()[0]
    results = {row.name: {"unit": row.unit, "target": row.target, "samples": {}} for row in rows}
    progress = tqdm(list(schedule(rows, options.rounds)), unit="sample")
    for row, name in progress:
        progress.set_postfix_str(f"{row.name}: {name}", refresh=False)
        gc.collect()
        sample = run(row.measure(CONTENDERS[name]))
        results[row.name]["samples"].setdefault(name, []).append(sample)

    setting = {
        "python": platform.python_version(),
        "loop": "uvloop" if options.uvloop else "asyncio",
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "load_before": round(load, 2),
        "rounds": options.rounds,
        **{name: version(name) for name in ("anyio", "aiochannel", "janus", "culsans")},
    }
    table = report.table(results, setting)
    options.output.mkdir(parents=True, exist_ok=True)
    stem = options.output / f"channel-{setting['loop']}"
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps({"setting": setting, "rows": results}))
    report.chart(results, stem.with_suffix(".png"))
    print(f"\n{table}\nWritten to {stem}.*")


if __name__ == "__main__":
    main()
