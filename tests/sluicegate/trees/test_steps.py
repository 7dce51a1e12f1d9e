"""Steps, delays, signals and output: what a replay returns, and what it does not do again."""

import asyncio
import dataclasses
import threading
import uuid
from datetime import date, datetime, timedelta

import pytest

from sluicegate import (
    Context,
    DoNotRetry,
    MailboxFull,
    QueueFull,
    Retry,
    Service,
    StepFailed,
    TaskEnded,
    TaskNotFound,
    Waiting,
)
from sluicegate.testing import Harness
from tests.support.gates import Gate, until
from tests.support.trees import outcomes, run, waiting


@dataclasses.dataclass
class Page:
    day: date
    words: tuple[str, ...]


async def test_a_step_runs_once_and_returns_the_same_value_on_every_run(parking):
    calls, seen = [], []

    def read(number: int) -> Page:
        calls.append(threading.current_thread())
        return Page(date(2030, 1, number), ("a",))

    @parking.task
    async def work(ctx: Context):
        seen.append(await ctx.step("read", read, 2))
        return await ctx.receive("go", int)

    async with parking:
        await parking.submit(work, id="x")
        task = await waiting(parking, "x", "signal")
        assert (task.state, task.waiting) == ("Running", Waiting("signal", "go"))
        assert await outcomes(parking, "x") == [None]
        assert await parking.signal("x", "go", 7)
        task = await parking.wait("x")
        steps = await parking.steps("x")
    assert (task.result, task.attempt, seen) == (7, 1, [Page(date(2030, 1, 2), ("a",))] * 2)
    assert len(calls) == 1 and calls[0] is not threading.current_thread()
    assert [(each.name, each.type, each.state, each.result) for each in steps] == [
        ("read", "step", "succeeded", {"day": "2030-01-02", "words": ["a"]}),
        ("go", "receive", "succeeded", 7),
    ]


async def test_a_caught_failure_and_a_timed_out_receive_replay_the_same_way(parking):
    calls, paths = [], []

    async def flaky():
        calls.append(1)
        raise KeyError("gone")

    @parking.task
    async def work(ctx: Context):
        paths.append(path := [])
        try:
            await ctx.step("flaky", flaky)
        except StepFailed as failure:
            path.append(failure.error.type)
        try:
            await ctx.receive("late", timeout=0)
        except TimeoutError:
            path.append("timed out")
        await ctx.receive("go")
        return await ctx.receive("late")

    async with parking:
        await parking.submit(work, id="x")
        await until(parking, "x", waiting=Waiting("signal", "go"))
        await parking.signal("x", "late", "kept for the next receive")
        await parking.signal("x", "go")
        assert (await parking.wait("x")).result == "kept for the next receive"
    assert (calls, paths[0], paths[-1]) == ([1], ["KeyError", "timed out"], paths[0])


async def test_a_retry_does_again_only_the_step_whose_failure_ended_the_attempt(service):
    calls = []

    def fail_once(name):
        calls.append(name)
        if calls.count(name) == 1:
            raise OSError(name)

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context):
        await ctx.step("fine", calls.append, "fine")
        with pytest.raises(StepFailed):
            await ctx.step("caught", fail_once, "caught")
        await ctx.step("uncaught", fail_once, "uncaught")

    async with service:
        task = await run(service, work)
        first, _ = await service.attempts(task.id)
    assert (task.state, calls) == ("Succeeded", ["fine", "caught", "uncaught", "uncaught"])
    assert (first.error.type, first.error.message) == ("OSError", "uncaught")
    assert "in fail_once" in first.traceback


@pytest.mark.parametrize(("error", "state"), [(Retry(0), "Succeeded"), (DoNotRetry(), "Failed")])
async def test_retry_and_do_not_retry_pass_through_a_step(service, error, state):
    errors = [error]

    async def step():
        if errors:
            raise errors.pop()

    @service.task(retries=1)
    async def work(ctx: Context):
        await ctx.step("step", step)

    async with service:
        task = await run(service, work)
        assert (task.state, len(await service.steps(task.id))) == (state, 1)


@pytest.mark.parametrize("with_group", [False, True], ids=["gather", "TaskGroup"])
async def test_a_wait_never_cuts_a_step_beside_it_short(parking, with_group):
    gate, reasons = Gate(), []

    @parking.task
    async def work(ctx: Context):
        calls = [ctx.receive("go"), ctx.step("slow", gate.hold)]
        try:
            if not with_group:
                return await asyncio.gather(*calls)
            async with asyncio.TaskGroup() as group:
                branches = [group.create_task(each) for each in calls]
            return [each.result() for each in branches]
        finally:
            reasons.append(ctx.stop_reason)

    async with parking:
        await parking.submit(work, id="x")
        await gate.reached()
        for _ in range(3):
            await parking.poll()
        assert reasons == []
        gate.open()
        await waiting(parking, "x", "signal")
        await parking.signal("x", "go", 1)
        assert (await parking.wait("x")).result == [1, None]
    assert (gate.arrivals, reasons) == (1, ["wait", None])


