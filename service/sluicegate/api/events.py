"""A task's snapshots as Server-Sent Events."""

from contextlib import suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kchannel import Channel, ChannelClosed
from sluicegate.api.waits import Waits
from sluicegate.common.time import to_timestamp
from sluicegate.errors import SluicegateError
from sluicegate.ownership.operations import Operations
from sluicegate.tasks import Task

KEEP_ALIVE_INTERVAL = 15.0


def event_id(task: Task) -> str:
    """A reconnect that names the final event is told that there is no more."""
    return f"end-{to_timestamp(task.ended_at)}" if task.ended_at else "live"


class EventStream(Response):
    def __init__(self, operations: Operations, waits: Waits, task: Task) -> None:
        self._waits = waits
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
            await self._waits.unless_client_leaves(receive, lambda: self._stream(send))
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
    # A result given as a `msgspec.Raw` may have line breaks, which would end the data.
    data = msgspec.json.encode(task).translate(None, b"\r\n")
    return b"id: %b\ndata: %b\n\n" % (event_id(task).encode(), data)


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})
