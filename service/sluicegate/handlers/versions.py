"""The default version of a handler's code."""

import inspect
import marshal
import sys
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from typing import Any

from sluicegate.handlers import callables


def source_digest(function: Callable[..., Any]) -> str:
    """A digest of the source of the module that defines the handler, under any wrappers."""
    inner = [*callables.layers(function)][-1]
    code = getattr(inner, "__code__", None)
    return _of_module(getattr(inner, "__module__", "")) or _digest(marshal.dumps(code))


@cache  # The file may be replaced while this process goes on running the old code.
def _of_module(name: str) -> str | None:
    try:
        return _digest(inspect.getsource(sys.modules[name]).encode())
    except (KeyError, OSError, TypeError):
        return None


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=6).hexdigest()
