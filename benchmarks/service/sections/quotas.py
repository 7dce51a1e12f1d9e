"""What a quota adds to a step, and what a long line of waiting steps costs."""

import asyncio
import os
import time

import uvloop

from sluicegate import Context, Service, TaskRequest, step

from ..checks import check
from ..results import Measure, Target
from ..stores import POSTGRES, SQLITE
from .idle import SETTLING, cpu_seconds

STEPS = 200
LIMIT = 20
GROUPS = 100
WIDE = 100  # Most of the line is of tasks with this many steps at once, which fill it sooner.

STEP = Measure("A step that does not wait", "ms", charted=False)
IDLE = Measure("Idle, while steps wait for a quota", "% of a core", charted=False)
SERVED = Measure(f"Waiting steps that pass a limit of {LIMIT}", "steps/s", charted=False)


def targets(size):
    for engine in (SQLITE, POSTGRES):
        yield Target(
            f"Idle with {size.stored:,} steps waiting, {engine}", (IDLE, engine), at_most=1
        )


def run(bench):
    for engine in bench.turns(bench.engines):
        with bench.store(engine) as store:
            uvloop.run(_run_steps(bench, store))
    for engine in bench.turns(bench.engines, rounds=1):
        with bench.store(engine) as store:
            uvloop.run(_wait_in_line(bench, store))


def _service(store, ran):
    service = Service(store.address, grace=0)
    service.quota("model", rate=(10**9, 60), limit=LIMIT)

    async def plain():
        ran.append(None)

    metered = step(plain, uses={"model": 100})

    @service.task
    async def work(ctx: Context, steps: int, has_quota: bool) -> None:
        for number in range(steps):
            await ctx.step(f"step-{number}", metered if has_quota else plain)

    @service.task
    async def wide(ctx: Context) -> None:
        await asyncio.gather(*(ctx.step(f"step-{number}", metered) for number in range(WIDE)))

    return service


async def _run_steps(bench, store):
    async with _service(store, []) as service:
        for has_quota, name in [(True, None), (False, "no quota"), (True, "a quota")]:
            began = time.perf_counter()
            given = {"steps": STEPS, "has_quota": has_quota}
            await service.result(await service.submit("work", given))
            if name:  # The first only warms up.
                milliseconds = 1000 * (time.perf_counter() - began) / STEPS
                bench.results.add(STEP, f"{store.engine}, {name}", milliseconds)


async def _wait_in_line(bench, store):
    size, ran, given = bench.size, [], {"steps": 1, "has_quota": True}
    wides = size.stored * 4 // 5 // WIDE
    singles = size.stored - wides * WIDE
    async with _service(store, ran) as service:
        await service.pause(quota="model")
        await service.submit_all(
            TaskRequest("work", given, group=number % GROUPS) for number in range(singles)
        )
        await service.submit_all(TaskRequest("wide", None, priority=-1) for _ in range(wides))
        await service.poll(until_idle=True)
        [quota] = await service.quotas()
        check((quota.waiting, ran) == (size.stored, []), f"not every step is waiting: {quota}")
        store.settle()
        await asyncio.sleep(SETTLING)

        pids = [os.getpid(), *store.backends()]
        for _ in range(size.rounds):
            before = cpu_seconds(pids)
            await asyncio.sleep(size.seconds)
            bench.results.add(IDLE, store.engine, 100 * (cpu_seconds(pids) - before) / size.seconds)

        await service.resume(quota="model")
        for _ in range(size.rounds):
            before, began = len(ran), time.perf_counter()
            await asyncio.sleep(size.seconds)
            bench.results.add(
                SERVED, store.engine, (len(ran) - before) / (time.perf_counter() - began)
            )
        check(len(ran) < singles, "the line ran out: raise --stored")
