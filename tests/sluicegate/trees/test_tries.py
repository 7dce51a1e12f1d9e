"""`@step`: a step's own retries and timeout, and a handler's `retry_on`."""

import asyncio
import dataclasses
import functools
import threading
import time

import pytest

from sluicegate import Context, DoNotRetry, Retry, Service, StepFailed, Waiting, step
from sluicegate.cli.display import step_line
from sluicegate.handlers.retries import policy_of
from sluicegate.ownership import journal
from sluicegate.testing import Harness
from tests.support.trees import is_claimed, outcomes, run, waiting

HOUR = 3600


def failing(*errors, **options):
    """A step that raises each error in turn, and then returns how often it was called."""
    calls = []

    @step(**{"retries": 5, "backoff": 0} | options)
    async def flaky() -> int:
        calls.append(None)
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return len(calls)

    return flaky, calls


def calling(service, function, **options):
    @service.task(**options)
    async def work(ctx: Context):
        return await ctx.step("call", function)

    return work


async def test_tries_use_no_attempt_and_take_one_record(service, monkeypatch):
    monkeypatch.setattr(journal, "MAX_RECORDS", 1)
    flaky, _ = failing(*[OSError("down")] * 5, backoff=0.001)
    work = calling(service, flaky)
    async with service:
        task = await run(service, work)
        [only] = await service.steps(task.id)
    assert (task.result, task.attempt) == (6, 1)
    assert (only.type, only.state, only.tries, only.error) == ("step", "succeeded", 6, None)
    assert step_line(only) == "step call  succeeded  6 tries, 6"


async def test_a_backoff_shows_itself_frees_its_worker_and_ends_at_a_cancel(service):
    service.configure(concurrency=1)
    flaky, calls = failing(OSError("first"), Retry(HOUR))
    work, other = calling(service, flaky), service.task(lambda: "ran", name="other")
    async with service:
        await service.submit(work, id="x")
        while not (steps := await service.steps("x")) or steps[0].tries < 2:
            await service.poll()
        assert (await waiting(service, "x", "time")).waiting == Waiting("time", "call")
        assert (await run(service, other)).result == "ran"
        [shown] = await service.steps("x")
        assert (shown.state, shown.error.type, shown.ended_at) == ("waiting", "Retry", None)
        assert HOUR <= (shown.deadline - shown.started_at).total_seconds() < HOUR + 60
        assert "2 tries, until " in step_line(shown)
        task = await service.cancel("x")
        assert (task.state, task.cleanup, len(calls)) == ("Cancelled", "finished", 2)
        assert (await service.steps("x"))[0].state == "cancelled"
        await service.retry("x")
        assert (await service.wait("x")).result == 3
        assert (await service.steps("x"))[0].tries == 1


async def test_a_step_is_not_waiting_during_its_next_try(service):
    began, release, calls = asyncio.Event(), asyncio.Event(), []

    @step(retries=1, backoff=0.01)
    async def flaky():
        if not calls:
            raise OSError(calls.append(None))
        began.set()
        await release.wait()

    work = calling(service, flaky)
    async with service:
        await service.submit(work, id="x")
        await began.wait()
        assert (await service.get("x")).waiting is None
        assert [(each.state, each.tries) for each in await service.steps("x")] == [("running", 1)]
        release.set()


async def test_the_count_outlasts_a_node(address):
    began, calls = asyncio.Event(), []

    @step(retries=2, backoff=0)
    async def flaky():
        calls.append(None)
        if len(calls) == 3:
            began.set()
            await asyncio.Event().wait()
        raise OSError(f"call {len(calls)}")

    service = Service(address, grace=0)
    work = calling(service, flaky)
    async with service:
        await service.submit(work, id="x")
        await began.wait()
    async with service:
        assert (await service.wait("x")).error.message == "call 4"
        assert (await service.steps("x"))[0].tries == 3


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    ("errors", "options", "expected", "called"),
    [
        ([OSError(1), OSError(2), OSError(3)], {"retries": 2}, "3", 3),
        ([OSError(1), DoNotRetry("no")], {}, "no", 2),
        ([KeyError(1), OSError("other")], {"retry_on": LookupError}, "other", 2),
        ([Retry(), KeyError(1)], {"retry_on": [KeyError, OSError]}, 3, 3),
        ([ExceptionGroup("", [KeyError(), OSError()])], {"retry_on": KeyError}, " (2 sub-", 1),
        ([*[Retry(counts=False)] * 3, OSError(), Retry(counts=False)], {"retries": 1}, 6, 6),
    ],
)
async def test_only_the_last_failure_reaches_the_handler(errors, options, expected, called, replay):
    service = Service()
    flaky, calls = failing(*errors, backoff=HOUR, **options)
    work = calling(service, flaky)
    async with Harness(service, replay=replay) as harness:
        task = await harness.run(work)
    assert (task.attempt, len(calls)) == (1, called)
    assert task.error.message.startswith(expected) if task.error else task.result == expected


