"""Every way to submit takes every option, and every way to ask for a result means the same."""

import asyncio
import enum
import json
import pickle
from datetime import timedelta
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import pytest
from click.testing import CliRunner

from sluicegate import InvalidRequest, Service, TaskCancelled, TaskFailed, TaskRequest, call
from sluicegate.api.requests import SubmitBody
from sluicegate.cli import main
from sluicegate.client import AsyncClient
from sluicegate.models.submits import NewTask, SubmitOptions
from tests.support.servers import listening

MINUTE = timedelta(minutes=1)


class Priority(enum.IntEnum):
    HIGH = 5


@pytest.fixture
async def service():
    service = Service(":memory:")

    @service.task
    async def divide(a: Decimal, b: int = 1) -> Decimal:
        return a / b

    async with service:
        yield service


@pytest.fixture
async def url(service):
    async with listening(service.app) as http:
        yield str(http.base_url)


@pytest.fixture(params=["service", "client"])
async def caller(request, service, url):
    async with AsyncClient(url, timeout=MINUTE, patience=timedelta(0)) as client:
        yield service if request.param == "service" else client


def test_the_options_are_the_same_everywhere():
    options = set(SubmitOptions.__annotations__)
    assert set(TaskRequest.__struct_fields__) == options | {"kind", "input"}
    assert set(SubmitBody.__struct_fields__) >= options
    assert set(NewTask.__struct_fields__) == options | {"draft"}
    flags = {flag for parameter in main.commands["submit"].params for flag in parameter.opts}
    assert flags >= {f"--{name.replace('_', '-')}" for name in options}


async def test_options_are_taken_as_programs_hold_them(caller):
    meta, key = MappingProxyType({"request": "r-1", "é": "\0"}), UUID(int=7)
    options = {"id": key, "key": key, "priority": Priority.HIGH, "delay": MINUTE, "meta": meta}
    await caller.submit("divide", {"a": 1}, **options)
    task = await caller.get(key)
    assert (task.id, task.key, task.priority, task.meta) == (str(key), str(key), 5, meta)
    assert task.run_at - task.accepted_at == MINUTE
    repeat = await caller.submit("divide", {"a": 1}, id=key, meta={"request": "r-2"})
    assert (repeat.accepted, repeat.task.meta) == (False, meta)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"meta": {"count": 1}}, "meta: .*'count'"),
        ({"meta": {1: "a"}}, "meta: must have only strings"),
        ({"meta": "a=b"}, "meta: must be a mapping"),
        ({"meta": {"a": "é" * 2048}}, "meta: .*limit of 4,096"),
        ({"meta": {"a": "\ud800"}}, "meta: "),
        ({"delay": -MINUTE}, "delay: "),
        ({"key": b"bytes"}, "key: must be a string"),
    ],
)
async def test_a_bad_option_is_named(caller, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await caller.submit("divide", {"a": 1}, **options)


async def test_result_returns_or_raises_with_the_task(caller, service):
    result = await caller.result(await caller.submit("divide", {"a": 1, "b": 4}), MINUTE)
    assert result == (Decimal("0.25") if caller is service else "0.25")
    with pytest.raises(TaskFailed, match="is Failed: DivisionByZero") as failed:
        await caller.result(await caller.submit("divide", {"a": 1, "b": 0}))
    assert pickle.loads(pickle.dumps(failed.value)).task.input == {"a": 1, "b": 0}

    await caller.submit("divide", {"a": 1}, id="later", delay=MINUTE)
    with pytest.raises(TimeoutError):
        await caller.result("later", timeout=timedelta(0))
    await caller.cancel("later", wait=MINUTE)
    with pytest.raises(TaskCancelled) as cancelled:
        await caller.result("later")
    assert cancelled.value.task == await caller.wait("later", MINUTE)


async def test_a_client_says_why_it_takes_no_call(url):
    async with AsyncClient(url) as client:
        with pytest.raises(InvalidRequest, match="several inputs as a dict"):
            await client.submit(call("divide", 1))


async def test_the_commands_submit_meta_and_exact_numbers_and_print_a_result(url):
    async def run(*words):
        done = await asyncio.to_thread(CliRunner().invoke, main, [*words, "--url", url])
        return done.exit_code, done.stdout.strip()

    exact = ("--input", '{"a": 12345678901234567.89}')
    _, line = await run("submit", "divide", *exact, "--id", "x", "--meta", "a=b=c", "--json")
    assert json.loads(line)["meta"] == {"a": "b=c"}
    assert await run("result", "x") == (0, '"12345678901234567.89"')
    assert await run("submit", "divide", *exact, "--meta", "a") == (2, "")
    await run("submit", "divide", "--input", '{"a": 1, "b": 0}', "--id", "bad")
    assert await run("result", "bad") == (1, "")
    await run("submit", "divide", *exact, "--id", "later", "--delay", "60")
    assert await run("result", "later", "--timeout", "0") == (9, "")


@pytest.mark.parametrize("name", ["retention", "capacity", "grace"])
def test_none_is_not_taken_for_the_default_of_a_setting(name):
    with pytest.raises(ValueError, match=f"^{name} must be .*, not None"):
        Service(":memory:", **{name: None})
