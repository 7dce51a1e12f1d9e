"""Values of any type as JSON text, within the limits that every store and reader can hold."""

import json
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime, time, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache, partial
from math import isfinite
from pathlib import PurePath
from typing import Any

import msgspec

from sluicegate.errors import InvalidRequest, TooLarge
from sluicegate.values import fields, pydantic_types, standard_types, zones

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
SCALARS: frozenset[type] = frozenset([str, int, float, bool, type(None)])
are_scalars = SCALARS.issuperset
are_strings = frozenset([str]).issuperset
_FEW_DIGITS = 100  # A longer integer may be written, and then be refused by the reader.


class Unencodable(ValueError):
    """The value has no JSON form, or does not fit its type. `path` is like `.lines[1]`."""

    def __init__(self, cause: str, path: str = "") -> None:
        super().__init__(cause)
        self.path = path

    def for_field(self, field: str) -> InvalidRequest:
        """The error for a caller who gave the value as this field of a request."""
        kind = TooLarge if isinstance(self, Oversized) else InvalidRequest
        return kind(f"{field}{self.path}: {self}", field + self.path)


class Oversized(Unencodable):
    """The value's JSON is over its limit, which for most is `MAX_BYTES`."""


class GeneratedKey(str):
    """The key of a field whose value came from its default factory, and not from the caller."""


def _dump(dump_pydantic: Callable[[Any], Any], value: Any) -> Any:
    """msgspec calls this for each value of a type that it does not know."""
    if pydantic_types.owns_class(type(value)):
        return dump_pydantic(value)
    return msgspec.json.decode(value) if type(value) is msgspec.Raw else standard_types.dump(value)


_dump_output = partial(_dump, pydantic_types.dump)
_dump_input = partial(_dump, pydantic_types.dump_input)
_encode_data = msgspec.json.Encoder(enc_hook=str.__str__).encode  # For `Zoned` and `GeneratedKey`.
_refuse_non_finite = json.JSONEncoder(allow_nan=False, default=repr).encode


def encode(value: Any, special: set[type] | None = None, limit: int = MAX_BYTES) -> str:
    """Any supported value as JSON that is known to read back. `special` is its `special_types`."""
    if value is None:
        return "null"
    if not (special := special_types(value, limit) if special is None else special):
        return text_of(value, limit)
    json, data = _round_trip(value, special, _dump_output, limit)
    if OrderedDict in special and msgspec.Raw not in special:
        return text_of(_restore(data, value), limit)
    return json.decode()


def as_input(value: Any) -> msgspec.Raw:
    """Any supported input as JSON, for a reader whose annotation is not known."""
    special = special_types(value)
    json, data = _round_trip(value, special, _dump_input)
    if any(map(_loses_detail, special)) and msgspec.Raw not in special:  # A `Raw` keeps its digits.
        json = _encode_data(zones.with_suffixes(_restore(data, value)))
    return msgspec.Raw(json)


def signal_value(value: object) -> str:
    """A signal's value as JSON for a request. Raises `InvalidRequest`."""
    try:
        return str(as_input(value), "utf-8")
    except Unencodable as error:
        raise error.for_field("value") from None


def to_data(value: Any, special: set[type]) -> Any:
    """An input as JSON data, which may hold `Zoned` and `GeneratedKey` strings."""
    data = _round_trip(value, special, _dump_input)[1]
    return _restore(data, value) if any(map(_loses_detail, special)) else data


def text_of(value: Any, limit: int = MAX_BYTES) -> str:
    """Plain data as JSON, in its own order."""
    try:
        json = _encode_data(value)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except ValueError as error:  # A lone surrogate, or an integer of thousands of digits.
        raise Unencodable(str(error)) from None
    if len(json) > 2 * MAX_DEPTH:
        _check_limits(json, value, limit)
    return json.decode()


