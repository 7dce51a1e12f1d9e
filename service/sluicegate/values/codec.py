"""The one way that values of an annotation are written as JSON and read back.

Pydantic reads an annotation that names one of its types, and msgspec reads any other that it can.
Either way, a value is written for that reader, and is read back before it is accepted. What `write`
and `accept` give, and `read` takes, is a line of JSON and a line of notes: see `notes.py`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, tzinfo
from decimal import Decimal
from functools import cached_property, partial
from typing import Annotated, Any, get_origin

import msgspec
from msgspec import Raw, inspect

from sluicegate.values import (
    layouts,
    likeness,
    payloads,
    places,
    pydantic_types,
    rules,
    standard_types,
    zones,
)
from sluicegate.values.note_keeper import NoteKeeper
from sluicegate.values.payloads import Unencodable
from sluicegate.values.places import Place, Rewrite

_Reader = Callable[[Any], Any]

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
_decode_keeping_fractions = msgspec.json.Decoder(float_hook=Raw).decode
_may_have_fraction = re.compile(rb"\d[.eE][-+\d]").search
_has_many_digits = re.compile(rb"\d{15}").search


class Codec:
    """Each method raises `payloads.Unencodable`, whose `path` says where in the value."""

    def __init__(self, annotation: Any) -> None:
        """Raises `TypeError` if JSON could never be read as the annotation."""
        self.adapter = pydantic_types.adapter_for(annotation)
        self.annotation = annotation if self.adapter else places.without_alias(annotation)
        try:
            self._rewriter(_refuse_version_1)
            self._read = self._pydantic_reader() if self.adapter else self._choose_reader()
        except NameError as error:
            raise TypeError(str(error)) from None

    def check_can_be_given(self) -> None:
        """Raises `TypeError` if every value would need a part that has no JSON form."""
        if self.adapter is None:
            _check_readable(inspect.type_info(self.annotation), set())
        else:
            pydantic_types.check_readable(self.adapter)

    def read(self, stored: str) -> Any:
        """Refuses a field that the type does not know, unless that only holds its default."""
        text, is_format_3, line = stored.partition("\n")
        # Formats 1 and 2 also stored the fields that they had ignored when they took the value.
        if not is_format_3 or not (line or self.has_records):
            return self.read_json(text)
        if not self._takes_any_key and 'zones":' not in line and '"made":' not in line:
            try:  # A value that is written as the text that it was read from has lost nothing.
                if _encode(value := self._read(text)).decode() == text:
                    return value
            except Exception:  # The full reading below says what is wrong.
                pass
        return self.notes.read(text, line)

    def write(self, value: Any) -> str:
        """The text to store for a value, or for the plain data of one."""
        foreign = payloads.foreign_types(value)
        data = payloads.plain(self._for_the_reader(value, foreign), foreign) if foreign else value
        has_zones = tzinfo in foreign
        if self._has_times and zones.may_be_named(payloads.text_of(data).encode()):
            data, has_zones = zones.mark_suffixes(data), True
        stored, read = self._checked(data, None, has_zones)
        if foreign:
            likeness.check_arrival(value, read, self._classes)
        return stored

    def accept(self, json: Raw | bytes) -> str:
        """The text to store for JSON that came from elsewhere."""
        try:
            data = _decode(json)
        except msgspec.DecodeError as error:
            raise _misfit(error) from None
        except RecursionError:
            raise Unencodable(payloads.TOO_DEEP) from None
        if self._has_times and zones.may_be_named(json):
            payloads.text_of(data)  # It checks the depth.
            return self._checked(zones.mark_suffixes(data), json, True)[0]
        return self._checked(data, json)[0]

    def write_result(self, value: Any) -> str:
        """A result is written in full and in its own order, and is not held to the annotation."""
        if self._has_pydantic and (foreign := payloads.foreign_types(value)) & {bytes, bytearray}:
            with suppress(Unencodable):  # Finished work must not fail for missing its annotation.
                value = self._for_the_reader(value, foreign)
        return payloads.encode(value)

    def read_result(self, json: Raw | bytes) -> Any:
        if self._output_as_input:
            json = msgspec.json.encode(self._output_as_input(_decode_keeping_fractions(json)))
        if self._exact_numbers and _may_have_fraction(json):
            json = msgspec.json.encode(self._with_exact_numbers(json))
        return self.read_json(bytes(json))

    def read_json(self, text: str | bytes | Raw) -> Any:
        """Reads JSON that has no notes, and passes over unknown fields."""
        try:
            return self._read(text)
        except Exception as error:  # The type's own validation may raise anything.
            raise _misfit(error) from None

    def _checked(
        self, data: Any, json: Raw | bytes | None, has_zones: bool = False
    ) -> tuple[str, Any]:
        """The text to store for plain data, and what it reads as. `json` has all its digits."""
        text = payloads.text_of(data)
        is_exact = not (self._may_be_rounded and json and self._may_be_rounded(json))
        if is_exact:
            try:
                value = self._read(text)
            except Exception as error:  # The type's own validation may raise anything.
                json, is_exact = json or text.encode(), False
                if not (self._exact_numbers and _may_have_fraction(json)):
                    raise _misfit(error) from None
        if not is_exact:
            assert json is not None
            data = _with_numbers_of(self._with_exact_numbers(json), data)
            value = self.read_json(text := payloads.text_of(data))
        if has_zones or self.has_records:
            return self.notes.write(text, data, value, has_zones)
        return text + "\n", value

    def _read_zoned(self, data: Any) -> Any:
        try:
            if self.adapter:
                return pydantic_types.load_with_zones(self.adapter, data)
            data = self._constrain(data) if self._constrain else data
            hook = partial(_load, has_zones=True)
            return msgspec.convert(data, self.annotation, str_keys=True, dec_hook=hook)
        except Exception as error:  # The type's own validation may raise anything.
            raise _misfit(error) from None

    def _choose_reader(self) -> _Reader:
        """A dataclass may hold a union of models or an `EmailStr`, which only Pydantic reads."""
        try:
            decode = msgspec.json.Decoder(self.annotation, dec_hook=_load).decode
        except (TypeError, RecursionError) as error:  # msgspec reads no alias that names itself.
            if self._has_pydantic and self._hand_to_pydantic():
                return self._pydantic_reader()
            raise TypeError(str(error)) from None
        if any(map(pydantic_types.is_marker, self._classes)) and self._hand_to_pydantic():
            return self._pydantic_reader()
        if constrain := self._constrain:
            return lambda text: _convert(constrain(_decode(text)), self.annotation)
        return decode

    def _hand_to_pydantic(self) -> bool:
        self.adapter = pydantic_types.any_adapter(self.annotation)
        return self.adapter is not None

    def _pydantic_reader(self) -> _Reader:
        validate: _Reader = self.adapter.validate_json
        if (check := self._rewriter(_msgspec_constraints)) is None:
            return validate

        def read(text: str | bytes) -> Any:
            check(_decode(text))
            return validate(text)

        return read

    def _for_the_reader(self, value: Any, foreign: set[type]) -> Any:
        needs_it = foreign & {bytes, bytearray} or any(map(pydantic_types.owns, foreign))
        return self._bytes(value) if needs_it and self._bytes else value

    def _with_exact_numbers(self, json: Raw | bytes) -> Any:
        assert self._exact_numbers is not None
        return _decode(msgspec.json.encode(self._exact_numbers(_decode_keeping_fractions(json))))

    @cached_property
    def notes(self) -> NoteKeeper:
        facts = self.has_records, self._typed_dicts, self._takes_any_key
        return NoteKeeper(self.read_json, self._read_zoned, *facts)

    @cached_property
    def _constrain(self) -> Rewrite | None:
        return self._rewriter(_pydantic_constraints)

    @cached_property
    def _typed_dicts(self) -> list[frozenset[str]]:
        found = [each for each in self._origins if hasattr(each, "__required_keys__")]
        return [frozenset(each.__annotations__) for each in found]

    @cached_property
    def has_records(self) -> bool:
        return bool(self._typed_dicts) or any(map(layouts.of, self._origins))

    @cached_property
    def _has_times(self) -> bool:
        """Pydantic has classes such as `AwareDatetime`, whose values are plain datetimes."""
        return any(
            issubclass(c, datetime | time) or "Datetime" in c.__name__ for c in self._origins
        )

    @cached_property
    def _takes_any_key(self) -> bool:
        return self.adapter is not None or self._has_pydantic

    @cached_property
    def _origins(self) -> set[Any]:
        found = (get_origin(each) or each for each in self._mentioned)
        return {each for each in found if isinstance(each, type)}

    @cached_property
    def _exact_numbers(self) -> Rewrite | None:
        return self._rewriter(rules.exact_numbers)

    @cached_property
    def _may_be_rounded(self) -> Callable[[Raw | bytes], object] | None:
        """Finds JSON that would be read without complaint after losing digits as a float."""
        if self._exact_numbers and Decimal in self._classes:
            return _may_have_fraction
        return _has_many_digits if self._exact_numbers and self._has_pydantic else None

    @cached_property
    def _bytes(self) -> Rewrite | None:
        return self._rewriter(rules.bytes_for_their_reader)

    @cached_property
    def _output_as_input(self) -> Rewrite | None:
        return self._rewriter(rules.output_as_input)

    @cached_property
    def _has_pydantic(self) -> bool:
        return any(map(pydantic_types.owns, self._mentioned))

    @cached_property
    def _classes(self) -> set[type]:
        return {each for each in self._mentioned if isinstance(each, type)}

    @cached_property
    def _mentioned(self) -> list[Any]:
        found: list[Any] = []
        self._rewriter(lambda place, _: found.extend([place.annotation, *place.metadata]))
        return found

    def _rewriter(self, rule: places.Rule) -> Rewrite | None:
        return places.rewriter(self.annotation, rule, is_pydantics=self.adapter is not None)


def _with_numbers_of(exact: Any, marked: Any) -> Any:
    """The marked data, with each of its floats as the exact data has it."""
    if isinstance(marked, dict):
        return dict(
            zip(marked, map(_with_numbers_of, exact.values(), marked.values()), strict=True)
        )
    if isinstance(marked, list):
        return [*map(_with_numbers_of, exact, marked)]
    return exact if isinstance(marked, float) else marked


def _load(cls: Any, data: Any, has_zones: bool = False) -> Any:
    if pydantic_types.owns(cls):
        return pydantic_types.load(cls, data, has_zones)
    cls = getattr(cls, "__origin__", cls)
    if not standard_types.can_load(cls):
        raise TypeError(f"{cls.__name__} cannot be read from JSON")
    return standard_types.load(cls, data)


def _convert(data: Any, annotation: Any) -> Any:
    return msgspec.convert(data, annotation, str_keys=True, dec_hook=_load)


def _pydantic_constraints(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """msgspec passes over Pydantic's constraints in a Struct, a dataclass or an alias."""
    constraints = [*filter(pydantic_types.owns, place.metadata)]
    if place.config is not None:
        return inner
    inner = rules.field_defaults(place, inner)
    if not constraints:
        return inner
    validate = pydantic_types.validator_for(place.annotation, constraints)

    def rewrite(data: Any) -> Any:
        data = inner(data) if inner else data
        try:
            value = _convert(data, place.annotation)
        except msgspec.ValidationError:
            return data
        try:
            return validate(value)
        except Exception as error:  # A validator may raise anything.
            raise _misfit(error) from None

    return rewrite