async def test_a_signal_reaches_a_handler_that_is_in_memory_on_another_node(address):
    worker, gate = Service(address, node_timeout=43_200), Gate()

    @worker.task
    async def work(ctx: Context):
        async def approve():
            await ctx.receive("go")
            gate.open()

        await asyncio.gather(approve(), ctx.step("slow", gate.hold))

    async with worker, Service(address, concurrency=0) as web:
        await worker.submit(work, id="x")
        await gate.reached()
        await web.signal("x", "go")
        assert (await web.wait("x")).state == "Succeeded"


async def test_a_cancel_waits_for_a_blocking_step_and_keeps_its_result(service):
    entered, release = threading.Event(), threading.Event()

    @service.task
    async def work(ctx: Context):
        await ctx.step("blocks", lambda: entered.set() or release.wait(60))
        await asyncio.Event().wait()

    async with service:
        await service.submit(work, id="x")
        await asyncio.to_thread(entered.wait)
        await service.cancel("x", wait=0)
        await service.poll()
        assert (await service.get("x")).state == "Cancelling"
        release.set()
        assert (await service.wait("x")).state == "Cancelled"
        assert [each.result for each in await service.steps("x")] == [True]


async def test_the_mailbox_keeps_early_signals_in_order_and_knows_a_resend(service):
    @service.task
    async def work(ctx: Context):
        await ctx.receive("start")
        return [await ctx.receive("n", int) for _ in range(3)]

    async with service:
        await service.submit(work, id="x")
        sent = [service.signal("x", "n", n, signal_id=str(n)) for n in (0, 0, *range(1, 1000))]
        assert (await asyncio.gather(*sent))[:3] == [True, False, True]
        with pytest.raises(MailboxFull):
            await service.signal("x", "n", -1)
        await service.signal("x", "start")
        assert (await service.wait("x")).result == [0, 1, 2]
        assert not await service.signal("x", "n", 0, signal_id="0")
        with pytest.raises(TaskEnded):
            await service.signal("x", "n", 0)
        with pytest.raises(TaskNotFound):
            await service.signal("nobody", "n", 0)


async def test_a_signal_of_the_wrong_type_is_set_aside(service):
    @service.task
    async def work(ctx: Context):
        return await ctx.receive("approval", bool)

    async with service:
        await service.submit(work, id="x")
        for value in ("yes", True):
            await service.signal("x", "approval", value)
        assert (await service.wait("x")).result is True
        assert [each.state for each in await service.steps("x")] == ["set_aside", "succeeded"]


async def test_a_delay_ends_by_the_real_clock(service):
    @service.task
    async def work(ctx: Context):
        await ctx.delay("pause", 0.05)
        await ctx.delay("past", timedelta(days=-1))

    async with service:
        task = await run(service, work)
    assert (task.state, task.attempt) == ("Succeeded", 1)
    assert task.ended_at - task.started_at >= timedelta(seconds=0.05)


async def test_a_wake_repeats_no_output_and_swallows_none_in_any_branch(parking):
    @parking.task
    async def work(ctx: Context):
        async def branch(name):
            await ctx.emit(f"{name} before")
            await ctx.receive(name)
            await ctx.emit(f"{name} after")

        await ctx.step("inside", ctx.emit, "in a step")
        await asyncio.gather(branch("a"), branch("b"))
        await ctx.emit("end")

    async with parking:
        await parking.submit(work, id="x")
        values = []
        async for chunk in parking.output("x"):
            values.append(chunk.value)
            if signal := {"b before": "b", "b after": "a"}.get(chunk.value):
                await waiting(parking, "x", "signal")
                await parking.signal("x", signal)
        later = [(each.number, each.value) async for each in parking.output("x", after=5)]
    assert values == ["in a step", "a before", "b before", "b after", "a after", "end"]
    assert later == [(6, "end")]


async def test_a_new_attempts_output_carries_its_number(service):
    @service.task(retries=1, backoff=0)
    async def work(ctx: Context):
        await ctx.emit("hello")
        return 1 / (ctx.attempt - 1)

    async with service:
        await service.submit(work, id="x")
        chunks = [dataclasses.astuple(each) async for each in service.output("x")]
    assert chunks == [(1, 1, "hello"), (2, 2, "hello")]


async def test_a_waiting_task_holds_its_key_but_no_worker_limit_or_capacity(parking):
    parking.configure(concurrency=1, capacity=1, waiting_capacity=3)

    @parking.task(limit=1)
    async def work(ctx: Context):
        await ctx.receive("go")

    async with parking:
        for task_id in "abc":
            await parking.submit(work, id=task_id, key=task_id)
            await waiting(parking, task_id, "signal")
        with pytest.raises(QueueFull, match="waiting_capacity"):
            await parking.submit(work)
        assert [task.id for task in (await parking.list(state="Running")).tasks] == list("cba")
        assert (await parking.cancel("c")).cleanup == "finished"
        assert await outcomes(parking, "c") == ["cancelled"]
        assert (await parking.submit(work, key="a")).task.waiting == Waiting("key", "a")


