"""Ten times the work in a tree costs about ten times as much.

The cost is counted in SQLite's steps and in the rows that PostgreSQL reads. PostgreSQL makes its
plans during the smaller run, from statistics of empty tables.
"""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from sluicegate import Service
from sluicegate.models.filters import Filter
from sluicegate.store import create_store
from sluicegate.store.commands import (
    UNWOUND_AT_ONCE,
    Acquire,
    Advance,
    Cancel,
    DeclaredQuota,
    Emit,
    Free,
    NewChunk,
    NewSignal,
    Offer,
    Park,
    Poll,
    Prune,
    Record,
    Signal,
    Spawn,
)
from sluicegate.store.constants import CLEARED_AT_ONCE
from tests.support.costs import counting
from tests.support.stores import (
    StoreNode,
    children,
    ended,
    failed,
    new,
    parking,
    record,
    starting,
    succeeded,
    undo,
)

FEW = 20


def names(root, count):
    return [f"{root.id}-{number}" for number in range(count)]


async def steps(node, root, count):
    seen = 0
    for name in names(root, count):
        await node.send(Record, record(root, name))
        seen, [_] = await node.store.records(root.seq, seen)
        await node.get(root.id)


async def chunks(node, root, count):
    for number in range(1, count + 1):
        await node.send(Emit, NewChunk(root.seq, root.claim, number, None, number, "0"))
        [_] = await node.store.output(root.seq, number - 1)
        await node.get(root.id)


async def early_signals(node, root, count):
    for name in names(root, count):
        assert await node.send(Signal, NewSignal(root.id, "go", name, "0")) == ["stored"]
    for number in range(1, count + 1):
        await node.send(Record, record(root, "go", "receive", number))


async def requests(node, root, count):
    for name in names(root, count):
        await node.send(Signal, NewSignal(root.id, "go", name, "0", request="digest"))
        assert [each.state for each in await node.store.replies([(root.id, name)])] == ["open"]


async def steps_that_a_retry_does_again(node, root, count):
    await node.send(Record, *(record(root, name) for name in names(root, count)))
    keys = [(name, 0) for name in names(root, count)]
    await node.settle(replace(failed(root), failed_records=keys))


async def waits_for_signals(node, root, count):
    for number, name in enumerate(names(root, count), start=1):
        await node.send(Record, record(root, "go", "receive", number))
        await node.send(Park, parking(root, "go", number))
        await node.send(Signal, NewSignal(root.id, "go", name, "0"))
        [root] = await node.claim(1)


async def waits_for_children(node, root, count):
    for name in names(root, count):
        await node.send(Spawn, children(root, name, [name]))
        await node.send(Park, parking(root, name))
        [child] = await node.claim(1)
        [root] = await node.claim(1, outcomes=[succeeded(child)])


async def one_map(node, root, count):
    await node.send(Spawn, children(root, "map", names(root, count)))
    while claims := await node.claim(1):
        await node.send(Record, undo(claims[0], "undo"))
        await node.settle(succeeded(claims[0]))
        await node.store.page(Filter(parent=root.id), claims[0].seq + 1, 1, "all")
    assert len(await node.store.children(root.seq, "map", root.seq)) == count
    assert len(await node.store.child_inputs(root.seq, "map", root.seq)) == count


async def spawns_and_then_results(node, root, count):
    await node.send(Spawn, *(children(root, name, [name]) for name in names(root, count)))
    claims = await node.claim(count)
    await node.settle(*map(succeeded, claims))
    for child in claims:
        [_] = await node.store.children(root.seq, child.id, child.seq)
        [_] = await node.store.child_inputs(root.seq, child.id, child.seq)


async def maps_that_fail_fast(node, root, count):
    for name in names(root, count):
        await node.send(Spawn, children(root, name, [f"{name}a", f"{name}b"], fails_fast=True))
    while claims := await node.claim(1):
        await node.settle(failed(claims[0]))


async def undos(node, root, count):
    await node.send(Record, *(undo(root, name) for name in names(root, count)))
    await node.settle(failed(root))
    while claims := await node.claim(1):
        await node.settle(succeeded(claims[0]))
    assert (await node.get(root.id)).undo == "finished"


async def cancel_and_prune(node, root, count):
    await node.send(Spawn, children(root, "map", names(root, count)))
    for child in await node.claim(count):
        await node.send(Spawn, children(child, "map", names(child, 2)))
        await node.send(Park, parking(child, "map"))
    await node.send(Park, parking(root, "map"))
    await node.send(Cancel, root.id)
    await node.review_all()
    pruned = 0
    while some := (await node.store.commit([Prune(2)])).results[0]:
        pruned += some
    assert pruned == 1 + 3 * count


async def waits_for_a_quota(node, root, count):
    await node.store.commit([Offer([DeclaredQuota("model", 1, 10**6, 10**9)])])
    steps = [starting(root, name) for name in names(root, count)]
    await node.send(Acquire, *steps)
    for each in steps:
        assert await node.send(Acquire, each) == ["started"]
        await node.store.commit([Free([ended(each)]), Offer(sweeps=True)])


