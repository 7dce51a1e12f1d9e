"""Threads for plain `def` handlers. They are reused, and there are never more than were needed."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from sluicegate.runtime.threads import call_on_loop

T = TypeVar("T")

_Job = tuple[Callable[..., Any], tuple[Any, ...], Callable[[Any], None]]


class ThreadPool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._finished: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._is_wake_due = False
        self._threads = 0
        self._busy = 0

    def run(
        self, function: Callable[..., T], arguments: tuple[Any, ...], on_end: Callable[[T], None]
    ) -> None:
        """Calls `function`, which must not raise, and then `on_end` on the loop with its result.

        Raises `RuntimeError` if no thread can be had.
        """
        if self._busy == self._threads:
            # A daemon, so that a handler that never returns cannot hold up the exit.
            threading.Thread(target=self._serve, name="sluicegate-handler", daemon=True).start()
            self._threads += 1
        self._busy += 1
        self._jobs.put((function, arguments, on_end))

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._finished.append((job[2], contextvars.Context().run(job[0], *job[1])))
            asyncio.set_event_loop(None)  # The next task must not find a loop that this one closed.
            del job  # An idle thread must not keep the task's input alive.
            # Waking the loop costs more than a short handler, so one wake serves many endings.
            if not self._is_wake_due:
                self._is_wake_due = True
                call_on_loop(self._loop, self._deliver)

    def _deliver(self) -> None:
        self._is_wake_due = False  # Cleared first, so that a later ending wakes the loop again.
        while self._finished:
            on_end, result = self._finished.popleft()
            self._busy -= 1
            on_end(result)
