"""Copies a value into JSON data that names its types, so that it is restored with no annotation.

Validating a result again could change it, so its state is copied, as `pickle` would copy it.
Unlike `pickle`, stored data cannot choose what code runs: restoring imports no module, and makes
only the kinds of class that `_kind_of` lists. A class that has since changed is noticed.

Scalars and lists stand for themselves. Anything else is an object with one key, which is the name
of a standard type or an index into the snapshot's table of classes.
"""

import ipaddress
import re
import sys
import typing
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from math import isfinite
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias
from uuid import UUID
from zlib import crc32
from zoneinfo import ZoneInfo

from msgspec import UNSET, Raw, structs

from sluicegate.values import fields, hints, pydantic_types, zones
from sluicegate.values.hints import Convert
from sluicegate.values.payloads import SCALARS, Unencodable, are_scalars, are_strings

Name: TypeAlias = str | list[Any]
"""`module:qualname`, or the names of a generic model and of its arguments."""
Entry: TypeAlias = tuple[Name, str, dict[str, int]]
"""A class: its name, its kind, and the fingerprint of each field's annotation."""

_set = object.__setattr__
_ADDRESS = re.compile(r" at 0x\w+")
_AS_THEY_ARE = SCALARS - {float}
_BASES = {cls.__name__: cls for cls in (str, int, float, tuple, frozenset, list, set, dict)}
_FACTORIES: dict[str | None, Any] = {None: None} | _BASES
_NUMPY_SCALARS = ("number", "bool", "bool_", "str_", "datetime64")
_ADDRESSES = [f"IPv{v}{form}" for v in (4, 6) for form in ("Address", "Network", "Interface")]
_TEXTS = [Decimal, UUID, Fraction, PurePosixPath, PureWindowsPath, type(Path())]
_TEXTS += [getattr(ipaddress, name) for name in _ADDRESSES]