async def test_the_timeout_does_not_count_a_wait(service):
    @service.task(timeout=600)
    async def work(ctx: Context):
        await ctx.receive("go")

    async with service:
        await service.submit(work, id="x")
        while not await service.steps("x") or any(
            run._timer for run in service._node.dispatcher._runs.values()
        ):
            await service.poll()
        await service.signal("x", "go")
        assert (await service.wait("x")).state == "Succeeded"


async def test_code_can_be_edited_while_a_task_waits(address):
    calls = []

    async def before(ctx: Context):
        await ctx.step("kept", calls.append, "kept")
        await ctx.step("removed", calls.append, "removed")
        await ctx.receive("go")

    async def after(ctx: Context):
        await ctx.step("added", calls.append, "added")
        await ctx.receive("go")
        await ctx.step("kept", calls.append, "again")

    for version in (before, after):
        service = Service(address, version=version.__name__)
        service.task(name="work")(version)
        async with service:
            await service.submit("work", id="x")
            await waiting(service, "x", "signal")
            if version is after:
                await service.signal("x", "go")
                assert (await service.wait("x")).state == "Succeeded"
    assert calls == ["kept", "removed", "added"]


async def test_a_shutdown_parks_a_waiting_handler_at_once(address):
    service = Service(address, grace=600)
    service.configure(linger=600)

    @service.task
    async def work(ctx: Context):
        await ctx.receive("go")

    async with service:
        await service.submit(work, id="x")
        while not await service.steps("x"):
            pass
    async with service:
        assert (await service.get("x")).waiting == Waiting("signal", "go")
        await service.signal("x", "go")
        assert (await service.wait("x")).attempt == 1


async def test_the_harness_skips_days_sends_signals_and_finds_what_a_replay_repeats():
    service, mails = Service(), []

    @service.task
    async def work(ctx: Context):
        mails.append("outside a step")
        await ctx.step("mail", mails.append, "inside a step")
        await ctx.delay("embargo", timedelta(days=3))
        approved = await ctx.receive("approval", bool, timeout=timedelta(days=3))
        with pytest.raises(TimeoutError):
            await ctx.receive("reminder", timeout=timedelta(days=30))
        return approved

    async with Harness(service, replay=True) as harness:
        task = await harness.until_signal(await harness.start(work), "approval")
        await harness.signal(task, "approval", True)
        task = await harness.finish(task)
    assert (task.result, (task.ended_at - task.started_at).days) == (True, 33)
    assert (mails.count("inside a step"), mails.count("outside a step")) == (1, 8)


@pytest.mark.parametrize(
    ("first_run", "replay", "stored"),
    [
        ("12", "132", "123"),
        ("ab", "xab", "abx"),
        ("aa", "aaa", "aaa"),
        ("t1", "u12", "t12"),
    ],
    ids=["another order", "an edit", "equal values", "a value that changes"],
)
async def test_a_replay_stores_only_the_emits_that_are_new(first_run, replay, stored):
    service, runs = Service(), [first_run, replay]

    @service.task
    async def work(ctx: Context):
        for value in runs.pop(0):
            await ctx.emit(value)
        await ctx.delay("pause", 60)

    async with Harness(service) as harness:
        task = await harness.run(work)
        assert "".join([chunk.value async for chunk in service.output(task.id)]) == stored


async def test_a_loop_over_a_set_that_ends_with_another_step_repeats_no_chunk():
    service, orders = Service(), ["ab", "ba", "ba"]

    async def emit_and_wait(ctx):
        await ctx.emit("first")
        await ctx.delay("one", 60)

    @service.task
    async def work(ctx: Context):
        for name in orders.pop(0):
            await ctx.step(name, int)
        await asyncio.create_task(emit_and_wait(ctx))
        await ctx.emit("second")
        await ctx.delay("two", 60)

    async with Harness(service) as harness:
        task = await harness.run(work)
        assert [chunk.value async for chunk in service.output(task.id)] == ["first", "second"]
    assert not orders


async def test_a_time_and_a_uuid_keep_their_types_through_a_step():
    service = Service()

    @service.task
    async def work(ctx: Context):
        made = [datetime.now, date.today, uuid.uuid4]
        return [type(await ctx.step(str(n), each)).__name__ for n, each in enumerate(made)]

    async with Harness(service, replay=True) as harness:
        assert (await harness.run(work)).result == ["datetime", "date", "UUID"]


async def test_the_harness_keeps_no_outcome_back_for_a_step_that_is_running():
    service, gate, runs = Service(), Gate(), []

    @service.task
    async def work(ctx: Context):
        runs.append(None)
        slow = asyncio.create_task(ctx.step("slow", gate.hold))
        await ctx.step("quick", gate.reached)
        gate.open()
        await slow

    async with Harness(service, replay=True) as harness:
        assert (await harness.run(work)).state == "Succeeded"
    assert (len(runs), gate.arrivals) == (2, 1)


async def test_the_harness_says_when_only_a_signal_can_help():
    service = Service()

    @service.task
    async def work(ctx: Context):
        await ctx.receive("approval")

    async with Harness(service) as harness:
        with pytest.raises(RuntimeError, match="approval"):
            await harness.until_signal(await harness.start(work), "aproval")
