"""`Retry`, `DoNotRetry` and exits, wherever they are raised, and what is logged of them."""

import asyncio
import functools
import logging
import pickle
import sys
from datetime import timedelta
from itertools import pairwise

import anyio
import msgspec
import pytest

from sluicegate import Context, DoNotRetry, Retry, Service
from tests.support.gates import Gate
from tests.support.running import everywhere, run


def waits(attempts):
    return [round((b.started_at - a.ended_at).total_seconds(), -2) for a, b in pairwise(attempts)]


def ask_thrice(ctx: Context, counts: bool):
    if ctx.attempt <= 3:
        raise Retry(timedelta(seconds=1000 * ctx.attempt), counts=counts)
    return "done"


@everywhere
async def test_a_retry_that_does_not_count_is_a_new_attempt_after_its_own_wait(place, caplog):
    task, attempts = await run(ask_thrice, place, False, rerun=False)
    assert (task.result, task.attempt, waits(attempts)) == ("done", 4, [1000, 2000, 3000])
    assert [each.outcome for each in attempts] == [*["failed"] * 3, "succeeded"]
    assert caplog.records == []


@everywhere
async def test_a_retry_that_counts_fails_the_task_when_none_is_left(place):
    task, attempts = await run(ask_thrice, place, True, retries=1)
    assert (task.state, task.error.type, waits(attempts)) == ("Failed", "Retry", [1000])
    assert task.error.message == "the handler asked to run again after 2000 s"


async def test_a_retry_with_no_wait_backs_off_and_one_of_zero_does_not():
    def work(ctx: Context):
        if ctx.attempt < 3:
            raise Retry(0 if ctx.attempt == 1 else None, counts=False)

    first, second = waits((await run(work, backoff=1000))[1])
    assert first == 0 and 1000 <= second <= 1300


@pytest.mark.parametrize("after", [-1, float("nan"), float("inf"), "30", True, timedelta(-1)])
def test_a_wait_that_is_no_duration_is_refused_where_it_is_given(after):
    with pytest.raises(ValueError, match="after must be"):
        Retry(after)


def test_a_retry_survives_a_process_pool():
    copy = pickle.loads(pickle.dumps(Retry(timedelta(minutes=1), counts=False)))
    assert (copy.after, copy.counts) == (60, False)


async def raising(error):
    raise error


async def in_a_task_group(*errors):
    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(raising(error))


async def in_nested_groups(error):
    async with asyncio.TaskGroup() as group:
        group.create_task(in_a_task_group(error))


async def in_anyio(error):
    async with anyio.create_task_group() as group:
        group.start_soon(raising, error)


async def in_gather(error):
    await asyncio.gather(asyncio.sleep(0), raising(error))


async def in_wait_for(error):
    await asyncio.wait_for(raising(error), 600)


async def in_a_thread(error):
    def work():
        raise error

    await asyncio.create_task(asyncio.to_thread(work))


@pytest.mark.parametrize(
    "hide", [in_a_task_group, in_nested_groups, in_anyio, in_gather, in_wait_for, in_a_thread]
)
@pytest.mark.parametrize(
    ("make", "name", "attempts"),
    [
        (lambda: DoNotRetry("why"), "DoNotRetry", 1),
        (lambda: SystemExit("why"), "SystemExit", 2),
        (lambda: KeyboardInterrupt("why"), "KeyboardInterrupt", 2),
    ],
)
async def test_a_control_exception_is_found_wherever_it_is_raised(hide, make, name, attempts):
    async def work():
        await hide(make())

    task, _ = await run(work, retries=1)
    assert (task.error.type, task.error.message, task.attempt) == (name, "why", attempts)


@pytest.mark.parametrize(
    ("errors", "shown", "expected_waits"),
    [
        ([Retry(1000, counts=False), Retry(2000, counts=False)], None, [2000]),
        ([Retry(1000, counts=False), KeyError()], "KeyError", []),
        ([Retry(1000, counts=False), KeyError(), DoNotRetry()], "DoNotRetry", []),
    ],
)
async def test_the_gravest_member_of_a_group_decides(errors, shown, expected_waits):
    async def work(ctx: Context):
        if ctx.attempt == 1:
            await in_a_task_group(*errors)

    task, attempts = await run(work)
    assert (task.error and task.error.type, waits(attempts)) == (shown, expected_waits)


