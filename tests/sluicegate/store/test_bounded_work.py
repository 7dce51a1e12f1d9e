"""Where there can be any number of something, one commit handles only so many."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from sluicegate import Service, TaskRequest
from sluicegate.durable.journal import Suspension
from sluicegate.models.records import Restart
from sluicegate.models.tasks import TaskDraft
from sluicegate.ownership.journal import parking_for
from sluicegate.store import create_store
from sluicegate.store.commands import (
    Claim,
    NodeKind,
    Park,
    Prune,
    Record,
    Requeue,
    Spawn,
)
from sluicegate.store.constants import BYTE_BUDGET, PASSED_AT_ONCE, REWOUND_AT_ONCE
from tests.support.clock import Clock
from tests.support.costs import counting
from tests.support.stores import StoreNode, children, failed, new, record, succeeded, undo

DAY = 86_400


@asynccontextmanager
async def opened(create_store, address, name="one", kinds=None):
    store = create_store(address, name, lambda: None)
    await store.open()
    try:
        yield StoreNode(store, kinds)
    finally:
        await store.close()


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
async def node(address, clock):
    async with opened(clock.create_store, address) as node:
        yield node


async def restart(node, task):
    await node.send(Park, parking_for(task, Suspension([], restart=Restart("null", False, []))))
    [task] = await node.claim(1)
    return task


async def prune_all(node):
    counts = []
    while (await node.beat()).renew.should_prune:
        counts += (await node.store.commit([Prune(1000)])).results
    return counts


async def fail_all_but_the_last(node, count):
    *tasks, last = await node.claim(count + 1)
    await node.settle(succeeded(last))
    await node.send(Record, *(undo(task, "undo") for task in tasks))
    await node.settle(*map(failed, tasks))
    undos = await node.claim(count)
    await node.settle(*map(failed, undos))
    await node.review_all()
    return undos


@pytest.mark.parametrize("kept", ["roots", "children"])
async def test_trees_that_failed_undos_keep_are_passed_once_and_pruned_when_freed(address, kept):
    async with counting(address) as (node, cost):

        async def cost_of_a_heartbeat():
            await prune_all(node)
            before = await cost()
            await node.beat()
            return await cost() - before

        [chat] = await node.claim(submissions=[new("chat")])
        costs = []
        for count in (2, 200):
            ids = [f"{count}-{number}" for number in range(count + 1)]
            if kept == "roots":
                await node.add(*map(new, ids))
            else:
                await node.send(Spawn, children(chat, "map", ids))
            *_, last_undo = await fail_all_but_the_last(node, count)
            chat = await restart(node, chat)
            costs.append(await cost_of_a_heartbeat())
            assert (await node.store.get(ids)).keys() == set(ids[:-1])
        assert costs[1] < 1.5 * costs[0]

        await node.send(Requeue, last_undo.id)
        await node.settle(*map(succeeded, await node.claim(1)))
        await prune_all(node)
        assert (await node.store.get(ids)).keys() == set(ids[:-2])


async def add_large_undos(node, parent, count):
    await node.send(Spawn, children(parent, "map", [f"{parent.id}-{n}" for n in range(count)]))
    large = TaskDraft("a", f'"{"x" * (BYTE_BUDGET // 2)}"')
    for child in await node.claim():
        await node.send(Record, record(child, "undo", "undo", undo=large))
        await node.settle(succeeded(child))


@pytest.mark.parametrize("owner", ["root", "child"])
async def test_undos_that_a_restart_leaves_to_prunes_never_run(node, owner):
    [root] = [task] = await node.claim(submissions=[new("root")])
    if owner == "child":
        await node.send(Spawn, children(root, "map", ["child"]))
        [task] = await node.claim()
    await add_large_undos(node, task, 5)
    task = await restart(node, task)
    await node.send(Record, undo(task, "later"))
    await node.settle(*([succeeded(task), failed(root)] if owner == "child" else [failed(task)]))

    [started] = await node.claim()
    assert started.input == '"later"'
    await node.settle(succeeded(started))
    assert (await node.get("root")).state == "Failed"
    assert (await prune_all(node))[:2] == [2, 1]  # The restart deleted the first two.


async def test_a_prune_of_dropped_undos_spares_later_ones(node):
    [root] = await node.claim(submissions=[new("root")])
    await add_large_undos(node, root, 3)
    root = await restart(node, root)
    await node.send(Record, undo(root, "later"))
    assert (await prune_all(node))[0] == 1
    await node.settle(failed(root))
    assert [each.input for each in await node.claim()] == ['"later"']


async def test_large_undos_from_children_are_pruned_in_parts(node):
    [root] = await node.claim(submissions=[new("root")])
    await add_large_undos(node, root, 5)
    await node.settle(succeeded(root))
    assert (await prune_all(node))[:3] == [1, 2, 1]  # The root took the first two with it.


async def test_waits_are_rewound_in_parts_with_no_pause_between(node, clock):
    count = REWOUND_AT_ONCE + 1
    clock.advance(DAY)
    tasks = await node.claim(count, submissions=[new(str(n)) for n in range(count)])
    await node.settle(*(failed(task, retry_in=60) for task in tasks))
    clock.advance(-DAY)
    assert [(await node.beat()).renew.is_recovering for _ in range(2)] == [1, 0]
    clock.advance(59)
    assert not await node.claim()
    clock.advance(1)
    await node.commit()
    assert len(await node.claim(count)) == count


async def reserve(node, groups):
    """Each group's one slot is for an urgent task that only the other node can run."""
    await node.add(*(new(f"{group}-urgent", "b", group=group, priority=9) for group in groups))
    await node.add(*(new(group, group=group, priority=1) for group in groups))


async def test_a_claim_passes_reserved_groups_in_parts_and_keeps_the_order(address, clock):
    async with (
        opened(clock.create_store, address, "one", [NodeKind("a"), NodeKind("c")]) as node,
        opened(clock.create_store, address, "two", [NodeKind("b")]) as other,
    ):
        other.renew = replace(other.renew, group_limit=1)
        await other.beat()
        await node.beat()
        await node.add(new("near", group="near", priority=1), new("low", "c", group="low"))
        await reserve(node, [str(number) for number in range(PASSED_AT_ONCE)])
        await node.add(new("far", group="far", priority=1))

        found, bookmarks = [], None
        for _ in range(3):
            [claimed] = (await node.store.commit([Claim(9, bookmarks=bookmarks)])).results
            found.append(([task.id for task in claimed.tasks], claimed.was_cut_short))
            bookmarks = claimed.bookmarks
        assert found == [(["near"], True), ([], True), (["far", "low"], False)]
        assert bookmarks is None


async def test_a_node_finds_its_task_behind_reserved_groups(address):
    service = Service(address, group_limit=1, node_timeout=10**6)
    service.task(name="a")(lambda: "ran")
    async with opened(create_store, address, "two", [NodeKind("b")]) as other:
        other.renew = replace(other.renew, timeout=10**9)
        await other.beat()
        await reserve(other, [str(number) for number in range(2 * PASSED_AT_ONCE)])
        async with service:
            [far] = await service.submit_many([TaskRequest("a", group="far")])
            assert await service.result(far, timeout=20) == "ran"
            assert await service.count(kind="a", state="Queued") == 2 * PASSED_AT_ONCE
