"""Reads JSON as an annotation, with msgspec or with Pydantic.

Pydantic reads an annotation that names one of its types, and msgspec reads any other that it can.
Users mix the two, and each library has its own ideas about bytes, numbers and the other's
constraints. The rules at the end of this module even out those differences.
"""

import base64
import enum
import re
import typing
from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, Literal

import msgspec
from msgspec import Raw, inspect

from sluicegate.values import fields, hints, payloads, pydantic_types, standard_types
from sluicegate.values.hints import Convert, Hint
from sluicegate.values.payloads import Unencodable

_LONGEST_INTEGER = 400  # In digits, which is more than any float has.

_decode, _encode = msgspec.json.decode, msgspec.json.encode
_decode_keeping_fractions = msgspec.json.Decoder(float_hook=Raw).decode
_may_have_fraction = re.compile(rb"\d[.eE][-+\d]").search
_has_many_digits = re.compile(rb"\d{15}").search


class Traits:
    """What an annotation contains, so that a value pays only for the work that it may need."""

    def __init__(self, root: Hint) -> None:
        self.classes = classes = hints.classes(root)
        self.typed_dicts = [{*c.__annotations__} for c in classes if fields.is_typed_dict(c)]
        self.has_fields = bool(self.typed_dicts) or any(map(fields.of, classes))
        # Pydantic has classes such as `AwareDatetime`, whose values are plain datetimes.
        self.has_times = any(
            issubclass(each, datetime | time) or "Datetime" in each.__name__ for each in classes
        )
        self.has_pydantic = root.config is not None or _has_pydantic(root)
        self.convert_numbers = hints.converter(root, _exact_numbers)
        self.convert_bytes = hints.converter(root, _bytes_for_their_reader)
        self.convert_output = hints.converter(root, _output_as_input)
        # Finds JSON that would be read without complaint after it lost digits as a float.
        self.may_be_rounded: Callable[[Raw | bytes], object] | None = None
        if self.convert_numbers and (Decimal in classes or self.has_pydantic):
            self.may_be_rounded = _may_have_fraction if Decimal in classes else _has_many_digits


class Reader:
    """Each method that reads raises `Unencodable`, whose `path` says where in the value."""

    def __init__(self, annotation: Any) -> None:
        """Raises `TypeError` if JSON could never be read as the annotation."""
        self.adapter = pydantic_types.adapter_for(annotation)
        without_alias = fields.annotated(*hints.unwrap(annotation))
        self.annotation = annotation if self.adapter else without_alias
        self._constrain: Convert | None = None
        try:
            self._read = self._choose_library()
        except NameError as error:
            raise TypeError(str(error)) from None

    @cached_property
    def traits(self) -> Traits:
        """Worked out at first use, since a model may name a class that is defined after it."""
        return Traits(self._tree())

    def check_can_be_given(self) -> None:
        """Raises `TypeError` if every value would need a part that has no JSON form."""
        if self.adapter is None:
            _check_readable(inspect.type_info(self.annotation), set())
        else:
            pydantic_types.check_readable(self.adapter)

    def read(self, json: str | bytes | Raw) -> Any:
        """Ignores fields that the type does not have, as both libraries do."""
        try:
            return self._read(json)
        except Exception as error:  # The type's own validation may raise anything.
            raise refusal(error) from None

    def read_data(self, data: Any, json: Raw | bytes | None) -> tuple[str, Any, Any]:
        """The text and the data to store for JSON data, and the value that they read as.

        `json` is the text that `data` was decoded from, if any, which has every digit.
        """
        text, traits = payloads.text_of(data), self.traits
        if not (json and traits.may_be_rounded and traits.may_be_rounded(json)):
            try:
                return text, data, self._read(text)
            except Exception as error:  # The type's own validation may raise anything.
                json = json or text.encode()
                if not (traits.convert_numbers and _may_have_fraction(json)):
                    raise refusal(error) from None
        data = _with_numbers_of(_decode(_converted(json, traits.convert_numbers)), data)
        return (text := payloads.text_of(data)), data, self.read(text)

    def read_with_times(self, data: Any) -> Any:
        """Reads JSON data in which some times are objects already, as JSON has no zones."""
        try:
            if self.adapter:
                return pydantic_types.load_with_times(self.adapter, data)
            data = self._constrain(data) if self._constrain else data
            return _convert(data, self.annotation, partial(_load, has_times=True))
        except Exception as error:  # The type's own validation may raise anything.
            raise refusal(error) from None

    def read_output(self, json: bytes) -> Any:
        """Reads the JSON of a result, which was written for people and not for this reader."""
        traits = self.traits
        if traits.convert_output:
            json = _converted(json, traits.convert_output)
        if traits.convert_numbers and _may_have_fraction(json):
            json = _converted(json, traits.convert_numbers)
        return self.read(json)

    def _tree(self) -> Hint:
        return hints.parse(self.annotation, {} if self.adapter else None)

    def _choose_library(self) -> Convert:
        root = self._tree()
        for cls in filter(pydantic_types.is_version_1, hints.classes(root)):
            raise TypeError(f"{cls.__name__} is a Pydantic 1 model; use Pydantic 2")
        if not self.adapter:
            # A dataclass may hold a union of models or an `EmailStr`, which only Pydantic reads.
            try:
                decode = msgspec.json.Decoder(self.annotation, dec_hook=_load).decode
                if any(map(pydantic_types.is_marker, hints.classes(root))):
                    self.adapter = pydantic_types.any_adapter(self.annotation)
            except (TypeError, RecursionError) as error:  # An alias that names itself recurses.
                if _has_pydantic(root):
                    self.adapter = pydantic_types.any_adapter(self.annotation)
                if not self.adapter:
                    raise TypeError(str(error)) from None
        if self.adapter:
            return self._pydantic_reader()
        constrain = self._constrain = hints.converter(root, _field_defaults, _pydantic_constraints)
        if constrain:
            return lambda json: _convert(constrain(_decode(json)), self.annotation)
        return decode

    def _pydantic_reader(self) -> Convert:
        validate: Convert = self.adapter.validate_json
        if (check := hints.converter(self._tree(), _msgspec_constraints)) is None:
            return validate

        def read(json: str | bytes) -> Any:
            check(_decode(json))
            return validate(json)

        return read


