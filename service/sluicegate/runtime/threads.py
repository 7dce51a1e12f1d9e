"""For code that runs outside an event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

T = TypeVar("T")


def call_on_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object
) -> None:
    """`call_soon_threadsafe`, for a loop that may have closed."""
    try:  # noqa: SIM105 - `suppress` would double the cost of this call.
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        pass  # The loop has closed, so nobody is waiting.


def run_blocking(work: Awaitable[T]) -> T:
    """Runs a coroutine that blocks wherever it has to wait, and so never suspends."""
    try:
        work.__await__().send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("work that was meant to block was suspended")
