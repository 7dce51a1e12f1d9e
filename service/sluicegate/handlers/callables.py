"""What kind of callable a handler is, under its partials and decorators."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

MAX_LAYERS = 100


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a call only makes a coroutine, and so belongs on the event loop.

    A plain `def` that wraps an `async def` is not async, since it may block or call `asyncio.run`.
    The wrapper runs in a thread, and an awaitable that it returns then runs on the loop.
    """
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def layers(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The callable, then each one that it is known to call in turn."""
    for _ in range(MAX_LAYERS):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not inspect.isroutine(function) and callable(function):
            function = type(function).__call__
        else:
            return
