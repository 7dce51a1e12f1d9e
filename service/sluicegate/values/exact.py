"""A value as JSON data that says its types, so that it reads back as it was with no annotation.

An input is data that is yet to become its declared type, so `Codec` follows the annotation and runs
validators. A result is an object already: its state is copied, and validating it again could change
it. Scalars and lists stand for themselves. Anything else is an object with one key, which is the
name of a standard type or an index into a table of classes.
"""

import dataclasses
import ipaddress
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from math import isfinite
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import UNSET, Raw, Struct, structs

from sluicegate.values import classes, pydantic_types, records, zones
from sluicegate.values.payloads import Unencodable

Entry: TypeAlias = tuple[classes.Name, str, dict[str, int]]
"""A class: its name, its kind, and the fingerprint of each field's annotation."""

_Convert = Callable[[Any], Any]

_AS_THEY_ARE = frozenset([str, int, bool, type(None)])
_BASES = {cls.__name__: cls for cls in (str, int, float, tuple, frozenset, list, set, dict)}
_FACTORIES: dict[str | None, Any] = {None: None} | _BASES
_NUMPY_SCALARS = ("number", "bool", "bool_", "str_", "datetime64")
_ADDRESSES = [f"IPv{v}{form}" for v in (4, 6) for form in ("Address", "Network", "Interface")]
_TEXTS = [Decimal, UUID, Fraction, PurePosixPath, PureWindowsPath, type(Path())]
_TEXTS += [getattr(ipaddress, name) for name in _ADDRESSES]


def _time_parts(value: datetime | time) -> list[Any]:
    zone = value.tzinfo
    name = zone.key if isinstance(zone, ZoneInfo) else None
    if zone and not name and zone.utcoffset(None) is None and not hasattr(zone, "localize"):
        raise Unencodable("has a time zone that cannot be stored; use a ZoneInfo, or UTC")
    return [value.isoformat(), name, value.fold]


def _time(cls: Any, parts: list[Any]) -> Any:
    text, zone, fold = parts
    return zones.read(text, zone) if zone else cls.fromisoformat(text).replace(fold=fold)


def _defaultdict_parts(value: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return [name, _pairs(value)]
    raise Unencodable("the factory of this defaultdict cannot be stored; use dict() of it")


def _numpy_arguments(scalar: Any) -> list[Any]:
    if scalar.dtype.kind in "mM":  # A time is a count of some unit, as in `datetime64[ns]`.
        return [int(scalar.astype("int64")), str(scalar.dtype).partition("[")[2][:-1] or "generic"]
    item = scalar.item()
    return [str(scalar) if type(item) is type(scalar) else item]  # No float holds a long double.


def _pairs(value: Any) -> list[list[Any]]:
    return [[*item] for item in value.items()]


def _base64(value: bytes) -> str:
    return b64encode(value).decode()


# How to take each standard type apart, and how to make it of those parts.
_STANDARD: dict[type, tuple[_Convert, _Convert]] = {
    **{cls: (list, cls) for cls in (tuple, set, frozenset)},
    **{cls: (str, cls) for cls in _TEXTS},
    **{cls: (_time_parts, partial(_time, cls)) for cls in (datetime, time)},
    dict: (_pairs, dict),
    OrderedDict: (_pairs, OrderedDict),
    Counter: (_pairs, lambda pairs: Counter(dict(pairs))),
    defaultdict: (_defaultdict_parts, lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1])),
    deque: (lambda value: [[*value], value.maxlen], lambda parts: deque(*parts)),
    float: (repr, float),
    bytes: (_base64, b64decode),
    bytearray: (_base64, lambda text: bytearray(b64decode(text))),
    Raw: (_base64, lambda text: Raw(b64decode(text))),
    date: (date.isoformat, date.fromisoformat),
    timedelta: (lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    ZoneInfo: (lambda zone: zone.key, ZoneInfo),
    type(UNSET): (lambda _: None, lambda _: UNSET),
}
_MAKERS = {cls.__name__: make for cls, (_, make) in _STANDARD.items()}


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value") and pydantic_types.owns(cls)


