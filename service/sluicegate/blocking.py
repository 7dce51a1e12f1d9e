"""`service.blocking`: the operations of `Service`, for code that cannot `await`.

Each runs the service's own coroutine on an event loop, and waits for it. The loop is that of the
node, if one runs in this process, and otherwise that of a connection which the first call opens.
"""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, cast

from msgspec import UNSET

from sluicegate.errors import SluicegateError
from sluicegate.models.submits import SubmitOptions, TaskRequest, make_request
from sluicegate.models.tasks import Submission, Work
from sluicegate.ownership.connection_thread import ConnectionThread, run_on
from sluicegate.ownership.frontend import find_store
from sluicegate.ownership.resubmits import (
    Batch,
    awaitable,
    calling_handler,
    submit_once,
    submit_one,
)
from sluicegate.store.commands import NewTask
from sluicegate.store.postgres import staging
from sluicegate.submit_types import ResultBlocking, as_submit_blocking

if TYPE_CHECKING:
    from sluicegate.service import Service

P = ParamSpec("P")
R = TypeVar("R")

_Answers = list[Submission | SluicegateError]

_END: Any = object()
_locks: dict[int, threading.Lock] = {}  # Each process has its own, as a fork may copy a held one.


class Blocking:
    """Any thread or process may call these. Each takes and raises what the service's own does."""

    def __init__(self, service: "Service") -> None:
        self._service = service
        self._thread: ConnectionThread | None = None
        blocks, iterates = self._blocks, self._iterates

        self.get = blocks(service.get)
        self.wait = blocks(service.wait)
        self.result = cast(ResultBlocking, blocks(service.result))
        self.watch = iterates(service.watch)
        self.cancel = blocks(service.cancel)
        self.retry = blocks(service.retry)
        self.attempts = blocks(service.attempts)
        self.signal = blocks(service.signal)
        self.output = iterates(service.output)
        self.steps = blocks(service.steps)
        self.list = blocks(service.list)
        self.set_schedule = blocks(service.set_schedule)
        self.remove_schedule = blocks(service.remove_schedule)
        self.schedules = blocks(service.schedules)
        self.pause_schedule = blocks(service.pause_schedule)
        self.resume_schedule = blocks(service.resume_schedule)
        self.run_schedule = blocks(service.run_schedule)
        self.pause = blocks(service.pause)
        self.resume = blocks(service.resume)
        self.set_limits = blocks(service.set_limits)
        self.limits = blocks(service.limits)
        self.groups = blocks(service.groups)
        self.count = blocks(service.count)
        self.retry_many = blocks(service.retry_many)
        self.cancel_many = blocks(service.cancel_many)
        self.delete_many = blocks(service.delete_many)

    def migrate(self) -> str:
        """Create or upgrade the store, as starting does. Returns its address, with no password."""
        service = self._service
        # The connection that serves the call would not create the default store.
        find_store(service._real_settings(), service._catalog, may_create=True)
        return run_on(self._loop(), service.migrate)

    # A submit is prepared by its caller, whose thread its hooks, input and connection may need.

    @as_submit_blocking
    def submit(
        self,
        kind: Work,
        input: Any = UNSET,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission:
        """Store a task, and return after the commit. A `connection` is one that blocks."""
        service = self._service
        with service._catalog.hooks.submits() as submits:
            new = service._catalog.prepare(make_request(kind, input, options), submits)

            def send(new: NewTask) -> Submission:
                if connection is None:
                    return run_on(self._loop(), functools.partial(service._submit, new))
                staged = staging.stage_blocking(connection, new, service._staging_settings())
                return service._staged(new, staged)

            if handler := calling_handler():
                is_staged, now = connection is not None, awaitable(send)
                return handler.block(lambda calls: submit_one(calls, new, now, is_staged))
            return send(new)

    def submit_many(self, requests: Sequence[TaskRequest]) -> _Answers:
        """Store up to 1,000 tasks in one commit. Each gets a `Submission`, or its own error."""
        with self._service._catalog.hooks.submits() as submits:
            batch = self._service._catalog.prepare_many(requests, submits)
            submits.end(batch, answers := self._submit_many(batch))
            return answers

    def close(self) -> None:
        """Close the connection that a call opened, as exiting does. A later call opens another."""
        if thread := self._thread:
            thread.close()

    def _submit_many(self, batch: Batch) -> _Answers:
        loop = self._loop()

        def send(batch: Batch) -> _Answers:
            return run_on(loop, functools.partial(self._service._submit_many, batch))

        if handler := calling_handler():
            return handler.block(lambda calls: submit_once(calls, batch, awaitable(send)))
        return send(batch)

    def _blocks(self, operation: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, R]:
        @functools.wraps(operation)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            async def work() -> R:
                return await operation(*args, **kwargs)

            return run_on(self._loop(), work)

        return call

    def _iterates(self, operation: Callable[P, AsyncGenerator[R]]) -> Callable[P, Generator[R]]:
        @functools.wraps(operation)
        def iterate(*args: P.args, **kwargs: P.kwargs) -> Generator[R]:
            # If the caller leaves early, the loop closes `items`, as it does any that is dropped.
            loop, items = self._loop(), operation(*args, **kwargs)

            async def advance() -> R:
                return await anext(items, _END)

            while (item := run_on(loop, advance)) is not _END:
                yield item

        return iterate

    def _loop(self) -> asyncio.AbstractEventLoop:
        service, process = self._service, os.getpid()
        node = service._node
        is_here = node is not None and node.process == process
        if node and is_here and node.has_started and node.loop.is_running():
            if node.loop is asyncio._get_running_loop():
                raise RuntimeError("this call would block the service's loop: use its awaited form")
            return node.loop
        # A node that is starting must not look like a change of store, which ends others' calls.
        settings = service._settings if is_here else service._real_settings()
        with _locks.setdefault(process, threading.Lock()):
            thread = self._thread
            if not (thread and thread.is_usable and thread.settings is settings):
                self.close()
                thread = self._thread = ConnectionThread(service._connections, settings)
        return thread.wait_until_open()
