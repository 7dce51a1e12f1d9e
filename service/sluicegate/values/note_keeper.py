"""Writes the notes of one type's values, and reads the values by them. See `notes.py`.

Code changes between a submit and a run. A reader that lacks a field may leave it out only if the
notes say that it holds its default. Any other unknown field is an error, and is never dropped.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec

from sluicegate.values import layouts, likeness, notes, payloads, records, zones
from sluicegate.values.marks import NotGiven
from sluicegate.values.notes import Notes, Path
from sluicegate.values.payloads import Unencodable
from sluicegate.values.survey import Survey

_MOST_TRIED = 100  # Each unknown name costs a reading of the whole value.
_FLOAT_DIGITS = 15  # A float keeps this many digits of any number.
_decode = msgspec.json.Decoder().decode


@dataclass(frozen=True, slots=True)
class NoteKeeper:
    _read_json: Callable[[str], Any]
    _read_zoned: Callable[[Any], Any]  # Reads JSON data in which some times are objects.
    _has_records: bool
    _typed_dicts: Sequence[frozenset[str]]  # The keys of each `TypedDict` in the type.
    _takes_any_key: bool  # Pydantic's validators and aliases can use keys that are no field's.

    def read(self, text: str, line: str) -> Any:
        return self._read(text, notes.read(line))

    def write(self, text: str, data: Any, value: Any, has_zones: bool) -> tuple[str, Any]:
        """The text to store, and what it reads as. `value` is `text` as it reads with no notes."""
        survey = Survey(data, value, self._typed_dicts)
        noted = Notes([pattern for pattern, holds in survey.is_default.items() if holds])
        if has_zones:
            _note_zones(noted, survey.zoned)
            text = payloads.text_of(zones.as_stored(data, [each[1] for each in survey.zoned]))
        if survey.left_out:
            self._call_factories(text, noted, survey.left_out)
        if survey.unknown:
            dropped = self._dropped(text, noted, survey)
            for path, is_ignored in map(survey.unknown.__getitem__, dropped):
                if not is_ignored:
                    raise _unknown(path)
            notes.remove(data := _decode(text), dropped)
            text = payloads.text_of(data)
        if has_zones:
            value = self._read_noted(text, noted)[1]
        return notes.attach(text, noted), value

    def with_made(self, stored: str) -> str:
        """Adds what default factories give now. A text that no longer fits is left as it is."""
        text, is_format_3, line = stored.partition("\n")
        if is_format_3 and self._has_records:
            with suppress(Unencodable):
                survey = Survey(
                    *self._read_noted(text, noted := notes.read(line)), self._typed_dicts
                )
                if survey.left_out:
                    self._call_factories(text, noted, survey.left_out)
                    return notes.attach(text, noted)
        return stored

    def repeats(self, new: str, stored: str) -> bool:
        """Whether two stored texts are the same work. A default in one stands for it in both."""
        (text, _, line), (old_text, is_format_3, old_line) = (
            each.partition("\n") for each in (new, stored)
        )
        noted, old_noted = notes.read(line), notes.read(old_line)
        data, old_data = _decode(text), _decode(old_text)
        for pattern in filter(None, noted.defaults):
            _copy_default(data, old_data, pattern)
        for pattern in filter(None, old_noted.defaults):
            _copy_default(old_data, data, pattern)
        noted.defaults += old_noted.defaults  # This code may not know what was just copied.
        # The factories of a resend have given other values than the first time.
        made = [*old_noted.made, *noted.made]
        for each in (noted, old_noted):
            notes.drop_made(each)
            each.made = made
        if is_format_3:
            value = self._read(payloads.text_of(data), noted)
            old = self._read(payloads.text_of(old_data), old_noted)
            return likeness.same(value, old)
        noted.zones, noted.key_zones = [], []  # Formats 1 and 2 kept none.
        value = self._read_noted(payloads.text_of(data), noted)[1]
        old = self._read_noted(payloads.text_of(old_data), old_noted)[1]
        return likeness.same(value, old, likeness.Released(_long_floats(old_text)))

    def _read(self, text: str, noted: Notes) -> Any:
        try:
            return self._read_known(text, noted)
        except Unencodable:
            if (found := self._read_without_unknown_defaults(text, noted)) is None:
                raise
            return found[0]

    def _call_factories(
        self, text: str, noted: Notes, left_out: list[tuple[Path, layouts.Field, Any]]
    ) -> None:
        """Notes a value for each field. One that would not read back is left to its factory."""
        made: dict[Path, tuple[Any, Any]] = {}
        for path, field, record in left_out:
            with suppress(Exception):  # A factory may raise anything, or give what JSON lacks.
                value = field.make(record)
                made[path] = value, payloads.plain(value, payloads.foreign_types(value))
        for _ in range(2):
            trial = Notes(made=[(path, data) for path, (_, data) in made.items()])
            try:
                survey = Survey(*self._read_noted(text, trial), self._typed_dicts)
            except Unencodable as error:
                made = {k: v for k, v in made.items() if not error.path.startswith(notes.shown(k))}
                continue
            for path, (name, record) in survey.not_given.items():
                # Pydantic validates a field that is given, and not one that a factory has filled.
                is_model = hasattr(record, "model_fields_set")
                if is_model and not records.equal(getattr(record, name), made[path][0]):
                    del made[path]
            noted.made = [(path, data) for path, (_, data) in made.items()]
            _note_zones(noted, [each for each in survey.zoned if each[1].zone is not None])
            return

    def _read_noted(self, text: str, noted: Notes, without: Iterable[Path] = ()) -> tuple[Any, Any]:
        """The data with what factories have made, and the value that it reads as."""
        data = _decode(text)
        if not (noted.made or noted.zones or noted.key_zones or without):
            return data, self._read_json(text)
        for path, item in noted.made:
            for container, step in notes.find(data, path):
                if isinstance(container, dict):
                    container.setdefault(NotGiven(step), item)
                elif step == len(container):
                    container.append(item)
        text = payloads.text_of(data)
        if without:
            notes.remove(kept := _decode(text), [*without])
            text = payloads.text_of(kept)
        if not (noted.zones or noted.key_zones):
            return data, self._read_json(text)
        return data, self._read_zoned(_with_zones(_decode(text), noted))

    def _read_known(self, text: str, noted: Notes) -> Any:
        data, value = self._read_noted(text, noted)
        if self._has_records:
            survey = Survey(data, value, self._typed_dicts)
            for pattern in self._dropped(text, noted, survey) if survey.unknown else ():
                raise _unknown(survey.unknown[pattern][0])
            if survey.not_given:
                _unset(survey)
        return value

    def _read_without_unknown_defaults(self, text: str, noted: Notes) -> tuple[Any] | None:
        """Reads what newer code stored. A default that this code knows keeps its stored value.

        A type may refuse an unknown field before it can be asked about it, so each name is tried.
        """
        optional = {*filter(None, noted.defaults), *(path for path, _ in noted.made)}
        names = {path[-1] for path in optional}
        for name in sorted(names, key=lambda name: (str(type(name)), name)):
            with suppress(Unencodable):
                self._read_noted(text, noted, [p for p in optional if p[-1] in names - {name}])
                names.remove(name)
        try:
            data, value = self._read_noted(text, noted, [p for p in optional if p[-1] in names])
        except Unencodable:
            return None
        survey = Survey(data, value, self._typed_dicts)
        if not names <= {pattern[-1] for pattern in survey.unknown}:
            return None  # A known field was refused, such as the tag of a union's new member.
        for pattern in self._dropped(text, noted, survey):
            if pattern not in optional and (path := survey.unknown[pattern][0]) not in optional:
                raise _unknown(path)
        _unset(survey)
        return (value,)

    def _dropped(self, text: str, noted: Notes, survey: Survey) -> list[Path]:
        """The unknown fields that have no effect. A validator or an alias may take one in."""

        def has_effect(pattern: Path) -> bool:
            try:
                return not likeness.same(self._read_noted(text, noted, [pattern])[1], whole)
            except Unencodable:
                return True

        if not self._takes_any_key:
            return [*survey.unknown]
        try:
            whole = self._read_noted(text, noted)[1]
        except Unencodable:
            return [*survey.unknown]
        if has_effect(("",)):  # Two readings differ of themselves, so a difference proves nothing.
            return [*survey.unknown]
        one_of_each = {pattern[-1]: pattern for pattern in survey.unknown}
        used = {name for name, each in islice(one_of_each.items(), _MOST_TRIED) if has_effect(each)}
        return [pattern for pattern in survey.unknown if pattern[-1] not in used]


def _unknown(path: Path) -> Unencodable:
    return Unencodable("is not a field of the declared type", notes.shown(path))


def _unset(survey: Survey) -> None:
    """A model's field that its factory filled is still unset."""
    for name, record in survey.not_given.values():
        getattr(record, "model_fields_set", set()).discard(name)


