"""`ctx.restart`, `ctx.should_restart` and `ctx.patched`: tasks that go on for months."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, aclosing, closing, suppress

import psycopg
import pytest

from sluicegate import Context, Service, TaskConflict, TaskFailed, call
from sluicegate.durable import past
from sluicegate.ownership import journal
from sluicegate.store import is_postgres
from sluicegate.store.commands import Park, Prune
from sluicegate.store.constants import KEPT_SIGNALS
from sluicegate.testing import Harness
from tests.support.commits import Commits
from tests.support.gates import Gate
from tests.support.trees import children, run, waiting


async def restarted(service, task_id, times=1):
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if task.restarts >= times:
                return task
    raise AssertionError(f"{task_id} ended as {task}")


async def prune(service):
    while (await service._node.store.commit([Prune(1000)])).results[0]:
        pass


async def test_a_restart_waits_for_the_children_and_then_drops_the_past(service):
    gate, done = Gate(), []

    @service.task
    async def note(text: str):
        done.append(text)

    @service.task
    async def slow():
        await gate.hold()

    @service.task
    async def work(ctx: Context, turn: int, label: str = "first"):
        await ctx.step("same", done.append, f"step {turn}")
        await ctx.add_undo("undo", note, f"undo {turn}")
        await ctx.emit("same")
        if turn == 0:
            await ctx.spawn("child", slow)
            try:
                await ctx.restart(call(work, 1, label="second"))
            finally:
                await ctx.step("close", done.append, "closed")
        await ctx.receive("never")

    async with service:
        await service.submit(call(work, 0), id="t", key="k", group="g")
        assert (await waiting(service, "t", "children")).restarts == 0
        gate.open()
        task = await restarted(service, "t")
        assert (task.input, task.key, task.group) == ({"turn": 1, "label": "second"}, "k", "g")
        assert (await waiting(service, "t", "signal")).attempt == 1
        assert [each.name for each in await service.steps("t")] == ["same", "undo", "never"]
        await prune(service)
        assert await children(service, "t") == []
        assert len(await service.steps("t")) == 3

        assert not (await service.submit(call(work, 0), id="t")).accepted
        with pytest.raises(TaskConflict):
            await service.submit(call(work, 1, label="second"), id="t")
        await service.cancel("t")
        assert done == ["step 0", "closed", "step 1", "undo 1"]
        assert [(c.number, c.value) async for c in service.output("t")] == [
            (1, "same"),
            (2, "same"),
        ]


async def test_a_signal_that_another_branch_had_not_seen_goes_back_in_its_place(service):
    gate = Gate()

    @service.task
    async def slow():
        await gate.hold()

    @service.task
    async def work(ctx: Context, is_first: bool = True):
        if is_first:
            await ctx.spawn("child", slow)
            await asyncio.gather(ctx.receive("say"), ctx.restart(False), return_exceptions=True)
        return [await ctx.receive("say"), await ctx.receive("say")]

    async with service:
        await service.submit(work, id="t")
        await waiting(service, "t", "signal")
        for value in "ab":
            await service.signal("t", "say", value)
        gate.open()
        assert await service.result("t") == ["a", "b"]


async def test_a_cancel_beats_a_restart_and_runs_the_undos(parking):
    undone, gate = [], Gate()

    @parking.task
    async def undo():
        undone.append(True)

    @parking.task
    async def work(ctx: Context):
        await ctx.add_undo("undo", undo)
        with ctx.shield():
            await gate.hold()
            await ctx.restart()

    async with parking:
        await parking.submit(work, id="t")
        await gate.reached()
        await parking.cancel("t", wait=0)
        gate.open()
        task = await parking.wait("t")
    assert (task.state, task.restarts, undone) == ("Cancelled", 0, [True])


async def test_a_signal_that_is_stored_in_the_restarts_commit_is_kept(parking):
    @parking.task
    async def work(ctx: Context, is_first: bool = True):
        return await (ctx.restart(False) if is_first else ctx.receive("say"))

    async with parking:
        gate = Commits(parking).hold(Park)
        await parking.submit(work, id="t")
        await gate.reached()
        async with (other := Service(parking.settings.store)).connect():
            await other.signal("t", "say", "kept")
        gate.open()
        assert await parking.result("t") == "kept"


async def test_each_restart_has_all_of_the_retries_and_a_child_may_restart(parking):
    @parking.task(retries=1, backoff=0)
    async def counter(ctx: Context, turn: int) -> int:
        if ctx.attempt == turn + 1:
            raise ValueError
        return turn if turn == 3 else await ctx.restart(turn + 1)

    @parking.task(retries=1, backoff=0)
    async def parent(ctx: Context):
        results = await ctx.map("count", counter, [0, 3] if ctx.attempt == 1 else [3, 0])
        if ctx.attempt == 1:
            raise ValueError
        return results

    async with parking:
        task = await run(parking, parent)
        assert task.result == [3, 3]
        assert [each.restarts for each in await children(parking, task.id)] == [3, 0]


async def test_a_child_whose_undo_failed_is_kept_until_that_succeeds(parking):
    @parking.task
    async def refund(ctx: Context):
        if ctx.attempt == 1:
            raise ValueError

    @parking.task
    async def charge(ctx: Context):
        await ctx.add_undo("refund", refund)
        raise ValueError

    @parking.task
    async def work(ctx: Context, is_first: bool = True):
        if is_first:
            with suppress(TaskFailed):
                await (await ctx.spawn("charge", charge)).result()
            await ctx.restart(False)
        await ctx.receive("never")

    async with parking:
        await parking.submit(work, id="t")
        assert (await restarted(parking, "t")).undo == "failed"
        await prune(parking)
        [child] = await children(parking, "t")
        [undo] = await children(parking, child.id)
        await parking.retry(undo.id)
        await parking.wait(undo.id)
        await prune(parking)
        assert await children(parking, "t") == []


async def test_the_oldest_output_is_dropped_past_its_limit(parking, monkeypatch):
    monkeypatch.setattr(journal, "MAX_OUTPUT_BYTES", 25)

    @parking.task
    async def work(ctx: Context, turn: int):
        await ctx.emit(f"turn {turn:03}")
        await ctx.delay("wake", 0.001)
        if turn < 6:
            await ctx.restart(turn + 1)

    async with parking:
        task = await run(parking, work, 1)
        assert [each.number async for each in parking.output(task.id)] == [4, 5, 6]


async def test_a_signal_id_is_known_until_enough_later_signals_have_been_taken(parking):
    parking.configure(linger=600)

    @parking.task
    async def work(ctx: Context, counts: list[int]):
        await asyncio.gather(*(ctx.receive("say") for _ in range(counts[0])))
        await ctx.restart(counts[1:] or [1])

    async def send(*ids):
        return await asyncio.gather(*(parking.signal("t", "say", signal_id=str(id)) for id in ids))

    async with parking:
        await parking.submit(work, [1, KEPT_SIGNALS - 1, 1], id="t")
        await send("first")
        await send(*range(KEPT_SIGNALS - 1))
        await restarted(parking, "t", 2)
        assert await send("first", "last") == [False, True]
        await restarted(parking, "t", 3)
        assert await send(0, "first") == [False, True]


def blocking_chat(ctx: Context, said: list[int]):
    while not ctx.should_restart:
        request = ctx.blocking.request("say", int)
        said.append(request.value)
        request.reply(said)
    ctx.blocking.restart(said)


async def chat(ctx: Context, said: list[int]):
    while not ctx.should_restart:
        request = await ctx.request("say", int)
        said.append(request.value)
        await request.reply(said)
    await ctx.restart(said)


@pytest.mark.parametrize("place", ["coroutine", "thread", "process"])
async def test_should_restart_is_the_same_on_every_replay(place, monkeypatch):
    monkeypatch.setattr(journal, "LONG_RECORDS", 3)
    service = Service()
    handler = chat if place == "coroutine" else blocking_chat
    service.task(handler, process=place == "process")
    async with Harness(service, replay=True) as harness:
        task = await harness.start(handler, [])
        for turn in range(9):
            assert await harness.ask(task, "say", turn) == list(range(turn + 1))
        assert (await service.get(task.id)).restarts == 2


def deployed(address, handler, version):
    service = Service(address, grace=0, version=version)
    service.configure(linger=0)
    service.task(handler, name="work")
    return service


async def test_a_deploy_that_adds_should_restart_frees_a_held_task_and_loses_no_turn(
    address, monkeypatch
):
    monkeypatch.setattr(journal, "LONG_RECORDS", 2)
    monkeypatch.setattr(journal, "MAX_RECORDS", 4)

    async def endless(ctx: Context, said: list[int]):
        while True:
            await (await ctx.request("say", int)).reply()

    async with deployed(address, endless, "1") as service:
        await service.submit("work", [], id="t")
        for turn in range(4):
            await service.ask("t", "say", turn)
        assert "limit of 4" in (await waiting(service, "t", "code")).waiting.detail
    async with deployed(address, chat, "2") as service:
        assert await service.ask("t", "say", 4) == [0, 1, 2, 3, 4]
        await restarted(service, "t")


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("versions", ["1232", "1111"])
async def test_patched_is_false_for_just_the_turns_that_old_code_ran(address, names, versions):
    def handler(has_patch):
        async def talk(ctx, name):
            billed = []
            while True:
                request = await ctx.request(name, int)
                await ctx.step(f"{name}-{request.value}", str)
                if has_patch and await ctx.patched("billing"):
                    billed.append(
                        await ctx.step(f"bill-{name}-{request.value}", int, request.value)
                    )
                await request.reply(billed)

        async def work(ctx: Context):
            if len(names) == 1:
                await talk(ctx, names)
            await asyncio.gather(*(talk(ctx, name) for name in names))

        return work

    turns = [(False, []), (True, [1]), (False, []), (True, [1, 3])]  # The third is a rollback.
    for turn, (version, (has_patch, billed)) in enumerate(zip(versions, turns, strict=True)):
        async with deployed(address, handler(has_patch), version) as service:
            await service.submit("work", id="t")
            for name in names:
                assert await service.ask("t", name, turn) == billed
            await waiting(service, "t", "signal")


@pytest.mark.parametrize("waits", ["with a timeout", "beside a branch", "for another signal"])
async def test_a_call_that_a_deploy_removed_does_not_keep_a_task_in_its_past(
    address, monkeypatch, waits
):
    monkeypatch.setattr(journal, "LONG_RECORDS", 1)

    def handler(is_new):
        async def talk(ctx):
            for turn in range(9):
                async with asyncio.timeout(600 if waits == "with a timeout" else None):
                    request = await ctx.request("say")
                await request.reply(is_new and [await ctx.patched("p"), ctx.should_restart])
                if not is_new:
                    await ctx.step(f"removed-{turn}", str)
                    if waits == "for another signal":
                        await ctx.receive("removed")

        async def work(ctx: Context):
            if waits == "beside a branch":
                await asyncio.gather(talk(ctx), ctx.receive("stop"))
            await talk(ctx)

        return work

    async with deployed(address, handler(is_new=False), "1") as service:
        await service.submit("work", id="t")
        await service.ask("t", "say")
        await waiting(service, "t", "signal")
    async with deployed(address, handler(is_new=True), "2") as service:
        await service.signal("t", "removed")
        assert (await service.ask("t", "say"))[0]
        assert await service.ask("t", "say") == [True, True]


@pytest.mark.parametrize("new_version", ["1", "2"])
@pytest.mark.parametrize(("call", "false_for"), [("delay", 1), ("step", 4)])
async def test_a_last_record_that_no_call_reaches_is_left_behind(
    address, monkeypatch, new_version, call, false_for
):
    monkeypatch.setattr(journal, "LONG_RECORDS", 1)
    monkeypatch.setattr(past, "ADDED_CALLS", 3)

    async def old(ctx: Context):
        await ctx.step("kept", str)
        await ctx.delay("removed", 600)

    async def new(ctx: Context):
        await ctx.step("kept", str)
        answers = []
        while not ctx.should_restart and len(answers) < 9:
            name = f"new-{len(answers)}"
            await (ctx.delay(name, 0) if call == "delay" else ctx.step(name, str))
            answers.append(await ctx.patched("p"))
        await ctx.delay("replay", 0.05)
        return answers

    async with deployed(address, old, "1") as service:
        await service.submit("work", id="t")
        await waiting(service, "t", "time")
        await service.cancel("t")
    async with deployed(address, new, new_version) as service:
        await service.retry("t")
        answers = await service.result("t")
    assert answers == [False] * false_for + [True]


async def test_patched_is_false_for_old_turns_after_any_number_of_added_waits(address):
    def handler(is_new):
        async def work(ctx: Context):
            for number in range(3 * is_new):
                await ctx.delay(f"added-{number}", 0)
            answers = []
            for _ in range(2):
                await ctx.receive("say")
                answers.append(is_new and await ctx.patched("p"))
            return answers

        return work

    async with deployed(address, handler(is_new=False), "1") as service:
        await service.submit("work", id="t")
        await service.ask("t", "say")
        await waiting(service, "t", "signal")
    async with deployed(address, handler(is_new=True), "2") as service:
        await service.signal("t", "say")
        assert await service.result("t") == [False, True]


async def test_patched_is_false_before_a_submit_that_old_code_made(address):
    def handler(is_new):
        async def work(ctx: Context, is_child: bool):
            if is_child:
                return await ctx.receive("go")
            child = await ctx.spawn("child", "work", True)
            is_patched = is_new and await ctx.patched("p")
            await service.submit("work", True, id="new" if is_patched else "old")
            await child.result()
            return is_patched

        return work

    async with deployed(address, handler(is_new=False), "1") as service:
        await service.submit("work", False, id="t")
        await waiting(service, "t", "children")
    async with deployed(address, handler(is_new=True), "2") as service:
        [child] = await children(service, "t")
        await service.signal(child.id, "go")
        assert await service.result("t") is False


@pytest.mark.parametrize(
    ("input", "advice"), [("text", "cannot restart with this"), (call("other"), "its own kind")]
)
async def test_a_restart_that_could_not_run_fails_with_advice(input, advice):
    service = Service()
    service.task(lambda: None, name="other")

    @service.task
    async def work(ctx: Context, turn: int):
        await ctx.restart(input)

    async with Harness(service) as harness:
        assert advice in (await harness.run(work, 0)).error.message


@pytest.mark.parametrize("is_in_step", [False, True])
async def test_output_holds_a_task_at_its_limit_until_a_deploy_restarts_it(
    address, monkeypatch, is_in_step
):
    monkeypatch.setattr(journal, "LONG_BYTES", 1000)
    monkeypatch.setattr(journal, "MAX_OUTPUT_BYTES", 4000)
    turns = []

    def handler(restarts):
        async def work(ctx: Context, turn: int):
            async def say(turn):
                turns.append(turn)
                if is_in_step:
                    await ctx.emit(f"{turn:0700}")

            while turn < 8:
                if restarts and ctx.should_restart:
                    await ctx.restart(turn)
                await ctx.step(f"say-{turn}", say, turn)
                if not is_in_step:
                    await ctx.emit(f"{turn:0700}")
                turn += 1

        return work

    for version in "12":
        async with deployed(address, handler(restarts=False), version) as service:
            await service.submit("work", 0, id="t")
            await service.poll()
            assert "16 MiB" in (await waiting(service, "t", "code")).waiting.detail
    assert turns == [*range(6)]
    async with deployed(address, handler(restarts=True), "3") as service:
        await service.result("t")
        assert (await service.get("t")).restarts == 1
        assert [int(each.value) async for each in service.output("t")][-3:] == [5, 6, 7]
    assert turns == [*range(8)]


async def test_should_restart_counts_the_output_of_steps_that_a_replay_skips(parking, monkeypatch):
    monkeypatch.setattr(journal, "LONG_BYTES", 1000)

    @parking.task
    async def work(ctx: Context):
        await ctx.step("say", ctx.emit, "x" * 1000)
        await ctx.delay("wake", 0.05)
        before = ctx.should_restart
        await ctx.step("next", str)
        return before, ctx.should_restart

    async with parking:
        assert (await run(parking, work)).result == [False, True]


async def test_a_restart_frees_the_room_of_its_grandchildren(parking, address):
    @parking.task
    async def leaf(number: int): ...

    @parking.task
    async def branch(ctx: Context):
        await ctx.map("leaves", leaf, range(3))

    @parking.task
    async def loop(ctx: Context, turn: int):
        await (await ctx.spawn("branch", branch)).result()
        if turn < 2:
            await ctx.restart(turn + 1)

    @parking.task
    async def top(ctx: Context):
        await (await ctx.spawn("loop", loop, 0)).result()

    async with parking:
        await run(parking, top)
    connect, schema = (
        (psycopg.connect, "sluicegate") if is_postgres(address) else (sqlite3.connect, "main")
    )
    with closing(connect(address)) as store:
        counts = store.execute(f"SELECT descendants FROM {schema}.journals ORDER BY seq").fetchall()
    assert counts[0] == (1 + 1 + 3,)


@pytest.mark.parametrize("new_version", ["0", "2"])
@pytest.mark.parametrize("timeout", [None, 600])
async def test_a_deploy_wakes_a_task_whose_signal_it_no_longer_waits_for(
    address, new_version, timeout
):
    runs = []

    async def old(ctx: Context):
        runs.append("old")
        await ctx.receive("approval", timeout=timeout)

    async def new(ctx: Context):
        runs.append("new")

    async with AsyncExitStack() as last:
        async with deployed(address, old, "1") as service:
            await service.submit("work", id="t")
            await waiting(service, "t", "signal")
            newer = await last.enter_async_context(deployed(address, new, new_version))
            for node in (service, newer) * 2:
                await node.poll()
            assert runs == ["old"]  # Nothing is woken while the nodes differ.
        await newer.poll()
        await newer.result("t", timeout=10)
    assert runs == ["old", "new"]