def _msgspec_constraints(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """Pydantic passes over msgspec's constraints in turn."""
    constraints = [each for each in place.metadata if isinstance(each, msgspec.Meta)]
    if not constraints or place.annotation is bytes:  # msgspec would take them for base64.
        return inner

    def check(data: Any) -> Any:
        fits = False
        try:
            _convert(data, place.annotation)
            fits = True
            _convert(data, Annotated[place.annotation, *constraints])
        except msgspec.ValidationError as error:
            if fits:
                raise _misfit(error) from None
        return inner(data) if inner else data

    return check


def _refuse_version_1(place: Place, inner: Rewrite | None) -> None:
    if pydantic_types.is_version_1(place.annotation):
        raise TypeError(f"{place.annotation.__name__} is a Pydantic 1 model; use Pydantic 2")


def _check_readable(info: inspect.Type, seen: set[int]) -> None:
    if id(info) in seen:
        return
    seen.add(id(info))
    if isinstance(info, inspect.CustomType):
        cls = getattr(info.cls, "__origin__", info.cls)
        if pydantic_types.is_marker(cls):
            raise TypeError(f"{cls.__name__} cannot be used with a Struct; use a Pydantic model")
        if not pydantic_types.owns(cls) and not standard_types.can_load(cls):
            raise TypeError(f"{cls.__name__} has no JSON form")
    needed = [field.type for field in getattr(info, "fields", ()) if field.required]
    needed += getattr(info, "item_types", ())
    for name in ("type", "item_type", "key_type", "value_type"):
        needed += [getattr(info, name)] if hasattr(info, name) else []
    for each in needed:
        _check_readable(each, seen)


def _misfit(error: Exception) -> Unencodable:
    if isinstance(error, Unencodable):
        return Unencodable(str(error), error.path)
    cause, _, path = str(error).partition(" - at `$")
    path, cause = pydantic_types.describe(error) or (path.removesuffix("`"), cause)
    return Unencodable(cause, path)
