"""A retry by hand, from a step or with another input."""

import asyncio

import pytest

from sluicegate import (
    Context,
    DoNotRetry,
    InvalidRequest,
    NotRetryable,
    Service,
    TaskConflict,
    TaskNotFound,
    call,
)
from tests.support.trees import children, outcomes, run, waiting


class World:
    """Notes the work that is done, and fails every run until it is mended."""

    def __init__(self):
        self.done = []
        self.is_broken = True

    async def work(self, *what):
        self.done.append(what[0] if len(what) == 1 else what)
        return len(self.done)

    def check(self):
        if self.is_broken:
            raise DoNotRetry("broken")


@pytest.fixture
def world():
    return World()


async def mend(service, world, task_id, **how):
    world.is_broken = False
    await service.retry(task_id, **how)
    return await service.result(task_id)


async def test_from_step_forgets_that_record_and_the_later_ones(service, world):
    @service.task
    async def child(name: str) -> int:
        return await world.work(name)

    @service.task
    async def note() -> None: ...

    @service.task
    async def job(ctx: Context) -> list[int]:
        results = [await ctx.step("a", world.work, "a"), *await ctx.map("m", child, ["m"])]
        await service.submit(note)
        results += [await ctx.step("b", world.work, "b"), *await ctx.map("n", child, ["n"])]
        await service.submit(note)
        await ctx.emit("out")
        await ctx.delay("pause", 0)
        world.check()
        return results

    async with service:
        task = await run(service, job)
        assert await mend(service, world, task.id, from_step=" b ") == [1, 2, 5, 6]
        assert world.done == ["a", "m", "b", "n", "b", "n"]
        assert await service.count(kind="note") == 3
        assert [each.input for each in await children(service, task.id)] == ["m", "n", "n"]
        assert [chunk.attempt async for chunk in service.output(task.id)] == [1, 2]
        first, second = await service.attempts(task.id)
        assert first.retry is None
        assert (second.retry.from_step, second.retry.has_new_input) == ("b", False)


async def test_a_new_input_is_checked_and_the_first_submit_stays_a_duplicate(parking, world):
    service = parking

    @service.task
    async def other() -> None: ...

    @service.task
    async def mail(ctx: Context, order: int, to: str) -> str:
        await ctx.step("charge", world.work, order)
        if "@" not in to:
            raise DoNotRetry(to)
        return to

    async with service:
        await run(service, call(mail, 7, "ann"), id="t")
        for wrong in ({"order": "x", "to": "a@b"}, None, call(other)):
            with pytest.raises(InvalidRequest, match=r"^input"):
                await service.retry("t", input=wrong)
        await service.retry("t", input={"order": 7, "to": "bob"})
        await service.wait("t")
        queued = await service.retry("t", input=call(mail, 7, "a@b"))
        assert queued.input == {"order": 7, "to": "a@b"}
        assert (await service.result("t"), world.done) == ("a@b", [7])
        assert not (await service.submit(call(mail, 7, "ann"), id="t")).accepted
        with pytest.raises(TaskConflict):
            await service.submit(call(mail, 7, "bob"), id="t")
        retries = [each.retry and each.retry.has_new_input for each in await service.attempts("t")]
        assert retries == [None, True, True]


@pytest.mark.parametrize("kind", ["step", "map", "spawn"])
async def test_a_new_input_that_changes_an_earlier_call_holds_under_any_version(
    address, world, kind
):
    def deployed(version):
        service = Service(address, grace=0, version=version)

        @service.task
        async def double(number: int) -> int:
            return 2 * number

        @service.task
        async def job(ctx: Context, number: int) -> int:
            if kind == "step":
                result = await ctx.step("double", double, number)
            elif kind == "map":
                [result] = await ctx.map("double", double, [number])
            else:
                result = await (await ctx.spawn("double", double, number)).result()
            world.check()
            return result

        return service

    async with deployed("1") as service:
        await run(service, "job", 1, id="t")
    async with deployed("2") as service:
        await service.retry("t", input=5)
        held = await waiting(service, "t", "code")
        assert "retry the task with from_step='double'" in held.waiting.detail
        assert await mend(service, world, "t", from_step="double") == 10
        assert await outcomes(service, "t") == ["failed", "cancelled", "succeeded"]
        assert (await service.attempts("t"))[1].error.type == "Held"


