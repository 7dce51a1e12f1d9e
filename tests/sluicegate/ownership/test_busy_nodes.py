"""A node that is busy is not dead. These tests wait for leases, so they do depend on time."""

import asyncio
import ctypes
import os
import signal
import socket
import sys

import pytest

from sluicegate import Context, Service
from tests.support.gates import Switchboard
from tests.support.servers import Process

NODE_TIMEOUT = 2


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
    async with create_service(address, hang_timeout=float(hang_timeout)):
        await asyncio.Event().wait()


async def outlast_a_lease(watcher):
    """Returns once `watcher` has heard nothing from the other node for well over its timeout."""
    while True:
        await watcher.poll()
        summary = await watcher._node.store.summary()
        silences = [summary.now - each.seen_at for each in summary.nodes]
        if len(silences) < 2 or max(silences) > 1.5e6 * NODE_TIMEOUT:
            return
        await asyncio.sleep(0.1)


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


@pytest.mark.parametrize("kind", ["blocks_the_loop", "holds_the_gil"])
async def test_a_busy_node_keeps_its_task_until_it_dies(address, board, kind):
    with Process(__file__, address, 300) as node:
        async with create_service(address, concurrency=0) as watcher:
            await watcher.submit(kind, board.port, id="busy")
            line = await asyncio.to_thread(board.answer)
            await outlast_a_lease(watcher)
            line.say("go")
            await watcher.wait("busy")
            assert [each.outcome for each in await watcher.attempts("busy")] == ["succeeded"]

            await watcher.submit(kind, board.port, id="killed")
            await asyncio.to_thread(board.answer)
            node.signal(signal.SIGKILL)
            await outlast_a_lease(watcher)
            assert [each.outcome for each in await watcher.attempts("killed")] == ["crashed"]


async def test_a_stuck_node_loses_its_task_after_its_hang_timeout(address, board):
    with Process(__file__, address, 2 * NODE_TIMEOUT):
        async with create_service(address, concurrency=0) as watcher:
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