def refusal(error: Exception) -> Unencodable:
    """Any error as an `Unencodable`. Either library's has its path taken out of its message."""
    if isinstance(error, Unencodable):
        return Unencodable(str(error), error.path)
    if isinstance(error, RecursionError):
        return Unencodable(payloads.TOO_DEEP)
    cause, _, path = str(error).partition(" - at `$")
    path, cause = pydantic_types.describe(error) or (path.removesuffix("`"), cause)
    return Unencodable(cause, path)


def _has_pydantic(root: Hint) -> bool:
    return any(any(map(pydantic_types.owns, (h.cls, *h.metadata))) for h in hints.nodes(root))


def _converted(json: Raw | bytes, convert: Convert | None) -> bytes:
    assert convert is not None
    return _encode(convert(_decode_keeping_fractions(json)))


def _with_numbers_of(exact: Any, data: Any) -> Any:
    """`data`, with each float as `exact` has it. The strings of `data` may carry time zones."""
    if isinstance(data, dict):
        return dict(zip(data, map(_with_numbers_of, exact.values(), data.values()), strict=True))
    if isinstance(data, list):
        return [*map(_with_numbers_of, exact, data)]
    return exact if isinstance(data, float) else data


def _load(cls: Any, data: Any, has_times: bool = False) -> Any:
    """msgspec calls this for each type that it does not know."""
    if pydantic_types.owns(cls):
        return pydantic_types.load(cls, data, has_times)
    cls = getattr(cls, "__origin__", cls)
    if not standard_types.can_load(cls):
        raise TypeError(f"{cls.__name__} cannot be read from JSON")
    return standard_types.load(cls, data)


def _convert(data: Any, annotation: Any, load: Callable[[Any, Any], Any] = _load) -> Any:
    return msgspec.convert(data, annotation, str_keys=True, dec_hook=load)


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


def _exact_numbers(hint: Hint) -> Convert | None:
    """Takes `7.0` as an integer, and keeps a Decimal's digits. Each fraction comes as a `Raw`."""
    if float in hint.union or Any in hint.union:
        return None
    if hint.cls is Decimal:
        return _keep_digits
    is_strict = any(getattr(each, "strict", False) for each in hint.metadata)
    if is_strict or (hint.config or {}).get("strict") or Decimal in hint.union:
        return None
    return _as_integer if _is_integer(hint) else None


