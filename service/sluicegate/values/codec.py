"""Writes an input for storage and reads it back, as the type that its handler declares.

A handler must get a value that it cannot tell from the one submitted. So a value is read back
before it is accepted, and what its JSON cannot say is stored beside it: see `notes.py`.

Code may also change between a submit and a run. Code that lacks a field may drop it only if the
notes say that it holds its default. Any other unknown field is an error.
"""

import base64
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from itertools import islice
from typing import Any

import msgspec

from sluicegate.values import equality, fields, notes, payloads, pydantic_types, zones
from sluicegate.values.notes import Diff, Notes, Path
from sluicegate.values.payloads import SCALARS, Unencodable, are_scalars
from sluicegate.values.reader import Reader, refusal

_MOST_TRIED = 100  # Each unknown name costs a reading of the whole value.
_CHANGED = (
    "would not reach the handler as it is, because a validator or __post_init__ changes it"
    " again; submit the plain data instead"
)
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class Codec:
    """Each method raises `Unencodable`, whose `path` says where in the value."""

    def __init__(self, annotation: Any) -> None:
        """Raises `TypeError` if JSON could never be read as the annotation."""
        self.reader = Reader(annotation)
        self.annotation, self.adapter = self.reader.annotation, self.reader.adapter

    def write(self, value: Any) -> str:
        """The text to store for a value, or for the plain data of one."""
        traits, data = self.reader.traits, value
        if special := payloads.special_types(value):
            has_bytes = special & {bytes, bytearray} or any(map(pydantic_types.owns, special))
            if has_bytes and traits.convert_bytes:
                data = traits.convert_bytes(value)
            data = payloads.to_data(data, special)
        has_zones = tzinfo in special
        if traits.has_times and zones.may_have_suffix(payloads.text_of(data).encode()):
            data, has_zones = zones.parse_suffixes(data), True
        stored, read = self._store(data, None, has_zones)
        if special:
            _check_unchanged(value, read, traits.classes)
        return stored

    def accept(self, json: msgspec.Raw | bytes) -> str:
        """The text to store for JSON that came from elsewhere."""
        try:
            data = _decode(json)
        except (msgspec.DecodeError, RecursionError) as error:
            raise refusal(error) from None
        if self.reader.traits.has_times and zones.may_have_suffix(json):
            payloads.text_of(data)  # Checks the depth, before a recursive walk.
            return self._store(zones.parse_suffixes(data), json, True)[0]
        return self._store(data, json, False)[0]

    def read(self, stored: str) -> Any:
        """Refuses a field that the type does not know, unless that only holds its default."""
        json, is_format_3, line = stored.partition("\n")
        traits = self.reader.traits
        # Formats 1 and 2 also stored the fields that they had ignored when they took the value.
        if not is_format_3 or not (line or traits.has_fields):
            return self.reader.read(json)
        if not (traits.has_pydantic or notes.HAS_ZONES in line or notes.HAS_GENERATED in line):
            try:  # A value that is written as the text that it was read from has lost nothing.
                if _encode(value := self.reader.read(json)).decode() == json:
                    return value
            except Exception:  # The full reading below says what is wrong.
                pass
        return self._read(json, notes.parse(line))

    def with_generated(self, stored: str) -> str:
        """Adds what default factories give now. A text that no longer fits is left as it is."""
        if "\n" in stored and self.reader.traits.has_fields:
            json, noted = notes.split(stored)
            with suppress(Unencodable):
                self._generate(json, noted, self._diff(*self._load(json, noted)))
                return notes.join(json, noted)
        return stored

    def repeats(self, new: str, stored: str) -> bool:
        """Whether two stored texts are the same work. A default in one stands for it in both."""
        (json, noted), (old_json, old_noted) = notes.split(new), notes.split(stored)
        data, old_data = _decode(json), _decode(old_json)
        for pattern in filter(None, noted.defaults):
            notes.copy_missing(data, old_data, pattern)
        for pattern in filter(None, old_noted.defaults):
            notes.copy_missing(old_data, data, pattern)
        noted.defaults += old_noted.defaults  # This code may not know what was just copied.
        # The factories of a resubmission have given other values than the first time.
        generated = [*old_noted.generated, *noted.generated]
        for each in (noted, old_noted):
            each.drop_generated()
            each.generated = generated
        own, other = (payloads.text_of(data), noted), (payloads.text_of(old_data), old_noted)
        if "\n" in stored:
            return equality.same(self._read(*own), self._read(*other))
        noted.zones = []  # Formats 1 and 2 kept none.
        return equality.same(self._load(*own)[1], self._load(*other)[1], equality.Legacy(old_json))

    def _store(self, data: Any, json: Any, has_zones: bool) -> tuple[str, Any]:
        """The text to store for JSON data, and what it reads as. `json` is the data's source."""
        json, data, value = self.reader.read_data(data, json)
        if not (has_zones or self.reader.traits.has_fields):
            return json + "\n", value
        diff = self._diff(data, value)
        noted = Notes([pattern for pattern, holds in diff.is_default.items() if holds])
        if has_zones:
            noted.add_zones(diff.zoned)
            json = payloads.text_of(zones.as_stored(data, [each[1] for each in diff.zoned]))
        if diff.omitted:
            self._generate(json, noted, diff)
        if diff.unknown:
            dropped = self._dropped(json, noted, diff)
            for path, is_ignored in map(diff.unknown.__getitem__, dropped):
                if not is_ignored:
                    raise _unknown(path)
            json = notes.without(json, dropped)
        return notes.join(json, noted), self._load(json, noted)[1] if has_zones else value

    def _diff(self, data: Any, value: Any) -> Diff:
        return Diff(data, value, self.reader.traits.typed_dicts)

    def _load(self, json: str, noted: Notes, without: Collection[Path] = ()) -> tuple[Any, Any]:
        """The data with what factories generated, and the value that it reads as."""
        data = _decode(json)
        if noted.generated:
            noted.insert_generated(data)
            json = payloads.text_of(data)
        if without:
            json = notes.without(json, without)
        if noted.zones:
            return data, self.reader.read_with_times(noted.with_times(_decode(json)))
        return data, self.reader.read(json)

    def _read(self, json: str, noted: Notes) -> Any:
        try:
            data, value = self._load(json, noted)
            if not (traits := self.reader.traits).has_fields:
                return value
            diff = Diff(data, value, traits.typed_dicts)
        except Unencodable:
            if (found := self._load_newer(json, noted)) is None:
                raise
            diff, value = found
        if diff.unknown:
            optional = noted.optional()
            for pattern in self._dropped(json, noted, diff):
                if optional.isdisjoint([pattern, path := diff.unknown[pattern][0]]):
                    raise _unknown(path)
        for name, instance in diff.generated.values():  # A model's generated field stays unset.
            getattr(instance, "model_fields_set", set()).discard(name)
        return value

    def _load_newer(self, json: str, noted: Notes) -> tuple[Diff, Any] | None:
        """Reads what newer code stored, as a type that refuses the defaults that it does not know.

        The refusal does not say which those are, so each name is tried. The rest keep their values.
        """
        optional = noted.optional()
        names = {path[-1] for path in optional}
        for name in sorted(names, key=lambda name: (str(type(name)), name)):
            with suppress(Unencodable):
                self._load(json, noted, [p for p in optional if p[-1] in names - {name}])
                names.remove(name)
        try:
            data, value = self._load(json, noted, [p for p in optional if p[-1] in names])
        except Unencodable:
            return None
        diff = self._diff(data, value)
        # Otherwise a known field was refused, such as the tag of a union's new member.
        return (diff, value) if names <= {pattern[-1] for pattern in diff.unknown} else None

    def _generate(self, json: str, noted: Notes, diff: Diff) -> None:
        """Notes a value for each omitted field. One that would not read back is left omitted."""
        values: dict[Path, tuple[Any, Any]] = {}
        for path, field, instance in diff.omitted:
            with suppress(Exception):  # A factory may raise anything, or give what JSON lacks.
                value = field.new_default(instance)
                values[path] = value, payloads.to_data(value, payloads.special_types(value))
        for _ in range(2 if values else 0):
            trial = Notes(generated=[(path, data) for path, (_, data) in values.items()])
            try:
                diff = self._diff(*self._load(json, trial))
            except Unencodable as error:
                failed = error.path.startswith
                values = {path: v for path, v in values.items() if not failed(notes.show(path))}
                continue
            for path, (name, instance) in diff.generated.items():
                # Pydantic validates a field that is given, and not one that a factory has filled.
                is_model = fields.is_model(type(instance))
                if is_model and not equality.equal(getattr(instance, name), values[path][0]):
                    del values[path]
            noted.generated = [(path, data) for path, (_, data) in values.items()]
            noted.add_zones(each for each in diff.zoned if each[1].zone is not None)
            return

    def _dropped(self, json: str, noted: Notes, diff: Diff) -> list[Path]:
        """The unknown keys that have no effect. A Pydantic validator or alias may use one."""

        def has_effect(pattern: Path) -> bool:
            try:
                return not equality.same(self._load(json, noted, [pattern])[1], whole)
            except Unencodable:
                return True

        if not self.reader.traits.has_pydantic:
            return [*diff.unknown]
        try:
            whole = self._load(json, noted)[1]
        except Unencodable:
            return [*diff.unknown]
        if has_effect(("",)):  # Two readings differ anyway, so a difference proves nothing.
            return [*diff.unknown]
        one_of_each = {pattern[-1]: pattern for pattern in diff.unknown}
        used = {name for name, each in islice(one_of_each.items(), _MOST_TRIED) if has_effect(each)}
        return [pattern for pattern in diff.unknown if pattern[-1] not in used]


