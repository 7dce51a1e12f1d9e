"""Compares values where `==` gives the wrong answer."""

import base64
from collections import deque
from collections.abc import Collection, Mapping
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import msgspec

from sluicegate.values import fields, zones

_FLOAT_DIGITS = 15  # A float keeps this many digits of any number.


class Legacy:
    """A value that was stored in format 1 or 2, which kept less of what they were sent.

    Format 1 stored every field of a model, gave Pydantic its bytes as base64, and stored a Decimal
    that came as a JSON number as a float.
    """

    def __init__(self, json: str) -> None:
        found: list[Decimal] = []
        msgspec.json.Decoder(float_hook=lambda number: found.append(Decimal(number))).decode(json)
        self.rounded = {each for each in found if len(each.as_tuple().digits) > _FLOAT_DIGITS}


def equal(one: Any, other: Any) -> bool:
    """`==`, except that a time in a repeated hour equals the same time with a fixed offset."""
    if one == other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, datetime):
        return same_scalar(one, other)
    if fields.is_model(type(one)):
        state = ("__dict__", "__pydantic_extra__", "__pydantic_private__")
        return all(equal(getattr(one, name), getattr(other, name)) for name in state)
    if isinstance(one, dict) and one.keys() != other.keys():
        return False
    own, others = fields.parts(one), fields.parts(other)
    return 0 < len(own) == len(others) and all(map(equal, own, others))


def same(new: Any, stored: Any, legacy: Legacy | None = None) -> bool:
    """Whether a handler could not tell two values apart, other than by the order of a dict."""
    if type(new) is not type(stored):
        return False
    if fields.is_model(type(new)):
        return _same_model(new, stored, legacy)
    if (own := fields.by_name(new)) is not None:
        return same(own, fields.by_name(stored), legacy)
    if isinstance(new, Mapping):
        return _same_members(new, stored, legacy) and all(
            key in stored and same(new[key], stored[key], legacy) for key in new
        )
    if isinstance(new, set | frozenset):
        return _same_members(new, stored, legacy)
    if isinstance(new, list | tuple | deque):
        pairs = zip(new, stored, strict=False)
        return len(new) == len(stored) and all(same(*pair, legacy) for pair in pairs)
    if isinstance(new, datetime | time):
        is_same_zone = zones.name_of(new) == zones.name_of(stored)
        is_same_fold = new.tzinfo is not None or new.fold == stored.fold
        return same_scalar(new, stored) and is_same_zone and is_same_fold
    if legacy and isinstance(new, Decimal) and new.is_finite() and stored in legacy.rounded:
        return float(new) == float(stored)
    if legacy and isinstance(new, bytes):
        return stored in (new, base64.b64encode(new))
    return same_scalar(new, stored)


def _same_model(new: Any, stored: Any, legacy: Legacy | None) -> bool:
    """A field that is unset in both is not compared, as it may come from a factory."""
    given = stored.model_fields_set
    is_whole = legacy is not None and given >= (fields.by_name(stored) or {}).keys()
    if given != new.model_fields_set and not is_whole:
        return False
    own, other = (vars(each) | (each.__pydantic_extra__ or {}) for each in (new, stored))
    names = given | new.model_fields_set
    return all(same(own.get(name), other.get(name), legacy) for name in names)


def _same_members(new: Collection[Any], stored: Collection[Any], legacy: Legacy | None) -> bool:
    """`==` alone would take 1 for True, and one instant for the same in another zone."""
    twins = {each: each for each in stored}
    return len(new) == len(stored) and all(
        each in twins and same(each, twins[each], legacy) for each in new
    )


def same_scalar(one: Any, other: Any) -> bool:
    """`==`, except that NaN equals NaN, and that a time's offset counts."""
    if isinstance(one, datetime | time):
        return bool(one.isoformat() == other.isoformat())
    return one is other or (one == other) is True or (one != one and other != other) is True
