"""Values of any type as JSON text, within the limits that every store and reader can hold."""

import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, time, timezone, tzinfo
from decimal import Decimal
from math import isfinite
from pathlib import PurePath
from typing import Any

import msgspec

from sluicegate.errors import InvalidRequest, TooLarge
from sluicegate.values import marks, pydantic_types, records, standard_types, zones

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_ONLY_STR = frozenset([str])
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
        if type(value) is msgspec.Raw:  # An encoder takes one as it is, but `to_builtins` asks.
            return msgspec.json.decode(value)
        is_pydantics = pydantic_types.owns(type(value))
        return dump_model(value) if is_pydantics else standard_types.dump(value)

    return dump


_dump = _hook(pydantic_types.dump)
_dump_faithfully = _hook(pydantic_types.dump_faithfully)
_as_given = msgspec.json.Encoder(enc_hook=_dump)
_as_input = msgspec.json.Encoder(enc_hook=_dump_faithfully)
_as_data = msgspec.json.Encoder(enc_hook=str.__str__)  # A mark is a subclass of `str`.


def encode(value: Any) -> str:
    """Any supported Python value as JSON that is known to read back."""
    if value is None:
        return "null"
    if foreign := foreign_types(value):
        json, read_back = _round_trip(value, _as_given)
        if OrderedDict in foreign and msgspec.Raw not in foreign:
            return text_of(marks.add(read_back, value))
        return json.decode()
    data = _encode_plain(value, _as_given)
    check_size(len(data))
    return data.decode()


def as_input(value: Any) -> msgspec.Raw:
    """Any supported input as JSON, for a reader whose annotation is not known."""
    foreign = foreign_types(value)
    json, data = _round_trip(value, _as_input)
    if marks.are_needed(foreign) and msgspec.Raw not in foreign:  # A `Raw` has digits to keep.
        json = _as_data.encode(zones.with_suffixes(marks.add(data, value)))
    return msgspec.Raw(json)


def signal_value(value: object) -> str:
    try:
        return str(as_input(value), "utf-8")
    except Unencodable as error:
        kind = TooLarge if isinstance(error, Oversized) else InvalidRequest
        raise kind(f"value: {error}", "value") from None


def plain(value: Any, foreign: set[type]) -> Any:
    """An input and its `foreign_types`, as the data that its JSON reads back as, with marks."""
    data = _round_trip(value, _as_input)[1]
    return marks.add(data, value) if marks.are_needed(foreign) else data


def text_of(value: Any) -> str:
    """Plain data as JSON, in its own order."""
    data = _encode_plain(value, _as_data)
    if len(data) > 2 * MAX_DEPTH:
        _check_limits(data, value)
    return data.decode()


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Oversized(f"{size:,} bytes as JSON, over the limit of {MAX_BYTES:,}")


def check_finite(data: Any) -> None:
    try:
        json.dumps(data, allow_nan=False, default=repr)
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


def foreign_types(value: Any) -> set[type]:
    """The types in a value that JSON does not have. With none, the value is plain.

    `tzinfo` is among them if a time may have a zone that is more than an offset.

    This also refuses a value that is sure to pass a limit. An encoder cannot be stopped midway, and
    a small value whose parts are shared can have more JSON than there is memory.
    """
    found: set[type] = set()
    if type(value) is str and len(value) <= MAX_BYTES:
        return found
    level: Iterable[list[Any]] = [[(value,), 1]]  # Each has some parts, and how often they appear.
    size = 0
    for depth in range(MAX_DEPTH + 1):
        below: dict[int, list[Any]] = {}
        for parts, times in level:
            own = len(parts)
            for item in parts if own <= MAX_BYTES else ():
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
                elif (own := own + _length(item)) > MAX_BYTES:
                    break
            if (size := size + own * times) > MAX_BYTES:
                raise Oversized(f"over the limit of {MAX_BYTES:,} bytes as JSON")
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
        if kind is not dict or not _ONLY_STR.issuperset(map(type, item)):
            found.add(OrderedDict if isinstance(item, OrderedDict) else dict)
        return [*item, *item.values()]
    found.add(kind)
    if isinstance(item, datetime | time):
        if type(item.tzinfo) is not timezone and (item.tzinfo is not None or item.fold):
            found.add(tzinfo)
        return ()
    if isinstance(item, msgspec.Struct):
        return msgspec.structs.astuple(item)
    if records.is_model(kind):
        if item.__pydantic_decorators__.field_serializers:  # Their fields are not looked into.
            found.add(tzinfo)
        return pydantic_types.parts_written_as_they_are(item)
    return records.parts(item)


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
        # msgspec writes NaN and infinity as null, which would hide them.
        builtins = msgspec.to_builtins(value, enc_hook=_dump) if b"null" in data else None
    except RecursionError:
        raise Unencodable(TOO_DEEP) from None
    except Exception as error:  # A model's own serialiser may raise anything.
        raise Unencodable(str(error)) from None
    if builtins is not None:
        check_finite(builtins)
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