async def test_a_retry_of_the_task_starts_the_tries_afresh(service):
    flaky, _ = failing(*[OSError()] * 3, retries=1)
    work = calling(service, flaky, retries=1, backoff=0)
    async with service:
        task = await run(service, work)
        assert (task.result, await outcomes(service, task.id)) == (4, ["failed", "succeeded"])
        assert (await service.steps(task.id))[0].tries == 2


async def test_a_timeout_around_a_backoff_gives_the_step_up(service):
    flaky, calls = failing(Retry(HOUR))

    @service.task
    async def work(ctx: Context):
        try:
            async with asyncio.timeout(0.2):
                await ctx.step("call", flaky)
        except TimeoutError:
            return await ctx.receive("go")

    async with service:
        await service.submit(work, id="x")
        await waiting(service, "x", "signal")
        await service.signal("x", "go", 1)
        assert ((await service.wait("x")).result, len(calls)) == (1, 1)
        assert (await service.steps("x"))[0].state == "cancelled"


async def test_a_handler_that_returns_waits_for_its_steps_tries_out_of_memory():
    service, (flaky, calls), kept = Service(), failing(OSError(), OSError(), backoff=HOUR), []

    @service.task
    async def work(ctx: Context):
        kept.append(asyncio.create_task(ctx.step("call", flaky)))
        return "done"

    async with Harness(service) as harness:
        assert ((await harness.run(work)).result, len(calls), len(kept)) == ("done", 3, 3)


async def test_a_shield_keeps_a_step_trying_after_a_cancel(service):
    began, calls = asyncio.Event(), []

    @step(retries=2, backoff=0.01)
    async def credit(ctx):
        began.set()
        while not ctx.cancelled:
            await service.poll()
        if len(calls) < 2:
            raise OSError(calls.append(None))

    @service.task
    async def work(ctx: Context):
        with ctx.shield():
            await ctx.step("credit", credit, ctx)
        await asyncio.Event().wait()

    async with service:
        await service.submit(work, id="x")
        await began.wait()
        assert (await service.cancel("x")).cleanup == "finished"
        assert [(each.state, each.tries) for each in await service.steps("x")] == [("succeeded", 3)]


async def hangs(enter):
    with enter():
        await asyncio.sleep(HOUR)


def sleeps(enter):
    with enter():
        Context.current().sleep(HOUR)


def blocks_and_then_looks(enter):
    with enter():
        time.sleep(0.05)
        Context.current().raise_if_cancelled()


async def leaves_a_thread(enter):
    await asyncio.to_thread(blocks_and_then_looks, enter)


@pytest.mark.parametrize("is_blocking", [False, True])
@pytest.mark.parametrize("function", [hangs, sleeps, blocks_and_then_looks, leaves_a_thread])
async def test_a_try_that_times_out_ends_before_the_next_begins(function, is_blocking):
    service, events = Service(":memory:"), []

    class Enter:
        def __enter__(self):
            events.append("in")

        def __exit__(self, *_):
            events.append("out")

    timed = step(retries=1, backoff=0, timeout=0.02, retry_on=KeyError)(function)
    if is_blocking:
        service.task(lambda ctx: ctx.blocking.step("call", timed, Enter), name="work")
    else:
        calling(service, functools.partial(timed, Enter))
    async with service:
        error = (await run(service, "work")).error
    assert (error.type, error.message) == ("TimeoutError", "the step ran for more than 0.02 s")
    assert events == ["in", "out"] * 2


async def in_a_shield():
    with Context.current().shield():
        await asyncio.sleep(0.03)
    return "done"


def in_a_cleanup():
    try:
        return "done"
    finally:
        Context.current().sleep(0.03)


@pytest.mark.parametrize(
    "function", [in_a_shield, in_a_cleanup, lambda: time.sleep(0.03) or "done"]
)
async def test_a_try_that_returns_late_has_succeeded(function):
    service = Service(":memory:")
    work = calling(service, step(timeout=0.001)(function))
    async with service:
        assert (await run(service, work)).result == "done"


class Mailer:
    @step(retries=3, backoff=0, timeout=0.2, retry_on=OSError)
    def send(self, log: str) -> int:
        with open(log, "a") as file:
            tries = file.write(".") and file.tell()
        if tries == 1:
            raise ConnectionError
        if tries == 2:
            raise Retry(0.05)
        if tries == 3:
            is_main = threading.current_thread() is threading.main_thread()
            (time.sleep if is_main else Context.current().sleep)(HOUR)
        return tries


