"""A page costs about the same whatever else is stored, for each filter.

The cost is counted as in `test_tree_costs`. The tasks that are asked for are the oldest.
"""

from sluicegate.models.filters import Filter
from sluicegate.store import search
from sluicegate.store.commands import Spawn
from tests.sluicegate.store.test_tree_costs import counting
from tests.support.stores import children, failed, new, succeeded

FEW = 60

FILTERS = [
    Filter("Failed"),
    Filter("Running"),
    Filter("Queued", kind="rare"),
    Filter("Queued", kind="backlog"),
    Filter("Succeeded", roots=True),
    Filter(waiting="time"),
    Filter(kind="rare"),
    Filter(group="rare"),
    Filter(group="large", state="Failed"),
    Filter(key="rare"),
    Filter(parent="root"),
    Filter(error="Oops"),
    Filter(id_prefix="rare"),
]


async def test_ten_times_the_tasks_make_no_page_much_dearer(address, monkeypatch):
    monkeypatch.setattr(search, "DISORDER", 1)
    async with counting(address) as (node, cost):
        await node.add(new("root"), new("failed", group="large"))
        root, other = sorted(await node.claim(2), key=lambda claim: claim.seq)
        await node.settle(failed(other))
        await node.add(new("succeeded"))
        await node.settle(*map(succeeded, await node.claim(1)))
        await node.add(new("rare-1", "rare", key="rare", group="rare"))
        early = (await node.commit(submissions=[new("rare-2", "rare", delay=3600)])).now
        await node.add(new("other"))
        [parent] = await node.claim(1)
        await node.send(Spawn, children(root, "map", ["child"]))

        async def costs_after_adding(numbers):
            await node.add(*(new(f"b{n}", "backlog") for n in numbers))
            await node.add(*(new(f"k{n}", "keyed", key="busy", group="large") for n in numbers))
            await node.send(Spawn, children(parent, f"map{numbers}", [f"c{n}" for n in numbers]))
            await node.settle(*map(succeeded, await node.claim(len(numbers) + 1)))
            late = (await node.commit(submissions=[new(f"last{numbers}", "last")])).now
            costs = []
            for asked in [*FILTERS, Filter(until=early), Filter(since=late)]:
                before = await cost()
                assert (await node.store.page(asked, 2**62, 5, "none")).tasks, asked
                costs.append((asked, await cost() - before))
            return costs

        small = await costs_after_adding(range(FEW))
        large = await costs_after_adding(range(FEW, 10 * FEW))
    pairs = zip(small, large, strict=True)
    assert [(asked, few, many) for (asked, few), (_, many) in pairs if many > 2 * few + 5] == []
