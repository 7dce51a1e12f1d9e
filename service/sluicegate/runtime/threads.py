"""`call_soon_threadsafe`, for a loop that may have closed."""

import asyncio
from collections.abc import Callable


def call_on_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object
) -> None:
    try:  # noqa: SIM105 - `suppress` would double the cost of this call.
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        pass  # The loop has closed, so nobody is waiting.
