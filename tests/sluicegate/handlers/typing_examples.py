"""mypy and pyright must pass this file, and each `type: ignore` in it must be needed."""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=error

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from sluicegate import Context, Handlers, Service, Submission, Task, TaskFailed, TaskRequest, call
from sluicegate.client import AsyncClient, Client
from sluicegate.testing import Harness

service = Service(grace=timedelta(seconds=5))
handlers = Handlers()


@dataclass
class Order:
    number: int


@service.task(retries=3, timeout=timedelta(minutes=5))
async def send(ctx: Context, to: str, subject: str = "Hello", *, copies: int = 1) -> int:
    return len(to)


@service.task
def add(a: int, b: int) -> float:
    return a + b


@handlers.task
async def total(order: Order) -> list[Order]:
    return [order]


@service.task
def context_first(ctx: Context, number: int) -> str:
    return ""


@service.task
async def context_last(number: int, ctx: Context) -> bytes:
    return b""


@service.task
async def context_by_keyword(number: int, *, ctx: Context) -> bool:
    return True


@service.schedule(every=timedelta(hours=1))
@service.task
async def nothing() -> None: ...


@service.task
def optional(size: int = 5) -> int:
    return size


async def results_have_the_handlers_type() -> None:
    submit, result = service.submit, service.result
    assert_type(await result(await submit(call(send, "a", subject="b", copies=2))), int)
    assert_type(await result(await submit(call(add, 1, b=2), meta={"a": "b"})), float)
    assert_type(await result(await submit(call(total, Order(1)))), list[Order])
    assert_type(await result(await submit(call(context_first, 1))), str)
    assert_type(await result(await submit(call(context_last, 1))), bytes)
    assert_type(await result(await submit(total, Order(1), delay=timedelta(1))), list[Order])
    assert_type(await result(await submit(context_first, 1)), str)
    assert_type(await result(await submit(context_last, input=1)), bytes)
    assert_type(await result(await submit(context_by_keyword, 1)), bool)
    assert_type(await result(await submit(total, Order(1))), list[Order])
    assert_type(await result(await submit(send, {"to": "a"})), int)
    assert_type(await result(await submit(add, {"a": 1, "b": 2})), float)
    assert_type(await result(await submit(nothing)), None)
    assert_type(await result(await submit(optional)), int)
    assert_type(await result(await submit(optional, 1)), int)
    assert_type(await result(service.blocking.submit(total, Order(1))), list[Order])
    assert_type(await result(service.blocking.submit(call(add, 1, 2))), float)
    assert_type(await result(await submit("total", {"number": 1})), Any)
    assert_type(await result("an-id"), Any)
    assert_type(service.blocking.result(service.blocking.submit(total, Order(1))), list[Order])
    assert_type(service.blocking.cancel("an-id", wait=timedelta(seconds=1)), Task)
    assert_type(next(service.blocking.watch("an-id")), Task)
    assert_type(add(1, 2), float)


async def the_rest_takes_a_call(error: TaskFailed, client: Client, other: AsyncClient) -> None:
    submission: Submission = await service.submit(total, Order(1))
    await service.submit_many([TaskRequest(call(add, 1, 2), id="x")])
    await Harness(service).run(call(add, 1, 2), priority=1)
    service.schedule("@daily")(call(add, 1, 2))
    client.result(submission, timeout=timedelta(seconds=1))
    client.submit("add", {"a": 1, "b": 2}, meta={})
    assert_type(error.task, Task)
    await other.submit("add", priority="high")  # type: ignore
    client.submit("add", prority=1)  # type: ignore


async def mistakes_are_errors() -> None:
    call(send)  # type: ignore
    call(send, 1)  # type: ignore
    call(send, "a", cc="b")  # type: ignore
    call(send, "a", "b", 2)  # type: ignore
    call(add, 1)  # type: ignore
    call(add, 1, "2")  # type: ignore
    call(total, 1)  # type: ignore
    call(context_last, "1")  # type: ignore
    await service.submit(total, 1)  # type: ignore
    await service.submit(total, {"number": 1})  # type: ignore
    await service.submit(total)  # type: ignore
    await service.submit(context_first, "1")  # type: ignore
    await service.submit(context_last, "1")  # type: ignore
    await service.submit(context_last)  # type: ignore
    await service.submit(context_by_keyword, "1")  # type: ignore
    await service.submit(optional, "1")  # type: ignore
    await service.submit(nothing, 1)  # type: ignore
    await service.submit(add, 1)  # type: ignore
    await service.submit(call(add, 1, 2), 3)  # type: ignore
    await service.submit(nothing, delay="soon")  # type: ignore
    await service.submit(nothing, dealy=1)  # type: ignore
    service.blocking.submit(total, 1)  # type: ignore
    service.blocking.wait("an-id", timeot=1)  # type: ignore
    service.task(retrys=1)  # type: ignore
