"""A task's snapshots as Server-Sent Events, and noticing that a client has gone."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kchannel import Channel, ChannelClosed
from sluicegate.common.time import to_timestamp
from sluicegate.errors import SluicegateError
from sluicegate.ownership.operations import Operations
from sluicegate.tasks import Task

T = TypeVar("T")

KEEP_ALIVE_INTERVAL = 15.0


def event_id(task: Task) -> str:
    """A reconnect that names the final event is told that there is no more."""
    return f"end-{to_timestamp(task.ended_at)}" if task.ended_at else "live"


async def unless_client_leaves(receive: Receive, work: Coroutine[Any, Any, T]) -> T | None:
    """For waiting only: uvicorn lets a request go on after its client has gone."""
    waiting = asyncio.create_task(work)
    listening = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([waiting, listening], return_when=asyncio.FIRST_COMPLETED)
        return waiting.result() if waiting.done() else None
    finally:
        waiting.cancel()
        listening.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventStream(Response):
    def __init__(self, operations: Operations, task: Task) -> None:
        self._operations = operations
        self._task = task
        self.raw_headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if scope["method"] != "HEAD":
            await unless_client_leaves(receive, self._stream(send))
        await send({"type": "http.response.body", "body": b""})

    async def _stream(self, send: Send) -> None:
        task = self._task
        await _write(send, _event(task))
        if task.done:
            return
        # If the service stops first, the client reconnects, perhaps to another node.
        with suppress(ChannelClosed, SluicegateError), self._operations.watch(task.id) as snapshots:
            while not task.done:
                earlier, task = task, await _next(snapshots, send)
                if task != earlier:
                    await _write(send, _event(task))


async def _next(snapshots: Channel[Task], send: Send) -> Task:
    while True:
        try:
            return await snapshots.receive(timeout=KEEP_ALIVE_INTERVAL)
        except TimeoutError:
            await _write(send, b": keep-alive\n\n")


def _event(task: Task) -> bytes:
    return b"id: %b\ndata: %b\n\n" % (event_id(task).encode(), msgspec.json.encode(task))


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})
