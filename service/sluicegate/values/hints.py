"""An annotation as a tree, which is the only way that this package looks inside one.

msgspec and Pydantic each read a whole value at once, and neither can be told to treat one type
differently. So where a type needs help, `converter` follows the tree into the value and converts
only those parts.
"""

import dataclasses
import types
import typing
from collections import abc, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from sluicegate.values import fields, pydantic_types
from sluicegate.values.payloads import Unencodable

Convert = Callable[[Any], Any]

_WRAPPERS = (typing.Final, typing.Required, typing.NotRequired)
UNIONS = (typing.Union, types.UnionType)
_EVERY_ITEM, _EVERY_KEY = object(), object()


@dataclass(eq=False, slots=True)
class Hint:
    annotation: Any  # With no alias and no `Annotated` around it.
    cls: Any  # `list`, for `list[int]`.
    config: Mapping[str, Any] | None  # Pydantic's configuration, or None where msgspec reads.
    metadata: tuple[Any, ...] = ()
    union: tuple[Any, ...] = ()  # The members of the union that this type is one of.
    container: type | None = None  # `list` or `dict`. With None, the children are alternatives.
    children: dict[Any, "Hint"] = field(default_factory=dict)  # By their key or index in JSON.
    keys: dict[str, str | int] = field(default_factory=dict)  # The usual key of each field.
    tags: dict[Any, tuple[Any, ...]] = field(default_factory=dict)  # What tells it from its union.


Rule = Callable[[Hint], Convert | None]
"""Gives the conversion for the values of one node of the tree, if they need one."""


