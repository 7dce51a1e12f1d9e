"""Declaring handlers, and the in-process API."""

import asyncio
import dataclasses
import datetime
import uuid
from decimal import Decimal

import msgspec
import pydantic
import pytest

import sluicegate
from sluicegate import (
    Context,
    InvalidRequest,
    Service,
    TaskConflict,
    TaskNotFound,
    TaskRequest,
    TooLarge,
    Unavailable,
)
from sluicegate.testing import Harness
from tests.support import gated


class AsStruct(msgspec.Struct):
    day: datetime.date
    price: Decimal


@dataclasses.dataclass
class AsDataclass:
    day: datetime.date
    price: Decimal


class AsModel(pydantic.BaseModel, strict=True):
    day: datetime.date
    price: Decimal = pydantic.Field(gt=0)


def test_the_public_names_are_these():
    assert " ".join(sluicegate.__all__) == (
        "Access AccessDenied Attempt BoundedTaskQueue Call Child Chunk Concern Context DoNotRetry"
        " Group GroupPage Handlers Hooks InvalidRequest Limits LimitsPage LogEntry MailboxFull"
        " ManualRetry NotRetryable OutcomeUnknown Progress QueueFull Quota ReceivedRequest"
        " Rejected Retry ScheduleNotFound ScheduleRefused ScheduleStatus Service SluicegateError"
        " Status Step StepFailed StoreError Submission Suspended Task TaskCancelled TaskConflict"
        " TaskEnded TaskError TaskFailed TaskNotFound TaskPage TaskRequest TaskState TooLarge"
        " Unavailable Waiting call step"
    )


@pytest.mark.parametrize("shape", [AsStruct, AsDataclass, AsModel])
async def test_inputs_and_results_may_be_structs_dataclasses_or_models(shape):
    service, plain = Service(":memory:"), [{"day": "2030-01-02", "price": "1.10"}]
    typed = [shape(day=datetime.date(2030, 1, 2), price=Decimal("1.10"))]

    @service.task
    async def same(orders: list[shape]) -> list[shape]:
        assert orders == typed
        return orders

    async with service:
        assert (await service.submit(same, typed, id="x")).accepted
        assert not (await service.submit("same", plain, id="x")).accepted
        assert (await service.wait("x")).result == plain
        with pytest.raises(InvalidRequest, match=r"input\[0\].*day") as refused:
            await service.submit(same, [{"day": "soon", "price": "1"}])
        assert "\n" not in str(refused.value)


async def test_the_context_may_come_first_last_or_by_keyword():
    service = Service(":memory:")

    @service.task
    def first(context: Context, number: "int"):
        return [context.kind, number]

    @service.task
    async def keyword(number, *, ctx):
        return [ctx.kind, number]

    async with Harness(service) as harness:
        assert (await harness.run(first, 1)).result == ["first", 1]
        assert (await harness.run(keyword, 2)).result == ["keyword", 2]


def test_a_declared_function_is_the_function_itself():
    assert Service().task(retries=1)(gated.echo) is gated.echo


def generator():
    yield


