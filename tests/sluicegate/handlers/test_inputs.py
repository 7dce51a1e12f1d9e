"""Several inputs, however they are given."""

import asyncio
import functools
from datetime import date
from typing import TYPE_CHECKING, Optional

import pytest

from sluicegate import Context, InvalidRequest, Service, TaskConflict, TaskRequest, TooLarge, call
from sluicegate.testing import Harness
from tests.support.servers import listening

if TYPE_CHECKING:
    from decimal import Decimal as Hidden

    import sluicegate as checked

NOTHING = object()


async def send(ctx: Context, to: str, subject: str = "Hello", *, day: date | None = None):
    return [ctx.kind, to, subject, day and day.year]


def add(a: int, /, ctx: Context, b: int = 2, *, handler: int = 0) -> int:
    return a + b + handler + ctx.attempt


def one(text: str = "x") -> str:
    return text


@pytest.fixture
async def service():
    service = Service(":memory:")
    for function in (send, add, one):
        service.task(function)
    async with service:
        yield service


async def test_the_same_arguments_are_one_task_however_they_are_spelled(service):
    first = await service.submit(call(send, "a"), id="x")
    assert first.task.input == {"to": "a", "subject": "Hello", "day": None}
    spellings = [
        (call(send, to="a"),),
        (call("send", "a", "Hello", day=None),),
        (call(send, subject="Hello", to="a"),),
        (send, {"to": "a"}),
    ]
    answers = await service.submit_many([TaskRequest(*each, id="x") for each in spellings])
    assert [each.accepted for each in answers] == [False] * 4
    async with listening(service.app) as http:
        body = {"id": "x", "kind": "send", "input": {"day": None, "to": "a"}}
        assert (await http.post("/tasks", json=body)).status_code == 200
    with pytest.raises(TaskConflict):
        await service.submit(call(send, "a", "Bye"), id="x")
    assert await service.result(first) == ["send", "a", "Hello", None]


async def test_one_input_stays_a_bare_value(service):
    for work in (call(one, "x"), call(one, text="x"), call(one), one):
        assert (await service.submit(work, id="x")).task.input == "x"


@pytest.mark.parametrize("options", [{}, {"process": True}])
async def test_every_kind_of_parameter_is_bound(options):
    service = Service()
    service.task(**options)(add)
    async with Harness(service) as harness:
        assert (await harness.run(call(add, 10, handler=100))).result == 113


async def test_a_thread_submits_a_call(service):
    work = call(send, "a", day=date(2030, 1, 1))
    submission = await asyncio.to_thread(service.blocking.submit, work)
    assert await service.result(submission) == ["send", "a", "Hello", 2030]


async def test_a_wrong_input_is_named_over_http_and_in_python(service):
    cases = [
        ({}, "input.to", "is required by 'send'"),
        ({"to": "a", "cc": "b"}, "input.cc", "takes to, subject, day"),
        ({"to": "a", "ctx": 1}, "input.ctx", "not an input"),
        ({"to": "a", "day": "soon"}, "input.day", "date"),
        ("a", "input", "must be an object"),
        (["a"], "input", "must be an object"),
    ]
    async with listening(service.app) as http:
        for input, field, cause in cases:
            body = {"id": "x", "kind": "send", "input": input}
            problem = (await http.post("/tasks", json=body)).json()
            with pytest.raises(InvalidRequest, match=cause) as refused:
                await service.submit(send, input)
            assert (problem["status"], problem["field"]) == (400, field)
            assert (problem["detail"], field) == (str(refused.value), refused.value.field)


async def test_a_wrong_call_is_refused(service):
    for arguments, cause in [
        ((call(send),), "input.to: is required"),
        ((call(send, "a", "b", None),), "takes 2 by position, not 3"),
        ((call(send, "a", to="b"),), "input.to: is given twice"),
        ((call(one, txet="a"),), "input.txet: is not an input"),
        ((call(one), "a"), "not both"),
        ((call(print),), "not a handler"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            await service.submit(*arguments)


async def test_the_size_limit_is_on_all_the_inputs_together(service):
    with pytest.raises(TooLarge):
        await service.submit(call(send, "x" * 600_000, "x" * 600_000))


async def test_openapi_describes_each_input(service):
    async with listening(service.app) as http:
        schemas = (await http.get("/openapi.json")).json()["components"]["schemas"]
    described = schemas["send.Request"]["properties"]["input"]
    assert (described["required"], described["additionalProperties"]) == (["to"], False)
    assert described["properties"]["subject"] == {
        "type": "string",
        "description": 'The default is `"Hello"`.',
    }
    assert [*described["properties"]] == ["to", "subject", "day"]


async def test_a_queued_task_outlives_a_new_input(address):
    before, after = Service(address, concurrency=0), Service(address)
    before.task(name="bare")(lambda first: None)
    before.task(name="named")(lambda first, second=2: None)
    for name in ("bare", "named"):
        after.task(name=name)(lambda first, second=2, third=3: [first, second, third])
    value = {"first": "not", "second": "names"}
    async with before:
        for name in before.kinds:
            await before.submit(call(name, value), id=name)
    async with after:
        for name in after.kinds:
            assert await after.result(name) == [value, 2, 3]
            assert not (await after.submit(call(name, value), id=name)).accepted
        with pytest.raises(TaskConflict):
            await after.submit("bare", value, id="bare")


async def test_a_default_that_json_would_change_is_left_to_the_function():
    service = Service()

    @service.task
    def several(size: int = None, marker=NOTHING, pair=(1, 2)):  # noqa: RUF013
        return [size, marker is NOTHING, pair == (1, 2)]

    service.task(name="only")(lambda marker=NOTHING: marker is NOTHING)
    async with Harness(service) as harness:
        task = await harness.run(call(several, marker=NOTHING))
        assert (task.input, task.result) == ({}, [None, True, True])
        assert (await harness.run("only")).result is True


async def test_what_a_partial_has_bound_is_no_input():
    service = Service()
    service.task(name="bound")(functools.partial(lambda text, secret: text + secret, secret="s"))
    async with Harness(service) as harness:
        task = await harness.run("bound", "a")
    assert (task.input, task.result) == ("a", "as")


@pytest.mark.parametrize(
    "written", ["checked.Context", "checked.Context | None", Optional["checked.Context"]]
)
async def test_the_context_and_the_result_may_be_imported_only_for_a_checker(written):
    service = Service()

    @service.task
    def handler(context: written, days: list["date"]) -> "Hidden":
        return [context.kind, days[0].year]

    async with Harness(service):
        submission = await service.submit(handler, ["2030-01-01"])
        assert await service.result(submission) == ["handler", 2030]


async def test_a_decorator_above_the_declaration_still_names_the_handler(service):
    wrapper = functools.wraps(one)(lambda text: None)
    assert await service.result(await service.submit(call(wrapper, "a"))) == "a"
