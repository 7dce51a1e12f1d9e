"""Values of any type as JSON text, within the limits that every store and reader can hold."""

import json
from collections.abc import Callable
from math import isfinite
from typing import Any

import msgspec

from sluicegate.handlers import pydantic_types, records, standard_types

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_FEW_DIGITS = 100  # A longer integer may be written, and then be refused by the reader.


class Unencodable(ValueError):
    """The value has no JSON form, or does not fit its type. `path` is like `.lines[1]`."""

    def __init__(self, cause: str, path: str = "") -> None:
        super().__init__(cause)
        self.path = path


class Oversized(Unencodable):
    """The value's JSON is over `MAX_BYTES`."""


def _hook(dump_model: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def dump(value: Any) -> Any:
        is_pydantics = pydantic_types.owns(type(value))
        return dump_model(value) if is_pydantics else standard_types.dump(value)

    return dump


_dump = _hook(pydantic_types.dump)
_dump_faithfully = _hook(pydantic_types.dump_faithfully)
_as_given = msgspec.json.Encoder(enc_hook=_dump)
_as_input = msgspec.json.Encoder(enc_hook=_dump_faithfully)
_as_sorted_input = msgspec.json.Encoder(enc_hook=_dump_faithfully, order="deterministic")
_key_sorted = msgspec.json.Encoder(order="sorted")


def encode(value: Any) -> str:
    """Any supported Python value as JSON that is known to read back."""
    if value is None:
        return "null"
    if foreign_types(value):
        return _round_trip(value, _as_given)[0].decode()
    data = _encode_plain(value, _as_given)
    check_size(len(data))
    return data.decode()


def as_input(value: Any) -> msgspec.Raw:
    """Any supported input as JSON, for a reader whose annotation is not known."""
    foreign_types(value)
    return msgspec.Raw(_write_input(value)[0])


def plain(value: Any) -> Any:
    """An input that has passed `foreign_types`, as the values that its JSON reads back as."""
    return _write_input(value)[1]


def canonical(value: Any) -> str:
    """A plain value as the one JSON text that all its spellings share."""
    data = _encode_plain(value, _key_sorted)
    _check_limits(data, value)
    return data.decode()


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Oversized(f"{size:,} bytes as JSON, over the limit of {MAX_BYTES:,}")


def foreign_types(value: Any) -> set[type]:
    """The types in a value that JSON does not have. With none, the value is plain.

    This also refuses a value that is sure to pass a limit. An encoder cannot be stopped midway, and
    a small value whose parts are shared can have more JSON than there is memory.
    """
    found: set[type] = set()
    level, size = [value], 0
    for depth in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str:
                size += len(item)
            elif kind is int:
                size += (digits := item.bit_length() >> 2)
                if digits > _FEW_DIGITS:
                    found.add(int)
            elif kind is float:
                if not isfinite(item):
                    found.add(float)
            elif item is not None and kind is not bool:
                inside = item if kind is list else _inside(item, found)
                if depth == MAX_DEPTH and (inside or kind is list or kind is dict):
                    raise Unencodable(TOO_DEEP)
                below += inside
                size += len(item) if isinstance(item, str | bytes | bytearray) else len(inside)
                if size > MAX_BYTES:
                    break
        if size > MAX_BYTES:
            raise Oversized(f"over the limit of {MAX_BYTES:,} bytes as JSON")
        if not (level := below):
            break
    return found


def _inside(item: Any, found: set[type]) -> Any:
    if isinstance(item, dict):
        if type(item) is not dict or any(type(key) is not str for key in item):
            found.add(dict)
        return [*item, *item.values()]
    found.add(type(item))
    if records.is_model(type(item)):
        return pydantic_types.parts_written_as_they_are(item)
    return records.parts(item)


def _write_input(value: Any) -> tuple[bytes, Any]:
    try:
        return _round_trip(value, _as_sorted_input)  # One set is then always one draft.
    except Unencodable:
        return _round_trip(value, _as_input)  # msgspec cannot sort keys that are not strings.


def _encode_plain(value: Any, encoder: msgspec.json.Encoder) -> bytes:
    try:
        return encoder.encode(value)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except ValueError as error:  # It has a lone surrogate, or an integer of thousands of digits.
        raise Unencodable(str(error)) from None


def _round_trip(value: Any, encoder: msgspec.json.Encoder) -> tuple[bytes, Any]:
    try:
        data = encoder.encode(value)
        read_back = msgspec.json.decode(data)  # A msgspec.Raw, for one, may hold anything.
        if b"null" in data:  # msgspec writes NaN and infinity as null, which would hide them.
            builtins = msgspec.to_builtins(value, enc_hook=_dump)
            json.dumps(builtins, allow_nan=False, default=repr)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except Exception as error:  # A model's own serialiser may raise anything.
        raise Unencodable(str(error)) from None
    _check_limits(data, read_back)
    return data, read_back


def _check_limits(data: bytes, value: Any) -> None:
    check_size(len(data))
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _too_deep(value):
        raise Unencodable(TOO_DEEP)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
