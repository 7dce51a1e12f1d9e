"""Behind an open snapshot, a task on PostgreSQL costs no more after many others than after a few.

The cost is counted in pages and index entries, which the machine's load does not change.
"""

from collections import Counter
from contextlib import asynccontextmanager
from itertools import count

import asyncpg
import msgspec
import pytest
from msgspec.structs import replace

from sluicegate.store import create_store
from sluicegate.store.commands import (
    Acquire,
    Admit,
    Announce,
    Cancel,
    DeclaredQuota,
    Free,
    NodeKind,
    Offer,
    Park,
    Spawn,
)
from sluicegate.store.interface import Receipt
from sluicegate.store.postgres.routines import versioned
from tests.support import postgres
from tests.support.clock import Clock
from tests.support.stores import StoreNode, children, ended, new, parking, starting, succeeded

FEW, MANY = 5, 200

# What a few thousand commits would leave behind, in much less time.
REWRITE_HOT_ROWS = """DO $$ BEGIN FOR number IN 1 .. 1000 LOOP
    UPDATE sluicegate.store SET turns = turns;
    UPDATE sluicegate.nodes SET name = name;
    UPDATE sluicegate.quotas SET turn = turn;
    UPDATE sluicegate.lanes SET turn = turn;
    UPDATE sluicegate.group_lanes SET turn = turn;
END LOOP; END $$"""

ENTRIES_READ = """
    SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
    WHERE relnamespace = 'sluicegate'::regnamespace AND relkind IN ('r', 'i')"""


@asynccontextmanager
async def behind_a_snapshot(address):
    """A node, and a count of the entries that it reads in each table and index."""
    read = Counter()

    async def fetch(sql, *arguments):
        async with connection.transaction():  # Statistics are not flushed during a transaction.
            read.subtract(dict(await connection.fetch(ENTRIES_READ)))
            rows = await connection.fetch(sql, *arguments)
            read.update(dict(await connection.fetch(ENTRIES_READ)))
        return rows

    async def commit(commands):
        sql = versioned("SELECT now, results FROM rules.apply('one', $1)")
        [(now, results)] = await fetch(sql, msgspec.json.encode(commands).decode())
        return Receipt.read(now, commands, results)

    store = create_store(address, "one", None)
    await store.open()
    connection, report = await asyncpg.connect(address), await asyncpg.connect(address)
    try:
        await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        store.commit, store._readers.fetch = commit, fetch
        kinds = [NodeKind("a"), NodeKind("root"), NodeKind("rated", max_starts=10**6, period=1)]
        node = StoreNode(store, kinds)
        node.fetch = fetch
        yield node, read
    finally:
        await connection.close()
        await report.close()
        await store.close()


async def run(node, tasks):
    await node.commit(submissions=list(tasks))
    while claims := await node.claim():
        await node.settle(*map(succeeded, claims))


def with_options(**options):
    return lambda node, ids: run(node, [new(id, **options) for id in ids])


def with_priorities(**options):
    return lambda node, ids: run(node, [new(id, priority=int(id) % 3, **options) for id in ids])


async def keys(node, ids):
    await run(node, [new(id, key=str(number % 20)) for number, id in enumerate(ids)])


async def delays(node, ids):
    await node.add(*(new(id, delay=0.001) for id in ids))
    node.clock.advance(0.001)
    await run(node, [])


async def trees(node, ids):
    await node.add(*(new(id, "root") for id in ids))
    roots = await node.claim(MANY)
    await node.send(Spawn, *(children(root, "map", [f"{root.id}-child"]) for root in roots))
    await node.send(Park, *(parking(root, "map") for root in roots))
    await run(node, [])


async def cancels(node, ids):
    await node.add(*map(new, ids))
    running = await node.claim(len(ids) // 2)
    await node.send(Cancel, *ids)
    await node.settle(*map(succeeded, running))


async def staged(node, ids):
    for id in ids:
        admit = Admit([new(id)], 10**6, may_stage=True)
        sql = versioned("SELECT rules.staged_apply('one', $1)")
        await node.fetch(sql, msgspec.json.encode(admit).decode())
        await node.commit()
    await run(node, [])


async def hooks(node, ids):
    await run(node, map(new, ids))
    seen = []
    while True:
        [given] = (await node.store.commit([Announce(seen, MANY)])).results
        if not (seen := [number for number, _ in given]):
            break


async def rates(node, ids):
    await node.add(*(new(id, "rated") for id in ids))
    claims = []
    while claims := await node.claim(1, outcomes=list(map(succeeded, claims))):
        node.clock.advance(0.001)


async def quotas(node, ids):
    await node.store.commit([Offer([DeclaredQuota("model", 1, 10**6, 1000)])])
    await node.add(*map(new, ids))
    claims = await node.claim(MANY)
    await node.send(Acquire, *(steps := [starting(each, "call") for each in claims]))
    while steps:
        step = steps.pop((await node.send(Acquire, *steps[:3])).index("started"))
        node.clock.advance(0.001)
        await node.store.commit([Free([ended(step)]), Offer(sweeps=True)])
    await node.settle(*map(succeeded, claims))


SHAPES = {
    "quotas": quotas,
    "plain": with_options(),
    "groups": with_options(group="busy"),
    "priorities": with_priorities(),
    "priorities in a group": with_priorities(group="busy"),
    "expiries": with_options(expires=10**10),
    "unique": with_options(key="busy", unique=True),
    **{each.__name__: each for each in (keys, delays, trees, cancels, staged, hooks, rates)},
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_old_versions_cost_a_task_nothing(postgres_store, shape):
    ids = map(str, count())
    clock = await Clock(postgres_store).install()

    async def work(tasks):
        await node.commit(prunes=True)
        await SHAPES[shape](node, [next(ids) for _ in range(tasks)])

    async def cost_of_a_few():
        clock.advance(11)
        while (await node.commit(prunes=True)).prune:
            pass
        await work(2)
        for _ in range(30):  # Enough to fill a page, which begins an epoch.
            await node.store.commit([])
        read.clear()
        for _ in range(FEW):
            await work(2)
            await node.store.peek(1, 1)
            await node.store.get(["running", "blocked"])
        return read.copy()

    async with behind_a_snapshot(postgres_store) as (node, read):
        node.clock = clock
        node.renew = replace(node.renew, has_done_hook=shape == "hooks")
        # These stay unfinished throughout, and must not hold the marks back.
        await node.add(new("running", key="idle", group="idle"), new("blocked", key="idle"))
        await node.add(new("later", delay=3600))
        await node.claim()

        before = await cost_of_a_few()
        await work(MANY)
        postgres.execute(postgres_store, REWRITE_HOT_ROWS)
        after = await cost_of_a_few()

    assert {name: more for name, more in (after - before).items() if more > MANY} == {}


async def test_steps_that_have_left_a_quotas_line_cost_the_rest_nothing(postgres_store):
    async with behind_a_snapshot(postgres_store) as (node, read):
        await node.store.commit([Offer([DeclaredQuota("model", 1)])])
        await node.add(*(new(str(number), group=str(number)) for number in range(MANY)))
        steps = [starting(each, "call") for each in await node.claim(MANY)]
        await node.send(Acquire, *steps)
        costs = []
        for step in steps[:-1]:
            read.clear()
            assert await node.send(Acquire, step) == ["started"]
            await node.store.commit([Free([ended(step)]), Offer()])
            costs.append(read["records_in_line"])
    assert max(costs[-FEW:]) <= max(costs[:FEW])