def check_size(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise Oversized(f"{size:,} bytes as JSON, over the limit of {limit:,}")


def check_finite(data: Any) -> None:
    try:
        _refuse_non_finite(data)
    except ValueError:
        raise next(_not_finite(data, ""), Unencodable("has a key that is not finite")) from None


def _not_finite(data: Any, path: str) -> Iterator[Unencodable]:
    if isinstance(data, float) and not isfinite(data):
        yield Unencodable(f"{json.dumps(data)} is not a number that JSON has", path)
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from _not_finite(item, f"{path}.{key}")
    elif isinstance(data, list | tuple):
        for index, item in enumerate(data):
            yield from _not_finite(item, f"{path}[{index}]")


def special_types(value: Any, limit: int = MAX_BYTES) -> set[type]:
    """The types in a value that JSON does not have. With none, the value is plain.

    `tzinfo` is among them if a time may have a zone that is more than an offset, `float` if a
    number is not finite, `int` if one is very long, and `dict` if a key is not a string.

    Raises `Unencodable` for a value that is sure to pass a limit. An encoder cannot be stopped
    midway, and a small value whose parts are shared can have more JSON than there is memory.
    """
    found: set[type] = set()
    if type(value) is str and len(value) <= limit:
        return found
    level: Iterable[list[Any]] = [[(value,), 1]]  # Each has some parts, and how often they appear.
    size = 0
    for depth in range(MAX_DEPTH + 1):
        below: dict[int, list[Any]] = {}
        for parts, times in level:
            own = len(parts)
            for item in parts if own <= limit else ():
                kind = type(item)
                if kind is str:
                    own += len(item)
                elif kind is int:
                    own += (digits := item.bit_length() >> 2)
                    if digits > _FEW_DIGITS:
                        found.add(int)
                elif kind is float:
                    if not isfinite(item):
                        found.add(float)
                elif item is None or kind is bool:
                    pass
                elif seen := below.get(id(item)):
                    seen[1] += times
                elif inside := item if kind is list else _inside(item, found):
                    below[id(item)] = [inside, times]
                elif depth == MAX_DEPTH and kind in (list, dict):
                    raise Unencodable(TOO_DEEP)
                elif (own := own + _length(item)) > limit:
                    break
            if (size := size + own * times) > limit:
                raise Oversized(f"over the limit of {limit:,} bytes as JSON")
        if not below:
            return found
        level = below.values()
    raise Unencodable(TOO_DEEP)


def _length(item: Any) -> int:
    if isinstance(item, str | bytes | bytearray | memoryview | msgspec.Raw):
        return len(item)
    return len(str(item)) if isinstance(item, Decimal | PurePath) else 0


def _inside(item: Any, found: set[type]) -> Collection[Any]:
    kind = type(item)
    if isinstance(item, dict):
        if kind is not dict or not are_strings(map(type, item)):
            found.add(OrderedDict if isinstance(item, OrderedDict) else dict)
        return [*item, *item.values()]
    found.add(kind)
    if structure := fields.of(kind):
        if structure.has_serializers:  # The fields that have one are not looked into.
            found.add(tzinfo)
        return structure.parts(item)
    if isinstance(item, datetime | time):
        if type(item.tzinfo) is not timezone and (item.tzinfo is not None or item.fold):
            found.add(tzinfo)
        return ()
    return fields.parts(item)


def _round_trip(
    value: Any, special: set[type], dump: Callable[[Any], Any], limit: int = MAX_BYTES
) -> tuple[bytes, Any]:
    """A value's JSON, and the data that this decodes to."""
    try:
        builtins = msgspec.to_builtins(value, enc_hook=dump)
        json = msgspec.json.encode(value if msgspec.Raw in special else builtins, enc_hook=dump)
        data = msgspec.json.decode(json)
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except Exception as error:  # A model's own serializer may raise anything.
        raise Unencodable(str(error)) from None
    _check_limits(json, data, limit)
    if b"null" in json and data != builtins:  # msgspec writes NaN and infinity as null.
        check_finite(builtins)
    return json, data


def _check_limits(json: bytes, data: Any, limit: int) -> None:
    check_size(len(json), limit)
    if json.count(b"[") + json.count(b"{") <= MAX_DEPTH or not isinstance(data, list | dict):
        return
    level = [data]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise Unencodable(TOO_DEEP)


@lru_cache(maxsize=1024)
def _loses_detail(cls: Any) -> bool:
    if structure := fields.of(cls):
        return structure.is_model and bool(structure.with_factories)
    return issubclass(cls, tzinfo | set | frozenset | dict)


def _restore(data: Any, value: Any) -> Any:
    """Puts back what encoding `value` as `data` lost: zones, order, and which fields are generated.

    A part that a serializer has given another shape is left alone.
    """
    if not isinstance(data, str | list | dict):
        return data
    if (structure := fields.of(type(value))) and structure.is_root:
        return _restore(data, value.root)
    if isinstance(data, str):
        return zones.attach(data, value) if isinstance(value, datetime | time) else data
    if structure:
        return _restore_fields(data, value, structure)
    if isinstance(data, dict):
        return _restore_mapping(data, value) if isinstance(value, Mapping) else data
    if not isinstance(value, list | tuple | set | frozenset | deque) or len(value) != len(data):
        return data
    items = [*map(_restore, data, value)]
    if isinstance(value, set | frozenset):  # A set's own order differs between processes.
        try:
            items.sort()
        except TypeError:
            items.sort(key=repr)
    return items


def _restore_fields(data: Any, value: Any, structure: fields.Structure) -> Any:
    restored = {}
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        if field := structure.by_key.get(key):
            item = _restore(item, getattr(value, field.name, None))
            # A list or a structure may have been changed in place, which leaves its field unset.
            is_unset = structure.is_model and field.name not in value.model_fields_set
            if is_unset and field.factory and not isinstance(item, list | dict):
                key = GeneratedKey(key)
        restored[key] = item
    return restored if isinstance(data, dict) else [*restored.values()]


def _restore_mapping(data: dict[str, Any], value: Mapping[Any, Any]) -> Any:
    if data.keys() == value.keys():  # msgspec ignores an `OrderedDict`'s own order.
        plain_keys = dict(zip(data, data, strict=True))
        return {plain_keys[key]: _restore(data[key], item) for key, item in value.items()}
    if len(data) != len(value):
        return data
    items = dict.items(value) if isinstance(value, dict) else value.items()
    pairs = zip(data.items(), items, strict=True)
    return {_restore(k, own_key): _restore(v, own) for (k, v), (own_key, own) in pairs}
