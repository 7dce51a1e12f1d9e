"""Durable calls whose caller goes away, whose store fails, or that stand beside other work."""

import asyncio
import threading
from contextlib import suppress

import pytest

from sluicegate import Context, Service, Waiting
from sluicegate.ownership.children import StoredChildren
from sluicegate.store.commands import Record, Spawn
from sluicegate.testing import Harness
from tests.sluicegate.test_garbage import garbage_from
from tests.support.commits import Commits
from tests.support.gates import Gate
from tests.support.trees import children, run, waiting


@pytest.fixture
def lingering(address):
    service = Service(address, grace=0)
    service.configure(linger=600)
    return service


async def resting(service):
    """Returns the node's first run once it has given up its worker."""
    while not any(each._replay and each._replay.is_resting for each in runs(service)):
        await service.poll()
    return runs(service)[0]


def runs(service):
    return list(service._node.dispatcher._runs.values())


async def abandon(call, when, meanwhile=lambda: None):
    branch = asyncio.ensure_future(call)
    await when
    branch.cancel()
    meanwhile()  # The branch ends only when the store has recorded that it was given up.
    await asyncio.wait([branch])


async def test_a_handler_that_gives_up_a_wait_has_its_worker_and_its_timeout_again(lingering):
    lingering.configure(concurrency=1)
    give_up, working = Gate(), Gate()

    @lingering.task(timeout=600)
    async def work(ctx: Context):
        await abandon(ctx.receive("never"), give_up.hold())
        await working.hold()

    async with lingering:
        await lingering.submit(work, id="x")
        first = await resting(lingering)
        give_up.open()
        await working.reached()
        await lingering.submit(work, id="y")
        await lingering.poll()
        assert ((await lingering.get("y")).state, bool(first._timer)) == ("Queued", True)


async def test_a_receive_that_was_given_up_leaves_its_signal_to_the_next(lingering):
    give_up, gave_up = Gate(), asyncio.Event()

    @lingering.task
    async def work(ctx: Context):
        await abandon(ctx.receive("n"), give_up.hold())
        gave_up.set()
        return await ctx.receive("n")

    async with lingering:
        await lingering.submit(work, id="x")
        await resting(lingering)
        give_up.open()
        await gave_up.wait()
        await asyncio.gather(*(lingering.signal("x", "n", number) for number in (1, 2)))
        assert (await lingering.wait("x")).result == 1


async def test_a_branch_that_finds_no_worker_for_its_step_is_not_forgotten(lingering):
    lingering.configure(concurrency=1)
    before_step, asked, other = Gate(), asyncio.Event(), Gate()
    lingering.task(name="other")(other.hold)

    @lingering.task
    async def work(ctx: Context):
        async def ask():
            await before_step.hold()
            asked.set()
            await ctx.step("ask", lingering.signal, "x", "answer")

        await asyncio.gather(ctx.receive("answer"), ask())

    async with lingering:
        await lingering.submit(work, id="x")
        first = await resting(lingering)
        await lingering.submit("other")
        await other.reached()
        before_step.open()
        await asked.wait()
        first.hurry()
        while first in runs(lingering):
            await lingering.poll()
        other.open()
        assert (await lingering.wait("x")).state == "Succeeded"


async def test_a_parent_ends_after_giving_up_a_map_that_was_half_stored(service, monkeypatch):
    monkeypatch.setattr("sluicegate.ownership.children.CHILDREN_PER_COMMIT", 2)
    service.task(name="child")(lambda number: number)

    @service.task
    async def work(ctx: Context):
        await abandon(ctx.map("all", "child", range(5)), storing.reached(), storing.open)

    async with service:
        storing = Commits(service).hold(Spawn)
        task = await run(service, work)
        below = await children(service, task.id)
    assert [each.state for each in (task, *below)] == ["Succeeded"] * 3


