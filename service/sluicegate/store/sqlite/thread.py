"""A thread that owns one SQLite connection, so that the event loop never waits for the disk."""

import asyncio
import queue  # Not `from queue import`, as gevent may patch the module after this line.
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from sluicegate.runtime import forks
from sluicegate.runtime.threads import call_on_loop

T = TypeVar("T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class SqliteThread:
    def __init__(self, name: str, poll: Callable[[], float] | None = None) -> None:
        """`poll` is called between jobs, and returns the seconds until it should be again."""
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._poll = poll
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((work, future))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        next_poll = 0.0
        with forks.postponing_lock() as busy:  # See `inherited.py`.
            while True:
                with suppress(queue.Empty):
                    patience = max(next_poll - time.monotonic(), 0) if self._poll else None
                    if (job := self._jobs.get(timeout=patience)) is None:
                        return
                    with busy:
                        self._perform(*job)
                if self._poll and (now := time.monotonic()) >= next_poll:
                    with busy:
                        next_poll = now + self._poll()

    def _perform(self, work: Callable[[], T], future: asyncio.Future[T]) -> None:
        try:
            call_on_loop(self._loop, _resolve, future, future.set_result, work())
        except Exception as error:
            call_on_loop(self._loop, _resolve, future, future.set_exception, error)


def _resolve(future: asyncio.Future[Any], set_outcome: Callable[[Any], None], value: Any) -> None:
    if not future.cancelled():
        set_outcome(value)