@pytest.mark.parametrize(
    "work",
    [
        *(steps, chunks, early_signals, waits_for_signals, waits_for_children, one_map),
        *(spawns_and_then_results, maps_that_fail_fast, undos, cancel_and_prune, waits_for_a_quota),
        *(requests, steps_that_a_retry_does_again),
    ],
)
async def test_ten_times_the_work_costs_about_ten_times_as_much(address, work):
    async with counting(address) as (node, cost):
        costs = []
        for count in (FEW, 10 * FEW):
            [root] = await node.claim(submissions=[new(f"root{count}")])
            before = await cost()
            await work(node, root, count)
            costs.append(await cost() - before)
    assert 5 * costs[0] < costs[1] < 11 * costs[0]


async def cancel_root(node, root, _):
    await node.send(Park, parking(root, "map"))
    await node.send(Cancel, root.id)


async def fail_root(node, root, _):
    await node.settle(failed(root))


async def fail_child(node, _, child):
    await node.settle(failed(child))


@pytest.mark.parametrize("stop", [cancel_root, fail_root, fail_child])
async def test_a_large_map_stops_in_commits_of_bounded_cost_and_no_child_starts(address, stop):
    async with counting(address) as (node, cost):
        dearest = []
        for count in (UNWOUND_AT_ONCE + 1, 4 * UNWOUND_AT_ONCE):
            [root] = await node.claim(submissions=[new(f"root{count}")])
            await node.send(Spawn, children(root, "map", names(root, count), fails_fast=True))
            [child] = await node.claim(1)
            costs = [await cost()]
            await stop(node, root, child)
            await node.settle(failed(child))
            while True:
                costs.append(await cost())
                outcome = await node.commit(slots=10)
                assert not outcome.claim.tasks
                if not outcome.advance.unwound:
                    break
            dearest.append(max(after - before for before, after in pairwise(costs)))
            assert (await node.get(names(root, count)[-1])).state == "Cancelled"
    assert dearest[1] < 2.2 * dearest[0]  # Only the larger fills both commits of its first step.


async def test_a_running_child_hears_of_a_cancel_at_once_wherever_it_is_in_the_tree(address):
    async with counting(address) as (node, _):
        [root] = await node.claim(submissions=[new("root")])
        waiting = children(root, "waiting", [], total=3)
        await node.send(Spawn, replace(waiting, tasks=[new(id, delay=60) for id in "xyz"]))
        await node.send(Spawn, children(root, "map", ["child"]))
        [child] = await node.claim()
        await node.send(Spawn, children(child, "map", ["leaf"]))
        await node.send(Park, parking(root, "map"), parking(child, "map"))
        [leaf] = await node.claim()
        *_, polled = (await node.store.commit([Cancel(["root"]), Advance(2), Poll()])).results
        assert polled.cancelling == [(leaf.seq, leaf.claim)]
        states = [(await node.get(id)).state for id in ("z", "child")]
        assert states == ["Queued", "Cancelling"]


async def test_a_large_journal_is_pruned_in_parts(address):
    async with counting(address) as (node, _):
        [root] = await node.claim(submissions=[new("root")])
        numbers = range(1, 2 * CLEARED_AT_ONCE + 2)
        await node.send(Emit, *(NewChunk(root.seq, root.claim, n, None, n, "0") for n in numbers))
        await node.settle(succeeded(root))
        pruned = [(await node.store.commit([Prune(10)])).results[0] for _ in range(4)]
        assert pruned == [1, CLEARED_AT_ONCE, 2, 0]  # The last are a chunk and the journal.
        assert not await node.store.output(root.seq, 0)


async def test_undos_that_stay_with_their_children_still_run_newest_first(address):
    async with counting(address) as (node, _):
        [root] = await node.claim(submissions=[new("root")])
        await node.send(Spawn, children(root, "map", ["left", "right"]))
        left, right = await node.claim()
        await node.send(Spawn, children(left, "map", ["x", "y"]))
        x, y = await node.claim()
        owners = [x, right, y, y, root, x, left, right, x]
        await node.send(Record, *(undo(task, f"{n}") for n, task in enumerate(owners)))
        await node.settle(succeeded(x), succeeded(y))
        await node.settle(succeeded(left), succeeded(right))
        await node.settle(failed(root))
        for number in reversed(range(len(owners))):
            [started] = await node.claim()
            assert started.input == f'"{number}"'
            await node.settle(succeeded(started))
        assert (await node.get("root")).state == "Failed"


async def test_a_connection_with_no_node_finishes_a_large_cancel_that_a_dead_node_began(address):
    count = 2 * UNWOUND_AT_ONCE + 1
    store = create_store(address, "one", lambda: None)
    await store.open()
    try:
        node = StoreNode(store)
        [root] = await node.claim(submissions=[new("root")])
        await node.send(Spawn, children(root, "map", names(root, count)))
        await node.send(Park, parking(root, "map"))
        await node.commit(cancels=["root"])
    finally:
        await store.close()
    async with Service(address).connect() as web:
        assert await web.count(state="Queued") == count - UNWOUND_AT_ONCE
        assert (await web.cancel("root", wait=None)).state == "Cancelled"
        assert await web.count(state="Cancelled") == count + 1
