"""Calls a step's function: once, or under `@step`, until a try succeeds or none is left.

When a try's time is up, a coroutine is cancelled. A thread cannot be, so it stops at its next
`ctx.sleep` or `ctx.raise_if_cancelled`, and a worker process's main thread is sent a signal. A try
lasts until its function and its `to_thread` calls have ended, so two tries never overlap.
"""

import asyncio
import inspect
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

from sluicegate.context import Context, _innermost_shield, current_try
from sluicegate.handlers import callables, foreign
from sluicegate.runtime import interpreter

RECHECK_INTERVAL = 0.05  # An overdue try that is in a shield is looked at again this often.


class Threads(Protocol):
    """The threads of the process that runs the handler."""

    # Makes the main thread call its try's `raise_if_overdue`. Only a worker process has this.
    signal_main: Callable[[], None] | None

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]: ...


class StepCall:
    """One `ctx.step`, in the caller's own task or thread."""

    def __init__(self, threads: Threads, context: Context, blocks: bool) -> None:
        self._threads = threads
        self._context = context
        self._blocks = blocks
        self._task = None if blocks else asyncio.current_task()
        self._cancels = self._task.cancelling() if self._task else 0
        self.has_kept_a_cancel = False  # A cancel came while a thread ran, and is yet to be raised.

    @property
    def is_cancelled(self) -> bool:
        task = self._task
        return self.has_kept_a_cancel or bool(task and task.cancelling() > self._cancels)

    async def once(self, function: Callable[[], Any], timed: "Try | None" = None) -> Any:
        if wrap := foreign.wrap_step.get():
            function = wrap(function)
        if not self._blocks and callables.is_async(function):
            value = function()
        else:
            if timed:
                function = partial(timed.call, function, self._threads.signal_main)
            value = function() if self._blocks else await self._in_thread(function)
        if inspect.isawaitable(value):
            value = timed.finish(value) if timed else value
            value = asyncio.run(_awaited(value)) if self._blocks else await value
        return value

    async def repeatedly(
        self,
        function: Callable[[], Any],
        timeout: float | None,
        back_off: Callable[[Exception, bool], Awaitable[bool]],
    ) -> Any:
        """Calls the function until a try succeeds.

        `back_off` gets each error and whether it is the timeout, and returns whether to try again.
        """
        context = self._context
        while True:
            timed = Try(context, timeout)
            try:
                return await self._within(timed, function)
            except Exception as error:
                is_stopped = context.cancelled and not context._is_caller_shielded()
                if is_stopped or self.is_cancelled or not await back_off(error, timed.was_stopped):
                    raise

    async def _within(self, timed: "Try", function: Callable[[], Any]) -> Any:
        try:
            return await self.once(function, timed)
        except (Exception, asyncio.CancelledError) as error:
            if self.is_cancelled:
                raise
            while timed.threads and not self._blocks:  # `asyncio.run` has waited for its own.
                await asyncio.shield(asyncio.wrap_future(timed.threads.pop()))
            if timed.was_stopped and isinstance(error, asyncio.CancelledError | TimeoutError):
                raise TimeoutError(f"the step ran for more than {timed.timeout:g} s") from error
            raise
        finally:
            timed.close()

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        running = self._threads.in_thread(partial(copy_context().run, function))
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                self.has_kept_a_cancel = True
        return running.result()


class Try:
    """One call of a `@step` function. To the code that it calls, it is the `current_try`."""

    def __init__(self, context: Context, timeout: float | None) -> None:
        self.timeout = timeout
        self.was_stopped = False
        self.threads: set[Future[None]] = set()  # One for each `to_thread` call that has not ended.
        self._context = context
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._outer_shield = _innermost_shield.get()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def close(self) -> None:
        self._deadline = math.inf  # A task or a thread that the step started may outlive it.

    def raise_if_overdue(self) -> None:
        """Raises `CancelledError`, unless the step is in a shield or a cleanup of its own."""
        if self.seconds_left <= 0 and _innermost_shield.get() is self._outer_shield:
            inward = interpreter.stack_of(sys._getframe(1))
            own = takewhile(lambda frame: frame.f_code is not Try.call.__code__, reversed(inward))
            if not interpreter.is_cleaning_up([*own][::-1]):
                self.was_stopped = True
                raise asyncio.CancelledError

    def call(self, function: Callable[[], Any], signal_main: Callable[[], None] | None) -> Any:
        ended = threading.Event()
        if signal_main and self.timeout and threading.current_thread() is threading.main_thread():
            threading.Thread(
                target=self._keep_signalling, args=(signal_main, ended), daemon=True
            ).start()
        entered = current_try.set(self)
        try:
            try:
                return function()
            finally:
                current_try.set(None)
        finally:  # The signal may strike in the block above, but no later.
            current_try.reset(entered)
            ended.set()

    async def finish(self, awaitable: Awaitable[Any]) -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        outer_shields = self._context._shields.count(task)
        timer: asyncio.TimerHandle | None

        def expire() -> None:
            nonlocal timer
            if self._context._shields.count(task) > outer_shields:
                timer = loop.call_later(RECHECK_INTERVAL, expire)
            else:
                self.was_stopped = True
                timeout.reschedule(loop.time())

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(self.seconds_left, expire) if self.timeout else None
            entered = current_try.set(self)
            try:
                return await awaitable
            finally:
                current_try.reset(entered)
                if timer:
                    timer.cancel()

    def _keep_signalling(self, signal: Callable[[], None], ended: threading.Event) -> None:
        wait = self.seconds_left
        while not (ended.wait(wait) or self.was_stopped):
            signal()
            wait = RECHECK_INTERVAL


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
