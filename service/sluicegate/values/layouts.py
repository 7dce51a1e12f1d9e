"""How each kind of record lies in JSON: its keys or positions, and its fields' defaults."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from sluicegate.values import records, standard_types

_EMPTY = (
    list,
    dict,
    set,
    frozenset,
    tuple,
    str,
    bytes,
    int,
    float,
)  # As factories, they are fixed.


class Field:
    def __init__(
        self,
        name: str,
        keys: tuple[str | int, ...],
        default: Any = UNSET,
        factory: Callable[..., Any] | None = None,
        takes: Callable[[Any], Any] | None = None,
    ) -> None:
        """The first of `keys` is the usual one. `takes` gets a factory's argument from a record."""
        if factory in _EMPTY:
            default, factory = factory(), None
        self.name, self.keys, self.default = name, keys, default
        self.factory, self._takes = factory, takes
        self.is_tag = False

    def make(self, record: Any) -> Any:
        assert self.factory is not None
        return self.factory(self._takes(record)) if self._takes else self.factory()

    def is_default(self, data: Any) -> bool:
        """A factory of scalars, such as `uuid4` or a counter, is not called just to compare."""
        if self.factory and not isinstance(data, list | dict):
            return False
        default = self._default_data
        return bool(data == default) and (type(data) is bool) == (type(default) is bool)

    @cached_property
    def _default_data(self) -> Any:
        try:
            default = self.factory() if self.factory else self.default
            return msgspec.json.decode(msgspec.json.encode(default, enc_hook=_dump))
        except Exception:  # There is no default, or it has no JSON form, or its factory raised.
            return UNSET


class Layout:
    def __init__(self, cls: Any, fields: list[Field], others: tuple[str | int, ...] = ()) -> None:
        """`others` are keys that belong to the record and to none of its fields."""
        self.is_model = records.is_model(cls)
        self.is_list = any(isinstance(each.keys[0], int) for each in fields)
        self.by_key: dict[Any, Field | None] = dict.fromkeys(others)
        self.by_key |= {key: field for field in fields for key in field.keys}
        self.by_any_key = {field.name: field for field in fields} | self.by_key
        self.is_root = getattr(cls, "__pydantic_root_model__", False)
        # A model knows which fields were set, so to set one to its default is not to leave it out.
        self.optional = {
            key
            for each in fields
            if (each.is_tag if self.is_model else each.default is not UNSET) or each.factory
            for key in each.keys
        }
        self.with_factories = [each for each in fields if each.factory]
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        self.extra: str | None = config.get("extra")


@functools.lru_cache(maxsize=1024)
def of(cls: Any) -> Layout | None:
    """None if the class is no record. A `TypedDict` has no class once it is read."""
    if issubclass(cls, msgspec.Struct):
        return _of_struct(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named: Any = cls
        defaults = named._field_defaults
        fields = [Field(n, (i,), defaults.get(n, UNSET)) for i, n in enumerate(named._fields)]
        return Layout(cls, fields)
    declared = cls.model_fields if records.is_model(cls) else getattr(cls, "__pydantic_fields__", 0)
    if isinstance(declared, dict):
        computed = getattr(cls, "model_computed_fields", {})
        others = tuple(each.alias or name for name, each in computed.items())
        return Layout(cls, [_pydantic_field(cls, *each) for each in declared.items()], others)
    if dataclasses.is_dataclass(cls):
        fields = [_dataclass_field(cls, each) for each in dataclasses.fields(cls)]
        return Layout(cls, fields, tuple(cls.__dataclass_fields__))
    if hasattr(cls, "__attrs_attrs__"):
        return Layout(cls, [_field(f.name, f.name, f.default) for f in cls.__attrs_attrs__])
    return None


def _of_struct(cls: Any) -> Layout:
    config, names = cls.__struct_config__, cls.__struct_fields__
    tags = () if config.tag is None else (0 if config.array_like else config.tag_field,)
    keys = cls.__struct_encode_fields__
    if config.array_like:
        keys = range(len(tags), len(tags) + len(names))
    defaults = [*[UNSET] * (len(names) - len(cls.__struct_defaults__)), *cls.__struct_defaults__]
    return Layout(cls, [*map(_field, names, keys, defaults)], tags)


def _field(name: str, key: str | int, default: Any) -> Field:
    """msgspec and attrs each wrap a factory in a class of this name."""
    if type(default).__name__ == "Factory":
        takes = (lambda record: record) if getattr(default, "takes_self", False) else None
        return Field(name, (key,), factory=default.factory, takes=takes)
    return Field(name, (key,), UNSET if type(default).__name__ == "_Nothing" else default)


def _dataclass_field(cls: Any, field: dataclasses.Field[Any]) -> Field:
    if type(field.default).__name__ == "FieldInfo":
        return _pydantic_field(cls, field.name, field.default, has_aliases=False)
    if field.default_factory is not dataclasses.MISSING:
        return Field(field.name, (field.name,), factory=field.default_factory)
    default = UNSET if field.default is dataclasses.MISSING else field.default
    return Field(field.name, (field.name,), default)


def _pydantic_field(cls: Any, name: str, info: Any, has_aliases: bool = True) -> Field:
    aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
    keys = [each for each in aliases if isinstance(each, str) and has_aliases]
    config = getattr(cls, "model_config", {})
    if not keys or config.get("populate_by_name") or config.get("validate_by_name"):
        keys.append(name)
    takes = vars if getattr(info, "default_factory_takes_validated_data", False) else None
    default = UNSET if info.is_required() or info.default_factory else info.default
    field = Field(name, tuple(keys), default, info.default_factory, takes)
    is_literal = typing.get_origin(info.annotation) is Literal
    field.is_tag = is_literal and len(typing.get_args(info.annotation)) == 1
    return field


def _dump(value: Any) -> Any:
    if records.is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return standard_types.dump(value)
