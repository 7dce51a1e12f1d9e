"""Sends an operation's request, repeats it as far as that is safe, and turns failures into errors.

The logic is written once, as coroutines. On a `BlockingTransport` they never suspend, so
`run_blocking` runs them with no event loop.

The pauses between tries double from 50 ms to 2 s, with jitter, and are never shorter than the
seconds in `Retry-After`. When the next pause cannot fit in `patience`, the client raises.
"""

import asyncio
import math
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing, suppress
from typing import Any, TypeVar

import httpx2
import msgspec

from sluicegate.api import problems
from sluicegate.api.operations import EVENTS, JSON, Effect, Operation
from sluicegate.client._encoding import Prepared, decode, prepare
from sluicegate.errors import (
    AccessDenied,
    MailboxFull,
    OutcomeUnknown,
    QueueFull,
    Rejected,
    SluicegateError,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    TooLarge,
    Unavailable,
)
from sluicegate.models.numbers import check_seconds
from sluicegate.models.protocol import KEEP_ALIVE_INTERVAL, Problem
from sluicegate.models.tasks import Duration

T = TypeVar("T")
_Part = httpx2.Response | httpx2.ServerSentEvent

FIRST_BACKOFF = 0.05
MAX_BACKOFF = 2.0
MAX_LONG_POLL = 25.0  # Proxies commonly give up on a silent request after 30 s or 60 s.
RECONNECT_PAUSE = 0.25  # A service that is stopping ends every long poll and stream at once.

# Each long poll holds a connection, so a cap would let them starve submits. Idle connections are
# dropped well before uvicorn's 5 s, or a request could cross the server's close and be lost.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
# What a status means when a proxy or the host app gave it, not the service.
_FOREIGN_ERRORS: dict[int, type[SluicegateError]] = {
    401: AccessDenied,
    403: AccessDenied,
    413: TooLarge,
    429: Unavailable,
}
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)


class Retries:
    """Decides whether and when one request is sent again, and what is raised if it is not."""

    def __init__(self, effect: Effect, patience: float, deadline: float = math.inf) -> None:
        self._effect = effect
        self._patience = patience
        self._deadline = deadline
        self._backoff = FIRST_BACKOFF
        self._lost_answer: OutcomeUnknown | None = None

    def pause_after(self, error: SluicegateError, response: httpx2.Response | None) -> float:
        """Seconds until the next try. If there is to be none, raises the final error."""
        if isinstance(error, OutcomeUnknown):
            if self._effect is Effect.EACH_TIME:
                raise error
            if self._effect is Effect.NONE:
                error = Unavailable(str(error))
            else:
                self._lost_answer = error
        now = time.monotonic()
        # Patience runs from the first failure, because a long poll may have come before it.
        self._deadline = min(self._deadline, now + self._patience)
        left, asked = self._deadline - now, _retry_after(response)
        if not isinstance(error, Unavailable | QueueFull | MailboxFull) or left <= asked:
            raise self.final_error(error)
        pause = max(asked, self._backoff) * random.uniform(1, 1.25)
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        return min(pause, left)

    def final_error(self, error: SluicegateError) -> SluicegateError:
        """`error`, or `OutcomeUnknown` if an earlier try whose answer was lost may be stored."""
        applies_to_every_try = isinstance(error, Rejected | TaskConflict | TaskEnded | TaskNotFound)
        if self._lost_answer is None or error is self._lost_answer or applies_to_every_try:
            return error
        return OutcomeUnknown(f"{self._lost_answer}; after that, {error}")


