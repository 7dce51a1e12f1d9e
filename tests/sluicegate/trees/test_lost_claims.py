"""A handler goes on after another node has taken its task, and its own node has not heard yet."""

import asyncio
import time

import pytest

from sluicegate import Context, Service
from sluicegate.models import machine
from tests.sluicegate.trees.test_crashes import expire_leases
from tests.support.gates import Gate
from tests.support.trees import children, outcomes, waiting

NO_HEARTBEAT = 3600


def node(address, parent):
    service = Service(address, grace=0, node_timeout=NO_HEARTBEAT)
    service.task(name="parent")(parent)

    @service.task
    async def child(ctx: Context):
        await ctx.receive("go")

    return service


def let_the_lease_lapse(monkeypatch):
    """The loop's own clock does not notice, just as uvloop's does not within one turn."""
    monkeypatch.setattr(machine.current, "monotonic", lambda: time.monotonic() + NO_HEARTBEAT)


@pytest.mark.parametrize("is_shielded", [False, True])
@pytest.mark.parametrize("is_taken", [False, True])
async def test_after_a_lapse_a_step_begins_only_if_the_claim_stands(
    address, monkeypatch, is_taken, is_shielded
):
    gate, left, runs = Gate(), asyncio.Event(), []

    async def parent(ctx: Context):
        if ctx.attempt > 1:
            return await ctx.step("step", runs.append, 2)
        try:
            await gate.hold()
            if is_shielded:
                with ctx.shield():
                    return await ctx.step("step", runs.append, 1)
            return await ctx.step("step", runs.append, 1)
        finally:
            left.set()

    async with node(address, parent) as old:
        await old.submit("parent", id="x")
        await gate.reached()
        if is_taken:
            await take_over(old, node(address, parent), lambda new: new.wait("x"))
        let_the_lease_lapse(monkeypatch)
        gate.open()
        await left.wait()
        assert (await old.wait("x")).state == "Succeeded"
    assert runs == [2 if is_taken else 1]


async def test_a_parent_that_has_been_replaced_cannot_cancel_its_child(address):
    gate, left = Gate(), asyncio.Event()

    async def parent(ctx: Context):
        child = await ctx.spawn("child", "child")
        if ctx.attempt > 1:
            return await child.result()
        try:
            await gate.hold()
            await child.cancel()
        finally:
            left.set()

    old, new = node(address, parent), node(address, parent)
    old.configure(linger=0)
    async with old:
        await old.submit("parent", id="x")
        await gate.reached()
        [child] = await children(old, "x")
        await waiting(old, child.id, "signal")
        await take_over(old, new, lambda new: waiting(new, "x", "children"))
        gate.open()
        await old.poll()
        await left.wait()
        await old.signal(child.id, "go")
        assert (await old.wait("x")).state == "Succeeded"
        assert await outcomes(old, "x") == ["crashed", "succeeded"]


async def take_over(old, new, until):
    await old.poll()
    expire_leases(old.settings.store)
    new.configure(linger=0)
    async with new:
        await until(new)
