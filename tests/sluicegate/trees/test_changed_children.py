"""A replay or a retry may ask for other children than its records have."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest
from msgspec import UNSET
from msgspec.structs import replace as replace_fields
from pydantic import BaseModel, Field

from sluicegate import Context, Service, call
from sluicegate.models.records import Held
from sluicegate.ownership.children import StoredChildren
from sluicegate.ownership.journal import StoredJournal
from sluicegate.store import create_store
from sluicegate.store.commands import NewChildren, NodeKind, Spawn
from tests.support.gates import Gate
from tests.support.stores import StoreNode, new, succeeded
from tests.support.trees import children, run


class Order(BaseModel):
    tags: set[str] = set()
    prices: dict[str, int] = {}
    id: UUID = Field(default_factory=uuid4)


async def greet(name: str) -> str: ...


async def order(order: Order, copies: int = 1) -> str: ...


class Parent:
    """A claimed task whose runs and children the test drives. No node runs their kinds."""

    def __init__(self, service, node, claim):
        self.service, self.node, self.claim, self.ran = service, node, claim, []

    async def replay(self, version="1"):
        dispatcher = self.service._node.dispatcher
        journals = replace(dispatcher._journals, versions={"a": version})
        journal = StoredJournal(journals, dispatcher._workers, self.claim)
        await journal.refresh()
        self.children = StoredChildren(journals, journal)
        self.journal = journal
        return self.children

    async def add(self, inputs, version="1", type="map", kind="greet"):
        await self.replay(version)
        await self.children.add("all", type, [(kind, each) for each in inputs], {}, type == "map")

    async def results(self):
        """Ends each child with its input in upper case."""
        await self.node.review_all()
        claims = await self.node.claim()
        inputs = [claim.input.partition("\n")[0] for claim in claims]
        self.ran += [each.strip('"') for each in inputs]
        await self.node.settle(*map(succeeded, claims, map(str.upper, inputs)))
        await self.journal.refresh()
        record = self.journal.records["all", 0]
        assert record.ended_at and not record.has_failed
        return "".join(await self.children.results("all"))

    async def map(self, inputs, version="1"):
        await self.add(inputs, version)
        return await self.results()


@pytest.fixture
async def parent(address):
    service = Service(address, grace=0, queues=["default"])
    service.task(queue="other")(greet), service.task(queue="other")(order)
    service.task(name="idle")(lambda: None)
    store = create_store(address, "by hand", lambda: None)
    async with service:
        await store.open()
        node = StoreNode(store, map(NodeKind, ["a", "greet"]), retention=3600)
        [claim] = await node.claim(submissions=[new("root")])
        yield Parent(service, node, claim)
        await store.close()


async def test_results_follow_inputs_that_come_in_another_order(parent):
    for inputs in ("abac", "caab", "abac"):
        assert await parent.map(inputs) == inputs.upper()
    assert parent.ran == [*"abac"]


async def test_a_replay_in_the_same_order_reads_no_inputs(parent, monkeypatch):
    await parent.map("abc")
    monkeypatch.setattr(parent.service._node.store, "child_inputs", None)
    assert await parent.map("abc", version="2") == "ABC"


async def test_a_map_that_was_stored_in_part_goes_on_in_any_order(parent, monkeypatch):
    add = StoredChildren._add_children

    async def crash_after_the_first(self, group):
        await add(self, replace_fields(group, tasks=group.tasks[:1]))
        raise OSError

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(StoredChildren, "_add_children", crash_after_the_first)
        await parent.add("abc")
    with pytest.raises(Held):
        await parent.add("abd")
    assert [await parent.map("cba"), await parent.map("abc")] == ["CBA", "ABC"]
    assert parent.ran == [*"acb"]


async def test_a_map_of_format_2_follows_its_inputs(parent):
    tasks = [new(each, "greet", f'"{each}"') for each in "ab"]
    group = NewChildren(parent.claim.seq, parent.claim.claim, "all", "map", 3, 0, tasks, True)
    await parent.node.send(Spawn, group)
    assert (await parent.map("cba"), parent.ran) == ("CBA", [*"abc"])


@pytest.mark.parametrize("inputs", ["a", "abb", "ac"])
async def test_other_inputs_hold_the_task_under_the_same_version(parent, inputs):
    await parent.add("ab")
    with pytest.raises(Held, match="the map 'all' was recorded with other inputs"):
        await parent.add(inputs)


async def test_under_another_version_new_inputs_run_and_missing_ones_are_cancelled(parent):
    await parent.add("abc")
    assert await parent.map("dca", version="2") == "DCA"
    [step] = await parent.service.steps("root")
    assert (step.state, step.child_states) == ("succeeded", {"Succeeded": 3, "Cancelled": 1})
    assert await parent.map("acd", version="2") == "ACD"
    assert await parent.map("ba", version="3") == "BA"
    assert parent.ran == [*"acdb"]
    with pytest.raises(Held):
        await parent.add("c", version="3")


async def test_a_spawn_or_an_undo_with_another_input_stands_only_under_another_version(parent):
    await parent.add("a", type="spawn")
    await parent.children.add_undo("undo", "greet", "a")
    with pytest.raises(Held, match="the spawn 'all'"):
        await parent.add("b", type="spawn")
    with pytest.raises(Held, match="the undo 'undo'"):
        await parent.children.add_undo("undo", "greet", "b")
    await parent.add("b", version="2", type="spawn")
    await parent.children.add_undo("undo", "greet", "b")
    assert await parent.results() == "A"


async def test_order_defaults_and_factories_do_not_change_a_digest(parent):
    for work in (
        call(order, Order(tags={"x", "y"}, prices={"a": 1, "b": 2})),
        call(order, Order(tags={"y", "x"}, prices={"b": 2, "a": 1}), copies=1),
    ):
        await (await parent.replay()).add_undo("undo", work, UNSET)
    with pytest.raises(Held):
        await (await parent.replay()).add_undo("undo", call(order, Order(tags={"x"})), UNSET)


async def test_a_result_that_no_longer_fits_holds_the_task(parent):
    await parent.add("a")
    await parent.node.settle(succeeded((await parent.node.claim())[0], "1"))
    await parent.add("a")
    with pytest.raises(Held, match="in the map 'all', the result does not fit"):
        await parent.children.results("all")


async def test_a_child_that_runs_again_is_not_due_before_its_delay(parking):
    retried = Gate()
    parking.task(name="remind")(lambda: None)

    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context):
        await ctx.spawn("later", "remind", delay=86400)
        assert ctx.attempt > 1
        await retried.hold()

    async with parking:
        await parking.submit(work, id="x")
        await retried.reached()
        [child] = await children(parking, "x")
    assert (child.state, child.attempt, child.waiting.reason) == ("Queued", 0, "time")
    assert child.run_at > datetime.now(UTC) + timedelta(hours=23)


@pytest.mark.parametrize("way", ["spawn", "map", "another kind"])
async def test_a_retried_child_takes_the_corrected_input_and_none_of_its_old_steps(parking, way):
    given = ["send", "ann@"]

    async def send(ctx: Context, address: str) -> str:
        looked_up = await ctx.step("look up", lambda: address)
        assert looked_up.endswith(".org")
        return looked_up

    parking.task(send), parking.task(name="post")(send)

    @parking.task
    async def work(ctx: Context):
        if way == "map":
            return (await ctx.map("mail", given[0], given[1:]))[0]
        return await (await ctx.spawn("mail", *given)).result()

    async with parking:
        task = await run(parking, work)
        given[:] = "post" if way == "another kind" else "send", "ann@example.org"
        task = await parking.wait((await parking.retry(task.id)).id)
        assert len(await children(parking, task.id)) == (1 if way == "spawn" else 2)
    assert task.result == "ann@example.org"


@pytest.mark.parametrize("way", ["spawn", "map"])
async def test_a_child_does_not_start_afresh_while_its_undo_has_failed(parking, way):
    events, third_attempt = [], Gate()

    @parking.task
    async def refund(ctx: Context):
        assert ctx.attempt > 1
        events.append("refund")

    @parking.task
    async def pay(ctx: Context):
        await ctx.add_undo("refund", refund)
        await ctx.step("charge", events.append, "charge")
        assert ctx.attempt > 1

    @parking.task(retries=2, backoff=0)
    async def work(ctx: Context):
        if ctx.attempt == 3:
            await third_attempt.hold()
        if way == "map":
            return await ctx.map("pay", [call(pay)])
        await (await ctx.spawn("pay", pay)).result()

    async with parking:
        await parking.submit(work, id="x")
        await third_attempt.reached()
        assert events == ["charge"]
        [undo] = (await parking.list(kind="refund")).tasks
        await parking.wait((await parking.retry(undo.id)).id)
        third_attempt.open()
        assert (await parking.wait("x")).state == "Succeeded"
    assert events == ["charge", "refund", "charge"]
