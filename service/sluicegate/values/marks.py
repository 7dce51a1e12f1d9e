"""Puts back into a value's JSON data what encoding lost: zones, order, and what was not given."""

import functools
from collections import deque
from collections.abc import Mapping
from datetime import datetime, time, tzinfo
from typing import Any

from msgspec import UNSET

from sluicegate.values import layouts, zones


class NotGiven(str):
    """The key of a field whose value came from its default, and not from the caller."""


def are_needed(types: set[type]) -> bool:
    return any(map(_needs_marks, types))


@functools.lru_cache(maxsize=1024)
def _needs_marks(cls: Any) -> bool:
    if layout := layouts.of(cls):
        return layout.is_model and bool(layout.with_factories)
    return issubclass(cls, tzinfo | set | frozenset | dict)


def add(data: Any, value: Any) -> Any:
    """`data` is what `value` was written as. A part that has another shape is left alone."""
    if isinstance(data, str):
        value = value.root if getattr(value, "__pydantic_root_model__", False) else value
        return zones.mark(data, value) if isinstance(value, datetime | time) else data
    if not isinstance(data, list | dict):
        return data
    cls: Any = type(value)
    if layout := layouts.of(cls):
        return add(data, value.root) if layout.is_root else _record(data, value, layout)
    if isinstance(data, dict):
        return _mapping(data, value) if isinstance(value, Mapping) else data
    if not isinstance(value, list | tuple | set | frozenset | deque) or len(value) != len(data):
        return data
    items = [*map(add, data, value)]
    if isinstance(value, set | frozenset):  # Its own order differs from one process to the next.
        try:
            items.sort()
        except TypeError:
            items.sort(key=repr)
    return items


def _record(data: Any, value: Any, layout: layouts.Layout) -> Any:
    marked = {}
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        if field := layout.by_any_key.get(key):
            item = add(item, getattr(value, field.name, UNSET))
            # A list or a record may have been changed in place, which leaves its field unset.
            is_unset = layout.is_model and field.name not in value.model_fields_set
            if is_unset and field.factory and not isinstance(item, list | dict):
                key = NotGiven(key)
        marked[key] = item
    return marked if isinstance(data, dict) else [*marked.values()]


def _mapping(data: dict[str, Any], value: Mapping[Any, Any]) -> Any:
    if data.keys() == value.keys():  # msgspec ignores an `OrderedDict`'s own order.
        stored_keys = dict(zip(data, data, strict=True))
        return {stored_keys[key]: add(data[key], item) for key, item in value.items()}
    if len(data) != len(value):
        return data
    items = dict.items(value) if isinstance(value, dict) else value.items()
    pairs = zip(data.items(), items, strict=True)
    return {add(key, own_key): add(item, own) for (key, item), (own_key, own) in pairs}
