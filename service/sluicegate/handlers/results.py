"""Writes and reads the values that steps, children and signals give."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary
from zlib import crc32

from sluicegate.handlers import annotations, payloads
from sluicegate.handlers.codec import Codec

# Reading a signature would be a third of a step's work. A closure must not be kept alive for that.
_by_function: "WeakKeyDictionary[Callable[..., Any], ResultCodec]" = WeakKeyDictionary()


class ResultCodec:
    """Both methods raise `payloads.Unencodable`."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def write(self, value: Any) -> str:
        """Text that `read` turns into an equal value of the same type."""
        self.read(text := self._codec.write_result(value))
        return text

    def read(self, text: str) -> Any:
        return self._codec.read_result(text.encode())


def digest(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """A digest of the arguments that have a JSON form, which is the same in every process."""
    parts = []
    for each in (*args, *kwargs.values()):
        try:
            parts.append(payloads.encode(each))
        except payloads.Unencodable:
            parts.append("")
    return f"{crc32(repr(parts).encode()):x}"


@lru_cache(maxsize=1024)
def for_type(annotation: Any) -> ResultCodec:
    """Raises `TypeError` if nothing can be read as this type."""
    codec = Codec(annotation)
    codec.check_can_be_given()
    return ResultCodec(codec)


def for_function(function: Callable[..., Any]) -> ResultCodec:
    plain = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(plain):
        return _find_codec(function)
    if plain not in _by_function:
        _by_function[plain] = _find_codec(function)
    return _by_function[plain]


def _find_codec(function: Callable[..., Any]) -> ResultCodec:
    """A result whose type is unknown at run time, or cannot be read, is any JSON."""
    try:
        if isinstance(function, type):
            return for_type(function)
        # These have no annotations, and are what steps are most often needed for.
        if inspect.isbuiltin(function) and isinstance(function.__self__, type):
            return for_type(function.__self__)  # It is a constructor, such as `datetime.now`.
        if getattr(function, "__module__", None) == "uuid" and function.__name__[:4] == "uuid":
            return for_type(UUID)
        returns = annotations.signature_of(function).return_annotation
        return for_type(annotations.resolve(returns, function))
    except Exception:  # An annotation is any expression, and a built-in may have no signature.
        return for_type(Any)