def _time_parts(value: datetime | time) -> list[Any]:
    if not (name := zones.name_of(value)) and not zones.is_offset_enough(value):
        raise Unencodable(zones.UNNAMED)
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
_STANDARD: dict[type, tuple[Convert, Convert]] = {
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


def fingerprint(annotation: Any) -> int:
    """A number that changes with the annotation, and is the same in every process."""
    return crc32(_ADDRESS.sub("", ascii(annotation)).encode())


class _Class:
    """Takes apart, and makes, the values of a class that is not a standard one."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.structure = cls, None if issubclass(cls, Enum) else fields.of(cls)
        self.kind = self.structure.kind if self.structure else _kind_of(cls)
        self.names: list[str] = []
        self.annotations: dict[str, Any] = {}
        if self.structure:
            self.names = self.structure.names if self.kind == "model" else self.structure.written
            with suppress(Exception):  # An annotation is any expression.
                self.annotations = fields.annotations(cls)
        self.annotations = {name: self.annotations.get(name, Any) for name in self.names}
        self._private = {*getattr(cls, "__private_attributes__", ())}
        self._is_root = self.structure and self.structure.is_root
        self._allows_extra = self.structure and self.structure.extra == "allow"
        self.get_fields = fields.getter(self.names)
        self.fingerprints = {name: fingerprint(each) for name, each in self.annotations.items()}
        self.entry: Entry = _name_of(cls), self.kind, self.fingerprints
        self.is_proven = False  # Whether `make` has worked, and would for any other value.

    def state(self, value: Any) -> Any:
        """What the value holds apart from its fields."""
        match self.kind:
            case "model":
                given = value.__pydantic_fields_set__
                unset = [name for name in self.names if name not in given]
                return [value.__pydantic_extra__, value.__pydantic_private__, *unset]
            case "dataclass" | "attrs" | "struct" | "namedtuple":
                return self._attributes(value)
            case "enum":
                return value._value_
            case "secret":
                return value.get_secret_value()
            case "numpy":
                return _numpy_arguments(value)
            case "pydantic":
                data = pydantic_types.dump(value)
                if type(read := self.make({}, data)) is not self.cls or read != value:
                    raise Unencodable(f"this {self.cls.__name__} would not read back as it is")
                return data
        base = _BASES[self.kind]
        return [str.__str__(value) if base is str else base(value), self._attributes(value)]

    def make(self, own: dict[str, Any], state: Any) -> Any:
        """`own` has a value for each field, except for those that are new in the class."""
        cls = self.cls
        match self.kind:
            case "model":
                return self._model(own, state)
            case "enum" | "secret":
                return cls(state)
            case "numpy":
                return cls(*state)
            case "pydantic":
                return pydantic_types.load(cls, state)
            case "struct":
                value = cls(**own)
                for name, each in own.items():  # `__post_init__` may have changed them again.
                    structs.force_setattr(value, name, each)
            case "namedtuple":
                own = self._with_new_fields(own)
                value = tuple.__new__(cls, [own[name] for name in self.names])
            case "dataclass" | "attrs":
                value, state = object.__new__(cls), self._with_new_fields(own) | (state or {})
            case _:
                base: Any = _BASES[self.kind]
                content, state = state
                value = base.__new__(cls, content)
                if base.__hash__ is None:  # A mutable collection is filled after it is made.
                    base.__init__(value, content)
        for name, each in (state or {}).items():
            _set(value, name, each)
        return value

    def check(self, stored: dict[str, int], own: dict[str, Any]) -> None:
        """Refuses fields that this class has lost or changed since they were stored."""
        for name, value in own.items():
            if name not in self.fingerprints:
                raise Unencodable(f"is no longer a field of {self.cls.__name__}", f".{name}")
            is_changed = stored[name] != self.fingerprints[name]
            if is_changed and not hints.matches(hints.parse(self.annotations[name]), value):
                raise Unencodable(f"is not of its type in {self.cls.__name__}", f".{name}")

    def _attributes(self, value: Any) -> dict[str, Any] | None:
        state: Any = object.__getstate__(value) or {}
        if isinstance(state, tuple):  # The class has slots.
            state = (state[0] or {}) | state[1]
        return {
            name: state[name]
            for name in state
            if name not in self.fingerprints
            and name != "__orig_class__"
            and not isinstance(getattr(self.cls, name, None), cached_property)
        } or None

    def _model(self, own: dict[str, Any], state: list[Any]) -> Any:
        extra, private, *unset = state
        value, given = object.__new__(self.cls), {*own, *extra} if extra else {*own}
        given.difference_update(unset)
        _set(value, "__dict__", self._with_new_fields(own))
        _set(value, "__pydantic_fields_set__", given)
        if self._private and self._private - {*(private or ())}:  # Some are new, or had no value.
            private = (self.cls.model_construct(**own).__pydantic_private__ or {}) | (private or {})
        if not self._is_root:
            _set(value, "__pydantic_extra__", extra or {} if self._allows_extra else extra)
        if private is not None or not self._is_root:
            _set(value, "__pydantic_private__", private)
        return value

    def _with_new_fields(self, own: dict[str, Any]) -> dict[str, Any]:
        if len(own) == len(self.names):
            return own
        if self.kind == "attrs":  # Only its `__init__` runs the converter of a default.
            given = [each for each in self.cls.__attrs_attrs__ if each.init and each.name in own]
            made = self.cls(**{each.alias: own[each.name] for each in given})
            return dict(zip(self.names, self.get_fields(made), strict=True)) | own
        assert self.structure is not None
        whole = SimpleNamespace(**own)
        for field in self.structure.fields:
            if field.name in self.names and field.name not in own:
                if (default := field.new_default(whole)) is UNSET:
                    cause = f"is a new field of {self.cls.__name__}, and has no default"
                    raise Unencodable(cause, f".{field.name}")
                setattr(whole, field.name, default)
        return {name: vars(whole)[name] for name in self.names}


_class = lru_cache(maxsize=1024)(_Class)


def _kind_of(cls: Any) -> str:
    """The kind of a class that has no fields. Raises `Unencodable`."""
    if issubclass(cls, Enum):
        return "enum"
    if pydantic_types.is_secret(cls):
        return "secret"
    if cls.__module__ == "numpy":
        if any(each.__name__ in _NUMPY_SCALARS for each in cls.__mro__):
            return "numpy"
    elif not issubclass(cls, OrderedDict | defaultdict):  # These have state that `dict` lacks.
        for name, base in _BASES.items():
            if issubclass(cls, base):
                return name
        if pydantic_types.owns(cls):
            return "pydantic"
    raise Unencodable(f"a {cls.__name__} cannot be stored as it is")


class Writer:
    """`write` raises `Unencodable`, or whatever the value's own code does."""

    def __init__(self) -> None:
        self.classes: dict[type, tuple[str, _Class]] = {}
        self.table: list[Entry] = []
        self.is_certain = True
        """Whether the snapshot is known to restore, without trying it."""

    def write(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is list:
            is_flat = _AS_THEY_ARE.issuperset(map(type, value))
            return value if is_flat else _convert(self.write, [*value], range(len(value)))
        if cls not in self.classes:
            if cls in _AS_THEY_ARE or (cls is float and isfinite(value)):
                return value
            if cls is dict and are_strings(map(type, value)):
                return {"": _convert(self.write, {**value}, value)}
            if standard := _STANDARD.get(cls):
                self.is_certain = False
                return {cls.__name__: self.write(standard[0](value))}
            self.classes[cls] = str(len(self.table)), (own := _class(cls))
            self.table.append(own.entry)
            self.is_certain &= own.is_proven
        index, own = self.classes[cls]
        values = dict(zip(own.names, own.get_fields(value)))  # noqa: B905
        _convert(self.write, values, own.names)
        return {index: [*values.values(), self.write(own.state(value))]}


def read(data: Any, table: list[Entry], find: Callable[[Name], type]) -> Any:
    """Raises `Unencodable`, or whatever a class's own code does."""
    found = {}
    for index, (name, kind, stored) in enumerate(table):
        if (own := _class(find(name))).kind != kind:
            raise Unencodable(f"{own.cls.__name__} is not the kind of class that it was")
        found[str(index)] = own, stored, stored != own.fingerprints
    value = _Restorer(found).read(data)
    for own, _, _ in found.values():  # The other kinds run their own code for each value.
        own.is_proven = own.kind in ("model", "dataclass", "attrs")
    return value


class _Restorer:
    def __init__(self, classes: dict[str, tuple[_Class, dict[str, int], bool]]) -> None:
        self._classes = classes

    def read(self, data: Any) -> Any:
        """Restores in place, so `data` must be newly decoded."""
        if type(data) is not dict:
            is_nested = type(data) is list and not are_scalars(map(type, data))
            return _convert(self.read, data, range(len(data))) if is_nested else data
        [(key, parts)] = data.items()
        if key not in self._classes:
            return _MAKERS[key](self.read(parts)) if key else _convert(self.read, parts, parts)
        cls, stored, has_changed = self._classes[key]
        # The last part is the state. To be strict, `zip` would also take twice as long.
        own = _convert(self.read, dict(zip(stored, parts)), stored)  # noqa: B905
        if has_changed:
            cls.check(stored, own)
        return cls.make(own, self.read(parts[-1]))


def _convert(convert: Convert, container: Any, keys: Iterable[Any]) -> Any:
    """Converts the items of a list or a dict in place, and adds to the path of one that fails."""
    try:
        for key in keys:
            if type(item := container[key]) not in _AS_THEY_ARE:
                container[key] = convert(item)
    except Unencodable as error:
        error.path = hints.path_step(key) + error.path
        raise
    return container


def _name_of(cls: type) -> Name:
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    if generic.get("origin") and all(isinstance(each, type) for each in generic["args"]):
        return [_name_of(each) for each in (generic["origin"], *generic["args"])]
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def class_finder(declared: Iterable[type]) -> Callable[[Name], type]:
    """Looks a name up among these classes, then in its module if that is already imported.

    The finder raises `Unencodable`. It does not ask a module's `__getattr__`, which might import.
    """
    by_name = {str(_name_of(each)): each for each in declared}

    def find(name: Name) -> type:
        if cls := by_name.get(str(name)):
            return cls
        if isinstance(name, list):
            origin: Any
            origin, *arguments = map(find, name)
            if not fields.is_model(origin):
                raise Unencodable(f"{origin.__name__} is no longer a generic model")
            return typing.cast(type, origin[tuple(arguments)])
        module, _, qualname = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):  # Even `vars` would make a lazy module load.
            is_scope = issubclass(type(found), type | ModuleType)
            found = object.__getattribute__(found, "__dict__").get(part) if is_scope else None
        if issubclass(type(found), type):
            return typing.cast(type, found)
        # A declared class may have moved to another module, and a subclass may be in none.
        bases = by_name.values()
        matches = {each for each in bases if each.__qualname__ == qualname} or {
            each for base in bases for each in _subclasses(base) if _name_of(each) == name
        }
        if len(matches) != 1:
            raise Unencodable(
                f"the class {module}.{qualname} is not in the annotation, or at the top level of a"
                " module that is imported"
            )
        return matches.pop()

    return find


def _subclasses(cls: Any) -> Iterator[type]:
    for each in cls.__subclasses__() if fields.of(cls) else ():
        yield each
        yield from _subclasses(each)
