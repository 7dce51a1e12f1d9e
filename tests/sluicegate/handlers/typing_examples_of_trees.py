"""mypy and pyright must pass this file, and each `type: ignore` in it must be needed."""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=error

import asyncio
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from sluicegate import Child, Chunk, Context, Step, Task, TaskCancelled, TaskFailed, call, step
from sluicegate.client import AsyncClient, Client


@dataclass
class Page:
    number: int


def split(text: str, *, most: int = 10) -> list[Page]:
    return []


async def read(ctx: Context, page: Page) -> str:
    return ""


def weigh(page: Page) -> float:
    return 0


async def context_last(page: Page, ctx: Context) -> bytes:
    return b""


async def add(a: int, b: int) -> int:
    return a + b


async def nothing() -> None: ...


def count(ctx: Context) -> int:
    return 0


@step(retries=3, retry_on=(OSError, KeyError), max_backoff=timedelta(minutes=1))
async def fetch(url: str) -> bytes:
    return b""


@step
def parse(data: bytes) -> Page:
    return Page(1)


async def a_step_keeps_its_types(ctx: Context) -> None:
    assert_type(await fetch("url"), bytes)
    assert_type(await ctx.step("a", fetch, "url"), bytes)
    assert_type(ctx.blocking.step("a", parse, b""), Page)
    await ctx.step("a", fetch, 1)  # type: ignore[call-overload]


async def results_are_typed(ctx: Context, pages: list[Page]) -> None:
    assert_type(await ctx.step("a", split, "text", most=2), list[Page])
    assert_type(await ctx.step("a", add, 1, b=2), int)
    assert_type(await ctx.step("a", call(add, 1, 2)), int)
    assert_type(await ctx.step("a", Page, 1), Page)
    assert_type(await ctx.step("a", lambda: add(1, 2)), int)

    child = await ctx.spawn("a", read, Page(1), priority=1)
    assert_type(child, Child[str])
    assert_type(await child.result(), str)
    assert_type(await child.cancel(), Task)
    assert_type(await ctx.spawn("a", weigh, Page(1)), Child[float])
    assert_type(await ctx.spawn("a", context_last, Page(1)), Child[bytes])
    assert_type(await ctx.spawn("a", call(add, 1, 2)), Child[int])
    assert_type(await ctx.spawn("a", nothing), Child[None])
    assert_type(await ctx.spawn("a", count), Child[int])
    assert_type(await ctx.spawn("a", "read", {"number": 1}), Child[Any])

    assert_type(await ctx.map("a", read, pages), list[str])
    assert_type(await ctx.map("a", weigh, iter(pages), delay=timedelta(1)), list[float])
    assert_type(await ctx.map("a", [call(add, n, 1) for n in range(3)]), list[int])
    assert_type(await ctx.map("a", "read", pages), list[Any])
    outcomes = await ctx.map("a", read, pages, return_errors=True)
    assert_type(outcomes, list[str | TaskFailed | TaskCancelled])

    assert_type(await ctx.receive("a", bool, timeout=timedelta(days=3)), bool)
    assert_type(await ctx.receive("a", list[Page]), list[Page])
    assert_type(await ctx.receive("a"), Any)
    await ctx.receive("a", Page | None)
    request = await ctx.request("a", Page, timeout=1)
    assert_type(request.value, Page)
    await request.reply(request.value)
    assert_type((await ctx.patched("a"), ctx.should_restart), tuple[bool, bool])

    await ctx.add_undo("a", read, Page(1))
    await ctx.add_undo("a", call(add, 1, 2))
    await ctx.add_undo("a", nothing)


def blocking_results_are_typed(ctx: Context, pages: list[Page]) -> None:
    calls = ctx.blocking
    assert_type(calls.step("a", split, "text"), list[Page])
    assert_type(calls.step("a", add, 1, 2), int)
    assert_type(calls.spawn("a", read, Page(1)).result(), str)
    assert_type(calls.spawn("a", call(add, 1, 2)).cancel(), Task)
    assert_type(calls.map("a", read, pages), list[str])
    outcomes = calls.map("a", weigh, pages, return_errors=True)
    assert_type(outcomes, list[float | TaskFailed | TaskCancelled])
    assert_type(calls.receive("a", Page), Page)
    assert_type(calls.request("a", Page).value, Page)


async def the_clients_are_typed(client: Client, other: AsyncClient) -> None:
    assert_type(client.signal("id", "a", Page(1)), bool)
    assert_type(next(client.output("id")), Chunk)
    assert_type(await other.steps("id"), list[Step])


async def mistakes_are_errors(ctx: Context, pages: list[Page]) -> None:
    await ctx.step("a", split)  # type: ignore
    await ctx.step("a", split, 1)  # type: ignore
    await ctx.step("a", add, 1, c=2)  # type: ignore
    await ctx.step("a", split("text"))  # type: ignore
    await ctx.spawn("a", read)  # type: ignore
    await ctx.spawn("a", read, 1)  # type: ignore
    await ctx.spawn("a", weigh, "1")  # type: ignore
    await ctx.spawn("a", weigh, {"number": 1})  # type: ignore
    await ctx.spawn("a", add, 1)  # type: ignore
    await ctx.spawn("a", nothing, 1)  # type: ignore
    await ctx.spawn("a", call(add, 1, 2), 3)  # type: ignore
    await ctx.spawn("a", nothing, key="k")  # type: ignore
    await ctx.map("a", read)  # type: ignore
    await ctx.map("a", read, [1])  # type: ignore
    await ctx.map("a", read, Page(1))  # type: ignore
    await ctx.map("a", pages)  # type: ignore
    await ctx.add_undo("a", read)  # type: ignore
    await ctx.add_undo("a", read, 1)  # type: ignore
    await ctx.receive("a", bool, timeout="soon")  # type: ignore
    await ctx.delay("a", "soon")  # type: ignore
    ctx.blocking.step("a", split, 1)  # type: ignore
    ctx.blocking.spawn("a", read, 1)  # type: ignore
    ctx.blocking.map("a", weigh, ["1"])  # type: ignore
    ctx.blocking.add_undo("a", weigh, 1)  # type: ignore
    await ctx.blocking.receive("a", bool)  # type: ignore


@contextmanager
def open_page() -> Generator[Page, None, None]:
    yield Page(1)


async def transactions_are_typed(ctx: Context) -> None:
    assert_type(await ctx.transaction("a", open_page, weigh), float)
    assert_type(await ctx.transaction("a", asyncio.Lock, add, 1, b=2), int)
    assert_type(ctx.blocking.transaction("a", open_page, weigh), float)
    await ctx.transaction("a", open_page, weigh, 1)  # type: ignore
