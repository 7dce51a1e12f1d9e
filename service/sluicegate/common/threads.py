"""Telling the event loop something from another thread."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


def tell(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        loop.call_soon_threadsafe(callback, *args)
