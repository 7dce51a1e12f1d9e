"""Each kind is kept for as long as its own nodes say, whichever node prunes."""

from contextlib import AsyncExitStack

import pytest

from sluicegate.store.commands import NodeKind, Record, Requeue
from tests.support.clock import Clock
from tests.support.stores import StoreNode, failed, new, succeeded, undo

DAY = 86_400


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
async def join(address, clock):
    async def join(name, kind, days, runs=True):
        store = clock.create_store(address, name, lambda: None)
        await store.open()
        stack.push_async_callback(store.close)
        node = StoreNode(store, [NodeKind(kind)], days * DAY)
        node.renew.kinds = node.renew.kinds * runs
        stack.push_async_callback(node.commit, leaving=True)
        await node.beat()
        return node

    async with AsyncExitStack() as stack:
        yield join


async def end_a_payment(node):
    await node.add(new("payment", "pay"))
    await node.settle(succeeded(*await node.claim()))
    await node.commit(leaving=True)


async def is_kept(node, task_id="payment"):
    should_prune = (await node.beat()).renew.should_prune
    assert bool((await node.commit(prunes=True)).prune) == bool(should_prune)
    return await node.get(task_id) is not None


@pytest.mark.parametrize(("kind", "runs"), [("demo", True), ("pay", False)])
async def test_a_node_that_does_not_run_a_kind_never_shortens_its_retention(
    join, clock, kind, runs
):
    await end_a_payment(await join("app", "pay", 365))
    other = await join("other", kind, 7, runs)
    clock.advance(364 * DAY)
    assert await is_kept(other)
    clock.advance(DAY)
    assert not await is_kept(other)


async def test_a_shorter_retention_counts_once_the_nodes_with_a_longer_one_have_gone(join, clock):
    old = await join("old", "pay", 365)
    await old.add(new("payment", "pay"), cancels=["payment"])
    clock.advance(8 * DAY)
    await old.beat()
    shorter = await join("new", "pay", 7)
    assert await is_kept(shorter)
    await old.commit(leaving=True)
    assert not await is_kept(shorter)


async def test_a_tree_is_kept_until_its_failed_undo_has_succeeded(join, clock):
    node = await join("app", "a", 7)
    await node.add(new("order"))
    [order] = await node.claim()
    await node.send(Record, undo(order, "refund"))
    await node.settle(failed(order))
    [refund] = await node.claim()
    await node.settle(failed(refund))
    await node.review_all()
    clock.advance(400 * DAY)
    assert await is_kept(node, "order")
    await node.send(Requeue, refund.id)
    [refund] = await node.claim()
    assert await is_kept(node, "order")
    await node.settle(succeeded(refund))
    assert not await is_kept(node, "order")
