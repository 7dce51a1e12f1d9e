"""Follows an annotation into a value, to rewrite the places that a rule picks.

msgspec and Pydantic each read a whole value at once, and neither can be told to treat one type
differently. So the few places that need it are rewritten first. A rewrite leaves alone whatever
does not have the shape it expects, and the library then reports that in its own words.
"""

import dataclasses
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from sluicegate.values import pydantic_types, records
from sluicegate.values.payloads import Unencodable

Rewrite = Callable[[Any], Any]

_WRAPPERS = (typing.Final, typing.Required, typing.NotRequired)


class Place(NamedTuple):
    annotation: Any  # It has no alias and no `Annotated` around it.
    metadata: tuple[Any, ...]
    config: Mapping[str, Any] | None  # It is None where msgspec reads the place, and not Pydantic.
    alternatives: tuple[Any, ...]  # These are the members of the union that the place is one of.


Rule = Callable[[Place, Rewrite | None], Rewrite | None]
"""Takes a place and the rewrite of what is inside it. It returns that one to add nothing."""


class Field(NamedTuple):
    name: str
    keys: tuple[str, ...]  # JSON may use any of these. The first is the usual one.
    annotation: Any


def rewriter(annotation: Any, rule: Rule, *, is_pydantics: bool) -> Rewrite | None:
    """One rewrite for a whole value, or None if the rule picks no place in the annotation."""
    builder = _Builder(rule)
    rewrite = builder.build(annotation, {} if is_pydantics else None)
    return rewrite if builder.has_picked else None


def unwrap(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type itself, and what `Annotated` says of it."""
    metadata: tuple[Any, ...] = ()
    while True:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            annotation, metadata = arguments[0], (*arguments[1:], *metadata)
        elif origin in _WRAPPERS:
            annotation = arguments[0]
        elif type(alias := origin or annotation).__name__ == "TypeAliasType":
            annotation = _substitute(alias.__value__, alias.__type_params__, arguments)
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif isinstance(annotation, TypeVar):
            annotation = annotation.__bound__ or Any
        else:
            return annotation, metadata


def without_alias(annotation: Any) -> Any:
    bare, metadata = unwrap(annotation)
    return Annotated[bare, *metadata] if metadata else bare


def fields_given_as_defaults(cls: Any) -> dict[str, Any]:
    """Pydantic's `Field` for each field of a dataclass that is like `size: int = Field(gt=0)`."""
    declared = getattr(cls, "__dataclass_fields__", {}).values()
    return {f.name: f.default for f in declared if type(f.default).__name__ == "FieldInfo"}


def pydantic_fields(cls: Any) -> Mapping[str, Any]:
    if not records.is_model(cls):
        return getattr(cls, "__pydantic_fields__", {})
    cls.model_rebuild(raise_errors=False)  # It may name a class that was defined after it.
    fields: Mapping[str, Any] = cls.model_fields
    return fields


def input_keys(name: str, field: Any) -> tuple[str, ...]:
    aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
    return tuple(dict.fromkeys([*(each for each in aliases if isinstance(each, str)), name]))


class _Builder:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._built: dict[tuple[int, str], tuple[Any, list[Rewrite | None]]] = {}
        self.has_picked = False

    def build(
        self, annotation: Any, config: Mapping[str, Any] | None, alternatives: tuple[Any, ...] = ()
    ) -> Rewrite | None:
        bare, metadata = unwrap(annotation)
        cls = typing.get_origin(bare) or bare
        if pydantic_types.owns(cls) and (config is not None or not dataclasses.is_dataclass(cls)):
            own = getattr(cls, "model_config", getattr(cls, "__pydantic_config__", None))
            inner = self._once(bare, config or {} if own is None else own)
        else:
            inner = self._once(bare, config)
        rewrite = self._rule(Place(bare, metadata, config, alternatives), inner)
        self.has_picked |= rewrite is not inner
        return rewrite

    def _once(self, annotation: Any, config: Mapping[str, Any] | None) -> Rewrite | None:
        """A type that contains itself refers to its own rewrite, which is not yet built."""
        # A generic is a new object each time that it is filled in, so it is known by its name.
        key = id(typing.get_origin(annotation) or annotation), f"{annotation!r}{config!r}"
        if key in self._built:
            cell = self._built[key][1]
            return cell[0] if cell else lambda value: cell[0](value) if cell[0] else value
        cell = []
        self._built[key] = annotation, cell
        cell.append(self._inside(annotation, config))
        return cell[0]

    def _inside(self, annotation: Any, config: Mapping[str, Any] | None) -> Rewrite | None:
        cls, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if cls in (typing.Union, types.UnionType):
            members = tuple(unwrap(each)[0] for each in arguments)
            return _in_turn([self.build(each, config, members) for each in arguments])
        if not isinstance(cls, type):
            return None
        if getattr(cls, "__pydantic_root_model__", False):
            return self.build(_fields(annotation, config)[0].annotation, config)
        if fields := _fields(annotation, config):
            rewrites = [self.build(field.annotation, config) for field in fields]
            if issubclass(cls, tuple):
                return _by_position(rewrites)
            return _record(cls, fields, rewrites) if any(rewrites) else None
        if cls is tuple and ... not in arguments:
            return _by_position([self.build(each, config) for each in arguments])
        if issubclass(cls, abc.Mapping) and len(arguments) == 2:
            return _mapping(*(self.build(each, config) for each in arguments))
        if issubclass(cls, abc.Iterable) and arguments:
            return _items(self.build(arguments[0], config))
        return None


def _fields(annotation: Any, config: Mapping[str, Any] | None) -> list[Field]:
    cls = typing.get_origin(annotation) or annotation
    if issubclass(cls, msgspec.Struct):
        return [Field(f.name, (f.encode_name,), f.type) for f in msgspec.structs.fields(annotation)]
    if config is not None and (declared := pydantic_fields(cls)):
        return [
            Field(name, input_keys(name, each), Annotated[each.annotation, None, *each.metadata])
            for name, each in declared.items()
        ]
    is_typed_dict = hasattr(cls, "__required_keys__")
    names = records.field_names(cls) or getattr(cls, "_fields", ())
    if not names and not is_typed_dict:
        return []
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError:  # Pydantic also looks among the local names of whoever made the model.
        return []
    for name, field in fields_given_as_defaults(cls).items():
        hints[name] = Annotated[hints[name], None, *field.metadata]
    parameters, arguments = getattr(cls, "__parameters__", ()), typing.get_args(annotation)
    return [
        Field(name, (name,), _substitute(hints.get(name, Any), parameters, arguments))
        for name in names or hints
    ]


def _substitute(annotation: Any, parameters: Iterable[Any], arguments: Iterable[Any]) -> Any:
    given = dict(zip(parameters, arguments, strict=False))
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and typing.get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(given.get(each, each) for each in annotation.__parameters__)]
    return annotation


