"""A connection on a thread and a loop of its own, for callers that have no loop."""

import asyncio
import atexit
import os
import queue  # Its names are looked up late, as gevent may patch them after this import.
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

from sluicegate.errors import OutcomeUnknown, StoreError, Unavailable
from sluicegate.models.settings import Settings
from sluicegate.ownership.connection import Connection, SharedConnections
from sluicegate.runtime.background_loop import BackgroundLoop
from sluicegate.runtime.threads import call_on_loop

R = TypeVar("R")

CLOSING_PATIENCE = 5.0

_STOPPED = "the service stopped during the call"

# A fork leaves its parent's in here. Collecting one would act on the selector that the two share.
_running: set["ConnectionThread"] = set()


class ConnectionThread:
    def __init__(self, connections: SharedConnections, settings: Settings) -> None:
        self.settings = settings
        self._process = os.getpid()
        self._loop = BackgroundLoop()
        self._serving = self._loop.create_task(self._serve(connections), context=Context())
        self._opened: Future[Connection | Exception] = Future()
        self._is_closing = False
        # It is a daemon, so that the interpreter goes on to `atexit`, which closes it.
        self._thread = threading.Thread(target=self._run, name="sluicegate-connection", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        if self._process != os.getpid() or self._is_closing:
            return False
        return not (self._opened.done() and getattr(self._opened.result(), "has_failed", True))

    def wait_until_open(self) -> asyncio.AbstractEventLoop:
        """All who wait share one try, so an outage costs each of them one timeout."""
        if threading.get_ident() == self._thread.ident:
            raise RuntimeError("service.blocking would block the thread that serves it")
        if isinstance(opened := self._opened.result(), Exception):
            # A database that is out looks the same to a caller, whether or not it was ever reached.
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
                if not loop.is_running() and finished.empty():  # It may never turn again.
                    raise OutcomeUnknown(_STOPPED) from None
    except BaseException:  # It may also be Ctrl-C, or the interruption of a process handler.
        call_on_loop(loop, lambda: [each.cancel() for each in started])
        raise
    try:
        if task.cancelled():
            raise OutcomeUnknown(_STOPPED)
        return task.result()
    finally:  # An exception holds this frame, which must not hold its task.
        started.clear()
        del task


@atexit.register  # This is early, so it runs after any exit handler of the user's that submits.
def _close_all() -> None:
    for each in _running.copy():
        each.close()
