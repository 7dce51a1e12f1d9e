"""All that differs between the two clients: how they wait.

The rest is written once, as coroutines. On a `BlockingWire` those never suspend, so `finish` runs
them with no event loop.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, closing
from typing import TypeVar, cast

import httpx2

T = TypeVar("T")
_Part = httpx2.Response | httpx2.ServerSentEvent

# Each wait holds a connection, so a cap would let waits starve submits. Idle ones are dropped
# well before uvicorn's 5 s, or a request could cross the server's close and be lost.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)


class AsyncWire:
    def __init__(self, http: httpx2.AsyncClient | None) -> None:
        self.http = http or httpx2.AsyncClient(limits=_LIMITS)
        self._owns_http = http is None

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        return await self.http.send(request)

    async def stream(self, request: httpx2.Request) -> AsyncGenerator[_Part]:
        """The answer, and then each of its events if it is a stream of them."""
        async with aclosing(await self.http.send(request, stream=True)) as response:
            if is_event_stream(response):
                yield response
                async for event in httpx2.EventSource(response, max_event_size=None):
                    yield event
            else:
                await response.aread()
                yield response

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if self._owns_http:
            await self.http.aclose()


class BlockingWire:
    def __init__(self, http: httpx2.Client | None) -> None:
        self.http = http or httpx2.Client(limits=_LIMITS)
        self._owns_http = http is None

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        return self.http.send(request)

    async def stream(self, request: httpx2.Request) -> AsyncGenerator[_Part]:
        with closing(self.http.send(request, stream=True)) as response:
            if is_event_stream(response):
                yield response
                for event in httpx2.EventSource(response, max_event_size=None):
                    yield event
            else:
                response.read()
                yield response

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        if self._owns_http:
            self.http.close()


def finish(work: Awaitable[T]) -> T:
    try:
        work.__await__().send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("work on a blocking wire was suspended")


def is_event_stream(response: httpx2.Response) -> bool:
    media_type: str = response.headers.get("content-type", "")
    return response.is_success and media_type.startswith("text/event-stream")