def _unknown(path: Path) -> Unencodable:
    return Unencodable("is not a field of the declared type", notes.show(path))


def _check_unchanged(
    given: Any, read: Any, declared: Collection[type], path: str = "", is_built: bool = False
) -> None:
    """Refuses a submitted value that reads back as another. `declared` has its type's classes.

    Plain data is yet to be converted, so it may change. `is_built` is true inside a structure.
    """
    cls = type(given)
    if cls in SCALARS and given == read:
        return
    if cls is type(read) and fields.is_model(cls):  # A model was checked when it was written.
        return
    own, other = fields.by_name(given), fields.by_name(read)
    if own is not None and other is not None:
        if not isinstance(read, cls) and (cls in declared or isinstance(given, type(read))):
            cause = f"this {cls.__name__} would reach the handler as a {type(read).__name__}"
            raise Unencodable(cause, path)
        if isinstance(read, cls) and not fields.is_model(cls):
            for name in own.keys() & other.keys():
                _check_unchanged(own[name], other[name], declared, f"{path}.{name}", True)
    elif isinstance(given, Mapping):
        found = read if isinstance(read, Mapping) else other or {}
        if len(found) < len(given) and len(set(map(str, given))) < len(given):
            raise Unencodable("has two keys that are the same in JSON", path)
        for key in given.keys() & found.keys():
            _check_unchanged(given[key], found[key], declared, f"{path}.{key}", is_built)
    elif isinstance(given, list | tuple):
        if are_scalars(map(type, given)) and given == read:
            return
        if isinstance(read, list | tuple) and len(read) == len(given):
            for index, pair in enumerate(zip(given, read, strict=True)):
                _check_unchanged(*pair, declared, f"{path}[{index}]", is_built)
        elif is_built:
            raise Unencodable(_CHANGED, path)
    elif isinstance(given, bytes) and isinstance(read, str):
        if read != base64.b64encode(given).decode():  # Bytes arrive as base64 under `Any`.
            raise Unencodable("these bytes would reach the handler as a str", path)
    elif isinstance(given, datetime) and zones.has_odd_offset(given):
        raise Unencodable("has an offset that is not whole minutes; convert it to UTC", path)
    elif cls in (set, frozenset):
        return  # Nothing says which member became which.
    elif is_built and cls is type(read) and not equality.same_scalar(given, read):
        raise Unencodable(_CHANGED, path)