async def test_a_submit_that_a_new_input_changes_is_made_anew(parking, world):
    service = parking

    @service.task
    async def mail(to: str) -> None: ...

    @service.task
    async def job(ctx: Context, to: str) -> None:
        await service.submit(mail, "office")
        await service.submit(mail, to)
        await ctx.step("a", world.work, "a")
        await ctx.delay(f"pause-{to}", 0.01)
        world.check()

    async with service:
        await mend(service, world, (await run(service, job, "an")).id, input="ann")
        sent = [each.input for each in (await service.list(kind="mail")).tasks]
        assert sent == ["ann", "an", "office"]


async def test_a_task_that_is_held_for_its_input_takes_another(address):
    old, new = Service(address, concurrency=0), Service(address, grace=0)

    @old.task(name="job")
    async def before(text: str) -> None: ...

    @new.task
    async def job(number: int) -> int:
        return number

    async with old:
        await old.submit("job", "seven", id="t")
    async with new:
        assert "another input" in (await waiting(new, "t", "code")).waiting.detail
        await new.retry("t", input=7)
        assert await new.result("t") == 7
        [attempt] = await new.attempts("t")
        assert attempt.retry.has_new_input


async def test_a_signal_that_was_acted_on_is_not_received_again(service, world):
    @service.task
    async def job(ctx: Context) -> str:
        await ctx.step("draft", world.work, "draft")
        verdict = await ctx.receive("verdict", str)
        world.check()
        return verdict

    async with service:
        await service.submit(job, id="t")
        await service.signal("t", "verdict", "no", signal_id="first")
        await service.wait("t")
        world.is_broken = False
        await service.retry("t", from_step="draft")
        await waiting(service, "t", "signal")
        assert not await service.signal("t", "verdict", "no", signal_id="first")
        await service.signal("t", "verdict", "yes")
        assert await service.result("t") == "yes"


async def test_a_held_task_keeps_the_signal_that_woke_it_and_its_undos(parking, world):
    service, room = parking, "a"

    @service.task
    async def undo(what: str) -> None:
        await world.work(f"undo {what}")

    @service.task
    async def job(ctx: Context) -> None:
        await ctx.step("book", world.work, room)
        await ctx.add_undo("same", undo, "same")
        await ctx.add_undo("room", undo, room)
        raise DoNotRetry(await ctx.receive("go", str))

    async with service:
        await service.submit(job, id="t")
        await waiting(service, "t", "signal")
        room = "b"
        await service.signal("t", "go", "kept")
        await waiting(service, "t", "code")
        await service.retry("t", from_step="book")
        assert (await service.wait("t")).error.message == "kept"
        assert world.done == ["a", "b", "undo b", "undo a", "undo same"]
        with pytest.raises(NotRetryable, match="undone"):
            await service.retry("t", from_step="room")


async def test_a_held_task_does_not_get_an_answered_request_again(parking):
    service, room, gate = parking, "a", asyncio.Event()

    @service.task
    async def child() -> None:
        await gate.wait()

    @service.task
    async def job(ctx: Context) -> str:
        started = await ctx.spawn("child", child)
        await ctx.step("book", str, room)
        request = await ctx.request("go", str)
        await request.reply()
        await started.result()
        return request.value

    async with service:
        await service.submit(job, id="t")
        await service.ask("t", "go", "answered")
        await waiting(service, "t", "children")
        room = "b"
        gate.set()
        await waiting(service, "t", "code")
        await service.retry("t", from_step="book")
        await service.signal("t", "go", "next")
        assert await service.result("t") == "next"


@pytest.mark.parametrize("from_step", [None, "book"])
async def test_a_signal_that_came_while_the_task_was_ending_outlasts_a_retry(parking, from_step):
    service, gate = parking, asyncio.Event()

    @service.task
    async def linger() -> None:
        try:
            started.set()
            await gate.wait()
        finally:
            await gate.wait()

    @service.task
    async def job(ctx: Context) -> list[str]:
        await ctx.step("book", str)
        if not from_step:  # The retry then starts afresh.
            await ctx.add_undo("undo", linger)
        await ctx.spawn("child", linger)
        return [await ctx.receive("go", str) for _ in range(2)]

    started = asyncio.Event()
    async with service:
        await service.submit(job, id="t")
        await service.signal("t", "go", "seen")
        await started.wait()
        await waiting(service, "t", "signal")
        await service.cancel("t", wait=0)
        await service.signal("t", "go", "first")
        await service.signal("t", "go", "second")
        gate.set()
        await service.wait("t")
        await service.retry("t", from_step=from_step)
        await service.signal("t", "go", "third")
        assert await service.result("t") == ["first", "second"]


