"""Groups' turns at their edges, on both stores."""

import pytest

from sluicegate.store import create_store
from sluicegate.store.commands import NodeKind
from sluicegate.store.constants import KEPT_TURNS
from tests.support.stores import StoreNode, new


async def test_a_lane_that_forgets_its_turns_is_still_found(address):
    store = create_store(address, "one", lambda: None)
    await store.open()
    try:
        node = StoreNode(store, [NodeKind("a"), NodeKind("b")])
        await node.add(*(new(f"old{n}", "b", group="old") for n in range(2)))
        assert await node.claim_ids(1) == ["old0"]
        await node.add(new("new", "b", group="new"))
        await node.add(new("first", "b", group="first", priority=1))
        assert await node.claim_ids(1) == ["first"]  # A search for `b` now starts at old's turn.

        for priority in range(1, KEPT_TURNS + 1):
            await node.add(new(f"a{priority}", group="old", priority=priority))
            assert await node.claim_ids(1) == [f"a{priority}"]
        assert await node.claim_ids() == ["old1", "new"]
    finally:
        await store.close()


@pytest.mark.parametrize("group", [None, "acme"])
async def test_a_lane_keeps_its_order_with_more_priorities_than_it_tracks(address, group):
    store = create_store(address, "one", lambda: None)
    await store.open()
    try:
        node, waiting = StoreNode(store), []
        for step, count in enumerate([3, 4 * KEPT_TURNS, 3, 0, 0, 0, 3]):
            priorities = [(7 * n + step) % 67 for n in range(count)]
            tasks = [new(f"{step}-{each}", group=group, priority=each) for each in priorities]
            waiting = sorted(waiting + [(-priority, step) for priority in priorities])
            slots = 2 if count else 30
            claimed = await node.claim_ids(slots, submissions=tasks)
            assert claimed == [f"{n}-{-p}" for p, n in waiting[:slots]]
            del waiting[:slots]
    finally:
        await store.close()
