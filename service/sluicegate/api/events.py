"""Server-Sent Events: a task's snapshots, and its output."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluicegate.api import reconnects
from sluicegate.api.waits import Waits
from sluicegate.errors import SluicegateError, Unavailable
from sluicegate.models.protocol import END, KEEP_ALIVE_INTERVAL
from sluicegate.models.tasks import Task, TaskId
from sluicegate.models.time import to_timestamp
from sluicegate.ownership.operations import Operations

_KEEP_ALIVE = b": keep-alive\n\n"


def event_id(task: Task) -> str:
    """A reconnect that names the final event is told that there is no more."""
    return f"{END}-{to_timestamp(task.ended_at)}" if task.ended_at else "live"


async def snapshot_events(operations: Operations, task: Task) -> AsyncGenerator[bytes]:
    yield _event(event_id(task), task)
    if task.done:
        return
    with operations.watch(task.id) as snapshots:
        async for latest in snapshots:
            if latest != task:
                yield _event(event_id(latest), latest)
            if (task := latest).done:
                return


async def output_events(
    operations: Operations, task_id: TaskId, after: int
) -> AsyncGenerator[bytes]:
    yield _KEEP_ALIVE  # It tells a client that the stream works, however long the task is quiet.
    async with aclosing(operations.output(task_id, after)) as parts:
        async for chunks in parts:
            after = chunks[-1].number
            yield b"".join(_event(chunk.number, chunk) for chunk in chunks)
    # The id keeps the place, because a task that is retried by hand emits more.
    yield f"event: {END}\n".encode() + _event(f"{END}-{after}", {})


def reconnect(scope: Scope, error: SluicegateError) -> Response | None:
    """The answer that keeps an `EventSource` trying, if one has asked and the error may pass."""
    if isinstance(error, Unavailable) and reconnects.is_event_source(
        scope["method"], scope["path"], Headers(scope=scope).get("accept", "")
    ):
        # As with a 503, the connection is closed because the node may be short of sockets.
        headers = reconnects.HEADERS | {"connection": "close"}
        return Response(reconnects.try_again(error), headers=headers)
    return None


class EventStream(Response):
    def __init__(self, events: AsyncGenerator[bytes], waits: Waits) -> None:
        self._events = events
        self._waits = waits
        self.raw_headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if scope["method"] != "HEAD":
            await self._waits.unless_client_leaves(receive, lambda: self._stream(send))
        await send({"type": "http.response.body", "body": b""})

    async def _stream(self, send: Send) -> None:
        keeping_alive = asyncio.create_task(_keep_alive(send))
        try:
            # If the service stops first, the client reconnects, perhaps to another node.
            with suppress(SluicegateError):
                async with aclosing(self._events) as events:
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
