"""Races and limits of trees that the model's short runs seldom reach, on both stores."""

import pytest
from msgspec.structs import replace

from sluicegate.models.filters import Filter
from sluicegate.models.records import RESULT
from sluicegate.store import create_store
from sluicegate.store.commands import (
    Bulk,
    Cancel,
    Emit,
    NewChunk,
    NewSignal,
    Park,
    Prune,
    Record,
    Requeue,
    Signal,
    Spawn,
)
from sluicegate.store.constants import BYTE_BUDGET, LEVELS_IN_A_TREE, UNREAD_SIGNALS
from tests.support.stores import (
    StoreNode,
    children,
    failed,
    new,
    parking,
    record,
    succeeded,
    undo,
)


@pytest.fixture
async def node(address):
    store = create_store(address, "one", lambda: None)
    await store.open()
    yield StoreNode(store)
    await store.close()


@pytest.fixture
async def root(node):
    [claim] = await node.claim(submissions=[new("root")])
    return claim


async def records_of(node, claim):
    _, records = await node.store.records(claim.seq, 0)
    return {(each.name, each.number): each for each in records}


async def cancel_and_retry(node, root):
    await node.send(Park, parking(root, "map"))
    await node.send(Cancel, root.id)
    await node.review_all()
    assert await node.send(Requeue, root.id) == {root.id}
    [root] = await node.claim()
    return root


async def test_a_cancel_discards_a_result_that_waits_for_children(node, root):
    await node.send(Spawn, children(root, "map", ["x"]))
    await node.send(Record, record(root, "", "result", value="[0,[]]"))
    root = await cancel_and_retry(node, root)
    assert (await records_of(node, root))[RESULT].is_void


async def test_a_failure_between_the_parts_of_a_retried_map_is_not_forgotten(node, root):
    await node.send(Spawn, children(root, "map", "xy", fails_fast=True))
    root = await cancel_and_retry(node, root)
    await node.send(Spawn, children(root, "map", [], 2, 2, again=["x"], is_void=True))
    await node.settle(*map(failed, await node.claim()))
    assert await node.send(Spawn, children(root, "map", [], 2, 2, again=["y"])) == ["stopped"]
    assert (await records_of(node, root))["map", 0].first_failure == "x"


async def test_a_part_of_a_retried_map_that_is_sent_twice_runs_no_child_twice(node, root):
    await node.send(Spawn, children(root, "map", "xy"))
    root = await cancel_and_retry(node, root)
    part = children(root, "map", [], 2, 2, again=["x"], is_void=True)
    await node.send(Spawn, part)
    await node.settle(*map(failed, await node.claim()))
    await node.send(Spawn, part)
    assert await node.claim() == []


async def test_a_retried_map_that_was_half_spawned_forgets_its_cancelled_children(node, root):
    await node.send(Spawn, children(root, "map", "x", total=2))
    root = await cancel_and_retry(node, root)
    await node.send(Spawn, children(root, "map", [], 2, 1, again=["x"]))
    await node.send(Spawn, children(root, "map", "y", 2, 1))
    await node.settle(*map(succeeded, await node.claim()))
    [step] = await node.store.steps(root.id)
    assert step.state == "succeeded"


async def test_siblings_that_fail_in_one_commit_all_keep_their_own_ending(node, root):
    await node.send(Spawn, children(root, "map", "xy", fails_fast=True))
    await node.settle(*map(failed, reversed(await node.claim())))
    assert [(await node.get(id)).state for id in "xy"] == ["Failed", "Failed"]
    assert (await records_of(node, root))["map", 0].first_failure == "x"


