"""A cancel that finds a handler in an `except` block, in a coroutine, a thread or a process."""

import asyncio
import socket
import time
from contextlib import closing

import pytest

from sluicegate import Context, Service
from tests.support.gates import Gate, Switchboard
from tests.support.trees import waiting

DAY = 86_400


def roll_back(ctx, line):
    """Lasts until the cancel has come, and then for long enough that it would strike."""
    line.sendall(b"0 0\n")
    while not ctx.cancelled:
        time.sleep(0.001)
    ctx.raise_if_cancelled()
    line.sendall(b"rolled back\n")


async def roll_back_async(ctx, line):
    line.sendall(b"0 0\n")
    while not ctx.cancelled:
        await next_iteration()
    await next_iteration()
    line.sendall(b"rolled back\n")


async def next_iteration():
    asyncio.get_running_loop().call_later(0.001, (event := asyncio.Event()).set)
    await event.wait()


async def coroutine(ctx: Context, port: int, block: str):
    with closing(socket.create_connection(("127.0.0.1", port))) as line:
        try:
            raise OSError
        except OSError:
            if block == "raises":
                await roll_back_async(ctx, line)
                raise
            if block == "goes on":
                await roll_back_async(ctx, line)
            line.sendall(b"0 0\n")
            await asyncio.sleep(DAY)


def plain(ctx: Context, port: int, block: str):
    with socket.create_connection(("127.0.0.1", port)) as line:
        try:
            raise OSError
        except OSError:
            if block == "raises":
                roll_back(ctx, line)
                raise
            if block == "goes on":
                line.sendall(b"0 0\n")
                work_until_stopped(ctx)
            ctx.sleep(line.sendall(b"0 0\n") or DAY)


def work_until_stopped(ctx):
    while True:
        ctx.raise_if_cancelled()


def wrapped(ctx: Context, port: int, block: str):
    return coroutine(ctx, port, block)


@pytest.mark.parametrize(
    ("block", "said", "cleanup"),
    [("raises", "rolled back", "finished"), ("goes on", "", "killed"), ("sleeps", "", "finished")],
)
@pytest.mark.parametrize(
    ("handler", "process"), [(coroutine, False), (plain, False), (plain, True), (wrapped, True)]
)
async def test_a_block_finishes_or_is_not_reported_as_finished(
    handler, process, block, said, cleanup
):
    service = Service(":memory:", kill_after=60, grace=0)
    service.task(name="work", process=process)(handler)
    with Switchboard() as board:
        async with service:
            await service.submit("work", {"port": board.port, "block": block}, id="x")
            line = await asyncio.to_thread(board.answer)
            task = await service.cancel("x", wait=30)
            assert (task.done, task.cleanup) == (True, cleanup)
            assert line.hear() == said


async def test_a_cancel_waits_for_the_cleanup_that_the_handlers_own_timeout_began():
    service, gate, seen = Service(":memory:", kill_after=60), Gate(), []

    @service.task
    async def work():
        async with asyncio.timeout(0):
            try:
                await asyncio.sleep(DAY)
            except asyncio.CancelledError:
                await gate.hold()
                seen.append("cleaned up")
                raise

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        await service.cancel("x", wait=0)
        await service.poll()
        gate.open()
        assert ((await service.wait("x")).cleanup, seen) == ("finished", ["cleaned up"])


async def waits(ctx: Context):
    try:
        raise OSError
    except OSError:
        await asyncio.gather(ctx.delay("back off", DAY))
        raise


def waits_blocking(ctx: Context):
    try:
        raise OSError
    except OSError:
        ctx.blocking.delay("back off", DAY)
        raise


@pytest.mark.parametrize("linger", [0, 600])
@pytest.mark.parametrize(
    ("handler", "process"), [(waits, False), (waits_blocking, False), (waits_blocking, True)]
)
async def test_a_durable_wait_leaves_memory_and_ends_at_once(handler, process, linger):
    service = Service(":memory:", kill_after=60)
    service.configure(linger=linger)
    service.task(name="work", process=process)(handler)
    async with service:
        await service.submit("work", id="x")
        await waiting(service, "x", "time")
        task = await service.cancel("x", wait=30)
        assert (task.state, task.cleanup) == ("Cancelled", "finished")