class _Class:
    """Takes apart, and makes, the values of a class that is not a standard one."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.kind = _kind_of(cls)
        self.hints: dict[str, Any] = {}
        if self.kind in ("model", "struct", "record", "namedtuple"):
            hints = classes.hints(cls)
            names = cls.model_fields if self.kind == "model" else records.field_names(cls)
            names = cls._fields if names is None else names
            self.hints = {name: hints.get(name, Any) for name in names}
        self.fields = {name: classes.fingerprint(each) for name, each in self.hints.items()}
        self.entry: Entry = classes.name_of(cls), self.kind, self.fields

    def parts(self, value: Any) -> tuple[list[Any], Any]:
        """The value's fields, and the rest of its state."""
        fields = [getattr(value, name) for name in self.fields]
        match self.kind:
            case "model":
                unset = [name for name in self.fields if name not in value.__pydantic_fields_set__]
                rest = [unset, value.__pydantic_extra__, value.__pydantic_private__]
                return fields, rest if rest != [[], None, None] else None
            case "record" | "struct" | "namedtuple":
                return fields, self._attributes(value)
            case "enum":
                return fields, value._value_
            case "secret":
                return fields, value.get_secret_value()
            case "numpy":
                return fields, _numpy_arguments(value)
            case "pydantic":
                data = pydantic_types.dump(value)
                if type(read := self.make({}, data)) is not self.cls or read != value:
                    raise Unencodable(f"this {self.cls.__name__} would not read back as it is")
                return fields, data
        base = _BASES[self.kind]
        content = str.__str__(value) if base is str else base(value)
        return fields, [content, self._attributes(value)]

    def make(self, fields: dict[str, Any], rest: Any) -> Any:
        cls = self.cls
        match self.kind:
            case "enum" | "secret":
                return cls(rest)
            case "numpy":
                return cls(*rest)
            case "pydantic":
                return pydantic_types.load(cls, rest)
            case "model":
                return self._model(fields, *rest or ([], None, None))
            case "struct":
                value = cls(**fields)
                for name, each in fields.items():  # `__post_init__` may have changed them again.
                    structs.force_setattr(value, name, each)
            case "namedtuple":
                value = tuple.__new__(cls, self._with_defaults(fields).values())
            case "record":
                value, rest = object.__new__(cls), self._with_defaults(fields) | (rest or {})
            case _:
                base: Any = _BASES[self.kind]
                content, rest = rest
                value = base.__new__(cls, content)
                if base.__hash__ is None:  # A mutable one is filled after it is made.
                    base.__init__(value, content)
        for name, each in (rest or {}).items():
            object.__setattr__(value, name, each)
        return value

    def check(self, stored: dict[str, int], fields: dict[str, Any]) -> None:
        """Refuses fields that this class has lost or changed since they were stored."""
        for name, value in fields.items():
            if name not in self.fields:
                raise Unencodable(f"is no longer a field of {self.cls.__name__}", f".{name}")
            if stored[name] != self.fields[name] and not classes.is_of(value, self.hints[name]):
                raise Unencodable(f"is not of its type in {self.cls.__name__}", f".{name}")

    def _attributes(self, value: Any) -> dict[str, Any] | None:
        state: Any = object.__getstate__(value) or {}
        if isinstance(state, tuple):
            state = (state[0] or {}) | state[1]
        return {
            name: state[name]
            for name in state
            if name not in self.fields
            and name != "__orig_class__"
            and not isinstance(getattr(self.cls, name, None), cached_property)
        } or None

    def _model(self, fields: dict[str, Any], unset: list[str], extra: Any, private: Any) -> Any:
        cls, value = self.cls, object.__new__(self.cls)
        keep = partial(object.__setattr__, value)
        keep("__dict__", self._with_defaults(fields))
        keep("__pydantic_fields_set__", {*fields, *(extra or ())}.difference(unset))
        if not cls.__pydantic_root_model__:
            keep("__pydantic_extra__", extra or ({} if self._allows_extra else extra))
        if cls.__private_attributes__.keys() - (private or ()):  # Some are new, or have no value.
            private = (cls.model_construct(**fields).__pydantic_private__ or {}) | (private or {})
        if private is not None or not cls.__pydantic_root_model__:
            keep("__pydantic_private__", private)
        return value

    @cached_property
    def _allows_extra(self) -> bool:
        return bool(self.cls.model_config.get("extra") == "allow")

    def _with_defaults(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.keys() == self.fields.keys() and self.kind != "namedtuple":
            return fields
        return {n: fields[n] if n in fields else self._default(n, fields) for n in self.fields}

    def _default(self, name: str, others: dict[str, Any]) -> Any:
        cls = self.cls
        if field := getattr(cls, "__pydantic_fields__", {}).get(name):
            if not field.is_required():
                return field.get_default(call_default_factory=True, validated_data=others)
        elif field := getattr(cls, "__dataclass_fields__", {}).get(name):
            if field.default_factory is not dataclasses.MISSING:
                return field.default_factory()
            if field.default is not dataclasses.MISSING:
                return field.default
        elif name in getattr(cls, "_field_defaults", {}):
            return cls._field_defaults[name]
        elif hasattr(cls, "__attrs_attrs__"):
            given = [each for each in cls.__attrs_attrs__ if each.init and each.name in others]
            return getattr(cls(**{each.alias: others[each.name] for each in given}), name)
        raise Unencodable(f"is a new field of {cls.__name__}, and has no default", f".{name}")


_class = lru_cache(maxsize=1024)(_Class)


def _kind_of(cls: Any) -> str:
    if issubclass(cls, Enum):
        return "enum"
    if is_secret(cls):
        return "secret"
    if records.field_names(cls) is not None:
        return (
            "model" if records.is_model(cls) else "struct" if issubclass(cls, Struct) else "record"
        )
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls.__module__ == "numpy":
        if any(each.__name__ in _NUMPY_SCALARS for each in cls.__mro__):
            return "numpy"
    elif not issubclass(cls, OrderedDict | defaultdict):  # They have state that `dict` lacks.
        for name, base in _BASES.items():
            if issubclass(cls, base):
                return name
        if pydantic_types.owns(cls):
            return "pydantic"
    raise Unencodable(f"a {cls.__name__} cannot be stored as it is")


class Writer:
    """`write` raises `Unencodable`, or whatever the value's own code does."""

    def __init__(self) -> None:
        self.classes: dict[type, str] = {}
        self.table: list[Entry] = []

    def write(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls in _AS_THEY_ARE or (cls is float and isfinite(value)):
            return value
        if cls is list:
            return _each(self.write, value)
        if cls is dict and all(type(key) is str for key in value):
            return {"": dict(zip(value, _each(self.write, value.values(), value), strict=True))}
        if standard := _STANDARD.get(cls):
            return {cls.__name__: self.write(standard[0](value))}
        own = _class(cls)
        if cls not in self.classes:
            self.classes[cls] = str(len(self.table))
            self.table.append(own.entry)
        fields, rest = own.parts(value)
        return {self.classes[cls]: [self.write(rest), *_each(self.write, fields, own.fields)]}


def read(data: Any, table: list[Entry], find: Callable[[classes.Name], type]) -> Any:
    """Raises `Unencodable`, or whatever a class's own code does."""
    found = {}
    for index, (name, kind, stored) in enumerate(table):
        if (own := _class(find(name))).kind != kind:
            raise Unencodable(f"{own.cls.__name__} is not the kind of class that it was")
        found[str(index)] = own, stored, stored != own.fields
    return _read(found, data)


def _read(found: dict[str, tuple[_Class, dict[str, int], bool]], data: Any) -> Any:
    if type(data) is not dict:
        return _each(partial(_read, found), data) if type(data) is list else data
    [(key, parts)] = data.items()
    if not key:
        return dict(zip(parts, _each(partial(_read, found), parts.values(), parts), strict=True))
    if make := _MAKERS.get(key):
        return make(_read(found, parts))
    own, stored, has_changed = found[key]
    fields = dict(zip(stored, _each(partial(_read, found), parts[1:], stored), strict=True))
    if has_changed:
        own.check(stored, fields)
    return own.make(fields, _read(found, parts[0]))


def _each(convert: _Convert, items: Iterable[Any], names: Iterable[str] | None = None) -> list[Any]:
    """Converts the items, and adds the place of one that fails to its error's path."""
    done: list[Any] = []
    try:
        for item in items:
            done.append(item if type(item) in _AS_THEY_ARE else convert(item))
    except Unencodable as error:
        step = f"[{len(done)}]" if names is None else f".{[*names][len(done)]:.200}"
        error.path = step + error.path
        raise
    return done
