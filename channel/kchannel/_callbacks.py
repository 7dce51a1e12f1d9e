"""Running users' callbacks so that one that raises harms neither the rest nor the channel."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def require_plain_function(name: str, callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"{name} must be callable, not {callback!r}")
    if inspect.iscoroutinefunction(callback) or inspect.iscoroutinefunction(callback.__call__):
        raise TypeError(f"{name} is never awaited, so it cannot be an async def")


def call_each(callback: Callable[[T], object] | None, values: Iterable[T]) -> list[BaseException]:
    """Call `callback` with every value, and return what it raised."""
    errors: list[BaseException] = []
    if callback is not None:
        for value in values:
            try:
                callback(value)
            except (Exception, asyncio.CancelledError) as error:
                errors.append(error)
    return errors


def raise_all(errors: list[BaseException]) -> None:
    # Always a group, so a callback's TimeoutError or ChannelClosed cannot pass for the channel's.
    if errors:
        raise BaseExceptionGroup("a channel's callback failed", errors)


def log_all(errors: list[BaseException], loop: asyncio.AbstractEventLoop) -> None:
    """For a cancelled task, whose `CancelledError` must not be replaced."""
    for error in errors:
        loop.call_exception_handler({"message": "a channel's callback failed", "exception": error})
