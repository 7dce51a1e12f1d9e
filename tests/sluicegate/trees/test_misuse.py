"""A durable call that could not be replayed fails its task at once, and says what to do."""

import asyncio
from datetime import datetime

import pytest

from sluicegate import Context, Service
from sluicegate.ownership import journal
from sluicegate.testing import Harness
from tests.support.gates import Gate
from tests.support.trees import run, waiting


async def repeats_a_name(ctx):
    for _ in range(2):
        await ctx.step("same", int)


async def calls_inside_a_step(ctx):
    await ctx.step("outer", ctx.delay, "inner", 1)


async def waits_under_a_shield(ctx):
    with ctx.shield():
        await ctx.receive("go")


async def passes_a_coroutine(ctx):
    await ctx.step("sleep", asyncio.sleep(0))


async def blocks_the_loop(ctx):
    ctx.blocking.emit(1)


async def returns_no_json(ctx):
    await ctx.step("object", lambda: object())


async def gives_a_child_a_key(ctx):
    await ctx.spawn("child", "work", key="k")


async def has_a_blank_name(ctx):
    await ctx.step("", int)


async def forgets_to_await(ctx):
    return bool(ctx.receive("approval"))


def forgets_blocking(ctx):
    ctx.step("skipped", int)


async def forgets_the_name(ctx):
    await ctx.step(abs, 1)


async def spawns_a_function(ctx):
    await ctx.spawn("child", abs, 1)


async def spawns_with_two_inputs(ctx):
    await ctx.spawn("child", "work", 1, 2)


async def gives_a_timeout_as_a_type(ctx):
    await ctx.receive("approval", 60)


async def delays_until_a_time(ctx):
    await ctx.delay("until", datetime.now())


async def goes_too_deep(ctx):
    await (await ctx.spawn("deeper", "work")).result()


async def has_too_many_children(ctx):
    await ctx.map("all", "work", [None] * 100_000)


async def makes_too_many_calls(ctx):
    await asyncio.gather(*(ctx.step(str(n), asyncio.sleep, 0) for n in range(51)))


async def stores_too_much(ctx):
    for number in range(4):
        await ctx.step(str(number), lambda: "x" * 400_000)


async def emits_too_much(ctx):
    for _ in range(3):
        await ctx.emit("x" * 400_000)


@pytest.mark.parametrize(
    ("handler", "advice"),
    [
        (repeats_a_name, "'same' is used twice"),
        (calls_inside_a_step, "inside the step 'outer'"),
        (waits_under_a_shield, "move the call out of the block"),
        (passes_a_coroutine, "needs a function"),
        (blocks_the_loop, "use `await ctx.emit`"),
        (returns_no_json, "cannot be stored"),
        (gives_a_child_a_key, "and not key"),
        (forgets_to_await, "write `await ctx.receive(...)`"),
        (forgets_blocking, "`ctx.blocking.step(...)`"),
        (forgets_the_name, "takes its name first"),
        (spawns_a_function, "declared with @service.task"),
        (spawns_with_two_inputs, "call(handler, ...)"),
        (gives_a_timeout_as_a_type, "timeout=..."),
        (delays_until_a_time, "seconds or a timedelta"),
        (has_a_blank_name, "must not be blank"),
        (has_too_many_children, "100,000 tasks in a tree"),
        (emits_too_much, "16 MiB"),
    ],
)
async def test_misuse_fails_once_with_advice(handler, advice, monkeypatch):
    monkeypatch.setattr(journal, "MAX_OUTPUT_BYTES", 10**6)
    service = Service()
    service.task(name="work", retries=3)(handler)
    async with Harness(service) as harness:
        task = await harness.run("work")
    assert (task.state, task.attempt, task.error.type) == ("Failed", 1, "InvalidCall")
    assert advice in task.error.message


@pytest.mark.parametrize(
    ("handler", "advice"), [(makes_too_many_calls, "ctx.map"), (stores_too_much, "64 MiB")]
)
async def test_a_task_at_a_limit_of_its_records_is_held(handler, advice, monkeypatch):
    monkeypatch.setattr(journal, "MAX_RECORDS", 50)
    monkeypatch.setattr(journal, "MAX_RECORD_BYTES", 10**6)
    service = Service()
    service.task(name="work")(handler)
    async with Harness(service) as harness:
        with pytest.raises(RuntimeError, match=r"is held: .*ctx\.restart") as held:
            await harness.run("work")
    assert advice in str(held.value)


async def test_a_tree_has_at_most_32_levels(parking):
    parking.task(name="work")(goes_too_deep)
    async with parking:
        await run(parking, "work")
        tasks = (await parking.list()).tasks
    assert len(tasks) == 32 and "32 levels" in tasks[0].error.message


async def test_a_tree_counts_the_tasks_of_all_its_levels(parking):
    @parking.task
    async def work(ctx: Context, is_top: bool):
        if is_top:
            return await (await ctx.spawn("one", work, False)).result()
        await ctx.map("rest", work, [False] * 99_999)

    async with parking:
        assert "100,000 tasks in a tree" in (await run(parking, work, True)).error.message


@pytest.mark.parametrize("change", ["type", "call"])
async def test_a_record_that_no_longer_fits_holds_its_task(parking, change):
    def before() -> str:
        return "text"

    def after() -> int:
        return 1

    @parking.task
    async def work(ctx: Context):
        if parking.state.is_edited and change == "call":
            await ctx.delay("value", 1)
        await ctx.step("value", after if parking.state.is_edited else before)
        await ctx.receive("go")

    parking.state.is_edited = False
    async with parking:
        await parking.submit(work, id="x")
        await waiting(parking, "x", "signal")
        parking.state.is_edited = True
        await parking.signal("x", "go")
        assert "a new name" in (await waiting(parking, "x", "code")).waiting.detail


async def test_calls_that_hold_a_worker_or_the_loop_log_a_pointer(caplog):
    service = Service(":memory:")
    service.task(name="other")(lambda: None)

    @service.task
    async def holds_everything(ctx: Context):
        ctx.sleep(0)
        await run(service, "other")

    async with service:
        await run(service, holds_everything)
    assert "await ctx.delay" in caplog.text and "use ctx.spawn" in caplog.text


async def test_a_step_in_the_cleanup_of_a_cancel_is_refused(service):
    gate = Gate()

    @service.task
    async def work(ctx: Context):
        try:
            await gate.hold()
        finally:
            await ctx.step("cleanup", int)

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        assert "use ctx.add_undo" in (await service.cancel("x")).error.message
