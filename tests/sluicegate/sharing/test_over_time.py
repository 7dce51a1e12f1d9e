"""What holds over many claims: no work is put off for ever, and no group keeps coming first."""

import asyncio

import asyncpg
import pytest

from sluicegate import Context, Service, TaskCancelled, TaskConflict, Waiting
from sluicegate.models.time import to_micros
from sluicegate.store.commands import NodeKind
from tests.support.clock import Clock
from tests.support.gates import until
from tests.support.stores import StoreNode, new, succeeded


@pytest.fixture
async def node(address):
    clock = await Clock(address).install()
    store = clock.create_store(address, "node", lambda: None)
    await store.open()
    node = StoreNode(store, [NodeKind("a")])
    node.clock = clock
    yield node
    await store.close()


async def run_one(node):
    [claim] = await node.claim(1)
    await node.settle(succeeded(claim))
    return claim


async def test_a_task_that_no_node_runs_does_not_keep_its_group_at_the_front(node):
    await node.add(new("stuck", "elsewhere", group="x"), new("x0", group="x"))
    await node.add(*(new(f"{group}{n}", group=group) for group in "ab" for n in range(3)))
    started = ""
    for number in range(1, 8):
        started += (await run_one(node)).id[0]
        if started.endswith("x"):
            await node.add(new(f"x{number}", group="x"))
    assert started == "xabxabx"


async def test_steady_debounced_edits_behind_a_steady_backlog_still_run(node):
    await node.add(*(new(f"old{n}") for n in range(4)))
    started = []
    for second in range(16):
        edit = new(f"edit{second}", key="k", debounce=to_micros(1))
        await node.add(new(f"other{second}"), new(f"more{second}"), edit)
        node.clock.advance(1)
        started += [(await run_one(node)).id for _ in range(2)]
    assert [each for each in started if each.startswith("edit")] == ["edit9"]


async def test_overdue_edits_do_not_pile_up_and_the_last_one_runs_last(node):
    for number in range(5):
        await node.add(new(f"edit{number}", key="k", debounce=to_micros(1)))
        node.clock.advance(10)
    assert [(await run_one(node)).id for _ in range(2)] == ["edit0", "edit4"]
    assert await node.claim() == []


async def test_a_shorter_debounce_replaces_a_task_that_is_not_yet_due(node):
    await node.add(new("slow", key="k", debounce=to_micros(1000)))
    node.clock.advance(10)
    await node.add(new("quick", key="k", debounce=to_micros(1)))
    assert await node.claim_ids() == ["quick"]


async def test_whoever_waits_for_a_superseded_task_is_told_without_a_heartbeat(tenants):
    web = await tenants.web()
    first = await web.submit("note", key="k", debounce=5)
    snapshots = aiter(web.watch(first.task.id))
    await anext(snapshots)
    await web.submit("note", key="k", debounce=5)
    assert (await asyncio.wait_for(anext(snapshots), 5)).error.type == "Superseded"
    await snapshots.aclose()
    with pytest.raises(TaskCancelled):
        await web.result(first)


async def test_filters_and_schedules_follow_an_id_that_unique_answered_with_another_task(tenants):
    service = tenants.declare()

    @service.task
    async def parent(ctx: Context):
        await ctx.map("parts", "note", ["x", "y"])
        await ctx.receive("never", bool)

    async with service:
        for each in ("own", "other"):
            await service.submit(parent, id=each, key="k", unique=True)
        await until(service, "own", waiting=Waiting("signal", "never"))
        assert [task.parent for task in (await service.list(parent="other")).tasks] == ["own"] * 2
        assert await service.count(parent="other") == 2
        await service.set_schedule("daily", "note", every=86_400)
        with pytest.raises(TaskConflict):
            await service.run_schedule("daily", id="other")
        assert await service.cancel_many(ids=["own", "other"], dry_run=True) == 1
        assert await service.cancel_many(ids=["other", "unknown"]) == 1
        await service.wait("other")
        assert await service.delete_many(ids=["other"]) == 1


async def test_groups_that_are_retried_together_line_up_by_age(node):
    await node.add(*(new(group, group=group) for group in "cab"))
    await node.commit(cancels=list("cab"))
    await node.commit(retries=list("bac"))
    assert await node.claim_ids() == list("cab")


async def test_a_submit_in_a_transaction_reads_no_other_groups_staged_tasks(postgres_address):
    service = Service(postgres_address, group_capacity=10)
    service.task(name="nothing")(lambda: None)
    await service.migrate()
    connection = await asyncpg.connect(postgres_address)
    try:
        async with connection.transaction():
            for group in range(200):
                await service.submit("nothing", group=group, connection=connection)
            rows_read = await connection.fetchval(
                "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
                " WHERE relname = 'live'"
            )
    finally:
        await connection.close()
    assert rows_read < 10 * 200
