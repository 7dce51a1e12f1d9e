"""No child outlives its parent, and Cancelled means that the whole tree has been undone."""

import asyncio
from datetime import date

import pytest

from sluicegate import (
    Context,
    InvalidRequest,
    NotRetryable,
    Progress,
    QueueFull,
    Retry,
    TaskCancelled,
    TaskFailed,
    TaskNotFound,
    Waiting,
    call,
)
from tests.support.gates import Gate, until
from tests.support.trees import children, outcomes, run, waiting


async def test_three_levels_run_on_one_worker_and_never_use_a_second(service):
    service.configure(concurrency=1)
    at_once = []

    @service.task
    async def leaf(day: int) -> date:
        workers = service._node.dispatcher._workers
        at_once.append(1 - workers.free([]) - workers.ended)  # An ending may await its commit.
        return date(2030, 1, day)

    @service.task
    async def middle(ctx: Context, first: int, last: int) -> list[date]:
        return await ctx.map("days", leaf, range(first, last))

    @service.task
    async def top(ctx: Context):
        one = await ctx.spawn("one", call(middle, 1, last=3))
        rest = await ctx.map("rest", [call(middle, 3, 5), call(middle, 5, 5)])
        return [[day.day for day in days] for days in (await one.result(), *rest)]

    async with service:
        task = await run(service, top, priority=2, meta={"request": "r"})
        below = await children(service, task.id)
    assert (task.result, task.attempt, at_once) == ([[1, 2], [3, 4], []], 1, [1] * 4)
    assert task.progress == Progress(1, "2 of 2")
    assert {(each.parent, each.priority, each.meta["request"]) for each in below} == {
        (task.id, 2, "r")
    }


async def test_a_map_of_several_commits_keeps_its_order(service):
    service.task(name="double")(double)

    @service.task
    async def work(ctx: Context):
        return await ctx.map("all", "double", range(2500)) == list(range(0, 5000, 2))

    async with service:
        assert (await run(service, work)).result is True


async def double(number: int) -> int:
    return 2 * number


@pytest.mark.parametrize(
    ("ending", "state"),
    [("returns", "Succeeded"), ("raises", "Failed"), ("is cancelled", "Succeeded")],
)
async def test_a_parent_that_returns_first_waits_and_answers_for_its_child(service, ending, state):
    gate, runs = Gate(), []

    @service.task
    async def child():
        await gate.hold()
        assert ending == "returns"

    @service.task
    async def parent(ctx: Context):
        runs.append((await ctx.spawn("child", child)).id)
        return "early"

    async with service:
        await service.submit(parent, id="x")
        assert (await waiting(service, "x", "children")).result is None
        await gate.reached()
        await service.cancel(runs[0]) if ending == "is cancelled" else gate.open()
        task = await service.wait("x")
    assert (task.state, task.result, len(runs)) == (
        state,
        "early" if state == "Succeeded" else None,
        1,
    )
    assert state == "Succeeded" or "the child 'child'" in task.error.message


async def test_a_map_cancels_the_rest_waits_for_them_and_then_raises(service):
    started, cleaning, events = Gate(), Gate(), []

    @service.task
    async def child(number: int):
        if number == 1:
            await started.reached()
            raise ValueError("no")
        try:
            await started.hold()
        finally:
            await cleaning.hold()
            events.append("cleaned")

    @service.task
    async def parent(ctx: Context):
        try:
            await ctx.map("all", child, [0, 1])
        except TaskFailed as failure:
            events.append(failure.task.error.message)

    async with service:
        await service.submit(parent, id="x")
        await cleaning.reached()
        await service.poll()
        cleaning.open()
        assert (await service.wait("x")).state == "Succeeded"
        assert [each.state for each in await children(service, "x")] == ["Cancelled", "Failed"]
    assert events == ["cleaned", "no"]


async def test_errors_can_stand_in_place_and_a_child_can_be_cancelled(service):
    service.task(name="invert")(lambda number: 1 / number)
    service.task(name="held")(Gate().hold)

    @service.task
    async def parent(ctx: Context):
        child = await ctx.spawn("held", "held")
        assert (await child.cancel()).state == "Cancelled"
        with pytest.raises(TaskCancelled):
            await child.result()
        results = await ctx.map("all", "invert", [1, 0, 2], return_errors=True)
        return [each.task.error.type if isinstance(each, TaskFailed) else each for each in results]

    async with service:
        assert (await run(service, parent)).result == [1, "ZeroDivisionError", 0.5]