async def test_a_timeout_starts_anew_only_if_it_fired_after_the_step(service, world):
    async def ask(ctx, name):
        try:
            async with asyncio.timeout(0.01 if world.is_broken else 600):
                return await ctx.receive(name, str)
        except TimeoutError:
            return "late"

    @service.task
    async def job(ctx: Context) -> list[str]:
        answers = [await ask(ctx, "first"), await ask(ctx, "second")]
        world.check()
        return answers

    async with service:
        task = await run(service, job)
        world.is_broken = False
        await service.retry(task.id, from_step="second")
        await waiting(service, task.id, "signal")
        await service.signal(task.id, "second", "in time")
        assert await service.result(task.id) == ["late", "in time"]


async def test_a_wait_that_lost_to_a_forgotten_step_waits_again(service, world):
    async def slow_once_mended():
        if not world.is_broken:
            await asyncio.Event().wait()
        return "step"

    @service.task
    async def job(ctx: Context) -> str:
        racers = [ctx.receive("go", str), ctx.step("race", slow_once_mended)]
        tasks = list(map(asyncio.ensure_future, racers))
        [winner], [loser] = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        loser.cancel()
        await asyncio.wait([loser])
        await ctx.step("after", world.work, "after")
        world.check()
        return winner.result()

    async with service:
        task = await run(service, job)
        world.is_broken = False
        await service.retry(task.id, from_step="race")
        await service.signal(task.id, "go", "signal")
        assert await service.result(task.id) == "signal"


async def test_refusals_name_their_cause_and_change_nothing(parking, world):
    service, value = parking, 1

    @service.task
    async def child(ctx: Context) -> None:
        await ctx.receive("never")

    @service.task
    async def job(ctx: Context) -> None:
        await ctx.step("answer-7", world.work, value)
        await ctx.spawn("child", child)
        await ctx.receive("go")

    async with service:
        with pytest.raises(TaskNotFound):
            await service.retry("t", from_step="a")
        await service.submit(job, id="t")
        await waiting(service, "t", "signal")
        with pytest.raises(NotRetryable, match="is Running"):
            await service.retry("t", from_step="answer-7")
        value = 2
        await service.signal("t", "go")
        await waiting(service, "t", "code")
        await service.pause(kind="job")  # The task stays as the last retry below leaves it.
        with pytest.raises(InvalidRequest, match=r"nearest are 'answer-7'$"):
            await service.retry("t", from_step="answer7")
        with pytest.raises(InvalidRequest, match="last are 'answer-7', 'child', 'go'"):
            await service.retry("t", from_step="zzz")
        with pytest.raises(NotRetryable, match="unfinished children"):
            await service.retry("t", from_step="answer-7")
        [running] = await children(service, "t")
        with pytest.raises(NotRetryable, match="its input comes from 't'"):
            await service.retry(running.id, input=None)
        assert len(await service.steps("t")) == 3

        await service.cancel(running.id)
        await service.retry("t", from_step="answer-7")
        assert await service.steps("t") == []


async def test_a_retry_waits_for_a_try_of_a_held_task_to_end(parking, world):
    service, value = parking, 1
    is_tried, may_go_on = asyncio.Event(), asyncio.Event()

    @service.task
    async def job(ctx: Context) -> None:
        if world.done == [1, "held"]:
            is_tried.set()
            await may_go_on.wait()
        await ctx.step("a", world.work, value)
        await ctx.receive("go")

    async with service:
        await service.submit(job, id="t")
        await waiting(service, "t", "signal")
        value = 2
        await service.signal("t", "go")
        await waiting(service, "t", "code")
        world.done.append("held")
        await is_tried.wait()
        retrying = asyncio.create_task(service.retry("t", from_step="a"))
        for _ in range(2):  # The second commit comes after the retry's first.
            await service.poll()
        assert not retrying.done()
        may_go_on.set()
        await retrying
        await service.result("t")
        assert world.done == [1, "held", 2]


@pytest.mark.parametrize("from_step", [None, "book"])
async def test_a_signal_that_came_just_before_a_cancel_outlasts_a_retry(parking, from_step):
    service = parking

    @service.task
    async def undo() -> None: ...

    @service.task
    async def job(ctx: Context) -> str:
        await ctx.step("book", str)
        if not from_step:  # The retry then starts afresh.
            await ctx.add_undo("undo", undo)
        return await ctx.receive("go", str)

    async with service:
        await service.submit(job, id="t")
        await waiting(service, "t", "signal")
        await service.pause(kind="job")
        while not service._node.dispatcher.idle.is_set():
            await service.poll()
        await service.signal("t", "go", "first")
        assert (await service.cancel("t")).state == "Cancelled"
        await service.resume(kind="job")
        await service.retry("t", from_step=from_step)
        await service.signal("t", "go", "second")
        assert await service.result("t") == "first"
