"""What a record keeps for a replay, and what it says of its task, on both stores."""

import asyncio

import asyncpg
import pytest

from sluicegate import Context, Service, Waiting
from sluicegate.models.filters import Filter
from sluicegate.store import create_store
from sluicegate.store.commands import (
    Cancel,
    Hold,
    Leave,
    NewHold,
    NewSignal,
    Park,
    Parking,
    Record,
    Signal,
    Spawn,
)
from tests.support.gates import Gate
from tests.support.stores import StoreNode, children, new, record

WAITING_FOR_US = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"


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


def receive(claim, number, action="write"):
    return record(claim, "go", "receive", number, action=action)


def signals(*values):
    return [NewSignal("root", "go", value, value) for value in values]


async def shown(node):
    steps = await node.store.steps("root")
    return [(step.state, step.result and bytes(step.result)) for step in steps]


async def test_a_signal_whose_receive_is_given_up_goes_to_the_next_and_only_once(node, root):
    await node.send(Signal, *signals("1", "2"))
    await node.send(Record, receive(root, 1), *[receive(root, 1, "give_up")] * 2)
    await node.send(Record, *(receive(root, number) for number in (2, 3, 4)))
    await node.send(Record, receive(root, 3, "give_up"), receive(root, 9, "give_up"))
    assert await shown(node) == [
        *(("cancelled", None), ("succeeded", b"1")),
        *(("cancelled", None), ("succeeded", b"2")),
    ]


async def test_a_signal_that_is_set_aside_is_shown_without_notes_and_never_taken_again(node, root):
    await node.send(Signal, *signals('"yes"\n#{}'))
    await node.send(Record, *(receive(root, 1, each) for each in ("write", "set_aside", "give_up")))
    await node.send(Record, receive(root, 2))
    assert await shown(node) == [("set_aside", b'"yes"\n'), ("waiting", None)]


async def test_a_cancelling_task_records_what_has_happened_and_begins_no_wait(node, root):
    await node.send(Record, receive(root, 1))
    await node.send(Cancel, "root")
    facts = [record(root, f" {type}", type) for type in ("turn", "timeout", "submits")]
    answers = await node.send(Record, *facts, receive(root, 1, "give_up"), receive(root, 2))
    assert (answers, await shown(node)) == ([True] * 4 + [False], [("cancelled", None)])


@pytest.mark.parametrize(
    ("progress", "state"), [("steps", "Queued"), ("children", "Queued"), ("a resend", "Failed")]
)
async def test_progress_between_crashes_keeps_a_task_alive(node, progress, state):
    await node.add(new("root"))
    for name in "abc":
        [root] = await node.claim(1)
        if progress == "children":
            await node.send(Spawn, children(root, name, []))
        else:
            await node.send(Record, record(root, name if progress == "steps" else "same"))
        await node.store.commit([Leave()])
    assert (await node.get("root")).state == state


async def test_a_task_parks_until_a_time_alone_and_can_be_held_there(node, root):
    until = (await node.commit()).now + 10**9
    await node.send(Park, Parking(root.seq, root.claim, [], "time", None, until, False))
    assert await node.claim() == []
    assert await node.send(Hold, NewHold(root.seq, root.claim, "why")) == [True]
    assert (await node.get("root")).waiting == Waiting("code", "why")


async def test_a_claimed_task_is_waiting_as_soon_as_its_wait_is_stored(node, root):
    async def check(reason, name):
        assert (await node.get("root")).waiting == (reason and Waiting(reason, name))
        for asked in ("signal", "children", "time"):
            page = await node.store.page(Filter(waiting=asked), 10**9, 10, "none")
            assert [task.id for task in page.tasks] == ["root"] * (asked == reason)

    await node.send(Record, record(root, "step"))
    await check(None, None)
    await node.send(Record, record(root, "nap", "delay", timeout=10**9))
    await check("time", "nap")
    await node.send(Record, receive(root, 1))
    await node.send(Spawn, children(root, "all", "x"))
    await check("signal", "go")
    await node.send(Signal, *signals("1"))
    await check("children", "all")


async def test_steps_go_on_while_another_holds_the_stores_lock(postgres_store):
    service, gate, recorded = Service(postgres_store, node_timeout=43_200), Gate(), asyncio.Event()

    async def one() -> int:
        return 1

    @service.task
    async def work(ctx: Context) -> None:
        await ctx.step("first", one)
        await gate.hold()
        for number in range(3):
            await ctx.step(str(number), one)
        recorded.set()

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        await service.poll()
        other = await asyncpg.connect(postgres_store)
        await other.execute("SELECT pg_advisory_lock('sluicegate.tasks'::regclass::oid::int, 0)")
        gate.open()
        await asyncio.wait_for(recorded.wait(), 60)
        assert await other.fetchval("SELECT count(*) FROM sluicegate.records") == 4
        await other.close()


async def test_a_fact_that_meets_a_takeover_waits_for_it_and_is_refused(postgres_store):
    store = create_store(postgres_store, "one", lambda: None)
    await store.open()
    node, other = StoreNode(store), await asyncpg.connect(postgres_store)
    claims = await node.claim(submissions=[new("kept"), new("taken")])
    assert await node.send(Record, *(record(each, "first") for each in claims)) == [True, True]

    await other.execute("BEGIN; SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::int, 0)")
    await other.execute(f"UPDATE sluicegate.live SET claim = 9 WHERE seq = {claims[1].seq}")
    writing = asyncio.create_task(node.send(Record, *(record(each, "late") for each in claims)))
    while not (writing.done() or await other.fetch(WAITING_FOR_US)):
        pass
    await other.execute("SELECT FROM sluicegate.live FOR UPDATE NOWAIT; COMMIT")  # It held no row.
    assert await writing == [True, False]
    await other.close()
    await store.close()