def undoing(service):
    """A tree whose leaf holds until it is cancelled, with undos at each level."""
    events, leaf_gate, cleaning, undo_gate = [], Gate(), Gate(), Gate()

    @service.task
    async def undo(name: str):
        await undo_gate.hold()
        events.append(name)
        assert name not in service.state.failing

    @service.task
    async def done(ctx: Context):
        await ctx.add_undo("own", undo, "of the finished child")

    @service.task
    async def leaf(ctx: Context):
        await ctx.add_undo("own", undo, "of the leaf")
        try:
            await leaf_gate.hold()
        finally:
            await cleaning.hold()
            events.append("leaf cleaned")

    @service.task
    async def middle(ctx: Context):
        await (await ctx.spawn("leaf", leaf)).result()

    @service.task
    async def top(ctx: Context):
        await ctx.add_undo("first", undo, "first")
        await ctx.step("work", events.append, "work")
        await (await ctx.spawn("done", done)).result()
        await ctx.add_undo("last", undo, "last")
        await (await ctx.spawn("middle", middle)).result()

    service.state.failing = set()
    return events, leaf_gate, cleaning, undo_gate


UNDONE = ["work", "leaf cleaned", "of the leaf", "last", "of the finished child", "first"]


async def test_a_cancel_answers_after_every_cleanup_and_then_every_undo(service):
    events, leaf_gate, cleaning, undo_gate = undoing(service)
    async with service:
        await service.submit("top", id="x")
        await leaf_gate.reached()
        cancelling = asyncio.create_task(service.cancel("x"))
        for gate in (cleaning, undo_gate):
            await gate.reached()
            assert ((await service.get("x")).state, cancelling.done()) == ("Cancelling", False)
            for undo in (await service.list(kind="undo")).tasks:
                with pytest.raises(InvalidRequest, match="is an undo"):
                    await service.cancel(undo.id)
                await service.cancel("x", wait=0)
            gate.open()
        task = await cancelling
        assert all(each.done for each in (await service.list()).tasks)
    assert (task.state, task.cleanup, task.undo, events) == (
        "Cancelled",
        "finished",
        "finished",
        UNDONE,
    )


async def test_no_undo_runs_in_a_tree_that_succeeds(service):
    events, *gates = undoing(service)
    for gate in gates:
        gate.open()
    async with service:
        task = await run(service, "top")
    assert (task.state, task.undo, events) == ("Succeeded", None, ["work", "leaf cleaned"])


@pytest.mark.parametrize("failing", ["last", "of the leaf"])
async def test_after_a_failed_undo_the_rest_run_and_the_root_waits_for_its_retry(service, failing):
    events, leaf_gate, cleaning, undo_gate = undoing(service)
    cleaning.open(), undo_gate.open(), service.state.failing.add(failing)
    async with service:
        await service.submit("top", id="x")
        await leaf_gate.reached()
        assert ((await service.cancel("x")).undo, events) == ("failed", UNDONE)
        with pytest.raises(NotRetryable, match="undo that failed"):
            await service.retry("x")
        with pytest.raises(NotRetryable, match="retry the root"):
            await service.retry((await service.list(kind="middle")).tasks[0].id)

        service.state.failing.clear()
        [failed] = (await service.list(state="Failed")).tasks
        await service.wait((await service.retry(failed.id)).id)
        assert (await service.get("x")).undo == "finished"

        events.clear(), leaf_gate.open()
        await service.retry("x")
        task = await service.wait("x")
    assert (task.state, task.undo, events) == ("Succeeded", None, ["work", "leaf cleaned"])


async def test_a_final_failure_stops_the_children_and_undoes_before_it_is_failed(service):
    gate, undo_gate = Gate(), Gate()
    service.task(name="held")(gate.hold)
    service.task(name="undo")(undo_gate.hold)

    @service.task
    async def parent(ctx: Context):
        await ctx.add_undo("undo", "undo")
        await ctx.spawn("held", "held")
        await ctx.step("started", gate.reached)
        raise ValueError("no")

    async with service:
        await service.submit(parent, id="x")
        assert (await waiting(service, "x", "undo")).state == "Running"
        assert (await children(service, "x"))[0].state == "Cancelled"
        undo_gate.open()
        task = await service.wait("x")
    assert (task.state, task.error.message, task.undo) == ("Failed", "no", "finished")


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_retry_runs_again_the_children_that_failed_or_were_stopped(service, by_hand):
    runs, gate = [], Gate()

    @service.task
    async def child(name: str, ctx: Context):
        await ctx.step("once", runs.append, f"step of {name}")
        runs.append(name)
        if ctx.attempt == 1 and name == "stopped":
            await gate.hold()
        if ctx.attempt == 1 and name == "failed":
            await gate.reached()
            raise OSError
        return name

    @service.task(retries=int(not by_hand), backoff=0)
    async def parent(ctx: Context):
        fine = await (await ctx.spawn("fine", child, "fine")).result()
        stopped = await ctx.spawn("stopped", child, "stopped")
        return [fine, *await ctx.map("failed", child, ["failed"]), await stopped.result()]

    async with service:
        task = await run(service, parent)
        if by_hand:
            task = await service.wait((await service.retry(task.id)).id)
        assert (task.result, task.attempt) == (["fine", "failed", "stopped"], 2)
        assert [each.attempt for each in await children(service, task.id)] == [1, 2, 2]
    assert sum(each.startswith("step") for each in runs) == 3


