"""Sluicegate's side: `WORK ADDRESS COUNT`. It has default settings, and `serve`'s interpreter."""

import asyncio
import gc
import json
import statistics
import sys
import time

import psutil
import uvloop

from sluicegate import Context, Service, TaskRequest

from ..checks import check

service = Service(capacity=10**6)


@service.task
async def double(number: int) -> int:
    return 2 * number


@service.task
async def takes_steps(ctx: Context, count: int) -> int:
    return sum([await ctx.step(str(number), double, number) for number in range(count)])


@service.task
async def wakes(ctx: Context, count: int) -> None:
    await takes_steps(ctx, count)
    while await ctx.receive("again", bool):
        pass


@service.task
async def maps(ctx: Context, count: int) -> int:
    return sum(await ctx.map("all", double, range(count)))


@service.task
async def waits_in_turn(ctx: Context, count: int) -> int:
    return sum([await (await ctx.spawn(str(n), double, n)).result() for n in range(count)])


@service.task
async def waits_for_a_signal(ctx: Context) -> None:
    await ctx.receive("never")


@service.task
async def queues_children(ctx: Context, count: int) -> None:
    await ctx.map("all", double, range(count), delay=86_400)


async def rate(handler, count, tasks=1):
    began = time.perf_counter()
    submissions = await service.submit_many([TaskRequest(handler, count)] * tasks)
    results = await asyncio.gather(*map(service.result, submissions))
    check(results == [count * (count - 1)] * tasks, "a result is wrong")
    return {"rate": count * tasks / (time.perf_counter() - began)}


async def replay(count):
    """Each signal finds the task parked, so that it goes through all of its steps again."""
    task, times = (await service.submit(wakes, count)).task.id, []
    for _ in range(9):
        await service.poll(until_idle=True)
        began = time.perf_counter()
        await service.signal(task, "again", True)
        await service.poll(until_idle=True)
        times.append(time.perf_counter() - began)
    return {"rate": count / statistics.median(times)}


async def sleepers(count):
    """Memory is compared with that after the first thousand, which have warmed everything up."""
    process, sizes = psutil.Process(), []
    for _ in range(count // 1000):
        await service.submit_many([TaskRequest(waits_for_a_signal)] * 1000)
        await service.poll(until_idle=True)
        sizes.append(process.memory_info().rss / 1e6)
    check(not (await service.list(state="Queued")).tasks, "some tasks have not started")
    used = time.process_time()
    await asyncio.sleep(5)
    return {"megabytes": sizes[-1] - sizes[0], "idle": 100 * (time.process_time() - used) / 5}


async def cancel(count):
    root = (await service.submit(queues_children, count)).task.id
    await service.poll(until_idle=True)
    began, slowest = time.perf_counter(), 0
    cancelling = asyncio.create_task(service.cancel(root))
    while not cancelling.done():
        asked = time.perf_counter()
        await service.submit(double, 1)
        slowest = max(slowest, time.perf_counter() - asked)
    check(cancelling.result().state == "Cancelled", "the tree was not cancelled")
    return {"seconds": time.perf_counter() - began, "slowest_submit": slowest}


WORK = {
    "steps": lambda count: rate(takes_steps, count),
    "steps_at_once": lambda count: rate(takes_steps, count // 100, 100),
    "map": lambda count: rate(maps, count),
    "waits": lambda count: rate(waits_in_turn, count),
    "replay": replay,
    "sleepers": sleepers,
    "cancel": cancel,
}


async def main(work, address, count):
    service.configure(store=address, **({"linger": 0} if work == "replay" else {}))
    async with service:
        await rate(maps, 10)  # PostgreSQL plans each statement when it first runs.
        print(json.dumps(await WORK[work](int(count))))


if __name__ == "__main__":
    gc.set_threshold(20_000)
    sys.setswitchinterval(0.0002)
    uvloop.run(main(*sys.argv[1:]))
