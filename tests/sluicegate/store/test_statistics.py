"""Rollups and lost nodes over hours and days, which the model's short runs never reach."""

from contextlib import AsyncExitStack

import pytest

from sluicegate.api.overview import read_history
from sluicegate.store.commands import RollUp
from sluicegate.store.constants import LOST_NODES
from tests.support.clock import Clock
from tests.support.stores import TIMEOUT, StoreNode, failed, new, succeeded

HOUR = 3600


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
async def join(address, clock):
    async with AsyncExitStack() as stack:

        async def join(name):
            store = clock.create_store(address, name, lambda: None)
            await store.open()
            stack.push_async_callback(store.close)
            stack.push_async_callback((node := StoreNode(store)).commit, leaving=True)
            await node.beat()
            return node

        yield join


async def roll_up(node, clock, seconds=1, limit=100):
    clock.advance(seconds)
    return (await node.store.commit([RollUp(limit)])).results[0]


async def column(node, name, last, span="hour", kind=None):
    history = await read_history(node.store, span, kind)
    return [getattr(point, name) for point in history.points[-last:]]


async def test_each_minute_has_its_counts_and_times_on_every_node(join, clock):
    node, other = await join("one"), await join("two")
    await node.add(new("x"), new("y"), new("z"), new("idle", "b"))
    await roll_up(other, clock, 2)
    x, y = await node.claim(2)
    clock.advance(3)
    await node.settle(succeeded(x))
    clock.advance(5)
    await node.settle(failed(y))
    await roll_up(node, clock, 120)

    history = await read_history(other.store, "hour", "a")
    first, silent, last = history.points[-3:]
    assert (len(history.points), history.step) == (60, 60)
    assert (first.accepted, first.succeeded, first.failed, first.backlog) == (3, 1, 1, 3)
    assert (first.mean_wait, first.max_wait, first.mean_run, first.max_run) == (2, 2, 5.5, 8)
    assert (silent.backlog, silent.mean_run, last.backlog, last.accepted) == (None, None, 1, 0)
    assert await column(node, "backlog", 3) == [4, None, 2]
    assert await column(node, "backlog", 3, kind="unheard of") == [0, None, 0]
    assert await column(node, "accepted", 2, "day") == [0, 4]


async def test_a_long_arrear_is_worked_off_in_parts_and_counted_once(join, clock):
    node = await join("one")
    await node.add(*(new(str(number)) for number in range(5)))
    for claim in await node.claim():
        clock.advance(1)
        await node.settle(succeeded(claim))
    assert [await roll_up(node, clock, limit=1) for _ in range(4)] == [True, True, False, False]
    assert await column(node, "succeeded", 1) == await column(node, "accepted", 1) == [5]


async def test_counts_outlive_their_tasks_for_a_day(join, clock):
    node = await join("one")
    await node.add(new("x"))
    await node.settle(*map(succeeded, await node.claim()))
    await roll_up(node, clock)
    assert (await node.commit(prunes=True)).prune == 1
    await roll_up(node, clock, 23 * HOUR)
    assert sum(await column(node, "succeeded", 96, "day")) == 1
    await roll_up(node, clock, 2 * HOUR)
    assert len((await node.store.rollups(None, 1, 10_000)).periods) == 2


async def test_a_task_that_goes_uncounted_hides_no_later_one(join, clock):
    node = await join("one")
    await node.add(new("x"))
    await roll_up(node, clock)
    await node.commit(cancels=["x"], prunes=True)
    await roll_up(node, clock)
    await node.add(new("y"))
    await roll_up(node, clock)
    assert await column(node, "accepted", 1) == [2]


async def test_counting_goes_on_after_the_clock_steps_back(join, clock):
    node = await join("one")
    await roll_up(node, clock, 1000 * HOUR)
    await roll_up(node, clock, -1000 * HOUR)
    await node.add(new("x"))
    await node.settle(*map(succeeded, await node.claim()))
    await roll_up(node, clock)
    assert await column(node, "succeeded", 1) == [1]


async def test_a_silent_node_is_lost_for_an_hour_or_until_it_returns(join, clock):
    async def lost():
        return [(each.id, each.tasks) for each in (await node.store.summary()).lost_nodes]

    node, busy, frozen, polite = [await join(name) for name in ("one", "busy", "frozen", "polite")]
    await busy.add(new("x"), new("y"))
    await busy.claim()
    await polite.commit(leaving=True)
    for _ in range(5):
        clock.advance(TIMEOUT / 4)
        await node.beat()
    assert await lost() == [("busy", 2), ("frozen", 0)]
    await frozen.beat(leaving=True)
    assert await lost() == [("busy", 2)]
    clock.advance(HOUR)
    await node.beat()
    assert await lost() == []


async def test_a_crash_loop_leaves_only_the_latest_lost_nodes(join, clock):
    node, looping = await join("one"), await join("looping")
    for number in range(LOST_NODES + 5):
        looping.store._node = f"start {number}"
        await looping.beat()
        clock.advance(TIMEOUT / 4)
        await node.beat()
    assert len((await node.store.summary()).lost_nodes) == LOST_NODES