def undefined_type(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("handler", "options", "cause"),
    [
        (generator, {}, "is a generator"),
        (undefined_type, {}, "'Missing' is not defined"),
        (lambda: None, {}, "see name="),
        (lambda: None, {"name": "x", "process": True}, "top level"),
        (gated.echo, {"name": "x", "process": True}, "plain def"),
        (gated.echo, {}, "already a handler named 'echo'"),
        (gated.echo, {"name": "x", "default": True}, "already the default"),
        (gated.echo, {"name": "a/b"}, "cannot name a kind"),
        (gated.echo, {"retries": -1}, "retries must be"),
        (gated.echo, {"timeout": 0}, "timeout must be"),
        (gated.echo, {"backoff": float("nan")}, "backoff must be"),
        (gated.echo, {"limit": 0}, "limit must be"),
        (gated.echo, {"rate": 10}, r"\(starts, seconds\)"),
    ],
)
def test_a_mistake_in_a_declaration_is_named_at_once(handler, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        gated.create_service().task(**options)(handler)


@pytest.mark.parametrize(
    "settings", [{"capacity": 0}, {"concurrency": True}, {"grace": "5"}, {"token": ""}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Service(**settings)


@pytest.mark.parametrize(
    ("arguments", "error", "field"),
    [
        ({"input": float("inf")}, InvalidRequest, "input"),
        ({"input": object()}, InvalidRequest, "input"),
        ({"input": "x" * 2**20}, TooLarge, "input"),
        ({"id": 7}, InvalidRequest, "id"),
        ({"id": "\ud800"}, InvalidRequest, "id"),
        ({"note": "\ud800"}, InvalidRequest, "note"),
        ({"priority": True}, InvalidRequest, "priority"),
        ({"run_at": datetime.datetime(2030, 1, 1)}, InvalidRequest, "run_at"),
        ({"kind": print}, InvalidRequest, "kind"),
    ],
)
async def test_python_arguments_are_checked_as_requests_are(arguments, error, field):
    service = Service(":memory:")
    service.task(name="anything")(lambda value: None)
    async with service:
        with pytest.raises(error) as refused:
            await service.submit(**{"kind": "anything", "input": 1} | arguments)
        assert (refused.value.field, (await service.list()).tasks) == (field, [])


async def test_an_input_given_as_an_option_is_told_where_it_goes():
    service = gated.create_service()
    advice = r"argument 'text'.* submit\(kind, \{'text': value, \.\.\.\}\).* note, priority"
    with pytest.raises(TypeError, match=advice):
        await service.submit(gated.echo, note="n", text="a")
    with pytest.raises(TypeError, match=advice):
        service.blocking.submit(gated.echo, text="a")


async def test_a_batch_answers_each_request_in_order():
    async with gated.create_service() as service:
        answers = await service.submit_many(
            [TaskRequest(gated.echo, text, id="x") for text in ("a", "a", "b", 4)]
        )
    assert [each.accepted for each in answers[:2]] == [True, False]
    assert [type(each) for each in answers[2:]] == [TaskConflict, InvalidRequest]


async def test_wait_never_returns_a_task_that_is_not_done():
    async with gated.create_service(concurrency=0) as service:
        task = (await service.submit("echo", "x")).task
        with pytest.raises(TimeoutError, match="still Queued"):
            await service.wait(task.id, timeout=0)
        with pytest.raises(TaskNotFound):
            await service.wait("nobody")


async def test_a_service_is_unavailable_outside_its_block_and_fixed_inside_it():
    service = gated.create_service()
    with pytest.raises(Unavailable, match="async with service"):
        await service.get("x")
    async with service:
        with pytest.raises(RuntimeError, match="before the service starts"):
            service.task(name="late")(gated.echo)
        with pytest.raises(RuntimeError, match="already running"):
            await service.__aenter__()
        assert (await service.submit("echo", "x")).accepted
    with pytest.raises(Unavailable):
        await service.submit("echo", "x")


async def test_threads_submit_with_the_blocking_call_and_are_told_if_they_do_not():
    async with gated.create_service() as service:
        assert (await asyncio.to_thread(service.blocking.submit, "echo", "x")).accepted
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, service.submit("echo", "x"))
        with pytest.raises(RuntimeError, match="would block"):
            service.blocking.submit("echo", "x")


async def test_keys_need_not_be_strings_and_a_set_has_one_spelling():
    service = Service(":memory:")

    @service.task
    def keyed(days: dict[int, datetime.date]):
        return [day.year + number for number, day in days.items()]

    service.task(name="any")(lambda value: value)
    async with Harness(service) as harness:
        assert (await harness.run(keyed, {1: datetime.date(2030, 1, 1)})).result == [2031]
        assert (await harness.run("any", set("hgfedcba"))).input == list("abcdefgh")


async def test_a_batch_with_too_much_input_stores_nothing():
    async with gated.create_service() as service:
        with pytest.raises(TooLarge):
            await service.submit_many([TaskRequest("echo", "x" * 900_000)] * 5)
        assert (await service.list()).tasks == []


async def test_a_uuid_is_an_id():
    async with gated.create_service() as service:
        await service.submit("echo", "x", id=(task_id := uuid.uuid4()))
        assert (await service.get(task_id)).id == str(task_id)


def test_a_request_can_be_checked_with_no_store(tmp_path):
    service = gated.create_service(str(tmp_path / "tasks.db"))
    service.check(TaskRequest("echo", "x", key="k"))
    with pytest.raises(InvalidRequest, match="key: must not be blank"):
        service.check(TaskRequest("echo", "x", key=" "))
    assert list(tmp_path.iterdir()) == []