def _is_integer(hint: Hint) -> bool:
    cls = hint.cls
    if cls is Literal:
        return any(type(each) is int for each in typing.get_args(hint.annotation))
    if isinstance(cls, type) and issubclass(cls, enum.Enum):
        return all(type(each.value) is int for each in cls.__members__.values())
    return isinstance(cls, type) and issubclass(cls, int) and cls is not bool


def _as_integer(data: Any) -> Any:
    if type(data) is Raw and len(data) <= _LONGEST_INTEGER:
        text = bytes(data).decode()
        if float(text).is_integer() and (number := Decimal(text)) == number.to_integral_value():
            return int(number)
    return data


def _keep_digits(data: Any) -> Any:
    if type(data) is not Raw:
        return data
    text = bytes(data).decode()
    return data if repr(float(text)) == text else text


def _bytes_for_their_reader(hint: Hint) -> Convert | None:
    """msgspec writes bytes as base64, which Pydantic and a `str` would take for the text itself."""
    if hint.config is None:
        return partial(_bytes_as, None) if hint.cls is str else None
    if hint.children or hint.cls in (Any, object, type(None)):
        return None
    return partial(_bytes_as, hint.config.get("val_json_bytes", "utf8"))


def _bytes_as(encoding: str | None, value: Any) -> Any:
    if not isinstance(value, bytes | bytearray):
        return value
    if encoding is None:
        raise Unencodable("Expected `str`, got `bytes`")
    if encoding != "utf8":
        return value.hex() if encoding == "hex" else base64.urlsafe_b64encode(value).decode()
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise Unencodable(
            "is not UTF-8, as Pydantic's bytes are in JSON; give the model"
            ' ser_json_bytes="base64" and val_json_bytes="base64"'
        ) from None


def _output_as_input(hint: Hint) -> Convert | None:
    """Undoes a model's serialization aliases, and drops its computed fields."""
    if not (structure := hint.keys and fields.of(hint.cls)):
        return None
    declared, computed = fields.pydantic_fields(hint.cls), structure.computed
    keys = {info.serialization_alias or name: hint.keys[name] for name, info in declared.items()}

    def convert(data: Any) -> Any:
        if isinstance(data, dict) and data.keys() <= keys.keys() | computed:
            return {keys[key]: item for key, item in data.items() if key not in computed}
        return data

    return convert if computed or [*keys] != [*keys.values()] else None


def _field_defaults(hint: Hint) -> Convert | None:
    """For a dataclass's `size: int = Field(gt=0)`, msgspec would take the `Field` as the value."""
    defaults = fields.pydantic_defaults(hint.cls) if hint.config is None else {}

    def convert(data: Any) -> Any:
        for name, info in defaults.items():
            if isinstance(data, dict) and name not in data:
                if info.is_required():
                    raise Unencodable(f"Object missing required field `{name}`")
                data = data | {name: info.get_default(call_default_factory=True)}
        return data

    return convert if defaults else None


def _pydantic_constraints(hint: Hint) -> Convert | None:
    """msgspec ignores Pydantic's constraints in a Struct, a dataclass or an alias."""
    constraints = [*filter(pydantic_types.owns, hint.metadata)]
    if hint.config is not None or not constraints:
        return None
    validate = pydantic_types.validator_for(hint.annotation, constraints)

    def convert(data: Any) -> Any:
        try:
            value = _convert(data, hint.annotation)
        except msgspec.ValidationError:
            return data
        try:
            return validate(value)
        except Exception as error:  # A validator may raise anything.
            raise refusal(error) from None

    return convert


def _msgspec_constraints(hint: Hint) -> Convert | None:
    """Pydantic ignores msgspec's constraints."""
    constraints = [each for each in hint.metadata if isinstance(each, msgspec.Meta)]

    def check(data: Any) -> Any:
        is_of_type = False
        try:
            _convert(data, hint.annotation)
            is_of_type = True
            _convert(data, fields.annotated(hint.annotation, constraints))
        except msgspec.ValidationError as error:
            if is_of_type:
                raise refusal(error) from None
        return data

    # msgspec would take Pydantic's bytes for base64.
    return check if constraints and hint.cls is not bytes else None
