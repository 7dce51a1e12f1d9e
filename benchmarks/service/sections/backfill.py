"""`submit_all` from a generator, while a worker drains it and another caller submits."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from sluicegate import QueueFull, TaskRequest

from ..checks import check
from ..contenders import OURS
from ..handlers import service
from ..results import RATE, Measure, Target

SUBMITS = Measure("submit_all, with a worker draining", RATE)
GROWTH = Measure("Memory of submit_all at its peak, over its first tenth", "times", charted=False)
REFUSALS = Measure("Other submits refused during submit_all", "submits", charted=False)
OTHERS_INTERVAL = 0.02


def targets(size):
    for ours in OURS:
        title = f"submit_all of {10 * size.stored:,}, {ours.engine}"
        yield Target(f"{title}, growth of memory", (GROWTH, ours.name), at_most=1.2, aim=1.02)
        yield Target(f"{title}, others refused", (REFUSALS, ours.name), at_most=0)


def run(bench):
    count = 10 * bench.size.stored
    for ours in bench.turns(bench.chosen(OURS), rounds=1):  # Once is slow enough.
        with (
            bench.store(ours.engine) as store,
            bench.tally() as tally,
            ours.draining(store, tally),
            # The harness's own memory would hide the submitter's.
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            new, others, *figures = process.submit(_measure, store.address, count).result()
            stored = store.value("SELECT count(*) FROM tasks")
        check(new == count == stored - others, f"{new:,} of {count:,} were new; {stored:,} stored")
        for measure, figure in zip((SUBMITS, GROWTH, REFUSALS), figures, strict=True):
            bench.results.add(measure, ours.name, figure)


def _measure(address, count):
    service.configure(store=address)
    return asyncio.run(_backfill(count))


async def _backfill(count):
    memory, me, others, refused = [], psutil.Process(), 0, 0

    def sample(_):
        memory.append(me.memory_info().rss)

    async with service.connect():
        requests, began = (TaskRequest("noop", "0") for _ in range(count)), time.monotonic()
        submitting = asyncio.create_task(service.submit_all(requests, progress=sample))
        while not (await asyncio.wait([submitting], timeout=OTHERS_INTERVAL))[0]:
            try:
                others += (await service.submit("noop", "0")).accepted
            except QueueFull:
                refused += 1
        rate = count / (time.monotonic() - began)
    growth = max(memory) / max(memory[: len(memory) // 10 + 1])
    return submitting.result(), others, rate, growth, refused