def unwrap(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type itself, and the metadata that `Annotated` gives it."""
    metadata: tuple[Any, ...] = ()
    while True:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            annotation, metadata = arguments[0], (*arguments[1:], *metadata)
        elif origin in _WRAPPERS:
            annotation = arguments[0]
        elif type(alias := origin or annotation).__name__ == "TypeAliasType":
            annotation = fields.substitute(alias.__value__, alias.__type_params__, arguments)
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif isinstance(annotation, TypeVar):
            annotation = annotation.__bound__ or Any
        else:
            return annotation, metadata


def parse(
    annotation: Any, config: Mapping[str, Any] | None = None, seen: dict[Any, Hint] | None = None
) -> Hint:
    """The tree has a cycle if the type contains itself. Give a `config` if Pydantic reads it."""
    seen = {} if seen is None else seen
    bare, metadata = unwrap(annotation)
    cls = typing.get_origin(bare) or bare
    if pydantic_types.owns(cls) and (config is not None or not dataclasses.is_dataclass(cls)):
        config = fields.pydantic_config(cls, config or {})
    # A generic is a new object each time that it is filled in, so it is known by its name.
    key = id(cls), repr((bare, config))
    if key not in seen:
        seen[key] = Hint(bare, cls, config)
        _add_children(seen[key], lambda child: parse(child, config, seen))
    return dataclasses.replace(seen[key], metadata=metadata)


def _add_children(hint: Hint, parse: Callable[[Any], Hint]) -> None:
    """A copy of `hint` may be made meanwhile, so `container` is set first and no dict replaced."""
    cls, children, arguments = hint.cls, hint.children, typing.get_args(hint.annotation)
    if cls in UNIONS:
        children.update(enumerate(map(parse, arguments)))
        for member in children.values():
            member.union = tuple(other.annotation for other in children.values())
    elif not isinstance(cls, type):
        pass
    elif structure := fields.describe(cls):
        hint.container = None if structure.is_root else list if structure.is_list else dict
        hint.tags.update({key: (tag,) for key, tag in structure.tag.items()})
        declared = fields.annotations(hint.annotation)
        ignores_aliases = hint.config is None and structure.kind == "dataclass"  # As msgspec does.
        for each in structure.fields:
            keys = (each.name,) if ignores_aliases else each.keys
            hint.keys[each.name] = keys[0]
            children.update(dict.fromkeys(keys, parse(declared.get(each.name, Any))))
            if each.choices and structure.is_model:
                hint.tags[keys[0]] = each.choices
    elif fields.is_typed_dict(cls):
        hint.container = dict
        children.update({k: parse(v) for k, v in fields.annotations(hint.annotation).items()})
    elif cls is tuple and ... not in arguments:
        hint.container = list
        children.update(enumerate(map(parse, arguments)))
    elif issubclass(cls, abc.Mapping) and len(arguments) == 2:
        hint.container = dict
        children[_EVERY_KEY], children[_EVERY_ITEM] = map(parse, arguments)
    elif issubclass(cls, abc.Iterable) and arguments:
        hint.container = list
        children[_EVERY_ITEM] = parse(arguments[0])


def nodes(root: Hint) -> list[Hint]:
    found, seen = [root], {root}
    for hint in found:
        found += (new := [each for each in hint.children.values() if each not in seen])
        seen.update(new)
    return found


def classes(root: Hint) -> set[type]:
    return {each.cls for each in nodes(root) if isinstance(each.cls, type)}


def matches(hint: Hint, value: Any) -> bool:
    """`isinstance` for any annotation. Constraints and a structure's fields are not checked."""
    cls, children = hint.cls, hint.children
    if type(value) is cls and (hint.keys or not children):
        return True
    if cls in UNIONS:
        return any(matches(each, value) for each in children.values())
    if cls is Literal:
        choices = typing.get_args(hint.annotation)
        return any(type(value) is type(each) and value == each for each in choices)
    if cls is None:
        return value is None
    if fields.is_typed_dict(cls):
        is_whole = isinstance(value, dict) and cls.__required_keys__ <= value.keys()
        return is_whole and all(matches(children[k], value[k]) for k in value if k in children)
    try:
        accepted: Any = (int, float) if cls is float else cls
        if not isinstance(value, accepted):
            return pydantic_types.is_marker(cls)
    except TypeError:  # `Any` or a protocol rules nothing out.
        return True
    if key := children.get(_EVERY_KEY):
        pairs = value.items() if isinstance(value, dict) else ()
        return all(matches(key, k) and matches(children[_EVERY_ITEM], v) for k, v in pairs)
    if item := children.get(_EVERY_ITEM):
        is_builtin = type(value) in (list, tuple, set, frozenset, deque)
        return not is_builtin or all(matches(item, each) for each in value)
    if cls is tuple and children:
        return len(value) == len(children) and all(map(matches, children.values(), value))
    return True


def converter(root: Hint, before: Rule, after: Rule = lambda _: None) -> Convert | None:
    """Applies rules to each part of a value, `before` and `after` the parts inside that one.

    Returns None if no rule has anything to do. A part of an unexpected shape is left alone, for
    the library to report in its own words.
    """
    steps = {each: (before(each), after(each)) for each in nodes(root)}
    needed = {hint for hint, pair in steps.items() if any(pair)}
    while more := {h for h in steps.keys() - needed if not needed.isdisjoint(h.children.values())}:
        needed |= more

    def convert(hint: Hint | None, value: Any, step: Any = None) -> Any:
        if hint is None or hint not in needed:
            return value
        first, last = steps[hint]
        try:
            value = first(value) if first else value
            value = _convert_inside(hint, value, convert) if hint.children else value
            return last(value) if last else value
        except Unencodable as error:
            error.path = ("" if step is None else path_step(step)) + error.path
            raise

    return (lambda value: convert(root, value)) if needed else None


def _convert_inside(hint: Hint, value: Any, convert: Callable[..., Any]) -> Any:
    """Returns `value` itself if nothing changed, so that a set or an instance keeps its class."""
    if hint.container is None:
        for each in hint.children.values():
            value = convert(each, value)
        return value
    is_renamed, structure = False, hint.keys and type(value) is hint.cls and fields.of(hint.cls)
    if hint.container is dict and isinstance(value, dict):
        old = value
    elif hint.container is list and isinstance(value, list | tuple | set | frozenset):
        old = dict(enumerate(value))
    elif structure and not structure.is_model:  # Pydantic writes a model, and msgspec the others.
        own = fields.by_name(value) or {}
        old = structure.tag | {hint.keys.get(name, name): item for name, item in own.items()}
        is_renamed = structure.kind != "struct" and old.keys() != own.keys()
    else:
        return value
    if any(key in old and old[key] not in tags for key, tags in hint.tags.items()):
        return value  # The value is of another member of the union.
    child, new, is_changed = hint.children.get, {}, is_renamed
    keys, items = child(_EVERY_KEY), child(_EVERY_ITEM)
    for key, item in old.items():
        step = str(key) if keys else key
        new_key = convert(keys, key, step) if keys else key
        new[new_key] = new_item = convert(items or child(key), item, step)
        is_changed |= new_key is not key or new_item is not item
    return value if not is_changed else new if hint.container is dict else [*new.values()]


def path_step(step: str | int | None) -> str:
    return f".{step:.200}" if isinstance(step, str) else f"[{step}]"
