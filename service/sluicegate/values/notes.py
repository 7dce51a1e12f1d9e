"""What an input's JSON cannot say: its time zones, and which fields only hold defaults.

A stored input is a line of JSON and a line of notes, which no answer shows. Keeping them apart
leaves `task.input` as the plain JSON that its schema describes. Every input of format 3 has the
line break, even with no notes after it. Those of formats 1 and 2 have none.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time
from typing import Any

import msgspec
from msgspec import UNSET

from sluicegate.values import fields, payloads, zones
from sluicegate.values.hints import path_step
from sluicegate.values.payloads import SCALARS, GeneratedKey, Unencodable, are_scalars
from sluicegate.values.zones import Zoned

Path = tuple[str | int | None, ...]
"""The keys and indexes that lead to a part of some JSON. In a *pattern*, None is every index."""

_SHORT = 4096


class Notes(msgspec.Struct, omit_defaults=True):
    defaults: list[Path] = []
    """Patterns of the fields that only hold their defaults, which code that lacks them may drop.

    The empty pattern is the whole value.
    """
    is_omitted: bool = False
    """Whether the whole value is the default of a parameter that the caller did not give."""
    generated: list[tuple[Path, Any]] = []
    """What default factories gave for omitted fields, so that each attempt gets the same."""
    zones: list[tuple[Path, str, bool]] = []
    """The name of each time's zone, and whether that time is a dict's key."""

    def optional(self) -> set[Path]:
        """The fields that code which lacks them may drop."""
        return {*filter(None, self.defaults), *(path for path, _ in self.generated)}

    def add_zones(self, zoned: Iterable[tuple[Path, Zoned, bool]]) -> None:
        """Raises `Unencodable` for a zone that could not be read back."""
        for path, text, is_key in zoned:
            if text.zone is None:
                raise Unencodable(zones.UNNAMED, show(path))
            _read_time(text, text.zone, path, must_agree=True)
            self.zones.append((path, text.zone, is_key))

    def drop_generated(self) -> None:
        paths = {path for path, _ in self.generated}
        self.generated = []
        self.zones = [
            (path, zone, is_key)
            for path, zone, is_key in self.zones
            if paths.isdisjoint(path[: end + 1] for end in range(len(path)))
        ]

    def insert_generated(self, data: Any) -> None:
        for path, item in self.generated:
            for container, step in find(data, path):
                if isinstance(container, dict):
                    container.setdefault(GeneratedKey(step), item)
                elif step == len(container):
                    container.append(item)

    def with_times(self, data: Any) -> Any:
        """Replaces the text of each time that has a zone by the time itself."""
        holder = [data]
        keys: dict[int, tuple[Any, dict[str, Any]]] = {}
        for path, zone, is_key in self.zones:
            for container, step in find(holder, (0, *path)):
                if is_key:
                    times = keys.setdefault(id(container), (container, {}))[1]
                    times[step] = _read_time(step, zone, path)
                elif _has(container, step):
                    container[step] = _read_time(container[step], zone, path)
        for container, times in keys.values():  # Last, since the paths use the keys' text.
            items = [(times.get(key, key), item) for key, item in container.items()]
            container.clear()
            container.update(items)
        return holder[0]


_decode = msgspec.json.Decoder(Notes).decode
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
_NONE = Notes()
HAS_ZONES, HAS_GENERATED = '"zones":', '"generated":'
"""Stored text that lacks one of these has no such notes, and need not be parsed to find out."""


def parse(line: str) -> Notes:
    return _decode(line) if line else Notes()


def split(stored: str) -> tuple[str, Notes]:
    json, _, line = stored.partition("\n")
    return json, parse(line)


def join(json: str, notes: Notes) -> str:
    """Raises `Oversized`."""
    if notes == _NONE:
        return f"{json}\n"
    if len(json) > _SHORT:  # Many paths may repeat one long key, so measure before writing.
        paths = notes.defaults + [each[0] for each in notes.generated] + [z[0] for z in notes.zones]
        payloads.check_size(sum(len(str(step)) for path in paths for step in path))
    line = _encode(notes)
    payloads.check_size(len(line))
    return f"{json}\n{line.decode()}"


def find(data: Any, pattern: Path) -> Iterator[tuple[Any, Any]]:
    """Each container that a pattern leads to, with the last step, which it may not have."""
    step, rest = pattern[0], pattern[1:]
    if not rest:
        if isinstance(data, dict if isinstance(step, str) else list):
            yield data, step
    elif step is None:
        for item in data if isinstance(data, list) else ():
            yield from find(item, rest)
    elif _has(data, step):
        yield from find(data[step], rest)


def without(json: str, patterns: Iterable[Path]) -> str:
    """Removes fields. A structure that is written as a list ends before a removed field."""
    data = msgspec.json.decode(json)
    for pattern in patterns:
        for container, step in find(data, pattern):
            if isinstance(container, dict):
                container.pop(step, None)
            else:
                del container[step:]
    return payloads.text_of(data)


def copy_missing(source: Any, target: Any, pattern: Path) -> None:
    """Copies the fields at a pattern from `source` to `target`, where `target` lacks them."""
    step, rest = pattern[0], pattern[1:]
    if type(source) is not type(target):
        return
    if step is None:
        for own, other in zip(source, target, strict=False) if isinstance(source, list) else ():
            copy_missing(own, other, rest)
    elif _has(source, step):
        if rest and _has(target, step):
            copy_missing(source[step], target[step], rest)
        elif not rest and isinstance(step, str):
            target.setdefault(step, source[step])


def show(path: Path) -> str:
    return "".join(map(path_step, path))


def _has(container: Any, step: str | int) -> bool:
    if isinstance(step, str):
        return isinstance(container, dict) and step in container
    return isinstance(container, list) and step < len(container)


def _read_time(text: str, zone: str, path: Path, must_agree: bool = False) -> datetime | time:
    try:
        return zones.read(text, zone, must_agree=must_agree)
    except ValueError as error:
        raise Unencodable(str(error), show(path)) from None


class Diff:
    """Compares JSON data with the value that it was read as, to find what reading dropped or added.

    The walk follows the value and not its annotation, because only the value shows which member of
    a union was chosen.
    """

    def __init__(self, data: Any, value: Any, typed_dicts: Sequence[set[str]]) -> None:
        self._typed_dicts = typed_dicts
        self.unknown: dict[Path, tuple[Path, bool]] = {}
        """Keys that are no field's, by pattern: the first, and whether `extra` is "ignore"."""
        self.is_default: dict[Path, bool] = {}
        """By pattern: whether every such field only holds its default."""
        self.omitted: list[tuple[Path, fields.Field, Any]] = []
        """The fields that the data lacks and that a factory filled, each with its instance."""
        self.generated: dict[Path, tuple[str, Any]] = {}
        """The fields that have a `GeneratedKey`, each with its name and its instance."""
        self.zoned: list[tuple[Path, Zoned, bool]] = []
        """The times that have a zone, and whether each is a dict's key."""
        self._visit(data, value, (), ())

    def _visit(self, data: Any, value: Any, path: Path, pattern: Path) -> None:
        structure = fields.of(type(value))
        if structure and structure.is_root:
            self._visit(data, value.root, path, pattern)
        elif type(data) is Zoned:
            if isinstance(value, datetime | time):
                self.zoned.append((path, data, False))
        elif structure:
            if type(data) is (list if structure.is_list else dict):
                self._structure(data, value, structure, path, pattern)
        elif type(data) is dict:
            if isinstance(value, Mapping):
                self._mapping(data, value, path, pattern)
        elif type(data) is list and not are_scalars(map(type, data)):
            if not (isinstance(value, list | tuple | deque | set | frozenset) and value):
                return
            # A set has no order, and a validator may have added or removed items.
            if isinstance(value, set | frozenset) or len(value) != len(data):
                value = _most_alike(data, value)
            every = (*pattern, None)
            for index, item in enumerate(data):
                if type(item) not in SCALARS:
                    self._visit(item, value[index], (*path, index), every)

    def _structure(
        self, data: Any, value: Any, structure: fields.Structure, path: Path, pattern: Path
    ) -> None:
        if is_list := structure.is_list:
            data = dict(enumerate(data))
        if not data.keys() <= structure.known_keys and structure.extra != "allow":
            for key in data:
                if key not in structure.known_keys:
                    found = (*path, key), structure.extra == "ignore"
                    self.unknown.setdefault((*pattern, key), found)
        rest_are_defaults, is_repeated, is_default = True, None in pattern, self.is_default
        for key, item in reversed(data.items()) if is_list else data.items():
            if (field := structure.by_key.get(key)) is None:
                continue
            if holds_default := type(key) is GeneratedKey:
                self.generated[(*path, key)] = field.name, value
            elif key in structure.default_keys:
                holds_default = structure.is_model or field.is_default(item)
            if is_list:  # Only the end of a list can be left out.
                holds_default = rest_are_defaults = holds_default and rest_are_defaults
            if holds_default or is_repeated:
                at = (*pattern, key)
                is_default[at] = holds_default and is_default.get(at, True)
            kind = type(item)
            if kind not in SCALARS and not (kind is list and are_scalars(map(type, item))):
                part = getattr(value, field.name, UNSET)
                self._visit(item, part, (*path, key), (*pattern, key))
        for field in structure.with_factories:
            is_set = structure.is_model and field.name in value.model_fields_set
            if not is_set and data.keys().isdisjoint(field.keys):
                self.omitted.append(((*path, field.keys[0]), field, value))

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
            if type(item) not in SCALARS and own in value:
                self._visit(item, value[own], (*path, key), (*pattern, key))


def _most_alike(data: list[Any], members: Collection[Any]) -> list[Any]:
    """For each item, a member of the same shape, to stand for the member that it became."""
    shapes = {(type(each), *map(type, fields.parts(each))): each for each in members}.values()
    return [max(shapes, key=lambda each: _similarity(item, each)) for item in data]


def _similarity(data: Any, value: Any) -> int:
    if type(data) is dict and (structure := fields.of(type(value))):
        return sum(
            1 + ((item is None) == (getattr(value, field.name, None) is None))
            for key, item in data.items()
            if (field := structure.by_key.get(key))
        )
    return isinstance(value, datetime | time if isinstance(data, str) else tuple | frozenset)
