"""One description of a class that has fields, whichever library it comes from.

A *structure* is an instance of a Struct, dataclass, attrs class, named tuple or Pydantic model.
"""

import copy
import dataclasses
import typing
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import UNSET

from sluicegate.values import standard_types

Kind = Literal["model", "struct", "dataclass", "attrs", "namedtuple"]

_CONSTANT_FACTORIES = (list, dict, set, frozenset, tuple, str, bytes, int, float)


class Field:
    def __init__(
        self,
        name: str,
        keys: tuple[str | int, ...],
        default: Any = UNSET,
        factory: Callable[..., Any] | None = None,
        argument: Callable[[Any], Any] | None = None,
    ) -> None:
        """JSON may use any of `keys`, and usually the first.

        `argument` gets the factory's argument from the instance, if the factory takes one.
        """
        if factory in _CONSTANT_FACTORIES:
            default, factory = factory(), None
        self.name, self.keys, self.default = name, keys, default
        self.factory, self._argument = factory, argument
        self.is_required = default is UNSET and factory is None
        self.choices: tuple[Any, ...] = ()  # The values of a model's `Literal`.

    def new_default(self, instance: Any) -> Any:
        """`UNSET` if the field has no default."""
        if self.factory:
            return self.factory(self._argument(instance)) if self._argument else self.factory()
        return self.default if isinstance(self.default, Hashable) else copy.deepcopy(self.default)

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


class Structure:
    """The fields of a class, and where each is in the JSON of an instance."""

    def __init__(self, cls: Any, kind: Kind) -> None:
        self.kind, self.is_model = kind, kind == "model"
        self.tag: dict[str | int, Any] = {}  # A tagged Struct writes this before its fields.
        self.fields = self._fields_of(cls)
        self.names = [each.name for each in self.fields]
        self.with_factories = [each for each in self.fields if each.factory]
        # A model knows which fields were set, so a default that was given counts as a value. Only
        # its tags do not, as they are written whether or not they were set.
        may_be_default = [
            each
            for each in self.fields
            if (len(each.choices) == 1 if self.is_model else not each.is_required)
        ]
        self.default_keys = {key for field in may_be_default for key in field.keys}
        self.is_list = any(isinstance(each.keys[0], int) for each in self.fields)
        self.is_root = getattr(cls, "__pydantic_root_model__", False)
        self.extra = (pydantic_config(cls) or {}).get("extra")
        by_key = {key: field for field in self.fields for key in field.keys}
        self.by_key = {field.name: field for field in self.fields} | by_key
        computed = getattr(cls, "model_computed_fields", {})
        self.computed = {each.alias or name for name, each in computed.items()}
        pseudo_fields = getattr(cls, "__dataclass_fields__", {}).keys() - self.names
        self.known_keys = {*by_key, *self.tag, *self.computed, *pseudo_fields}

        declared = pydantic_fields(cls)
        self.written = [n for n in self.names if not (self.is_model and declared[n].exclude)]
        if kind == "dataclass":  # Pydantic counts an `InitVar` as a field, though it is not kept.
            self.written = [each.name for each in dataclasses.fields(cls)]
        serialized = _with_serializers(cls, self.names) if self.is_model else set()
        self.has_serializers = bool(serialized)
        self._visible = [name for name in self.written if name not in serialized]
        self._get_visible = getter(self._visible)

    def parts(self, instance: Any) -> Collection[Any]:
        """The values that the instance's JSON is made from.

        A field that has a serializer is left out, as it may hold anything, even a cycle.
        """
        try:
            found = self._get_visible(instance)
        except AttributeError:  # A field has not been set.
            found = [getattr(instance, name, None) for name in self._visible]
        extra = self.is_model and instance.__pydantic_extra__
        return [*found, *extra.values()] if extra and not self.has_serializers else found

    def _fields_of(self, cls: Any) -> list[Field]:
        if declared := pydantic_fields(cls):
            return [_pydantic_field(cls, name, info) for name, info in declared.items()]
        match self.kind:
            case "dataclass":
                return [_dataclass_field(cls, each) for each in dataclasses.fields(cls)]
            case "attrs":
                return [_field(each.name, each.name, each.default) for each in cls.__attrs_attrs__]
            case "namedtuple":
                defaults = cls._field_defaults
                return [Field(n, (i,), defaults.get(n, UNSET)) for i, n in enumerate(cls._fields)]
            case "struct":
                config, names = cls.__struct_config__, cls.__struct_fields__
                if config.tag is not None:
                    self.tag = {0 if config.array_like else config.tag_field: config.tag}
                positions = range(len(self.tag), len(self.tag) + len(names))
                keys = positions if config.array_like else cls.__struct_encode_fields__
                defaults = [*[UNSET] * len(names), *cls.__struct_defaults__][-len(names) :]
                return [*map(_field, names, keys, defaults)]
        return []


def describe(cls: Any) -> Structure | None:
    """None for any other class, and for a `TypedDict`, whose values are plain dicts."""
    if issubclass(cls, msgspec.Struct):
        return Structure(cls, "struct")
    if is_model(cls):
        cls.model_rebuild(raise_errors=False)  # The model may name a class defined after it.
        return Structure(cls, "model")
    if dataclasses.is_dataclass(cls):
        return Structure(cls, "dataclass")
    if hasattr(cls, "__attrs_attrs__"):
        return Structure(cls, "attrs")
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Structure(cls, "namedtuple")
    return None


