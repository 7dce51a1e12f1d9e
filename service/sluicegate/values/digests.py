"""A digest of a durable call's arguments, by which a replay notices that they have changed.

Only the type of a value is asked what the value is. Even `isinstance` would evaluate a lazy object.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from uuid import UUID

import msgspec

from sluicegate.values import fields, payloads, pydantic_types, standard_types
from sluicegate.values.payloads import SCALARS, are_scalars, are_strings

_encode = msgspec.json.Encoder(order="deterministic").encode
_MOST_PARTS = 1_000_000  # A small value whose parts are shared can have endlessly many.
_SKIPPED = "\0"


def digest(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The same in every process, and never raises. Secrets and what has no JSON are left out."""
    data = [each if type(each) in SCALARS else _argument(each) for each in args]
    named = {name: _argument(each) for name, each in kwargs.items()} if kwargs else None
    return blake2b(_text((data, named)), digest_size=8).hexdigest()


def _argument(value: Any) -> Any:
    if _is_flat(value):
        return value
    try:
        return _Walk().data(value, 0)
    except Exception:  # The value is too large or holds itself, or its own code has raised.
        return _SKIPPED


def _is_flat(value: Any) -> bool:
    if (cls := type(value)) is dict:
        return are_strings(map(type, value)) and are_scalars(map(type, value.values()))
    return cls in SCALARS or ((cls is list or cls is tuple) and are_scalars(map(type, value)))


def _text(data: Any) -> bytes:
    try:
        return _encode(data)
    except ValueError:
        try:  # msgspec writes no lone surrogate.
            return json.dumps(data, sort_keys=True).encode()
        except ValueError:  # An integer has thousands of digits.
            return b""


class _Walk:
    """Turns a value into plain data whose order does not depend on hashes."""

    parts = 0
    skipped = 0

    def data(self, value: Any, depth: int) -> Any:
        self.parts += 1
        if depth > payloads.MAX_DEPTH or self.parts > _MOST_PARTS:
            raise payloads.Unencodable(payloads.TOO_DEEP)
        if _is_flat(value):
            return value
        cls: Any = type(value)
        match form := _form(cls):
            case "dict":
                items = self._all(dict.values(value), depth)
                if are_strings(map(type, keys := dict.keys(value))):
                    return dict(zip(keys, items, strict=True))
                return sorted(zip(self._all(keys, depth), items, strict=True), key=_text)
            case "list":
                return self._all(value, depth)
            case "set":
                return sorted(self._all(value, depth), key=_text)
            case "enum":
                return value._name_ or self.data(value._value_, depth + 1)
            case "structure":
                before, own = self.skipped, _fields(value)
                data = dict(zip(own, self._all(own.values(), depth), strict=True))
                # A structure that holds a client acts as one, so its other state may change.
                return [cls.__name__, data] if self.skipped == before else _SKIPPED
            case "secret":
                return _SKIPPED
        try:
            if callable(form):
                return self.data(form(value), depth + 1)
        except (TypeError, ValueError, AttributeError):  # The value has no JSON form after all.
            pass
        self.skipped += 1
        return _SKIPPED

    def _all(self, items: Iterable[Any], depth: int) -> list[Any]:
        return [each if type(each) in SCALARS else self.data(each, depth + 1) for each in items]


def _fields(instance: Any) -> dict[str, Any]:
    """Leaves out an id or a time that a model's factory generated, as each run has another."""
    own, structure = fields.by_name(instance) or {}, fields.of(type(instance))
    for field in structure.with_factories if structure and structure.is_model else ():
        kind = type(own.get(field.name))
        is_container = issubclass(kind, dict | list | set) or fields.of(kind)
        if field.name not in instance.__pydantic_fields_set__ and not is_container:
            own.pop(field.name, None)
    return own


def _row(row: Any) -> Any:
    """An ORM's row is known by its key, since a step may change its other fields."""
    if state := vars(row).get("_sa_instance_state"):
        return [type(row).__name__, list(state.identity or ())]
    return [row._meta.label, None if row._state.adding else row.pk]


@lru_cache(maxsize=1024)
def _form(cls: Any) -> str | Callable[[Any], Any] | None:
    """The kind of a class's values, or a function that gives their JSON data."""
    if pydantic_types.is_secret(cls):
        return "secret"
    is_django = any(each.__module__ == "django.db.models.base" for each in cls.__mro__)
    if is_django or hasattr(cls, "_sa_class_manager"):
        return _row
    if fields.of(cls) and not issubclass(cls, tuple):
        return "structure"
    for name, bases in (
        ("enum", Enum),
        ("dict", dict),
        ("list", (list, tuple, deque)),
        ("set", (set, frozenset)),
    ):
        if issubclass(cls, bases):
            return name
    if issubclass(cls, date | time | timedelta | Decimal | UUID):
        return str
    if issubclass(cls, bytes | bytearray | memoryview | msgspec.Raw):
        return lambda value: blake2b(value).hexdigest()
    if cls is type(msgspec.UNSET):
        return repr
    if standard_types.json_type(cls) or cls.__module__ == "numpy":
        return standard_types.dump
    return pydantic_types.dump if pydantic_types.owns(cls) else None
