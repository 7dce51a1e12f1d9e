"""`service.blocking` and `service.connect()`, in one process."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from sluicegate import (
    Context,
    InvalidRequest,
    Service,
    StoreError,
    TaskCancelled,
    TaskNotFound,
    TaskRequest,
    Unavailable,
)
from sluicegate.ownership.blocking import run_on
from sluicegate.store.commands import Admit, Cancel
from tests.support import gated
from tests.support.gates import Gate, until
from tests.support.servers import listening

ABOUT_THE_NODE = {"poll", "stopped"}


@pytest.fixture
def producer(address):
    service = gated.create_service(address)
    with closing(service.blocking):
        yield service


def test_every_operation_of_the_service_blocks_with_the_same_arguments():
    service = Service()
    operations = {
        name
        for name, member in inspect.getmembers(Service)
        if inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
        if not name.startswith("_")
    } - ABOUT_THE_NODE
    assert {"submit", "watch", "list"} < operations
    assert {name for name in dir(service.blocking) if name[0] != "_"} == operations | {"close"}
    for name in operations:
        ours, theirs = (inspect.signature(getattr(on, name)) for on in (service.blocking, service))
        assert [*ours.parameters] == [*theirs.parameters], name
        if name != "submit_all":  # Only the awaited one takes an async iterable.
            assert ours.parameters == theirs.parameters, name


def test_it_needs_no_node_and_runs_no_task(producer):
    blocking = producer.blocking
    first = blocking.submit("echo", "one", id="a")
    assert first.accepted and not producer.blocking.submit("echo", "one", id="a").accepted
    good, bad = blocking.submit_many([TaskRequest("echo", "two", id="b"), TaskRequest("nothing")])
    assert good.accepted and isinstance(bad, InvalidRequest)
    assert [(each.id, each.waiting.reason) for each in blocking.list().tasks] == [
        ("b", "node"),
        ("a", "node"),
    ]
    with pytest.raises(TimeoutError, match="still Queued"):
        blocking.wait("a", timeout=0)
    assert blocking.cancel("a").state == "Cancelled"
    with pytest.raises(TaskCancelled):
        blocking.result(first)
    assert blocking.retry("a").state == "Queued"
    with pytest.raises(TaskNotFound):
        next(blocking.watch("c"))
    with pytest.raises(TypeError, match="unexpected keyword"):
        blocking.get("a", wait=1)


async def test_it_follows_a_task_that_another_node_runs(producer, address):
    worker = Service(address)

    @worker.task
    @producer.task
    async def asks(ctx: Context) -> int:
        await ctx.emit("ready")
        return await ctx.receive("answer", int)

    def converse(blocking):
        submission = blocking.submit(asks, id="a")
        output, snapshots = blocking.output("a"), blocking.watch("a")
        assert next(output).value == "ready" and not next(snapshots).done
        blocking.signal("a", "answer", 42)
        assert list(output) == [] and list(snapshots)[-1].done
        return blocking.result(submission)

    async with worker:
        assert await asyncio.to_thread(converse, producer.blocking) == 42


async def leave_a_waiting_tree(producer):
    @producer.task
    async def parent(ctx: Context) -> None:
        await ctx.spawn("later", gated.echo, "x", delay=3600)

    async with producer:
        await producer.submit(parent, id="a")
        async for task in producer.watch("a"):
            if task.waiting and task.waiting.reason == "children":
                break


def hold_commits(producer, command):
    store, gate = producer._frontend().store, Gate()
    commit = store.commit

    async def held_commit(commands):
        if any(isinstance(each, command) for each in commands):
            await gate.hold()
        return await commit(commands)

    store.commit = held_commit
    return gate


async def submit_in_the_next_commit(producer, gate):
    asyncio.get_running_loop().call_soon(gate.open)  # By then, the submit is in the inbox.
    await producer.submit("echo", "next")


async def test_a_cancel_unwinds_a_tree_with_no_node_running(producer):
    await leave_a_waiting_tree(producer)
    assert producer.blocking.cancel("a", wait=60).state == "Cancelled"


async def test_a_submit_does_not_stop_a_cancel_from_unwinding_with_no_node(producer):
    await leave_a_waiting_tree(producer)
    async with producer.connect():
        gate = hold_commits(producer, Cancel)
        cancelling = asyncio.create_task(producer.cancel("a", wait=10))
        await gate.reached()
        await submit_in_the_next_commit(producer, gate)
        assert (await cancelling).state == "Cancelled"


async def test_a_submit_does_not_stop_a_bulk_cancel_from_unwinding_with_no_node(producer):
    await leave_a_waiting_tree(producer)
    async with producer.connect():
        gate = hold_commits(producer, Admit)
        submitting = asyncio.create_task(producer.submit("echo", "first"))
        await gate.reached()
        assert await producer.cancel_many(ids=["a"]) == 1
        await submit_in_the_next_commit(producer, gate)
        await submitting
        assert (await producer.wait("a", timeout=10)).state == "Cancelled"


def test_many_threads_share_two_connections_that_are_quiet_while_idle(postgres_address):
    service = gated.create_service(postgres_address, node_timeout=0.1)
    facts = """SELECT commits, (SELECT count(*) FROM sluicegate.nodes), (
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'sluicegate'
    ) FROM sluicegate.store"""

    def use(number):
        return service.blocking.get(service.blocking.submit("echo", str(number)).task.id).input

    with closing(service.blocking), psycopg.connect(postgres_address, autocommit=True) as database:
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(use, range(64))) == list(map(str, range(64)))
        commits, *_ = database.execute(facts).fetchone()
        with pytest.raises(TimeoutError):  # A node would have made 36 heartbeats in this time.
            service.blocking.wait(service.blocking.list().tasks[0].id, timeout=0.3)
        assert database.execute(facts).fetchone() == (commits, 0, 2)


async def test_it_uses_the_running_node_but_never_blocks_its_loop():
    service = gated.create_service()

    @service.task
    def follows_up() -> str:
        return service.blocking.submit("echo", "next", id="next").task.id

    async with service:
        assert await service.result(await service.submit(follows_up)) == "next"
        assert await asyncio.to_thread(service.blocking.result, "next") == "next"
        with pytest.raises(RuntimeError, match="would block the service's loop"):
            service.blocking.get("next")
        async with service.connect():
            assert (await service.get("next")).done


def test_a_node_whose_loop_is_not_turning_is_not_waited_for(producer):
    with asyncio.Runner() as runner:
        runner.run(producer.__aenter__())
        assert producer.blocking.submit("echo", "x", id="a").accepted
        assert runner.run(producer.result("a")) == "x"
        runner.run(producer.__aexit__())


def test_a_node_that_starts_ends_no_other_threads_wait(producer):
    producer.blocking.submit("echo", "x", id="a", delay=3600)
    snapshots = producer.blocking.watch("a")
    next(snapshots)
    with asyncio.Runner() as runner:
        runner.run(producer.__aenter__())  # Between runs, as while it starts, it can serve no call.
        producer.blocking.cancel("a")
        runner.run(producer.__aexit__())
    assert list(snapshots)[-1].state == "Cancelled"


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_call_does_not_hang_when_its_loop_stops_first(is_closed):
    with closing(asyncio.new_event_loop()) as loop:
        if is_closed:
            loop.close()
        with pytest.raises(Unavailable, match="stopped during the call"):
            run_on(loop, asyncio.Event().wait)


async def test_a_store_in_memory_cannot_be_reached_without_its_node():
    service = gated.create_service(":memory:")
    with pytest.raises(StoreError, match="only through its running node"):
        service.blocking.submit("echo", "x")
    with pytest.raises(StoreError, match="only through its running node"):
        async with service.connect():
            pass


def test_a_store_that_cannot_be_opened_is_tried_again(tmp_path):
    service = gated.create_service(tmp_path / "later" / "tasks.db")
    with closing(service.blocking):
        with pytest.raises(Unavailable, match="the folder does not exist"):
            service.blocking.submit("echo", "x")
        (tmp_path / "later").mkdir()
        assert service.blocking.submit("echo", "x").accepted


def test_it_follows_a_change_of_store(producer, tmp_path):
    producer.blocking.submit("echo", "x", id="a")
    producer.configure(store=tmp_path / "other.db")
    assert producer.blocking.list().tasks == []


async def test_migrate_finds_the_nodes_store_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with gated.create_service("tasks.db") as service:
        (elsewhere := tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(elsewhere)
        assert await asyncio.to_thread(service.blocking.migrate) == str(tmp_path / "tasks.db")
    assert list(elsewhere.iterdir()) == []


def test_closing_ends_its_threads_and_its_waits_and_a_later_call_reopens(producer):
    before = set(threading.enumerate())
    producer.blocking.submit("echo", "x", id="a")
    snapshots = producer.blocking.watch("a")
    next(snapshots)
    producer.blocking.close()
    with pytest.raises(Unavailable):
        next(snapshots)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    assert producer.blocking.get("a").input == "x"


async def test_connect_claims_nothing_and_runs_no_schedule(producer):
    producer.schedule(every=1, catch_up=60, name="tick")(producer.task(name="tick")(lambda: None))
    async with producer.connect() as connected, listening(producer.app) as http:
        await connected.submit("echo", "x", id="a")
        await producer.poll()
        assert [(each.id, each.state) for each in (await producer.list()).tasks] == [
            ("a", "Queued")
        ]
        assert (await http.get("/overview")).json()["nodes"] == []
    with pytest.raises(Unavailable, match=r"service\.connect\(\)"):
        await producer.get("a")


async def test_connections_overlap_and_a_node_can_start_inside_one(producer):
    async def submit(id):
        async with producer.connect():
            await producer.submit("echo", id, id=id)

    await asyncio.gather(submit("a"), submit("b"))
    async with producer.connect():
        await submit("c")
        async with producer:
            await until(producer, "c", state="Succeeded")
        assert (await producer.get("c")).result == "c"