def _at(step: str | int, rewrite: Rewrite | None, value: Any) -> Any:
    try:
        return rewrite(value) if rewrite else value
    except Unencodable as error:
        error.path = (f"[{step}]" if isinstance(step, int) else f".{step}") + error.path
        raise


def _in_turn(rewrites: list[Rewrite | None]) -> Rewrite | None:
    def rewrite(value: Any) -> Any:
        for each in filter(None, rewrites):
            value = each(value)
        return value

    return rewrite if any(rewrites) else None


def _items(each: Rewrite | None) -> Rewrite | None:
    def rewrite(value: Any) -> Any:
        if not isinstance(value, list | tuple | set | frozenset):
            return value
        items = [_at(index, each, item) for index, item in enumerate(value)]
        return value if _unchanged(items, value) else items

    return each and rewrite


def _by_position(rewrites: list[Rewrite | None]) -> Rewrite | None:
    def rewrite(value: Any) -> Any:
        if not isinstance(value, list | tuple) or len(value) > len(rewrites):
            return value
        items = [_at(index, rewrites[index], item) for index, item in enumerate(value)]
        return value if _unchanged(items, value) else items

    return rewrite if any(rewrites) else None


def _mapping(keys: Rewrite | None, values: Rewrite | None) -> Rewrite | None:
    def rewrite(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        items = {_at(str(k), keys, k): _at(str(k), values, item) for k, item in value.items()}
        is_same = _unchanged(items, value) and _unchanged(items.values(), value.values())
        return value if is_same else items

    return rewrite if keys or values else None


def _record(cls: Any, fields: list[Field], rewrites: list[Rewrite | None]) -> Rewrite:
    by_key = {key: each for field, each in zip(fields, rewrites, strict=True) for key in field.keys}
    key_of = {field.name: field.keys[0] for field in fields}
    # The tags tell this record's data from that of the other members of a union.
    tags = {
        field.keys[0]: typing.get_args(bare)
        for field in fields
        if typing.get_origin(bare := unwrap(field.annotation)[0]) is Literal
        and records.is_model(cls)
    }
    options = getattr(cls, "__struct_config__", None)
    tag = {options.tag_field: options.tag} if options and options.tag is not None else {}
    tags |= {key: (value,) for key, value in tag.items()}
    is_written_by_msgspec = records.field_names(cls) is not None and not records.is_model(cls)

    def rewrite_data(data: Any) -> Any:
        if not isinstance(data, dict) or any(k in data and data[k] not in tags[k] for k in tags):
            return data
        items = {key: _at(key, by_key.get(key), item) for key, item in data.items()}
        return data if _unchanged(items.values(), data.values()) else items

    def rewrite_array(data: Any) -> Any:
        if not isinstance(data, list) or data[: len(tag)] != [*tag.values()]:
            return data
        in_order = _by_position([None] * len(tag) + rewrites)
        return in_order(data) if in_order else data

    is_array = options is not None and options.array_like
    rewrite_either = rewrite_array if is_array else rewrite_data

    def rewrite(value: Any) -> Any:
        if not is_written_by_msgspec or type(value) is not cls:
            return rewrite_either(value)
        own = records.fields(value) or {}
        data: Any = tag | {key_of.get(name, name): item for name, item in own.items()}
        is_renamed = not options and data.keys() != own.keys()  # msgspec knows no Pydantic alias.
        data = [*data.values()] if is_array else data
        rewritten = rewrite_either(data)
        return value if rewritten is data and not is_renamed else rewritten

    return rewrite


def _unchanged(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(one is other for one, other in zip(new, old, strict=False))