async def test_a_parent_waits_for_a_child_whose_restart_it_gave_up(service):
    child_gate, holds = Gate(), []

    @service.task
    async def child(ctx: Context):
        if not holds:
            raise ValueError("the first time")
        await child_gate.hold()

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context):
        if ctx.attempt == 1:
            await (await ctx.spawn("child", child)).result()
        holds.append(storing := commits.hold(Spawn))
        await abandon(ctx.spawn("child", child), storing.reached(), storing.open)

    async with service:
        commits = Commits(service)
        await service.submit(work, id="x")
        await child_gate.reached()
        while len(runs(service)) > 1:
            await service.poll()
        assert not (await service.get("x")).done
        child_gate.open()
        assert (await service.wait("x")).state == "Succeeded"


async def test_a_waiting_branch_ends_with_its_handler_even_if_it_once_caught_a_cancel(lingering):
    leave, branches = Gate(), []

    @lingering.task
    async def work(ctx: Context):
        async def branch():
            asyncio.current_task().cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await ctx.receive("never")

        branches.append(asyncio.create_task(branch()))
        await leave.hold()

    async with lingering:
        await lingering.submit(work, id="x")
        await resting(lingering)
        leave.open()
        assert ((await lingering.wait("x")).state, branches[0].cancelled()) == ("Succeeded", True)


@pytest.mark.parametrize("shield_is_first", [False, True])
async def test_a_shield_in_another_branch_puts_off_the_park(parking, shield_is_first):
    gate, reasons = Gate(), []

    @parking.task
    async def work(ctx: Context):
        async def shielded():
            with ctx.shield():
                await gate.hold()
                reasons.append(ctx.stop_reason)
            await ctx.step("ask", parking.signal, "x", "answer")

        branches = [ctx.receive("answer"), shielded()]
        await asyncio.gather(*(reversed(branches) if shield_is_first else branches))

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        for _ in range(10):
            await parking.poll()
        gate.open()
        task = await parking.wait("x")
    assert (task.state, set(reasons)) == ("Succeeded", {None})


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_harness_forces_no_replay_under_a_shield(is_async):
    async def coroutine(ctx: Context):
        with ctx.shield():
            return await ctx.step("step", abs, -1)

    def thread(ctx: Context):
        with ctx.shield():
            return ctx.blocking.step("step", abs, -1)

    service = Service()
    service.task(name="work")(coroutine if is_async else thread)
    async with Harness(service, replay=True) as harness:
        assert (await harness.run("work")).result == 1


@pytest.mark.parametrize("read", ["records", "get"])
async def test_an_error_of_the_nodes_own_fails_the_attempt(parking, read, monkeypatch):
    """The first is met as a woken task loads, and the second as it looks at a failed child."""
    parking.task(name="child")(lambda: 1 / 0)

    @parking.task
    async def work(ctx: Context):
        await ctx.spawn("child", "child")
        await ctx.receive("go")

    async def broken(*_):
        raise RuntimeError("a bug")

    async with parking:
        await parking.submit(work, id="x")
        await waiting(parking, "x", "signal")
        await parking.wait((await children(parking, "x"))[0].id)
        owner = parking._node.store if read == "records" else StoredChildren
        monkeypatch.setattr(owner, read, broken)
        await parking.signal("x", "go")
        task = await parking.wait("x")
    assert (task.state, task.error.message) == ("Failed", "a bug")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("moment", ["in the step", "in the commit"])
async def test_a_cleanup_does_not_wait_for_a_store_that_is_out(service, is_async, moment):
    """Another node may soon take the task, so the cleanup has to come first."""
    entered, release, cleaned = threading.Event(), threading.Event(), threading.Event()
    used = []

    def step():
        entered.set()
        return release.wait(60)

    async def coroutine(ctx: Context):
        try:
            used.append(await ctx.step("step", step))
        finally:
            cleaned.set()

    def thread(ctx: Context):
        try:
            used.append(ctx.blocking.step("step", step))
        finally:
            cleaned.set()

    service.task(name="work")(coroutine if is_async else thread)
    async with service:
        storing = Commits(service).hold(Record)
        await service.submit("work", id="x")
        await asyncio.to_thread(entered.wait)
        if moment == "in the commit":
            release.set()
            await storing.reached()
        service._node.dispatcher.interrupt_all("lost")
        release.set()
        has_cleaned = await asyncio.to_thread(cleaned.wait, 10)
        used_unstored = used[:]
        entered.clear()
        storing.open()
        task = await service.wait("x")
    assert (has_cleaned, task.state, entered.is_set()) == (True, "Succeeded", False)
    assert (used_unstored, used) == ([], [True])


