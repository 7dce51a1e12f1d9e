"""Groups take turns, and keep within their limits, on every node."""

import asyncio
from collections import Counter
from uuid import UUID

import asyncpg
import pytest

from sluicegate import Context, Group, InvalidRequest, QueueFull, Service, TaskRequest, Waiting
from sluicegate.testing import Harness
from tests.support.gates import Gate, until
from tests.support.sharing import settle, submit_for


@pytest.mark.parametrize("concurrency", [1, 2, 100])
async def test_groups_take_turns_and_tasks_with_none_are_one_more(tenants, concurrency):
    await submit_for(await tenants.web(), "----aaaabbc")
    await (await tenants.node(concurrency=concurrency)).poll(until_idle=True)
    assert "".join(tenants.started) == "-abc-ab-a-a"


async def test_priority_comes_before_turns(tenants):
    web = await tenants.web()
    await submit_for(web, "ab")
    await submit_for(web, "ccd", priority=1)
    await (await tenants.node(concurrency=1)).poll(until_idle=True)
    assert "".join(tenants.started) == "cdcab"


@pytest.mark.parametrize("urgent", [1, 2])
async def test_an_urgent_start_spends_no_turn_at_another_priority(tenants, urgent):
    service = tenants.declare(concurrency=1)

    @service.task
    async def busy(ctx: Context):
        tenants.started.append("b")
        for priority in range(urgent):
            await submit_for(service, "a", input="!", priority=priority + 1)

    web = await tenants.web()
    await web.pause(group="a")
    async with service:
        await service.pause(group="b")
        await submit_for(service, "bbbb", "busy")
        await submit_for(service, "aa")
        await asyncio.gather(service.resume(group="b"), service.resume(group="a"))
        await service.poll(until_idle=True)
    assert "".join(tenants.started).replace("!", "") == "bababb"


async def test_each_priority_has_its_own_rounds_within_one_claim(tenants):
    web = await tenants.web()
    await submit_for(web, "aabb")
    await submit_for(web, "aa", input="!", priority=1)
    await (await tenants.node()).poll(until_idle=True)
    assert "".join(tenants.started) == "!!abab"


@pytest.mark.parametrize(("priority", "order"), [(100, "a!aaa"), (0, "aa!aa"), (-1, "aaaa!")])
async def test_a_groups_slot_goes_to_its_first_task_in_any_queue(tenants, priority, order):
    nodes = [tenants.declare(group_limit=1, queues=[each]) for each in ("default", "gpu")]
    for node in nodes:

        @node.task(queue="gpu")
        async def render():
            tenants.started.append("!")

        await tenants.enter_async_context(node)
    tasks = await submit_for(nodes[0], "aaaa", "held")
    await tenants.gate.reached()
    tasks += await submit_for(nodes[0], "a", "render", priority=priority)
    tenants.gate.open()
    for task in tasks:
        await nodes[0].wait(task.id)
    assert "".join(tenants.started) == order


async def test_a_group_has_one_turn_however_many_kinds_it_uses(tenants):
    web = await tenants.web()
    tenants.gate.open()
    for kind in ("note", "held"):
        await submit_for(web, "aa", kind)
    await submit_for(web, "bbbb")
    await (await tenants.node(concurrency=1)).poll(until_idle=True)
    assert "".join(tenants.started) == "abababab"


async def test_a_group_that_was_idle_or_paused_has_saved_up_no_burst(tenants):
    node = await tenants.node(concurrency=1)
    await node.pause(group="p")
    await submit_for(node, "pppi" + "a" * 20)
    await node.poll(until_idle=True)
    tenants.started.clear()
    await node.pause(kind="note")
    await submit_for(node, "aaaiii")
    await node.resume(group="p")
    await node.resume(kind="note")
    await node.poll(until_idle=True)
    assert "".join(tenants.started) == "paipaipai"


async def test_a_group_that_is_busy_with_one_kind_still_gets_its_turn_at_a_scarce_one(tenants):
    web = await tenants.web()
    tenants.gate.open()
    await web.set_limits(kind="held", limit=1)
    await submit_for(web, "b" * 20, "held")
    await submit_for(web, "a" * 200, input="plenty")
    await submit_for(web, "aa", "held")
    await (await tenants.node(concurrency=4)).poll(until_idle=True)
    scarce = [each for each in tenants.started if each != "plenty"]
    assert scarce[:6].count("a") == 2


async def test_one_page_does_not_wait_behind_the_children_of_big_tenants(tenants):
    service, all_spawned = tenants.declare(concurrency=1), Gate()

    @service.task
    async def page(ctx: Context, number: int):
        tenants.started.append(ctx.group)
        if len(tenants.started) == 4:
            await all_spawned.hold()

    @service.task
    async def document(ctx: Context, pages: int):
        await ctx.map("pages", page, range(pages))

    async with service:
        await service.submit_many([TaskRequest(document, 20, group=each) for each in "abc"])
        await all_spawned.reached()
        small = await service.submit(document, 1, group="small")
        all_spawned.open()
        await service.result(small)
        [child] = (await service.list(parent=small.task.id)).tasks
    assert child.group == "small"
    assert tenants.started.index("small") <= 4 + 3 * 3