def _note_zones(noted: Notes, zoned: Iterable[tuple[Path, zones.Zoned, bool]]) -> None:
    for path, text, is_key in zoned:
        try:
            if text.zone is None:
                raise ValueError("has a time zone that cannot be stored; use a ZoneInfo, or UTC")
            zones.read(text, text.zone, must_agree=True)
        except ValueError as error:
            raise Unencodable(str(error), notes.shown(path)) from None
        (noted.key_zones if is_key else noted.zones).append((path, text.zone))


def _with_zones(data: Any, noted: Notes) -> Any:
    """Replaces the text of each time that has a zone by the time itself."""

    def read(text: str, zone: str, path: Path) -> Any:
        try:
            return zones.read(text, zone)
        except ValueError as error:
            raise Unencodable(str(error), notes.shown(path)) from None

    holder = [data]
    for path, zone in noted.zones:
        for container, step in notes.find(holder, (0, *path)):
            if notes.has(container, step):
                container[step] = read(container[step], zone, path)
    keys: dict[int, tuple[Any, dict[str, Any]]] = {}
    for path, zone in noted.key_zones:
        for container, key in notes.find(holder, (0, *path)):
            keys.setdefault(id(container), (container, {}))[1][key] = read(key, zone, path)
    for container, times in keys.values():
        items = [(times.get(key, key), item) for key, item in container.items()]
        container.clear()
        container.update(items)
    return holder[0]


def _copy_default(source: Any, target: Any, pattern: Path) -> None:
    """Gives `target` a field that it leaves out, and that only holds its default in `source`."""
    step, rest = pattern[0], pattern[1:]
    if type(source) is not type(target):
        return
    if step is None:
        for own, other in zip(source, target, strict=False) if isinstance(source, list) else ():
            _copy_default(own, other, rest)
    elif notes.has(source, step):
        if rest and notes.has(target, step):
            _copy_default(source[step], target[step], rest)
        elif not rest and isinstance(step, str):
            target.setdefault(step, source[step])


def _long_floats(text: str) -> set[Decimal]:
    found: list[Decimal] = []
    msgspec.json.Decoder(float_hook=lambda number: found.append(Decimal(number))).decode(text)
    return {each for each in found if len(each.as_tuple().digits) > _FLOAT_DIGITS}
