"""Compares JSON data with the value that it was read as, to find what reading dropped or added.

The walk follows the value and not its annotation, because only the value shows which member of a
union was chosen.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, time
from typing import Any

from msgspec import UNSET

from sluicegate.values import layouts, records
from sluicegate.values.marks import NotGiven
from sluicegate.values.notes import Path
from sluicegate.values.zones import Zoned

_SCALARS = frozenset([str, int, float, bool, type(None)])
_are_scalars = _SCALARS.issuperset


class Survey:
    """A pattern is a path with `None` for each index into a list."""

    def __init__(self, data: Any, value: Any, typed_dicts: Sequence[frozenset[str]]) -> None:
        self._typed_dicts = typed_dicts
        self.unknown: dict[Path, tuple[Path, bool]] = {}
        """By pattern: the first such field, and whether its model asks to ignore extra ones."""
        self.is_default: dict[Path, bool] = {}
        """By pattern: whether every such field only holds its default."""
        self.left_out: list[tuple[Path, layouts.Field, Any]] = []
        """The fields that a factory filled, each with its record."""
        self.not_given: dict[Path, tuple[str, Any]] = {}
        """The fields whose keys are `NotGiven`, each with its name and its record."""
        self.zoned: list[tuple[Path, Zoned, bool]] = []
        """The times that have a zone, and whether each is a dict's key."""
        self._visit(data, value, (), ())

    def _visit(self, data: Any, value: Any, path: Path, pattern: Path) -> None:
        cls: Any = type(value)
        layout = layouts.of(cls)
        if layout and layout.is_root:
            self._visit(data, value.root, path, pattern)
        elif type(data) is Zoned:
            if isinstance(value, datetime | time):
                self.zoned.append((path, data, False))
        elif layout:
            if type(data) is (list if layout.is_list else dict):
                self._record(data, value, layout, path, pattern)
        elif type(data) is dict:
            if isinstance(value, Mapping):
                self._mapping(data, value, path, pattern)
        elif type(data) is list and not _are_scalars(map(type, data)):
            if isinstance(value, set | frozenset):
                value = _members_like(data, value)
            if isinstance(value, list | tuple | deque) and value:
                if len(value) != len(data):  # A validator has added or removed some.
                    value = _members_like(data, value)
                every = (*pattern, None)
                for index, item in enumerate(data):
                    if type(item) not in _SCALARS:
                        self._visit(item, value[index], (*path, index), every)

    def _record(
        self, data: Any, value: Any, layout: layouts.Layout, path: Path, pattern: Path
    ) -> None:
        if (layout.is_list or not data.keys() <= layout.by_key.keys()) and layout.extra != "allow":
            for key in range(len(data)) if layout.is_list else data:
                if key not in layout.by_key:
                    found = (*path, key), layout.extra == "ignore"
                    self.unknown.setdefault((*pattern, key), found)
        is_default, rest_are_defaults, is_repeated = self.is_default, True, None in pattern
        for key, item in reversed([*enumerate(data)]) if layout.is_list else data.items():
            field = layout.by_any_key.get(key)
            if field is None:
                continue
            holds_default = False
            if type(key) is NotGiven:
                self.not_given[(*path, key)] = field.name, value
                holds_default = True
            elif key in layout.optional:
                holds_default = field.is_tag if layout.is_model else field.is_default(item)
            if layout.is_list:
                holds_default = rest_are_defaults = holds_default and rest_are_defaults
            if holds_default or is_repeated:
                at = (*pattern, key)
                is_default[at] = holds_default and is_default.get(at, True)
            kind = type(item)
            if kind not in _SCALARS and not (kind is list and _are_scalars(map(type, item))):
                part = getattr(value, field.name, UNSET)
                self._visit(item, part, (*path, key), (*pattern, key))
        for field in layout.with_factories:
            present = range(len(data)) if layout.is_list else data
            is_set = layout.is_model and field.name in value.model_fields_set
            if not is_set and not any(key in present for key in field.keys):
                self.left_out.append(((*path, field.keys[0]), field, value))

    def _mapping(self, data: dict[str, Any], value: Any, path: Path, pattern: Path) -> None:
        if any(value.keys() <= keys for keys in self._typed_dicts) and value.keys() <= data.keys():
            for key in data:
                if key in value:
                    value[key] = value.pop(key)  # Pydantic has put the keys in the class's order.
                else:
                    self.unknown.setdefault((*pattern, key), ((*path, key), False))
        by_position = len(data) == len(value) and data.keys() != value.keys()
        for (key, item), own in zip(data.items(), value if by_position else data, strict=True):
            if type(key) is Zoned and isinstance(own, datetime | time):
                self.zoned.append(((*path, key), key, True))
            if type(item) not in _SCALARS and own in value:
                self._visit(item, value[own], (*path, key), (*pattern, key))


def _members_like(data: list[Any], members: Collection[Any]) -> list[Any]:
    """For each item, a member of the same shape. A set does not say which item became which."""
    shapes = {(type(each), *map(type, records.parts(each))): each for each in members}.values()
    return [max(shapes, key=lambda each: _fit(item, each), default=None) for item in data]


def _fit(data: Any, value: Any) -> int:
    cls: Any = type(value)
    if type(data) is dict and (layout := layouts.of(cls)):
        return sum(
            1 + ((item is None) == (getattr(value, field.name, None) is None))
            for key, item in data.items()
            if (field := layout.by_any_key.get(key))
        )
    return isinstance(value, datetime | time if isinstance(data, str) else tuple | frozenset)
