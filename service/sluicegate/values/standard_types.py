"""Writes and reads the everyday types that msgspec leaves to its caller."""

import ipaddress
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

_SCALARS = (str, int, float)
_WRITTEN_AS_TEXT = (
    PurePath,
    Fraction,
    ZoneInfo,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


def can_load(cls: type) -> bool:
    return cls is object or issubclass(cls, _SCALARS + _WRITTEN_AS_TEXT)


def json_type(cls: type) -> str | None:
    if issubclass(cls, (str, *_WRITTEN_AS_TEXT)):
        return "string"
    return "integer" if issubclass(cls, int) else "number" if issubclass(cls, float) else None


def load(cls: Any, data: Any) -> Any:
    if isinstance(data, cls):
        return data
    expected = next((each for each in _SCALARS if issubclass(cls, each)), str)
    if type(data) is not expected and (expected, type(data)) != (float, int):
        raise TypeError(f"Expected `{expected.__name__}`, got `{type(data).__name__}`")
    try:
        return cls(data)
    except (ArithmeticError, LookupError, OSError):
        raise ValueError(f"{data!r:.100} is not a {cls.__name__}") from None


def dump(value: Any) -> Any:
    if value is None or type(value) is bool:  # msgspec asks about these only as a dict's keys.
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if type(value).__module__ == "numpy":
        if value.shape:
            raise TypeError("a NumPy array has no JSON form; use its tolist()")
        if value.dtype.kind == "f":  # The item of a long double is another long double.
            return float(value)
        if value.dtype.kind in "mM":  # In nanoseconds, the item would be a bare integer.
            return value.astype(f"{value.dtype.kind}8[us]").item()
        return value.item()
    raise TypeError(f"{type(value).__name__} has no JSON form")