@step(retries=1, backoff=HOUR)
def down() -> None:
    raise OSError


def mails(ctx: Context, log: str) -> None:
    assert len(ctx.blocking.step("large", lambda: "x" * (16 * 2**20 - 2))) > 2**23
    ctx.blocking.emit(ctx.blocking.step("send", Mailer().send, log))
    ctx.blocking.step("down", down)


@pytest.mark.parametrize(("process", "linger"), [(False, 600), (True, 0)])
async def test_threads_and_processes_have_it_all(address, tmp_path, process, linger):
    service = Service(address, kill_after=60)
    service.configure(linger=linger)
    service.task(mails, process=process)
    async with service:
        await service.submit(mails, str(tmp_path / "log"), id="x")
        assert (await anext(service.output("x"))).value == 4
        await waiting(service, "x", "time")
        assert is_claimed(service, "x") == bool(linger)
        assert (await service.cancel("x")).cleanup == "finished"
        steps = [(each.state, each.tries, each.result) for each in await service.steps("x")]
    assert steps == [("succeeded", 1, None), ("succeeded", 4, 4), ("cancelled", 1, None)]
    assert (tmp_path / "log").read_text() == "...."


@dataclasses.dataclass
class Page:
    text: str


async def test_a_result_may_have_16_mib_with_its_types_and_no_more():
    service = Service()

    @service.task
    async def work(ctx: Context):
        page = await ctx.step("fits", lambda: Page("x" * 5 * 2**20))
        await ctx.delay("moment", 1)
        assert page == Page("x" * 5 * 2**20)
        await ctx.step("over", lambda: "x" * 16 * 2**20)

    async with Harness(service) as harness:
        assert "over the limit of 16,777,216" in (await harness.run(work)).error.message


async def test_a_partial_has_the_tries_and_a_step_may_call_another(service):
    flaky, _ = failing(OSError(), OSError())
    inner, _ = failing(OSError(), retries=0)

    @step(retries=1, backoff=0)
    async def outer():
        return await inner()

    @service.task
    async def work(ctx: Context):
        return [await ctx.step("a", functools.partial(flaky)), await ctx.step("b", outer)]

    async with service:
        assert (await run(service, work)).result == [3, 2]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_step_that_would_hide_the_tries_of_its_function_is_refused(service, is_async):
    inner = failing()[0] if is_async else step(retries=1)(int)
    work = calling(service, lambda: inner())
    async with service:
        error = (await run(service, work)).error
    assert error.type == "InvalidCall"
    assert f"write ctx.step('call', {inner.__name__}, ...)" in error.message


async def test_a_step_stays_an_ordinary_function():
    class Client:
        @step(retries=1)
        @classmethod
        async def fetch(cls, number: int) -> int:
            """Fetches."""
            return number

    assert (await Client.fetch(1), Client.fetch.__doc__) == (1, "Fetches.")
    assert policy_of(functools.partial(Client.fetch, 1)).retries == 1
    once, twice = step(retries=1)(len), step(retries=2)(len)
    assert (once("ab"), policy_of(once).retries, policy_of(twice).retries) == (2, 1, 2)
    with pytest.raises(OSError):
        down()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: step("name"), "options by keyword"),
        (lambda: step(tries=3), "unexpected keyword argument 'tries'"),
        (lambda: step(retries=-1), "retries must be"),
        (lambda: step(retry_on=lambda error: True), "raise Retry or DoNotRetry"),
        (lambda: Service().task(retry_on=OSError()), "an exception class"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_declared(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()


def test_no_wait_is_longer_than_max_backoff():
    policy = policy_of(step(backoff=2, max_backoff=5)(len))
    assert 2 <= policy.retry_delay(1) <= 2.5
    assert policy.retry_delay(3) == policy.retry_delay(1500) == 5


ERRORS = {"ConnectionError": ConnectionError, "KeyError": KeyError, "Retry": Retry}


def fail(name: str) -> None:
    raise ERRORS[name]


def fails_in_a_step(ctx: Context, name: str) -> None:
    try:
        ctx.blocking.step("fail", fail, name)
    except StepFailed:
        ctx.blocking.delay(f"replay-{ctx.attempt}", 0.01)
        raise


@pytest.mark.parametrize(("function", "process"), [(fails_in_a_step, False), (fail, True)])
async def test_a_handler_is_retried_only_for_the_errors_that_it_names(function, process):
    service = Service()
    service.task(function, name="work", retries=1, retry_on=OSError, process=process)
    async with Harness(service) as harness:
        attempts = {name: (await harness.run("work", name)).attempt for name in ERRORS}
    assert attempts == {"ConnectionError": 2, "KeyError": 1, "Retry": 2}