async def test_a_shutdown_leaves_nothing_running_while_the_store_is_out(sqlite_address):
    service, gate = Service(sqlite_address, grace=0, kill_after=0), Gate()

    @service.task
    async def work(ctx: Context):
        await ctx.step("step", gate.hold)

    before = asyncio.all_tasks()
    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        store = service._node.store
        await store._writer.run(lambda: store._writing.execute("PRAGMA query_only = ON").close())
        gate.open()
        while not service._node.committer.fault:
            await asyncio.sleep(0)
    if left := asyncio.all_tasks() - before:
        await asyncio.wait(left)
    async with service:
        assert ((await service.wait("x")).state, gate.arrivals) == ("Succeeded", 2)


def plain(handler):
    """A process handler is a plain `def`, but it may return a coroutine, as a decorator's does."""

    def wrapper(ctx: Context):
        return handler(ctx)

    wrapper.__name__ = wrapper.__qualname__ = handler.__name__
    return wrapper


@plain
async def asks_beside_a_wait(ctx: Context):
    async def ask():
        for number in range(20):
            await ctx.step(f"step-{number}", asyncio.sleep, 0)
        await ctx.emit("asked")

    await asyncio.gather(ctx.receive("answer"), ask())


@plain
async def gives_up_calls(ctx: Context):
    await abandon(ctx.step("step", asyncio.sleep, 0), asyncio.sleep(0))
    await abandon(ctx.receive("answer"), ctx.step("meanwhile", asyncio.sleep, 0))
    await ctx.emit("asked")
    await ctx.receive("answer")


@pytest.mark.parametrize("handler", [asks_beside_a_wait, gives_up_calls])
async def test_a_coroutine_in_a_process_reaches_its_wait(sqlite_address, handler):
    service = Service(sqlite_address, kill_after=60)
    service.configure(linger=0)
    service.task(process=True)(handler)
    async with service:
        await service.submit(handler, id="x")
        await resting(service)
        assert (await service.get("x")).waiting == Waiting("signal", "answer")
        await service.cancel("x")
        assert [each.value async for each in service.output("x")] == ["asked"]
        answers = [each for each in await service.steps("x") if each.name == "answer"]
        assert len(answers) == 1 + (handler is gives_up_calls)


@pytest.mark.parametrize("kind", ["coroutine", "branches", "thread"])
@pytest.mark.parametrize("ending", ["Succeeded", "Cancelled"])
async def test_a_park_and_a_wake_leave_no_garbage(sqlite_address, kind, ending):
    service = Service(sqlite_address)
    service.configure(linger=0)
    service.task(name="child")(lambda: None)

    @service.task
    async def coroutine(ctx: Context):
        await ctx.step("step", lambda: 1)
        await ctx.emit(await (await ctx.spawn("child", "child")).result())
        await ctx.receive("go")

    @service.task
    async def branches(ctx: Context):
        await asyncio.gather(ctx.receive("go"), ctx.step("step", lambda: 1))

    @service.task
    def thread(ctx: Context):
        ctx.blocking.step("step", lambda: 1)
        ctx.blocking.receive("go")

    async def park_and_wake():
        task_id = (await service.submit(kind)).task.id
        await waiting(service, task_id, "signal")
        await (service.signal(task_id, "go") if ending == "Succeeded" else service.cancel(task_id))
        assert (await service.wait(task_id)).state == ending
        await service.poll()

    async with service:
        assert await garbage_from(park_and_wake) == {}