class Transport(ABC):
    """A client's connection to one service. Its subclasses differ only in how they wait."""

    _http_type: type[httpx2.AsyncClient | httpx2.Client]

    def __init__(
        self, url: str, token: str | None, timeout: Duration, patience: Duration, http: Any
    ) -> None:
        self._url = _base_url(url)
        self._headers = _authorization(token)
        self._timeout = check_seconds("timeout", timeout, 0.001)
        self._patience = check_seconds("patience", patience)
        self._http: Any = http or self._http_type(limits=_LIMITS)
        self._owns_http = http is None

    async def call(self, operation: Operation[T], /, **arguments: object) -> T:
        """The operation's answer. Raises the error that the service or the network gave."""
        response = await self.send(prepare(operation, arguments))
        return decode(response.content, operation.response)

    def retries(self, effect: Effect, deadline: float = math.inf) -> Retries:
        return Retries(effect, self._patience, deadline)

    async def send(
        self, prepared: Prepared, retries: Retries | None = None, *, poll_until: float | None = None
    ) -> httpx2.Response:
        """A successful response. With `poll_until`, each try is a long poll that ends by then."""
        retries, wait = retries or self.retries(prepared.operation.effect), 0.0
        while True:
            if poll_until is not None:
                wait = min(max(poll_until - time.monotonic(), 0), MAX_LONG_POLL)
                prepared.query["wait"] = f"{wait:.3f}"
            request = self._request(prepared, silence=wait)
            try:
                response = await self._send(request)
            except httpx2.RequestError as fault:
                pause = retries.pause_after(_error_in_transit(fault, request), None)
            else:
                if response.is_success:
                    return response
                pause = retries.pause_after(_error_in_answer(response), response)
            await self.sleep(pause)

    async def events(
        self, operation: Operation[Any], /, **arguments: object
    ) -> AsyncGenerator[httpx2.ServerSentEvent]:
        """A stream's events for as long as they are read, resumed as a browser would."""
        prepared = prepare(operation, arguments)
        retries, last_id = self.retries(operation.effect), ""
        while True:
            request = self._request(prepared, silence=2 * KEEP_ALIVE_INTERVAL)
            if last_id:
                request.headers["last-event-id"] = last_id
            error: SluicegateError = Unavailable("the stream ended before the task did")
            stream, refusal, least_pause = None, None, 0.0
            try:
                async with aclosing(self._stream(request)) as parts:
                    async for part in parts:
                        if isinstance(part, httpx2.ServerSentEvent):
                            last_id = part.id
                            yield part
                        elif _is_event_stream(part):
                            stream = part
                        else:
                            refusal, error = part, _error_in_answer(part)
            except httpx2.RequestError as fault:
                error = _error_in_transit(fault, request)
            if stream and stream.num_bytes_downloaded:  # The stream worked, so patience restarts.
                retries, least_pause = self.retries(operation.effect), RECONNECT_PAUSE
            await self.sleep(max(least_pause, retries.pause_after(error, refusal)))

    def _request(self, prepared: Prepared, *, silence: float) -> httpx2.Request:
        """`silence` is how long the service is expected to say nothing."""
        request: httpx2.Request = self._http.build_request(
            prepared.operation.method,
            self._url + prepared.path,
            content=prepared.body,
            params=prepared.query or None,
            headers=self._headers | ({"content-type": JSON} if prepared.body else {}),
            timeout=httpx2.Timeout(self._timeout, read=self._timeout + silence),
        )
        return request

    @abstractmethod
    async def _send(self, request: httpx2.Request) -> httpx2.Response: ...

    @abstractmethod
    def _stream(self, request: httpx2.Request) -> AsyncGenerator[_Part]:
        """The response, and then each of its events if it is a stream of them."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class AsyncTransport(Transport):
    _http_type = httpx2.AsyncClient
    _http: httpx2.AsyncClient

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        return await self._http.send(request)

    async def _stream(self, request: httpx2.Request) -> AsyncGenerator[_Part]:
        async with aclosing(await self._http.send(request, stream=True)) as response:
            if _is_event_stream(response):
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
            await self._http.aclose()


class BlockingTransport(Transport):
    _http_type = httpx2.Client
    _http: httpx2.Client

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        return self._http.send(request)

    async def _stream(self, request: httpx2.Request) -> AsyncGenerator[_Part]:
        with closing(self._http.send(request, stream=True)) as response:
            if _is_event_stream(response):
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
            self._http.close()


def _is_event_stream(response: httpx2.Response) -> bool:
    media_type: str = response.headers.get("content-type", "")
    return response.is_success and media_type.startswith(EVENTS)


def _retry_after(response: httpx2.Response | None) -> float:
    seconds = response.headers.get("retry-after", "") if response else ""
    return float(seconds) if seconds.isdecimal() else 0


def _error_in_answer(response: httpx2.Response) -> SluicegateError:
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
        if problem.type in problems.ERRORS_BY_URI:
            return problems.error_in(problem)
    except ValueError:
        pass
    status = response.status_code
    message = f"{_public_url(response.request)} answered {status} {response.reason_phrase}"
    if status >= 500:  # A proxy may say so after it has passed the request on.
        return OutcomeUnknown(message)
    if status in _FOREIGN_ERRORS:
        return _FOREIGN_ERRORS[status](message)
    return SluicegateError(f"{message}, as no service would; check the URL and its prefix")


def _error_in_transit(error: httpx2.RequestError, request: httpx2.Request) -> Unavailable:
    cause = str(error) or type(error).__name__
    if isinstance(error, _NEVER_SENT):
        return Unavailable(f"cannot reach {_public_url(request)}: {cause}")
    return OutcomeUnknown(f"no answer from {_public_url(request)}: {cause}")


def _public_url(request: httpx2.Request) -> httpx2.URL:
    return request.url.copy_with(userinfo=b"", query=None)


def _base_url(text: str) -> str:
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535:
            return str(url.copy_with(query=None, fragment=None)).rstrip("/")
    raise ValueError("url must be like http://127.0.0.1:8000 or https://app.example/prefix")


def _authorization(token: str | None) -> dict[str, str]:
    if not (token := (token or "").strip()):
        return {}
    if not re.fullmatch("[!-~]+", token):
        raise ValueError("token must be ASCII, with no spaces")
    return {"authorization": f"Bearer {token}"}
