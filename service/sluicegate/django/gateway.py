"""Answers a Django request with the service's ASGI app, under WSGI as under ASGI.

The app needs one event loop that outlasts a request, so it has one on a thread of its own.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator, MutableMapping
from concurrent.futures import Future
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from django.core.handlers.asgi import ASGIRequest
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    JsonResponse,
    StreamingHttpResponse,
)
from django.tasks.backends.base import BaseTaskBackend

from sluicegate import Access, Service, StoreError, Unavailable
from sluicegate.api import reconnects
from sluicegate.django import services
from sluicegate.runtime.background_loop import BackgroundLoop

log = logging.getLogger("sluicegate")

LINGER = 10  # The store stays open for this many seconds, which covers an open page's next poll.
# An event stream holds one of a WSGI server's few workers, so it ends after this many seconds.
# Its reader then resumes it.
WSGI_STREAM = 0.5

_ACCESS = "sluicegate.django.access"  # A key of the scope.

_Message = MutableMapping[str, Any]

_lock = threading.Lock()
_services: WeakKeyDictionary[services.Registry, Service] = WeakKeyDictionary()


def answer(
    backend: BaseTaskBackend, request: HttpRequest, route: str, access: Access
) -> HttpResponseBase:
    with _lock:
        loop = _start_loop(os.getpid())
    scope = {**_scope(request, route), _ACCESS: access}
    try:
        services.of(backend).site.claim()
        exchange = _Exchange(_service(backend), loop, scope, request.body)
        start, first = exchange.next().result(), exchange.next().result()
    except (StoreError, Unavailable) as error:
        accept = request.headers.get("accept", "")
        if reconnects.is_event_source(request.method or "", request.path, accept):
            return HttpResponse(reconnects.try_again(error), headers=reconnects.HEADERS)
        return problem(503, "Unavailable", str(error))
    headers = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
    if not first.get("more_body"):
        return HttpResponse(first.get("body", b""), status=start["status"], headers=headers)
    body: Any  # Django would read the other kind of iterator to its end before it sent anything.
    if isinstance(request, ASGIRequest):
        body = _AsyncStream(exchange, first)
    else:
        is_endless = headers.get("content-type") == "text/event-stream"
        body = _SyncStream(exchange, first, time.monotonic() + WSGI_STREAM if is_endless else None)
    return StreamingHttpResponse(body, status=start["status"], headers=headers)


def problem(status: int, title: str, detail: str) -> HttpResponse:
    body = {"title": title, "status": status, "detail": detail}
    return JsonResponse(body, status=status, content_type="application/problem+json")


class _Exchange:
    """One request. The app runs ahead of its reader by one message at most."""

    def __init__(
        self, service: Service, loop: asyncio.AbstractEventLoop, scope: _Message, body: bytes
    ) -> None:
        self._loop = loop
        self._body: bytes | None = body
        self._is_answered = False
        self._sent: asyncio.Queue[_Message | Exception] = asyncio.Queue(1)
        self._running = asyncio.run_coroutine_threadsafe(self._run(service, scope), loop)

    def next(self) -> "Future[_Message]":
        return asyncio.run_coroutine_threadsafe(self._next(), self._loop)

    def close(self) -> None:
        self._running.cancel()

    async def _run(self, service: Service, scope: _Message) -> None:
        try:
            async with service.connect():
                await service.app(scope, self._receive, self._send)
                await self._sent.put({})  # An empty message ends a stream left open.
                await asyncio.sleep(LINGER)
        except Exception as error:
            if self._is_answered:  # The app has sent its own 500, so Django never sees this.
                log.exception("the dashboard failed to answer %r", scope["path"])
            await self._sent.put(error)

    async def _send(self, message: _Message) -> None:
        self._is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._sent.put(message)

    async def _receive(self) -> _Message:
        if self._body is None:
            await asyncio.Event().wait()  # A client that leaves closes the exchange.
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _next(self) -> _Message:
        if isinstance(message := await self._sent.get(), Exception):
            raise message
        return message


class _SyncStream:
    def __init__(self, exchange: _Exchange, first: _Message, deadline: float | None) -> None:
        self._exchange, self._first, self._deadline = exchange, first, deadline
        self.close = exchange.close  # Django calls this when the response is over.

    def __iter__(self) -> Iterator[bytes]:
        yield (message := self._first)["body"]
        while message.get("more_body"):
            coming = self._exchange.next()
            try:
                message = coming.result(self._deadline and self._deadline - time.monotonic())
            except TimeoutError:
                coming.cancel()
                return
            yield message.get("body", b"")


class _AsyncStream:
    def __init__(self, exchange: _Exchange, first: _Message) -> None:
        self._exchange, self._first = exchange, first
        self.close = exchange.close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            yield (message := self._first)["body"]
            while message.get("more_body"):
                message = await asyncio.wrap_future(self._exchange.next())
                yield message.get("body", b"")
        finally:
            self.close()


def _scope(request: HttpRequest, route: str) -> _Message:
    headers = {name.lower(): value for name, value in request.headers.items() if value}
    headers["host"] = request.get_host()  # Django applies its settings for a proxy.
    return {
        "type": "http",
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(f"/{route}"),
        "query_string": request.GET.urlencode().encode(),
        "headers": [(name.encode(), text.encode("latin-1")) for name, text in headers.items()],
    }


def _service(backend: BaseTaskBackend) -> Service:
    """A second service on the backend's store. The view signs users in, so it needs no token."""
    registry = services.of(backend)
    service, store = _services.get(registry), registry.service.settings.store
    if service is None or service.settings.store != store:  # Each test has another store.
        _services.pop(registry, None)
        service = services.Registry(backend, store=store, origins=()).discover()
        service.configure(token=None, authorize=_checked_by_the_view)
    return _services.setdefault(registry, service)


async def _checked_by_the_view(request: Any) -> Access:
    access: Access = request.scope[_ACCESS]
    return access


@cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = BackgroundLoop()
    threading.Thread(target=loop.run_forever, name="sluicegate-dashboard", daemon=True).start()
    return loop