async def test_a_group_limit_holds_across_nodes_and_combines_with_a_kinds(tenants):
    web = await tenants.web()
    await web.set_limits(kind="held", limit=7)
    tasks = await submit_for(web, "aaabbbccc---", "held")
    nodes = [await tenants.node(concurrency=4, group_limit=2) for _ in range(2)]
    await settle(*nodes)
    assert Counter(tenants.started) == {"-": 2, "a": 2, "b": 2, "c": 1}
    a, c = await web.get(tasks[2].id), await web.get(tasks[8].id)
    assert (a.waiting, c.waiting) == (Waiting("group"), Waiting("limit"))
    assert (await web.groups(limit=2)).groups == [Group("a", 1, 2, 0), Group("b", 1, 2, 0)]

    await web.set_limits(kind="held", limit=None)
    await settle(*nodes)
    assert len(tenants.started) == 8  # That is all the workers.
    tenants.gate.open()
    assert {(await web.wait(task.id)).state for task in tasks} == {"Succeeded"}
    assert (await web.groups()).groups == []


async def test_the_lowest_group_limit_holds_while_its_node_lives(tenants):
    async with tenants.declare(group_limit=1, queues="default", concurrency=1) as strict:
        await submit_for(strict, "-", "held")
        await tenants.gate.reached()
        generous = await tenants.node(group_limit=3)
        await submit_for(generous, "aaaa", "held")
        await settle(generous)
        assert tenants.started.count("a") == 1
    await settle(generous)
    assert tenants.started.count("a") == 3


async def test_a_tree_does_not_deadlock_on_a_limit_of_one_and_its_undos_ignore_a_pause(tenants):
    service = tenants.declare(group_limit=1)

    @service.task
    async def parent(ctx: Context):
        await ctx.add_undo("tidy", "note", "undone")
        await ctx.map("parts", "note", ["x", "y"])
        await ctx.receive("never", bool)

    async with service:
        task = (await service.submit(parent, group="a")).task
        await until(service, task.id, waiting=Waiting("signal", "never"))
        await service.pause(group="a")
        assert (await service.cancel(task.id)).undo == "finished"
    assert tenants.started == ["x", "y", "undone"]


async def test_a_full_group_is_refused_by_name_and_leaves_room_for_the_rest(tenants):
    web = await tenants.web(group_capacity=2, capacity=7)
    answers = await web.submit_many([TaskRequest("note", group="a") for _ in range(3)])
    assert (str(answers[2]), answers[2].group) == ("the group 'a' is at its capacity of 2", "a")
    assert not (await web.submit("note", id=answers[0].task.id, group="a")).accepted

    await web.set_limits(group="b", capacity=1)
    await submit_for(web, "b---")
    with pytest.raises(QueueFull, match="the group 'b' is at its capacity of 1") as refusal:
        await web.submit("note", group="b")
    assert refusal.value.group == "b"

    await web.cancel(answers[0].task.id)
    await submit_for(web, "ac")
    with pytest.raises(QueueFull, match="the queue is at its capacity of 7") as refusal:
        await web.submit("note", group="c")
    assert refusal.value.group is None


async def test_a_callers_transaction_keeps_the_group_and_its_capacity(postgres_address):
    service = Service(postgres_address, group_capacity=1)

    @service.task
    async def whose(ctx: Context):
        return ctx.group

    await service.migrate()
    connection = await asyncpg.connect(postgres_address)
    try:
        submission = await service.submit(whose, group="a", connection=connection)
        with pytest.raises(QueueFull, match="the group 'a'"):
            await service.submit(whose, group="a", connection=connection)
        for option in ({"unique": True}, {"debounce": 1}):
            with pytest.raises(InvalidRequest, match="does not work with connection="):
                await service.submit(whose, key="k", connection=connection, **option)
    finally:
        await connection.close()
    async with service:
        assert await asyncio.wait_for(service.result(submission), 60) == "a"


def whose(ctx: Context):
    return ctx.group


@pytest.mark.parametrize(
    ("given", "stored"),
    [(" Müller & Söhne\n", "Müller & Söhne"), (42, "42"), (UUID(int=1), str(UUID(int=1)))],
)
async def test_a_group_is_named_as_people_name_tenants(given, stored):
    service = Service(":memory:")
    service.task(process=given == 42)(whose)
    async with Harness(service) as harness:
        task = await harness.run(whose, group=given)
    assert (task.group, task.result) == (stored, stored)


@pytest.mark.parametrize("given", ["", "a\0b", "x" * 201, True, 1.5, ["a"]])
async def test_what_cannot_name_a_group_is_refused(given):
    service = Service(":memory:")
    service.task(whose)
    with pytest.raises(InvalidRequest, match=r"^group: "):
        await service.submit(whose, group=given)
