"""The places where a value needs help on its way to JSON or back. See `places.py`."""

import base64
import enum
import typing
from decimal import Decimal
from typing import Any, Literal

from msgspec import Raw

from sluicegate.values import places
from sluicegate.values.payloads import Unencodable
from sluicegate.values.places import Place, Rewrite

_LONGEST_INTEGER = 400  # It has this many digits, which is more than any float has.


def exact_numbers(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """Takes `7.0` as an integer, and keeps a Decimal's digits. Each fraction comes as a `Raw`."""
    if float in place.alternatives or Any in place.alternatives:
        return inner
    if place.annotation is Decimal:
        return _keep_digits
    is_strict = (place.config or {}).get("strict") or any(
        getattr(each, "strict", False) for each in place.metadata
    )
    if _is_integer(place.annotation) and not is_strict and Decimal not in place.alternatives:
        return _whole
    return inner


def _is_integer(annotation: Any) -> bool:
    if typing.get_origin(annotation) is Literal:
        return any(type(each) is int for each in typing.get_args(annotation))
    if isinstance(annotation, enum.EnumMeta):
        return all(type(each.value) is int for each in annotation.__members__.values())  # type: ignore[var-annotated]
    return isinstance(annotation, type) and issubclass(annotation, int) and annotation is not bool


def _whole(data: Any) -> Any:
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


def bytes_for_their_reader(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """msgspec writes bytes as base64, which Pydantic and a `str` would take for the text itself."""
    if place.config is None:
        return _refuse_bytes if place.annotation is str else inner
    if inner is not None or place.annotation in (Any, object, type(None)):
        return inner
    return _BYTES_AS[place.config.get("val_json_bytes", "utf8")]


def _refuse_bytes(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        raise Unencodable("Expected `str`, got `bytes`")
    return value


def _as_text(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes | bytearray) else value
    except UnicodeDecodeError:
        raise Unencodable(
            "is not UTF-8, as Pydantic's bytes are in JSON; give the model"
            ' ser_json_bytes="base64" and val_json_bytes="base64"'
        ) from None


_BYTES_AS: dict[str, Rewrite] = {
    "utf8": _as_text,
    "hex": lambda value: value.hex() if isinstance(value, bytes | bytearray) else value,
    "base64": lambda value: (
        base64.urlsafe_b64encode(value).decode() if isinstance(value, bytes | bytearray) else value
    ),
}


def field_defaults(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """For a dataclass's `size: int = Field(gt=0)`, msgspec would take the `Field` as the value."""
    fields = places.fields_given_as_defaults(place.annotation)

    def rewrite(data: Any) -> Any:
        for name, field in fields.items():
            if isinstance(data, dict) and name not in data:
                if field.is_required():
                    raise Unencodable(f"Object missing required field `{name}`")
                data = data | {name: field.get_default(call_default_factory=True)}
        return inner(data) if inner else data

    return rewrite if fields else inner


def output_as_input(place: Place, inner: Rewrite | None) -> Rewrite | None:
    """A result's model is written for people, with its output aliases and its computed fields."""
    cls = place.annotation
    keys = {
        written: places.input_keys(name, field)[0]
        for name, field in places.pydantic_fields(cls).items()
        for written in [field.serialization_alias or name]
    }
    computed = {
        field.alias or name for name, field in getattr(cls, "model_computed_fields", {}).items()
    }
    if not computed and all(written == read for written, read in keys.items()):
        return inner

    def rewrite(data: Any) -> Any:
        if isinstance(data, dict) and data.keys() <= keys.keys() | computed:
            data = {keys[key]: item for key, item in data.items() if key not in computed}
        return inner(data) if inner else data

    return rewrite
