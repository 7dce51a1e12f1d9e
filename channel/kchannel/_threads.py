"""Blocking calls for ordinary threads. Each runs on the channel's loop, so it needs no locks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from threading import get_ident
from typing import Generic, TypeVar

from ._channel import Channel
from ._results import ChannelCancelled

T = TypeVar("T")
R = TypeVar("R")

# A loop tells nobody when it closes, so a blocked thread has to look.
LOOP_CHECK_SECONDS = 0.1


class ThreadBridge(Generic[T]):
    """A channel as other threads may use it. Create it on the channel's event loop.

    Each call blocks the thread, and otherwise acts as the channel's own does, taking its turn among
    the loop's tasks. If the loop ends first, the call raises `ChannelCancelled`.
    """

    def __init__(self, channel: Channel[T]) -> None:
        try:
            channel._bind_loop()
        except RuntimeError:
            raise RuntimeError("create a ThreadBridge on the channel's event loop") from None
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._loop_thread = get_ident()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop's own references are weak

    def send(self, element: T, timeout: float | None = None) -> None:
        self._call(lambda: self._channel.send(element, timeout))

    def receive(self, timeout: float | None = None) -> T:
        return self._call(lambda: self._channel.receive(timeout))

    def __iter__(self) -> Iterator[T]:
        while True:
            try:
                element = self._call(self._channel.__anext__)
            except StopAsyncIteration:
                return
            yield element

    def close(self, cause: BaseException | None = None) -> bool:
        async def close() -> bool:
            return self._channel.close(cause)

        return self._call(close)

    def cancel(self, cause: BaseException | None = None) -> None:
        async def cancel() -> None:
            self._channel.cancel(cause)

        self._call(cancel)

    def _call(self, operation: Callable[[], Awaitable[R]]) -> R:
        if get_ident() == self._loop_thread:
            raise RuntimeError("a ThreadBridge would block its own event loop; use the channel")
        outcome: Future[R] = Future()
        task: asyncio.Task[None] | None = None

        async def run() -> None:
            try:
                outcome.set_result(await operation())
            except Exception as error:
                outcome.set_exception(error)

        def start() -> None:
            nonlocal task
            task = self._loop.create_task(run())
            self._tasks.add(task)
            task.add_done_callback(finish)

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not outcome.done():
                outcome.set_exception(_loop_ended())

        def withdraw() -> None:
            if task is not None:
                task.cancel()

        try:
            self._schedule(start)
            while not wait([outcome], LOOP_CHECK_SECONDS).done:
                if self._loop.is_closed() and not outcome.done():
                    raise _loop_ended()
        except BaseException:  # Ctrl-C too: leave no operation behind to take a later element
            self._schedule(withdraw)
            raise
        return outcome.result()

    def _schedule(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop is closed, which the caller goes on to see
            self._loop.call_soon_threadsafe(callback)


def _loop_ended() -> ChannelCancelled:
    return ChannelCancelled("the channel's event loop has ended")
