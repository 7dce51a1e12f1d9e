"""Requests that stay open: long polls, and Server-Sent Events of snapshots and of output."""

import asyncio
import math
import resource
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluicegate.api import grants
from sluicegate.errors import SluicegateError, Unavailable
from sluicegate.models.protocol import END, KEEP_ALIVE_INTERVAL
from sluicegate.models.tasks import Task, TaskId
from sluicegate.models.time import to_timestamp
from sluicegate.ownership.operations import Operations
from sluicegate.ownership.scopes import TaskScope

T = TypeVar("T")

_KEEP_ALIVE = b": keep-alive\n\n"


class OpenRequests:
    """Counts long polls and streams. Each holds a socket, and they may use half of the files."""

    def __init__(self) -> None:
        self._open = 0

    def is_full(self) -> bool:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return files != resource.RLIM_INFINITY and self._open >= files // 2

    def check_room(self) -> None:
        if self.is_full():
            raise Unavailable(
                f"{self._open:,} requests are already waiting on this node, which is half of its"
                " limit of open files; try again, or raise that limit"
            )

    @contextmanager
    def counted(self) -> Iterator[None]:
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def unless_client_leaves(
        self, receive: Receive, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T | None:
        """The result of `work`, or None if the client hangs up first, which cancels the work.

        Without this, uvicorn would let a request wait on after its client has gone.
        """
        waiting = asyncio.create_task(work())
        listening = asyncio.create_task(_disconnect(receive))
        try:
            with self.counted():
                await asyncio.wait([waiting, listening], return_when=asyncio.FIRST_COMPLETED)
            return waiting.result() if waiting.done() else None
        finally:
            waiting.cancel()
            listening.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def event_id(task: Task) -> str:
    """A snapshot's id. A client that reconnects with the final one has seen the task end."""
    return f"{END}-{to_timestamp(task.ended_at)}" if task.ended_at else "live"


async def snapshot_events(
    operations: Operations, task: Task, scope: TaskScope | None
) -> AsyncGenerator[bytes]:
    yield _event(event_id(task), task)
    if task.done:
        return
    with operations.watch(task.id) as snapshots:
        async for latest in snapshots:
            if scope:
                [latest] = await scope.shown([latest])
            if latest != task:
                yield _event(event_id(latest), latest)
            if (task := latest).done:
                return


async def output_events(
    operations: Operations, task_id: TaskId, after: int
) -> AsyncGenerator[bytes]:
    yield _KEEP_ALIVE  # The client learns that the stream works, even if the task is quiet.
    async with aclosing(operations.output(task_id, after)) as parts:
        async for chunks in parts:
            after = chunks[-1].number
            yield b"".join(_event(chunk.number, chunk) for chunk in chunks)
    # The id has the last chunk's number, because a task that is retried by hand emits more.
    yield f"event: {END}\n".encode() + _event(f"{END}-{after}", {})


class EventStream(Response):
    def __init__(self, events: AsyncGenerator[bytes], open_requests: OpenRequests) -> None:
        self._events = events
        self._open_requests = open_requests
        self.raw_headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if scope["method"] != "HEAD":
            stream = partial(self._stream, send, grants.seconds_left(scope))
            await self._open_requests.unless_client_leaves(receive, stream)
        await send({"type": "http.response.body", "body": b""})

    async def _stream(self, send: Send, seconds: float) -> None:
        keeping_alive = asyncio.create_task(_keep_alive(send))
        try:
            # If the service stops first, the client reconnects, perhaps to another node.
            with suppress(SluicegateError, TimeoutError):
                timeout = asyncio.timeout(seconds if math.isfinite(seconds) else None)
                async with timeout, aclosing(self._events) as events:
                    async for data in events:
                        await _write(send, data)
        finally:
            keeping_alive.cancel()


async def _keep_alive(send: Send) -> None:
    with suppress(OSError):  # Some servers raise this once the client has gone.
        while True:
            await asyncio.sleep(KEEP_ALIVE_INTERVAL)
            await _write(send, _KEEP_ALIVE)


def _event(id: str | int, value: object) -> bytes:
    # A value given as a `msgspec.Raw` may have line breaks, which would end the data.
    data = msgspec.json.encode(value).translate(None, b"\r\n")
    return b"id: %b\ndata: %b\n\n" % (str(id).encode(), data)


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})
