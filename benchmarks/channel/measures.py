"""The measurements. Each takes a contender and returns one number."""

import asyncio
import itertools
import statistics
import tracemalloc
from time import perf_counter

SAMPLE_SECONDS = 0.04  # short and many, so that neighbouring samples see the same machine
BATCH = 256


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def rate(move):
    """Elements a second, from the first run of `move(count)` that lasts long enough to time."""
    count = 1024
    while True:
        started = perf_counter()
        total = await move(count)
        elapsed = perf_counter() - started
        if total != count * (count - 1) // 2:
            raise AssertionError("what was received is not what was sent")
        if elapsed >= SAMPLE_SECONDS:
            return count / elapsed
        count *= max(2, int(1.2 * SAMPLE_SECONDS / elapsed))


async def throughput(contender, capacity, pairs=1):
    async def move(count):
        send, receive, *_ = contender.open(capacity)

        async def producer(first):
            for element in range(first, count, pairs):
                await send(element)

        async def consumer():
            total = 0
            for _ in range(count // pairs):
                total += await receive()
            return total

        producers = [producer(first) for first in range(pairs)]
        consumers = [consumer() for _ in range(pairs)]
        return sum((await asyncio.gather(*producers, *consumers))[pairs:])

    return await rate(move)


async def batch_throughput(contender, capacity):
    """`send_many` and `receive_many`. A peer has neither, so it moves one element a call."""
    if not hasattr(contender.create(capacity), "send_many"):
        return await throughput(contender, capacity)

    async def move(count):
        channel = contender.create(capacity)

        async def producer():
            for first in range(0, count, BATCH):
                await channel.send_many(range(first, first + BATCH))

        async def consumer():
            total = received = 0
            while received < count:
                batch = await channel.receive_many(BATCH)
                received += len(batch)
                total += sum(batch)
            return total

        return (await asyncio.gather(producer(), consumer()))[1]

    return await rate(move)


async def round_trip(contender, percentile, trips=1000):
    """Microseconds for a request and its reply, over two channels of capacity 1."""
    requests, replies = contender.open(1), contender.open(1)

    async def echo():
        for _ in range(trips):
            await replies.send(await requests.receive())

    server = asyncio.create_task(echo())
    times = []
    for trip in range(trips):
        started = perf_counter()
        await requests.send(trip)
        await replies.receive()
        times.append(perf_counter() - started)
    await server
    return statistics.quantiles(times, n=100)[percentile - 1] * 1e6


async def overtaking(contender, producers=8, each=500):
    """The percentage of sends that were received before one that began earlier."""
    send, receive, *_ = contender.open(4)
    tickets = itertools.count()

    async def producer():
        for _ in range(each):
            await send(next(tickets))

    async def consumer():
        return [await receive() for _ in range(producers * each)]

    *_, order = await asyncio.gather(*(producer() for _ in range(producers)), consumer())
    order.reverse()
    earliest_to_come = itertools.accumulate(order, min)
    overtook = sum(a > b for a, b in zip(order, earliest_to_come, strict=True))
    return 100 * overtook / len(order)


async def loss(contender, trials=1000):
    """The percentage of elements lost when a waiting receiver is cancelled in the tick of a send.

    Half of the trials send first, and half cancel first.
    """
    lost = 0
    for trial in range(trials):
        ends = contender.open(1)
        receiver = asyncio.create_task(ends.receive())
        await settle()
        if trial % 2:
            ends.send_nowait("element")
            receiver.cancel()
        else:
            receiver.cancel()
            ends.send_nowait("element")
        await asyncio.wait([receiver])
        lost += receiver.cancelled() and ends.size() == 0
    return 100 * lost / trials


async def cancel_newest_first(tasks):
    for task in reversed(tasks):
        task.cancel()
    await asyncio.wait(tasks)


async def cancelling(contender, waiters):
    """Milliseconds to cancel that many waiting receivers, newest first."""
    receive = contender.open(1).receive
    tasks = [asyncio.create_task(receive()) for _ in range(waiters)]
    await settle()
    started = perf_counter()
    await cancel_newest_first(tasks)
    return (perf_counter() - started) * 1e3


async def bytes_each(create, count=1000):
    tracemalloc.start()
    kept = [create() for _ in range(count)]
    await settle()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / count, kept


async def channel_memory(contender):
    size, _ = await bytes_each(lambda: contender.create(64))
    return size


async def waiter_memory(contender):
    """Bytes for a waiting receiver, its task included."""
    receive = contender.open(1).receive
    size, tasks = await bytes_each(lambda: asyncio.create_task(receive()))
    await cancel_newest_first(tasks)
    return size