@pytest.mark.parametrize(("fails_fast", "queued"), [(False, ["y"]), (True, [])])
async def test_a_child_whose_undo_has_failed_is_not_queued_again(node, root, fails_fast, queued):
    await node.send(Spawn, children(root, "map", "xy", fails_fast=fails_fast))
    child, sibling = await node.claim()
    await node.send(Record, undo(child, "fails"))
    [its_undo] = await node.claim(outcomes=[failed(child), failed(sibling)])
    await node.settle(failed(its_undo))
    await node.review_all()
    [root] = await node.claim(outcomes=[replace(failed(root, 0), failed_records=[("map", 0)])])
    await node.send(Spawn, children(root, "map", [], 2, 2, again=["x", "y"]))
    assert await node.claim_ids() == queued
    assert (await records_of(node, root))["map", 0].first_failure == "x"


async def test_a_full_mailbox_takes_only_a_signal_that_a_receive_waits_for(node, root):
    def signal(name, signal_id):
        return NewSignal(root.id, name, str(signal_id), "0")

    verdicts = await node.send(Signal, *(signal("a", n) for n in range(UNREAD_SIGNALS + 1)))
    assert verdicts == ["stored"] * UNREAD_SIGNALS + ["full"]
    await node.send(Record, record(root, "b", "receive", 1))
    assert await node.send(Signal, signal("b", "x"), signal("b", "y")) == ["stored", "full"]
    await node.send(Record, record(root, "a", "receive", 1))
    assert await node.send(Signal, signal("b", "y"), signal("b", "z")) == ["stored", "full"]


async def test_a_chunk_that_is_larger_than_a_read_is_still_read(node, root):
    value = f'"{"x" * BYTE_BUDGET}"'
    await node.send(Emit, NewChunk(root.seq, root.claim, 1, None, len(value), value))
    assert [chunk.number for chunk in await node.store.output(root.seq, 0)] == [1]


async def test_the_deepest_tree_is_cancelled_and_pruned_whole(node, root):
    task = root
    for level in range(2, LEVELS_IN_A_TREE + 1):
        assert await node.send(Spawn, children(task, "map", [str(level)])) == ["ok"]
        await node.send(Park, parking(task, "map"))
        [task] = await node.claim()
    assert await node.send(Spawn, children(task, "map", ["deeper"])) == ["too_deep"]
    await node.send(Cancel, root.id)
    await node.settle(failed(task))
    await node.review_all()
    assert (await node.get(root.id)).state == "Cancelled"
    for _ in range(LEVELS_IN_A_TREE):
        assert (await node.store.commit([Prune(10)])).results == [1]
    assert not (await node.beat()).renew.should_prune


async def test_what_is_left_of_a_tree_that_is_being_pruned_does_not_change(node, root):
    assert await node.send(Spawn, children(root, "map", ["child"])) == ["ok"]
    [child] = await node.claim()
    assert await node.send(Spawn, children(child, "map", ["grandchild"])) == ["ok"]
    [grandchild] = await node.claim()
    for task in (grandchild, child, root):
        await node.settle(succeeded(task))
    await node.review_all()
    left = [await node.get(task.id) for task in (root, child, grandchild)]
    assert [task.parent for task in left] == [None, root.id, child.id]

    while left:
        assert [await node.get(task.id) for task in left] == left
        assert (await node.store.commit([Prune(10)])).results == [1]
        assert await node.get(left.pop(0).id) is None


async def test_an_undo_keeps_its_parent_when_that_is_deleted_and_its_id_used_again(node, root):
    await node.send(Record, undo(root, "refund"))
    [its_undo] = await node.claim(outcomes=[failed(root)])
    await node.settle(succeeded(its_undo))
    await node.review_all()
    before = await node.get(its_undo.id)
    assert (before.parent, before.is_undo) == (root.id, True)

    await node.store.commit([Bulk(Filter(action="delete", began=2**62), [root.seq])])
    assert await node.get(root.id) is None
    assert await node.get(its_undo.id) == before

    await node.claim(submissions=[new(root.id)])
    assert await node.get(its_undo.id) == before
    assert (await node.store.page(Filter(parent=root.id), 2**62, 10, "none")).tasks == []
