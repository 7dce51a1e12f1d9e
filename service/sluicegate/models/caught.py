"""An error as a value, for batches, in which each task has its own answer."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=Exception)


def caught(kind: type[E], call: Callable[..., T], *arguments: Any) -> T | E:
    try:
        return call(*arguments)
    except kind as error:
        # Either would lead back to the frame that keeps the error, and so make a reference cycle.
        error.__traceback__ = error.__context__ = None
        return error
