"""Shields, stop reasons and the rest of the context."""

import asyncio
import socket
import threading
from asyncio import to_thread
from contextlib import closing
from datetime import timedelta

import pytest

from sluicegate import Context, Service
from tests.support.gates import Gate, Switchboard, next_commit
from tests.support.running import declare, everywhere, run


async def shielded_async(ctx: Context, port: int):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        with ctx.shield():
            with ctx.shield():
                writer.write(b"0 0\n")
                while not ctx.cancelled:
                    await asyncio.sleep(0.001)
            ctx.raise_if_cancelled()
            writer.write(f"{ctx.stop_reason}\n".encode())
            await reader.readline()
            writer.write(b"cleaned\n")
        await asyncio.sleep(600)


def shielded(ctx: Context, port: int):
    with socket.create_connection(("127.0.0.1", port)) as line:
        with ctx.shield():
            with ctx.shield():
                line.sendall(b"0 0\n")
                while not ctx.cancelled:
                    ctx.sleep(timedelta(milliseconds=1))
            ctx.raise_if_cancelled()
            line.sendall(f"{ctx.stop_reason}\n".encode())
            line.recv(100)
            line.sendall(b"cleaned\n")
        ctx.sleep(timedelta(days=1))


def wrapped(ctx: Context, port: int):
    return shielded_async(ctx, port)


@pytest.mark.parametrize("reason", ["cancelled", "timeout", "shutdown"])
@pytest.mark.parametrize(
    ("handler", "process"),
    [(shielded_async, False), *((each, p) for each in (shielded, wrapped) for p in (False, True))],
)
async def test_a_shield_holds_an_interruption_until_its_end(handler, process, reason):
    service = Service(":memory:", kill_after=60, grace=0)
    service.task(name="work", process=process, timeout=600)(handler)
    with Switchboard() as board:
        async with service:
            await service.submit("work", board.port, id="x")
            line = await to_thread(board.answer)
            if reason == "cancelled":
                await service.cancel("x", wait=0)
            elif reason == "shutdown":
                service.stop()
            else:
                [attempt] = service._node.dispatcher._runs.values()
                attempt.interrupt("timeout")
            assert await to_thread(line.hear) == reason
            line.say("go")
            assert await to_thread(line.hear) == "cleaned"
            await service.poll(until_idle=True)
            [attempt] = await service.attempts("x")
    assert (attempt.outcome, attempt.cleanup) == (reason, "finished")


async def test_a_shielded_process_is_still_killed():
    service = Service(":memory:", kill_after=0.05)
    service.task(process=True)(shielded)
    with Switchboard() as board:
        async with service:
            await service.submit(shielded, board.port, id="x")
            await to_thread(board.answer)
            assert (await service.cancel("x")).cleanup == "killed"


async def cancelled_at(gate, handler):
    """The task, after a cancel that came while the handler was held at the gate."""
    service = Service(":memory:")
    service.task(handler)
    async with service:
        await service.submit(handler, id="x")
        await gate.reached()
        await service.cancel("x", wait=0)
        await next_commit(service)
        assert (await service.get("x")).state == "Cancelling"
        gate.open()
        return await service.wait("x")


async def test_work_that_was_done_before_a_shielded_cleanup_stands():
    gate, closed = Gate(), []

    async def work(ctx: Context):
        try:
            return "sent"
        finally:
            for pause in (gate.hold, lambda: asyncio.sleep(0)):
                with ctx.shield():
                    closed.append(await pause())

    task = await cancelled_at(gate, work)
    assert (task.state, task.result, len(closed)) == ("Succeeded", "sent", 2)


async def test_a_check_after_a_shield_is_the_only_interruption():
    gate, closed = Gate(), []

    async def work(ctx: Context):
        try:
            with ctx.shield():
                await gate.hold()
            ctx.raise_if_cancelled()
        finally:
            closed.append(await asyncio.sleep(0.001))

    assert ((await cancelled_at(gate, work)).state, len(closed)) == ("Cancelled", 1)


async def test_a_cancel_waits_for_a_shield_in_a_child_that_gather_left_behind():
    gate = Gate()

    async def work(ctx: Context):
        async def slow_to_clean():
            try:
                gate._reached.set()
                await asyncio.Event().wait()
            finally:
                with ctx.shield():
                    await gate.hold()

        await asyncio.gather(asyncio.sleep(600), slow_to_clean())

    assert (await cancelled_at(gate, work)).cleanup == "finished"


async def test_the_end_of_one_threads_shield_wakes_another_that_sleeps():
    context, errors = Context("x", "kind", 1, None, lambda: None), []

    def sleep():
        try:
            context.sleep(600)
        except asyncio.CancelledError as error:
            errors.append(error)

    sleepers = [threading.Thread(target=sleep) for _ in range(2)]
    with context.shield():
        context._stop("cancelled", 5)
        for sleeper in sleepers:
            sleeper.start()
    for sleeper in sleepers:
        sleeper.join()
    assert len(errors) == 2


def describe(ctx: Context):
    return [Context.current() is ctx, ctx.stop_reason, ctx.meta]


@everywhere
async def test_a_handler_finds_its_context_and_its_meta(place):
    service = Service(":memory:")
    declare(service, describe, place)
    async with service:
        for meta in ({"request": "r-1"}, {}):
            submission = await service.submit("work", meta=meta or None)
            assert await service.result(submission) == [True, None, meta]
    assert Context.current() is None


async def test_a_handlers_own_timeout_works_inside_a_shield():
    async def work(ctx: Context):
        with ctx.shield():
            async with asyncio.timeout(0):
                await asyncio.Event().wait()

    assert (await run(work))[0].error.type == "TimeoutError"
