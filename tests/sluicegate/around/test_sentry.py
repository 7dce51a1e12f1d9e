"""Every kind of final failure makes one Sentry event, as does a hold. Nothing else makes any."""

import asyncio
import logging
import os
import re
import time
from contextlib import ExitStack
from types import FunctionType

import pytest
import sentry_sdk
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from sluicegate import Context, DoNotRetry, Hooks, Retry, Service
from sluicegate.testing import Harness
from tests.support import gated
from tests.support.gates import Gate, Switchboard, until_held
from tests.support.servers import ROOT, Process, serve


@pytest.fixture
def events():
    """The task's id and the exception's type, if any, for each event."""
    found = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                error = event["exception"]["values"][-1]["type"] if "exception" in event else None
                found.append((event["extra"]["sluicegate_id"], error))

    client = sentry_sdk.Client(
        dsn="http://key@127.0.0.1/1",
        transport=InMemory,
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR), DedupeIntegration()],
        auto_session_tracking=False,
    )
    sentry_sdk.get_global_scope().set_client(client)
    yield found
    sentry_sdk.get_global_scope().set_client(None)
    client.close()


def raises():
    raise KeyError("no")


def gives_up():
    raise DoNotRetry("no")


def always_retries():
    raise Retry(after=1)


def dies():
    os._exit(3)


async def has_a_failed_step(ctx: Context):
    await ctx.step("step", raises)


def test_the_manuals_set_up_makes_an_event():
    set_up = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text())[-1]
    failure = """
import asyncio
from tests.support.running import run

class Prints(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            print("event:", event["exception"]["values"][-1]["type"])

sentry_sdk.get_client().transport = Prints()
asyncio.run(run(lambda: 1 / 0, retries=1))
"""
    with Process("-c", set_up + failure, SENTRY_DSN="http://key@127.0.0.1/1") as script:
        assert script.wait() == 0, script.output
    assert re.findall("event: (.*)", script.output) == ["ZeroDivisionError"]


async def test_each_way_to_fail_in_a_handler(events):
    service = Service()
    for handler in (raises, gives_up, always_retries, has_a_failed_step):
        service.task(retries=1)(handler)
    service.task(name="raises_in_a_process", process=True)(raises)
    service.task(process=True)(dies)
    service.task(name="cannot_be_sent", process=True)(FunctionType(dies.__code__, {}))
    service.task(name="returns_nonsense")(lambda: object())
    service.task(name="times_out", timeout=0.01)(Gate().hold)
    async with Harness(service) as harness:
        for kind in service.kinds:
            assert (await harness.run(kind, id=kind)).state == "Failed"
    assert events == [
        ("raises", "KeyError"),
        ("gives_up", "DoNotRetry"),
        ("always_retries", "Retry"),
        ("has_a_failed_step", "StepFailed"),
        ("raises_in_a_process", "KeyError"),
        ("dies", "ProcessDied"),
        ("cannot_be_sent", "PicklingError"),
        ("returns_nonsense", "InvalidResult"),
        ("times_out", "Timeout"),
    ]


async def test_a_failed_child_its_parent_and_a_failed_undo_each_make_one(events):
    service = Service()
    service.task(raises), service.task(gives_up)

    @service.task
    async def parent(ctx: Context):
        await ctx.add_undo("undo", gives_up)
        await ctx.spawn("child", raises)

    async with Harness(service) as harness:
        await harness.run(parent)
    assert [name for _, name in events] == ["KeyError", "TaskFailed", "DoNotRetry"]


async def test_an_input_that_no_longer_fits(events, sqlite_address):
    async with gated.create_service(sqlite_address).connect() as before:
        await before.submit("echo", "words", id="changed")
    service = Service(sqlite_address)

    @service.task
    def echo(number: int): ...

    async with service:
        await until_held(service, "changed")
    assert events == [("changed", None)]


async def test_a_task_that_expires_is_reported_by_a_node_and_not_by_a_producer(events, address):
    service = gated.create_service(address, concurrency=0)
    async with service.connect():
        await service.submit("echo", "x", id="late", expires=0.001)
        with pytest.raises(TimeoutError):
            await service.wait("late", timeout=0.01)
        await service.submit("echo", "x")
    assert events == []
    async with service:
        await service.wait("late")
    assert events == [("late", "Expired")]


async def test_a_task_that_expires_as_a_bulk_call_begins_is_reported(events, tmp_path):
    now = [time.time()]
    service = gated.create_service(tmp_path / "tasks.db", concurrency=0)
    service.configure(clock=lambda: now[0])
    async with service.connect():
        await service.submit("echo", "x", id="late", expires=60)
        now[0] += 61
        assert await service.cancel_many(kind="echo") == 0
        assert (await service.get("late")).error.type == "Expired"
    assert events == [("late", "Expired")]


async def test_a_handler_that_is_killed_at_shutdown_and_may_not_run_again(events):
    service = Service(":memory:", grace=0, kill_after=0)
    service.task(process=True, rerun=False)(gated.deaf)
    with Switchboard() as board:
        async with service:
            await service.submit(gated.deaf, board.port, id="killed")
            await asyncio.to_thread(board.answer)
    assert events == [("killed", "Interrupted")]


async def test_a_crash_is_reported_by_the_node_that_finds_it(events, address):
    crashes = []

    class Crashes(Hooks):
        def ended(self, task, attempt):
            crashes.append((task.id, task.state, attempt.number, attempt.outcome))

    with ExitStack() as stack:
        board = stack.enter_context(Switchboard())
        node = serve("tests.support.gated:service", "--store", address, NODE_TIMEOUT="2")
        node = stack.enter_context(node)
        for kind in "once", "coroutine":
            node.http.post("/tasks", json={"id": kind, "kind": kind, "input": board.port})
            board.answer()
        node.kill()
    async with Service(address, concurrency=0, node_timeout=1, hooks=[Crashes()]) as service:
        assert (await service.wait("once")).error.type == "Crashed"
    assert events == [("once", "Crashed")]
    assert crashes == [("once", "Failed", 1, "crashed"), ("coroutine", "Queued", 1, "crashed")]