of: Callable[[Any], Structure | None] = lru_cache(maxsize=1024)(describe)
"""`describe` with a cache, for a class that is completely defined."""


def is_model(cls: Any) -> bool:
    return hasattr(cls, "model_construct") and hasattr(cls, "__pydantic_validator__")


def is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")


def by_name(value: Any) -> dict[str, Any] | None:
    """The fields that a structure writes. None for any other value, and for a named tuple."""
    if (own := of(type(value))) is None or own.kind == "namedtuple":
        return None
    found = {n: each for n in own.written if (each := getattr(value, n, UNSET)) is not UNSET}
    return found | (value.__pydantic_extra__ or {}) if own.is_model else found


def parts(value: Any) -> Collection[Any]:
    """The values directly inside a structure or a collection."""
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return value.values()
    return own.parts(value) if (own := of(type(value))) else ()


def getter(names: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    """`attrgetter`, which gives a sequence even for fewer than two names."""
    return attrgetter(*names) if len(names) > 1 else lambda it: [getattr(it, n) for n in names]


def annotations(annotation: Any) -> dict[str, Any]:
    """The type of each field of a class or a `TypedDict`, with its constraints."""
    cls = typing.get_origin(annotation) or annotation
    try:
        if issubclass(cls, msgspec.Struct):
            return {each.name: each.type for each in msgspec.structs.fields(annotation)}
        declared = pydantic_fields(cls)
        found = {name: info.annotation for name, info in declared.items()}
        found = found or typing.get_type_hints(cls, include_extras=True)
    except NameError:  # A name may exist only for a type checker.
        return {}
    for name, info in (declared or pydantic_defaults(cls)).items():
        found[name] = annotated(found[name], info.metadata)
    parameters, arguments = getattr(cls, "__parameters__", ()), typing.get_args(annotation)
    return {name: substitute(each, parameters, arguments) for name, each in found.items()}


def annotated(annotation: Any, metadata: Sequence[Any]) -> Any:
    return typing.Annotated[annotation, *metadata] if metadata else annotation


def substitute(annotation: Any, parameters: Iterable[Any], arguments: Iterable[Any]) -> Any:
    """Fills in the type variables of a generic."""
    given = dict(zip(parameters, arguments, strict=False))
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and typing.get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(given.get(each, each) for each in annotation.__parameters__)]
    return annotation


def pydantic_config(cls: Any, default: Any = None) -> Any:
    return getattr(cls, "model_config", getattr(cls, "__pydantic_config__", default))


def pydantic_fields(cls: Any) -> dict[str, Any]:
    """Pydantic's `FieldInfo` for each field of a model or of a Pydantic dataclass."""
    found = cls.model_fields if is_model(cls) else vars(cls).get("__pydantic_fields__", {})
    return typing.cast(dict[str, Any], found)


def pydantic_defaults(cls: Any) -> dict[str, Any]:
    """The `FieldInfo` of each field of a dataclass that is like `size: int = Field(gt=0)`."""
    declared = getattr(cls, "__dataclass_fields__", {}).values()
    return {f.name: f.default for f in declared if type(f.default).__name__ == "FieldInfo"}


def _field(name: str, key: str | int, default: Any) -> Field:
    if type(default).__name__ == "Factory":  # Both msgspec and attrs have a class of this name.
        argument = (lambda instance: instance) if getattr(default, "takes_self", False) else None
        return Field(name, (key,), factory=default.factory, argument=argument)
    return Field(name, (key,), UNSET if type(default).__name__ == "_Nothing" else default)


def _dataclass_field(cls: Any, field: dataclasses.Field[Any]) -> Field:
    if info := pydantic_defaults(cls).get(field.name):
        return _pydantic_field(cls, field.name, info, has_aliases=False)
    if field.default_factory is not dataclasses.MISSING:
        return Field(field.name, (field.name,), factory=field.default_factory)
    default = UNSET if field.default is dataclasses.MISSING else field.default
    return Field(field.name, (field.name,), default)


def _pydantic_field(cls: Any, name: str, info: Any, has_aliases: bool = True) -> Field:
    aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
    keys = [each for each in aliases if isinstance(each, str) and has_aliases]
    config = pydantic_config(cls) or {}
    if not keys or config.get("populate_by_name") or config.get("validate_by_name"):
        keys.append(name)
    argument = vars if getattr(info, "default_factory_takes_validated_data", False) else None
    default = UNSET if info.is_required() or info.default_factory else info.default
    field = Field(name, tuple(keys), default, info.default_factory, argument)
    if typing.get_origin(info.annotation) is Literal:
        field.choices = typing.get_args(info.annotation)
    return field


def _with_serializers(model: Any, names: list[str]) -> set[str]:
    decorators = model.__pydantic_decorators__
    own = {name for each in decorators.field_serializers.values() for name in each.info.fields}
    return {*names} if decorators.model_serializers or "*" in own else own


def _dump(value: Any) -> Any:
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return standard_types.dump(value)
