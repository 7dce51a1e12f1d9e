"""The first page of each filter in a large store, for a rare value and for a common one.

The rare values are the oldest tasks, so a search that walks from the newest would meet them last.
"""

import asyncio
import time
from statistics import median

from sluicegate import Service
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft
from sluicegate.models.time import to_datetime
from sluicegate.store import commands
from sluicegate.store.commands import NewChildren, NodeKind, Renew

from ..checks import check
from ..contenders import OURS
from ..results import Measure, Target
from ..seeding import CHUNK, DAY, fail, open_store

PAGE = Measure("First page, by filter", "ms")
SLOWEST = Measure("First page of the slowest filter", "ms")
FEW = 10


def targets(size):
    return [
        Target(
            f"First page of each filter, {ours.engine}, among {10 * size.stored:,}, in ms",
            (SLOWEST, ours.name),
            at_most=100,
        )
        for ours in OURS
    ]


def run(bench):
    for ours in bench.progress(bench.chosen(OURS)):
        with bench.store(ours.engine) as store:
            times = asyncio.run(_seed(store.address, bench.size.stored))
            store.settle()
            for _ in range(bench.size.rounds):
                pages = asyncio.run(_time_pages(store.address, _filters(*times)))
                for name, seconds in pages.items():
                    bench.results.add(PAGE, f"{ours.name}, {name}", 1000 * seconds)
                bench.results.add(SLOWEST, ours.name, 1000 * max(pages.values()))


def _filters(early, middle, late):
    values = {
        "state": ["Cancelled", "Running", "Failed", "Succeeded", "Queued"],
        "waiting": ["paused", "node", "key", "time"],
        "kind": ["rare", "backlog", "usual"],
        "group": ["rare", "large"],
        "key": ["rare", "busy"],
        "parent": ["parent"],
        "error": ["RareError", "KeyError"],
        "id_prefix": ["rare-", "backlog-", "1"],
        "roots": [True],
    }
    filters = {f"{name}={each}": {name: each} for name in values for each in values[name]}
    for name, moment in {"early": early, "middle": middle, "late": late}.items():
        filters |= {f"{bound} {name}": {bound: to_datetime(moment)} for bound in ("since", "until")}
    for kind in values["kind"]:
        filters[f"Queued of kind={kind}"] = {"kind": kind, "state": "Queued"}
    return filters


async def _time_pages(address, filters):
    service, medians = Service(address), {}
    async with service.connect():
        for name, asked in filters.items():
            seconds = []
            for _ in range(3):
                began = time.perf_counter()
                page = await service.list(**asked)
                seconds.append(time.perf_counter() - began)
                check(page.tasks, f"no task has {name}")
            medians[name] = median(seconds)
    return medians


async def _seed(address, tenth):
    """Returns a time near the start, one in the middle and one near the end."""
    store, numbers = await open_store(address), iter(range(10**9))

    def tasks(count, kind, prefix=None, **fields):
        def make(number):
            start = prefix or 100_000_000 + number * 2_654_435_761 % 899_999_999
            return NewTask(f"{start}-{number}", TaskDraft(kind, "null"), **fields)

        return [make(next(numbers)) for _ in range(count)]

    async def add(count, *arguments, **fields):
        for done in range(0, count, CHUNK):
            new = tasks(min(CHUNK, count - done), *arguments, **fields)
            receipt = await store.commit([commands.Admit(new, 10**9)])
        return [each.id for each in new], receipt.now

    async def claim(count):
        renew = Renew("seeding", CHUNK, DAY, [NodeKind("usual")])
        return (await store.commit([renew, commands.Claim(count)])).results[1].tasks

    await store.commit([commands.Admit([NewTask("parent", TaskDraft("usual", "null"))], 10**9)])
    [parent] = await claim(1)
    children = NewChildren(parent.seq, parent.claim, "map", "map", FEW, 0, tasks(FEW, "usual"))
    await store.commit([commands.Spawn([children])])
    await add(FEW, "usual")
    await store.commit([commands.Settle([fail(each, "RareError") for each in await claim(CHUNK)])])
    await store.commit([commands.Cancel((await add(FEW, "rare", key="rare"))[0])])
    await add(FEW, "rare", "rare", group="rare")
    await add(FEW, "rare", group="paused")
    async with (service := Service(address)).connect():
        await service.pause(group="paused")
    _, early = await add(2 * tenth, "backlog", "backlog")
    for chunk in range(chunks := 6 * tenth // CHUNK):
        _, now = await add(CHUNK, "usual", group=None if chunk % 2 else "large")
        claims = await claim(CHUNK)
        results = [(each.seq, each.claim, "null") for each in claims[CHUNK // 20 :]]
        unsuccessful_runs = [fail(each, "KeyError") for each in claims[: CHUNK // 20]]
        await store.commit([commands.Succeed(results), commands.Settle(unsuccessful_runs)])
        if chunk == chunks // 2:
            middle = now
    await add(tenth, "usual", key="busy")
    await add(tenth, "usual", delay=DAY)
    _, late = await add(FEW, "usual")
    await store.close()
    return early, middle, late
