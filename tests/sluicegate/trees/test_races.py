"""A cancel or a signal against a tree's own commit: before it, after it, and within it."""

import asyncio
import os
import signal
from functools import partial

import pytest

from sluicegate import Context, Service, TaskEnded
from sluicegate.store.commands import Cancel, Park, Poll, Record, Signal, Spawn, Succeed
from tests.support import gated
from tests.support.commits import Commits
from tests.support.gates import Gate, Switchboard
from tests.support.trees import children, outcomes, waiting

each_order = pytest.mark.parametrize("order", ["rival first", "rival last", "one commit"])


async def race(service, order, kind, cause, rival_kind, rival):
    """`cause` makes the node send a command of `kind`. `rival` takes the service to ask."""
    commits, node = Commits(service), service._node
    if order == "one commit":
        gate = commits.hold(Poll)
        node.committer.wake()
        await gate.reached()
        cause()
        await queued(node, kind)
    else:
        gate = commits.hold(kind)
        cause()
        await gate.reached()
    if order == "rival first":
        async with Service(service.settings.store, concurrency=0) as other:
            await rival(other)
        gate.open()
        await service.poll()
    else:
        asking = asyncio.create_task(rival(service))
        await queued(node, rival_kind)
        gate.open()
        await asking
    assert commits.had_together(kind, rival_kind) == (order == "one commit")


async def queued(node, kind):
    is_ending = kind in (Succeed, Park)
    while not (
        node.dispatcher._endings._waiting if is_ending else node.committer._requests.get(kind)
    ):
        await asyncio.sleep(0)


async def cancel_races(service, order, kind, cause):
    await race(service, order, kind, cause, Cancel, lambda asked: asked.cancel("x", wait=0))
    task = await service.wait("x")
    assert (task.state, task.error) == ("Cancelled", None)
    assert all(each.done for each in (await service.list()).tasks)
    return task


@each_order
async def test_a_cancel_racing_a_spawn_leaves_no_child_alive(parking, order):
    gate = Gate()
    parking.task(name="child")(Gate().hold)

    @parking.task
    async def work(ctx: Context):
        await gate.hold()
        await (await ctx.spawn("child", "child")).result()

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        await cancel_races(parking, order, Spawn, gate.open)
        states = [each.state for each in await children(parking, "x")]
        assert await outcomes(parking, "x") == ["cancelled"]
    assert states == ([] if order == "rival first" else ["Cancelled"])


@each_order
async def test_a_cancel_racing_the_ending_that_wakes_a_parent_undoes_the_child(parking, order):
    gate, undone = Gate(), []
    parking.task(name="undo")(lambda: undone.append("child"))

    @parking.task
    async def child(ctx: Context):
        await ctx.add_undo("undo", "undo")
        await gate.hold()

    @parking.task
    async def work(ctx: Context):
        await (await ctx.spawn("child", child)).result()
        await asyncio.Event().wait()

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        await waiting(parking, "x", "children")
        task = await cancel_races(parking, order, Succeed, gate.open)
        assert (await children(parking, "x"))[0].state == "Succeeded"
        assert await outcomes(parking, "x") == ["cancelled"]
    assert (task.cleanup, task.undo, undone) == ("finished", "finished", ["child"])


@each_order
async def test_a_cancel_racing_a_signal_ends_the_task(parking, order):
    sent = []

    @parking.task
    async def work(ctx: Context):
        await ctx.receive("go")
        await asyncio.Event().wait()

    def send():
        sent.append(asyncio.create_task(parking.signal("x", "go")))

    async with parking:
        await parking.submit(work, id="x")
        await waiting(parking, "x", "signal")
        task = await cancel_races(parking, order, Signal, send)
        [answer] = await asyncio.gather(*sent, return_exceptions=True)
        assert (task.cleanup, await outcomes(parking, "x")) == ("finished", ["cancelled"])
    assert isinstance(answer, TaskEnded) if order == "rival first" else answer is True


@each_order
async def test_a_cancel_racing_add_undo_runs_the_undo_unless_the_work_never_began(parking, order):
    gate, events = Gate(), []
    parking.task(name="undo")(lambda: events.append("undone"))

    @parking.task
    async def work(ctx: Context):
        await gate.hold()
        await ctx.add_undo("undo", "undo")
        events.append("done")
        await asyncio.Event().wait()

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        task = await cancel_races(parking, order, Record, gate.open)
    if order == "rival first":
        assert (task.undo, events) == (None, [])
    else:
        assert task.undo == "finished" and events in (["undone"], ["done", "undone"])


@each_order
async def test_a_cancel_racing_the_end_of_an_undo_skips_and_repeats_none(parking, order):
    gate, last_gate, undone = Gate(), Gate(), []

    @parking.task
    async def undo(name: str):
        await (gate if name == "newer" else last_gate).hold()
        undone.append(name)

    @parking.task
    async def work(ctx: Context):
        for name in ("older", "newer"):
            await ctx.add_undo(name, undo, name)
        raise ValueError("as planned")

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        await race(parking, order, Succeed, gate.open, Cancel, lambda s: s.cancel("x", wait=0))
        await last_gate.reached()
        assert (await parking.get("x")).state == "Cancelling"
        last_gate.open()
        task = await parking.wait("x")
    assert (task.state, task.undo, undone) == ("Cancelled", "finished", ["newer", "older"])


@each_order
async def test_a_signal_racing_the_commit_that_parks_its_task_wakes_it(parking, order):
    parking.configure(linger=600)
    reasons = []

    @parking.task
    async def work(ctx: Context):
        try:
            return await ctx.receive("go")
        finally:
            reasons.append(ctx.stop_reason)

    async with parking:
        await parking.submit(work, id="x")
        dispatcher = parking._node.dispatcher
        while not dispatcher._workers.resting:
            await parking.poll()
        [run] = dispatcher._runs.values()
        await race(parking, order, Park, run.hurry, Signal, lambda s: s.signal("x", "go", 7))
        task = await parking.wait("x")
    assert (task.result, task.attempt, reasons) == (7, 1, ["wait", None])


@pytest.mark.parametrize("worst", ["finished", "killed", "unknown"])
async def test_cleanup_is_the_worst_in_the_tree(address, worst):
    service = gated.create_service(address, kill_after=0, processes=2)
    service.configure(linger=0)

    @service.task
    async def middle(port: int, ctx: Context):
        await ctx.spawn("never starts", "echo", "", delay=600)
        if worst == "unknown":
            await ctx.map("dies", "process", [port], return_errors=True)
        if worst != "finished":
            await ctx.spawn("never stops", "process", port)
        await ctx.receive("never")

    @service.task
    async def top(port: int, ctx: Context):
        await (await ctx.spawn("middle", middle, port)).result()

    with Switchboard() as board:
        async with service:
            await service.submit(top, board.port, id="x")
            answer = partial(asyncio.to_thread, board.answer)
            if worst == "unknown":
                os.kill((await answer()).pid, signal.SIGKILL)
            if worst != "finished":
                await answer()
            await waiting(service, "x", "children")
            [below] = await children(service, "x")
            await waiting(service, below.id, "signal")
            task = await service.cancel("x")
            leaves = [each.cleanup for each in await children(service, below.id)]
            assert task.cleanup == (await service.get(below.id)).cleanup == worst
    others = {"finished": [], "killed": ["killed"], "unknown": ["unknown", "killed"]}
    assert leaves == ["not_started", *others[worst]]
