"""Results, errors and retries."""

import asyncio
import logging
import threading
from itertools import pairwise
from unittest.mock import ANY

import msgspec
import pytest

from sluicegate import Context, DoNotRetry, NotRetryable, Service, Waiting
from sluicegate.handlers.retries import MAX_BACKOFF
from sluicegate.store.commands import Report
from sluicegate.testing import Harness
from tests.support.clock import Clock
from tests.support.gates import next_commit, until, until_held
from tests.support.stores import commands_of


async def run(handler, **options):
    service = Service(":memory:")
    service.task(name="work", **options)(handler)
    async with Harness(service) as harness:
        task = await harness.run("work")
        return task, await service.attempts(task.id)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (object, "object has no JSON form"),
        (lambda: "x" * 2**20, "over the limit"),
        (lambda: {"score": float("nan")}, "NaN"),
        (lambda: "\ud800", "surrogates"),
        (lambda: nested(65), "64 levels"),
        (circular, "64 levels"),
        (lambda: {(1, 2): 3}, "tuple has no JSON form"),
        (lambda: 10**5000, "digits"),
        (lambda: -(10**4299), "out of range"),
        (lambda: msgspec.Raw(b"<html>502</html>"), "malformed"),
        (lambda: msgspec.Raw(b'"\0"'), "malformed"),
    ],
)
async def test_a_result_that_cannot_be_stored_fails_once_with_the_reason(make, reason):
    task, _ = await run(lambda: make(), retries=3)
    assert (task.state, task.error.type, task.attempt) == ("Failed", "InvalidResult", 1)
    assert reason in task.error.message


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Unformattable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("nul \0 lone \udc80\nline"), "nul \0 lone \\udc80\nline"),
        (ValueError("x" * 10**6), "x" * 1000 + "…" + "x" * 999),
        (Unprintable(), "<exception str() failed>"),
        (Unformattable(), ANY),  # newer Pythons can format it
        (asyncio.CancelledError(), ""),
        (KeyboardInterrupt(), ""),
        (ExceptionGroup("both", [KeyError(), OSError()]), "both (2 sub-exceptions)"),
    ],
    ids=["odd", "long", "unprintable", "unformattable", "cancelled", "interrupt", "group"],
)
async def test_any_error_fails_its_task_with_bounded_text(error, message, caplog):
    async def work():
        raise error

    task, [attempt] = await run(work)
    assert (task.state, task.error.type) == ("Failed", type(error).__name__)
    assert task.error.message == message
    assert 0 < len(attempt.traceback) <= 8000
    [record] = caplog.records
    first, *rest = record.getMessage().splitlines()
    assert (record.sluicegate_id, "failed attempt 1" in first) == (task.id, True)
    assert rest and all(line.startswith("    ") and line.isprintable() for line in rest)


async def test_retries_back_off_and_count_attempts_from_one():
    seen = []

    async def flaky(ctx: Context):
        seen.append(ctx.attempt)
        raise OSError(ctx.attempt)

    task, attempts = await run(flaky, retries=3, backoff=100)
    assert (task.state, task.error.message, seen) == ("Failed", "4", [1, 2, 3, 4])
    for doubling, (earlier, later) in enumerate(pairwise(attempts)):
        assert 1 <= (later.started_at - earlier.ended_at).total_seconds() / 100 / 2**doubling < 1.3


@pytest.mark.parametrize(("backoff", "least"), [(0, 0), (1, MAX_BACKOFF), (86_400, 86_400)])
def test_the_fifteen_hundredth_delay_is_capped_and_jittered(backoff, least):
    service = Service()
    service.task(name="work", backoff=backoff)(lambda: None)
    delays = {service._catalog.find("work").retry_delay(1500) for _ in range(50)}
    assert least <= min(delays) <= max(delays) <= least * 1.25
    assert len(delays) > 1 or backoff == 0


async def test_do_not_retry_fails_at_once():
    def work():
        raise DoNotRetry("no such customer")

    task, _ = await run(work, retries=5)
    assert (task.state, task.error.message, task.attempt) == ("Failed", "no such customer", 1)


