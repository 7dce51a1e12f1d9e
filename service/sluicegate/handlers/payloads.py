"""Inputs and results as JSON text, within the limits that every store and reader can hold."""

import json
from typing import Any

import msgspec

from sluicegate.handlers import pydantic_types

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class Unencodable(ValueError):
    """The value has no JSON form."""


class Oversized(Unencodable):
    """The value's JSON is over `MAX_BYTES`."""


_as_given = msgspec.json.Encoder(enc_hook=pydantic_types.dump)
_as_input = msgspec.json.Encoder(enc_hook=pydantic_types.dump_faithfully)
_as_sorted_input = msgspec.json.Encoder(
    enc_hook=pydantic_types.dump_faithfully, order="deterministic"
)
_key_sorted = msgspec.json.Encoder(order="sorted")


def encode(value: Any) -> str:
    """Any supported Python value as JSON that is known to read back."""
    return "null" if value is None else _round_trip(value, _as_given)[0].decode()


def plain(value: Any) -> Any:
    """Any supported input as the dicts, lists and scalars that its JSON reads back as."""
    try:
        return _round_trip(value, _as_sorted_input)[1]  # so that one set is always one draft
    except Unencodable:
        return _round_trip(value, _as_input)[1]  # msgspec cannot sort keys that are not strings


def canonical(value: Any) -> str:
    """A plain value as the one JSON text that all its spellings share."""
    try:
        data = _key_sorted.encode(value)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    _check_limits(data, value)
    return data.decode()


def _round_trip(value: Any, encoder: msgspec.json.Encoder) -> tuple[bytes, Any]:
    try:
        data = encoder.encode(value)
        read_back = msgspec.json.decode(data)  # a msgspec.Raw, for one, may hold anything
        if b"null" in data:  # msgspec writes NaN and infinity as null, which would hide them
            builtins = msgspec.to_builtins(value, enc_hook=pydantic_types.dump)
            json.dumps(builtins, allow_nan=False, default=repr)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except Exception as error:  # a model's own serialiser may raise anything
        raise Unencodable(str(error)) from None
    _check_limits(data, read_back)
    return data, read_back


def _check_limits(data: bytes, value: Any) -> None:
    if len(data) > MAX_BYTES:
        raise Oversized(f"{len(data):,} bytes as JSON, over the limit of {MAX_BYTES:,}")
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
