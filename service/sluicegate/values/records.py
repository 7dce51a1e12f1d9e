"""Looks inside records: Structs, dataclasses, attrs classes and Pydantic models."""

import dataclasses
import functools
from collections import deque
from collections.abc import Collection
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct


def is_model(cls: Any) -> bool:
    return isinstance(cls, type) and _is_model(cls)


@functools.lru_cache(maxsize=1024)
def _is_model(cls: Any) -> bool:
    return hasattr(cls, "model_construct") and hasattr(cls, "__pydantic_validator__")


@functools.lru_cache(maxsize=1024)
def field_names(cls: Any) -> tuple[str, ...] | None:
    """The fields that are written as they are, or None if the class is no record."""
    if issubclass(cls, Struct):
        return tuple(cls.__struct_fields__)
    if is_model(cls):
        return tuple(name for name, field in cls.model_fields.items() if not field.exclude)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return None


def fields(value: Any) -> dict[str, Any] | None:
    cls: Any = type(value)
    if (names := field_names(cls)) is None:
        return None
    found = {name: each for name in names if (each := getattr(value, name, UNSET)) is not UNSET}
    return found | (value.__pydantic_extra__ or {}) if _is_model(cls) else found


def equal(one: Any, other: Any) -> bool:
    """`==`, except that a time in a repeated hour equals its own offset's, which `==` denies."""
    if one == other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, datetime):
        return bool(one.isoformat() == other.isoformat())
    if is_model(type(one)):
        state = ("__dict__", "__pydantic_extra__", "__pydantic_private__")
        return all(equal(getattr(one, name), getattr(other, name)) for name in state)
    if isinstance(one, dict) and one.keys() != other.keys():
        return False
    own, others = parts(one), parts(other)
    return 0 < len(own) == len(others) and all(map(equal, own, others))


def parts(value: Any) -> Collection[Any]:
    """The values directly inside a record or a collection."""
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    return (value if isinstance(value, dict) else fields(value) or {}).values()
