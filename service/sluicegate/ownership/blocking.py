"""Lets code that cannot `await` call the service's coroutines.

Each call runs on an event loop in another thread, and the caller waits for it. The loop is that of
the node, if one runs in this process, and otherwise that of a connection that the first call opens.
"""

import asyncio
import atexit
import functools
import os
import queue  # Not `from queue import`, as gevent may patch the module after this line.
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextvars import Context
from typing import Any, ParamSpec, TypeVar

from sluicegate.errors import OutcomeUnknown, StoreError, Unavailable
from sluicegate.models.settings import Settings
from sluicegate.ownership.connection import Connection, SharedConnections
from sluicegate.ownership.frontend import Frontend
from sluicegate.runtime.background_loop import BackgroundLoop
from sluicegate.runtime.threads import call_on_loop

P = ParamSpec("P")
R = TypeVar("R")

CLOSING_PATIENCE = 5.0

_END: Any = object()
_locks: dict[int, threading.Lock] = {}  # Each process has its own, as a fork may copy a held one.
_STOPPED = "the service stopped during the call"

# A forked child keeps its parent's entries, since collecting one would close a shared selector.
_running: set["_ConnectionThread"] = set()


class Bridge:
    """Turns one service's coroutines into blocking calls."""

    def __init__(
        self,
        connections: SharedConnections,
        node: Callable[[], Frontend | None],
        settings: Callable[[], Settings],
    ) -> None:
        self._connections = connections
        self._node = node
        self._settings = settings
        self._thread: _ConnectionThread | None = None

    def blocks(self, operation: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, R]:
        @functools.wraps(operation)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            async def work() -> R:
                return await operation(*args, **kwargs)

            return run_on(self.loop(), work)

        return call

    def iterates(self, operation: Callable[P, AsyncGenerator[R]]) -> Callable[P, Generator[R]]:
        @functools.wraps(operation)
        def iterate(*args: P.args, **kwargs: P.kwargs) -> Generator[R]:
            # If the caller leaves early, the loop closes `items`, as it does any that is dropped.
            loop, items = self.loop(), operation(*args, **kwargs)

            async def advance() -> R:
                return await anext(items, _END)

            while (item := run_on(loop, advance)) is not _END:
                yield item

        return iterate

    def loop(self) -> asyncio.AbstractEventLoop:
        node, process = self._node(), os.getpid()
        is_here = node is not None and node.process == process
        if node and is_here and node.has_started and node.loop.is_running():
            if node.loop is asyncio._get_running_loop():
                raise RuntimeError("this call would block the service's loop: use its awaited form")
            return node.loop
        # A node that is starting must not look like a change of store, which ends others' calls.
        settings = node.settings if node and is_here else self._settings()
        with _locks.setdefault(process, threading.Lock()):
            thread = self._thread
            if not (thread and thread.is_usable and thread.settings is settings):
                self.close()
                thread = self._thread = _ConnectionThread(self._connections, settings)
        return thread.wait_until_open()

    def close(self) -> None:
        if thread := self._thread:
            thread.close()


class _ConnectionThread:
    """A connection with a thread and an event loop of its own."""

    def __init__(self, connections: SharedConnections, settings: Settings) -> None:
        self.settings = settings
        self._process = os.getpid()
        self._loop = BackgroundLoop()
        self._serving = self._loop.create_task(self._serve(connections), context=Context())
        self._opened: Future[Connection | Exception] = Future()
        self._is_closing = False
        # A daemon thread lets the interpreter go on to `atexit`, which closes the connection.
        self._thread = threading.Thread(target=self._run, name="sluicegate-connection", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        if self._process != os.getpid() or self._is_closing:
            return False
        return not (self._opened.done() and getattr(self._opened.result(), "has_failed", True))

    def wait_until_open(self) -> asyncio.AbstractEventLoop:
        """All callers share one attempt to connect, so an outage costs each only one timeout."""
        if threading.get_ident() == self._thread.ident:
            raise RuntimeError("service.blocking would block the thread that serves it")
        if isinstance(opened := self._opened.result(), Exception):
            # An unreachable database is `Unavailable`, on a first call as on a later one.
            is_outage = isinstance(opened, Unavailable) or self.settings.store != ":memory:"
            raise (Unavailable if is_outage else StoreError)(str(opened)) from opened
        return self._loop

    def close(self) -> None:
        if self._process == os.getpid():
            if not self._is_closing:
                self._is_closing = True
                call_on_loop(self._loop, self._serving.cancel)
            self._thread.join(CLOSING_PATIENCE)

    def _run(self) -> None:
        failure: Exception = Unavailable("the connection to the store was closed")
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(asyncio.wait([self._serving]))
            if not self._serving.cancelled():
                self._serving.result()
        except Exception as error:
            failure = error
        finally:
            _running.discard(self)
            if not self._opened.done():
                self._opened.set_result(failure)

    async def _serve(self, connections: SharedConnections) -> None:
        async with connections.use(self.settings) as connection:
            self._opened.set_result(connection)
            await connection.stopping.wait()


def run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, R]]) -> R:
    """Runs `work` on another thread's loop, with this thread's context variables, and waits."""
    started: list[asyncio.Task[R]] = []
    finished: queue.SimpleQueue[asyncio.Task[R]] = queue.SimpleQueue()

    def start() -> None:
        started.append(loop.create_task(work()))
        started[0].add_done_callback(finished.put)

    task = None
    try:
        call_on_loop(loop, start)
        while task is None:
            try:
                task = finished.get(timeout=1)
            except queue.Empty:
                if not loop.is_running() and finished.empty():  # It has stopped for good.
                    raise OutcomeUnknown(_STOPPED) from None
    except BaseException:  # Such as Ctrl-C, or the interruption of a process handler.
        call_on_loop(loop, lambda: [each.cancel() for each in started])
        raise
    try:
        if task.cancelled():
            raise OutcomeUnknown(_STOPPED)
        return task.result()
    finally:  # An exception holds this frame, which must not hold its task.
        started.clear()
        del task


@atexit.register  # Registered early, so it runs after the user's exit handlers, which may submit.
def _close_all() -> None:
    for each in _running.copy():
        each.close()