async def test_a_waiting_retry_holds_no_worker_and_survives_a_restart(address):
    clock, service = await Clock(address).install(), Service(address, concurrency=1)
    service.configure(clock=clock.seconds)
    service.task(name="flaky", retries=1, backoff=600)(lambda ctx: 1 / (ctx.attempt - 1))
    service.task(name="other")(lambda: "ran")
    async with service:
        await service.submit("flaky", id="x")
        assert (
            await until(service, "x", waiting=Waiting("time"))
        ).error.type == "ZeroDivisionError"
        assert (await service.wait((await service.submit("other")).task.id)).result == "ran"
    async with service:
        await next_commit(service)
        assert (await service.get("x")).waiting.reason == "time"
    clock.advance(750)
    async with service:
        task = await service.wait("x")
    assert (task.result, task.error, task.attempt) == (1, None, 2)


async def test_an_explicit_retry_keeps_the_history_and_renews_the_retries():
    service = Service(":memory:")
    service.task(name="work", retries=1, backoff=0)(lambda ctx: 1 / (ctx.attempt // 4))
    async with service:
        await service.submit("work", id="x")
        assert (await service.wait("x")).state == "Failed"
        answers = await asyncio.gather(*map(service.retry, "xx"), return_exceptions=True)
        assert type(answers[1]) is NotRetryable
        assert (await service.wait("x")).state == "Succeeded"
        assert [each.outcome for each in await service.attempts("x")] == [
            *["failed"] * 3,
            "succeeded",
        ]


async def test_a_changed_or_missing_handler_runs_or_visibly_waits(address):
    old, edited = Service(address, concurrency=0), Service(address)

    def takes_text(value: str): ...

    def takes_number(value: int): ...

    for name in ("same", "retyped", "removed"):
        old.task(name=name)(takes_text)
    edited.task(name="same")(lambda value: f"new code, {value}")
    edited.task(name="retyped", retries=3)(takes_number)
    async with old:
        for name in ("same", "retyped", "removed"):
            await old.submit(name, "text", id=name)
    async with edited:
        assert (await edited.wait("same")).result == "new code, text"
        retyped = await until_held(edited, "retyped")
        assert (retyped.state, retyped.attempt, retyped.error) == ("Queued", 0, None)
        assert "Expected `int`, got `str`" in retyped.waiting.detail
        assert (await edited.get("removed")).waiting.reason == "node"


@pytest.mark.parametrize("is_async", [True, False])
async def test_log_records_name_their_task(caplog, is_async):
    def work():
        logging.warning("inside", extra={"task_id": "the caller's own"})

    async def work_async():
        work()

    task, _ = await run(work_async if is_async else work)
    logging.warning("outside")
    labels = [(r.sluicegate_id, r.sluicegate_kind, r.sluicegate_attempt) for r in caplog.records]
    assert labels == [(task.id, "work", 1), (None, None, None)]


async def test_a_handler_that_blocks_the_loop_is_named_while_it_blocks(caplog):
    logged = threading.Event()

    async def blocker():
        return logged.wait(60)

    with caplog.filtering(lambda record: logged.set() or True):
        task, _ = await run(blocker)
    assert task.result is True
    assert "handler 'work' is blocking the event loop at " + __file__ in caplog.text


async def test_progress_in_a_tight_loop_is_stored_rarely_and_the_last_report_wins():
    service, reports = Service(":memory:"), []

    @service.task
    def busy(ctx: Context):
        for step in range(100_001):
            ctx.progress(step / 100_000, f"step {step}")

    async with service:
        store = service._node.store
        commit = store.commit
        store.commit = lambda sent: reports.extend(commands_of(Report, sent)) or commit(sent)
        await service.submit(busy, id="x")
        progress = (await service.wait("x")).progress
    assert (progress.fraction, progress.message) == (1, "step 100000")
    assert len(reports) < 1000


@pytest.mark.parametrize("fraction", [50, -1, float("nan")])
async def test_progress_that_is_no_fraction_is_an_error(fraction):
    task, _ = await run(lambda ctx: ctx.progress(fraction))
    assert "from 0 to 1" in task.error.message