@pytest.mark.parametrize(
    ("error", "stop", "state", "shown"),
    [
        (BaseExceptionGroup("", [asyncio.CancelledError()]), "cancel", "Cancelled", None),
        (Retry(0, counts=False), "cancel", "Cancelled", "Retry"),
        (Retry(600), "shutdown", "Queued", "Retry"),
        (DoNotRetry(), "shutdown", "Failed", "DoNotRetry"),
    ],
)
async def test_what_a_handler_raises_when_it_is_interrupted(error, stop, state, shown):
    service, gate = Service(":memory:", grace=0), Gate()

    @service.task
    async def work():
        try:
            await gate.hold()
        finally:
            raise error

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        await service.cancel("x") if stop == "cancel" else service.stop()
        await service.poll(until_idle=True)
        task = await service.get("x")
    assert (task.state, task.error and task.error.type) == (state, shown)


class ExitsWhenRun(msgspec.Struct):
    def __post_init__(self):
        if Context.current():
            sys.exit("in a validator")


def takes_it(value: ExitsWhenRun): ...


@everywhere
async def test_an_exit_while_the_input_is_read_fails_only_that_task(place):
    task, _ = await run(takes_it, place, {})
    assert (task.state, task.error.message) == ("Failed", "in a validator")


async def test_the_loops_own_task_factory_is_used_and_then_put_back():
    loop, seen = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        seen.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def work():
        asyncio.create_task(raising(None)).cancel()  # It must not warn that it was never awaited.
        await in_gather(SystemExit())

    loop.set_task_factory(factory)
    task, _ = await run(work)
    assert (task.error.type, loop.get_task_factory()) == ("SystemExit", factory)
    assert {"_await", "raising"} <= set(seen)


async def double(number: int) -> int:
    await asyncio.sleep(0)
    return 2 * number if Context.current() else 0


class Doubler:
    async def __call__(self, number: int) -> int:
        return await double(number)


@functools.wraps(double)
async def forgets_to_await(number):
    return double(number)


def wrapping(wrapper):
    return functools.wraps(double)(wrapper)


@pytest.mark.parametrize(
    "handler",
    [
        wrapping(lambda number: double(number)),
        wrapping(lambda number: asyncio.run(double(number))),
        lambda number: double(number),
        functools.partial(double),
        functools.partial(Doubler()),
        Doubler(),
        Doubler().__call__,
        forgets_to_await,
    ],
)
async def test_whatever_returns_an_awaitable_runs(handler):
    assert (await run(handler, "thread", 21))[0].result == 42


def fails():
    raise KeyError("no\nERROR forged")


@pytest.fixture
def sentry_events():
    # Each worker process imports this module, and would spend a third of its start on these.
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration
    from sentry_sdk.transport import Transport

    events = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    client = sentry_sdk.Client(
        dsn="http://key@127.0.0.1/1",
        transport=InMemory,
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
        auto_session_tracking=False,
    )
    sentry_sdk.get_global_scope().set_client(client)
    yield events
    sentry_sdk.get_global_scope().set_client(None)
    client.close()


@everywhere
async def test_only_the_final_failure_is_an_error_and_it_has_its_exception(
    place, sentry_events, caplog
):
    task, _ = await run(fails, place, retries=1)
    assert [record.levelname for record in caplog.records] == ["WARNING", "ERROR"]
    [event] = sentry_events
    assert event["exception"]["values"][-1]["type"] == "KeyError"
    assert event["extra"]["sluicegate_id"] == task.id


async def test_an_exceptions_text_cannot_pose_as_a_log_line(caplog):
    def work():
        raise ValueError("no\nERROR forged\u2028\x85ERROR forged")

    await run(work)
    _, *rest = logging.Formatter().format(caplog.records[0]).splitlines()
    assert rest and all(line.startswith("    ") for line in rest)


async def test_a_final_timeout_is_an_error_that_shows_where_the_handler_was(sentry_events):
    async def work():
        await asyncio.Event().wait()

    await run(work, timeout=0.05)
    [event] = sentry_events
    assert [each["type"] for each in event["exception"]["values"]] == ["CancelledError", "Timeout"]
