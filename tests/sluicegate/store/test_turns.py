"""Groups' turns at their edges, on both stores."""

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