async def test_children_go_on_through_a_retry_that_the_parent_asks_for(service):
    gate = Gate()
    service.task(name="held")(gate.hold)

    @service.task
    async def parent(ctx: Context):
        child = await ctx.spawn("held", "held")
        await ctx.step("started", gate.reached)
        if ctx.attempt == 1:
            raise Retry(0, counts=False)
        gate.open()
        await child.result()

    async with service:
        assert ((await run(service, parent)).state, gate.arrivals) == ("Succeeded", 1)


@pytest.mark.parametrize(("has_child", "state"), [(True, "Cancelled"), (False, "Succeeded")])
async def test_a_result_is_discarded_only_if_the_cancel_stopped_a_child(service, has_child, state):
    gate = Gate()
    service.task(name="held")(Gate().hold)

    @service.task
    async def parent(ctx: Context):
        await ctx.map("none", "held", [])
        if has_child:
            await ctx.spawn("held", "held")
        try:
            await gate.hold()
        except asyncio.CancelledError:
            return "anyway"

    async with service:
        await service.submit(parent, id="x")
        await gate.reached()
        assert (await service.cancel("x")).state == state
        assert await outcomes(service, "x") == [state.lower()]


async def test_a_tree_takes_one_slot_and_its_children_go_before_younger_roots(parking):
    parking.configure(capacity=2, concurrency=1)
    gate, order = Gate(), []

    @parking.task
    async def note(name: str):
        await gate.hold()
        order.append(name)

    @parking.task
    async def parent(ctx: Context):
        await ctx.step("younger", younger)
        await ctx.map("all", note, "abc")

    async def younger():
        await parking.submit(note, "younger", id="y")

    async with parking:
        await parking.submit(parent, id="x")
        assert (await waiting(parking, "x", "children")).waiting == Waiting("children", "all")
        while not (await parking._node.store.summary()).waiting.get("parent"):  # It is not parked.
            await parking.poll()
        with pytest.raises(QueueFull):
            await parking.submit(note, "refused")
        gate.open()
        await parking.wait("y")
    assert order == [*"abc", "younger"]


async def test_a_parent_shows_the_progress_of_its_map(service):
    gate = Gate()

    @service.task
    async def child(holds: bool):
        await gate.hold() if holds else None

    @service.task
    async def parent(ctx: Context):
        await ctx.map("all", child, [True, False, False, False])

    async with service:
        await service.submit(parent, id="x")
        assert not (await until(service, "x", progress=Progress(0.75, "3 of 4"))).done


async def test_a_tree_is_kept_while_its_root_lives_and_pruned_with_it(parking):
    parking.configure(retention=0)
    parking.task(name="double")(double)

    @parking.task
    async def middle(ctx: Context):
        await ctx.emit(await ctx.map("all", "double", range(3)))
        await ctx.add_undo("undo", "double", 1)

    @parking.task
    async def top(ctx: Context):
        await (await ctx.spawn("middle", middle)).result()
        await ctx.receive("go")

    async with parking:
        await parking.submit(top, id="x")
        await waiting(parking, "x", "signal")
        await parking.poll(), await parking.poll()
        assert len((await parking.list()).tasks) == 5
        await parking.signal("x", "go")
        while (await parking.list()).tasks:
            await parking.poll()
        with pytest.raises(TaskNotFound):
            await parking.steps("x")
        for table in ("journals", "records", "undos", "signals", "chunks", "tasks"):
            assert await rows_in(parking, table) == 0, table


async def rows_in(service, table):
    store = service._node.store
    if hasattr(store, "_readers"):
        return (await store._readers.fetch(f"SELECT count(*) FROM sluicegate.{table}"))[0][0]
    sql = f"SELECT count(*) FROM {table}"
    return await store._writer.run(lambda: store._writing.execute(sql).fetchone()[0])
