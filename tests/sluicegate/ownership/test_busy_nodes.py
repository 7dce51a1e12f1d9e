"""A node that is busy is not dead. These tests wait for leases, so they do depend on time."""

import asyncio
import ctypes
import os
import signal
import socket
import sys

import psutil
import pytest

from sluicegate import Context, Service
from sluicegate.store import is_postgres
from tests.support.gates import Switchboard
from tests.support.servers import Process

NODE_TIMEOUT = 3


def hold(port, attempt, read):
    with socket.create_connection(("127.0.0.1", port)) as line:
        line.sendall(f"{attempt} {os.getpid()}\n".encode())
        read(line.fileno(), ctypes.create_string_buffer(10), 10)


def create_service(address, **settings):
    service = Service(address, node_timeout=NODE_TIMEOUT, **settings)

    @service.task
    async def blocks_the_loop(ctx: Context, port: int) -> None:
        hold(port, ctx.attempt, ctypes.CDLL(None).read)
        await ctx.step("after", int)

    @service.task
    def holds_the_gil(ctx: Context, port: int) -> None:
        hold(port, ctx.attempt, ctypes.PyDLL(None).read)
        ctx.blocking.step("after", int)

    return service


async def work(address, hang_timeout):
    async with create_service(address, concurrency=1, hang_timeout=float(hang_timeout)):
        await asyncio.Event().wait()


async def until_keeper_has_loaded(address, node):
    """On a crowded machine, a keeper can take longer to start than these short leases last."""
    while is_postgres(address) and not any(
        "psycopg" in library.path and keeper.status() == psutil.STATUS_SLEEPING
        for keeper in psutil.Process(node.pid).children()
        for library in keeper.memory_maps()
    ):
        await asyncio.sleep(0.05)


async def outlast_a_lease(watcher):
    """Returns once `watcher` has heard nothing from any other node for well over its timeout."""
    while True:
        await watcher.poll()
        summary = await watcher._node.store.summary()
        others = [each for each in summary.nodes if each.concurrency]
        if all(summary.now - each.seen_at > 1.5e6 * NODE_TIMEOUT for each in others):
            return
        await asyncio.sleep(0.1)


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


async def test_a_busy_node_keeps_its_task_until_it_dies(address, board):
    kinds = ["blocks_the_loop", "holds_the_gil"]  # Each occupies a node of its own.

    async def occupy_both(name):
        for kind in kinds:
            await watcher.submit(kind, board.port, id=f"{name}-{kind}")
        return [await asyncio.to_thread(board.answer) for _ in kinds]

    async def outcomes(name):
        return [[each.outcome for each in await watcher.attempts(f"{name}-{k}")] for k in kinds]

    with Process(__file__, address, 300) as one, Process(__file__, address, 300) as other:
        async with create_service(address, concurrency=0) as watcher:
            for node in (one, other):
                await until_keeper_has_loaded(address, node)
            lines = await occupy_both("busy")
            await outlast_a_lease(watcher)
            for line in lines:
                line.say("go")
            for kind in kinds:
                await watcher.wait(f"busy-{kind}")
            assert await outcomes("busy") == [["succeeded"]] * 2

            await occupy_both("killed")
            one.signal(signal.SIGKILL)
            other.signal(signal.SIGKILL)
            await outlast_a_lease(watcher)
            assert await outcomes("killed") == [["crashed"]] * 2


async def test_a_stuck_node_loses_its_task_after_its_hang_timeout(address, board):
    with Process(__file__, address, 2 * NODE_TIMEOUT) as node:
        async with create_service(address, concurrency=0) as watcher:
            await until_keeper_has_loaded(address, node)
            await watcher.submit("blocks_the_loop", board.port, id="stuck")
            await asyncio.to_thread(board.answer)
            async for task in watcher.watch("stuck"):
                if task.error:
                    break
            [attempt] = await watcher.attempts("stuck")
    assert attempt.outcome == "crashed"
    assert (attempt.ended_at - attempt.started_at).total_seconds() > 1.5 * NODE_TIMEOUT


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
