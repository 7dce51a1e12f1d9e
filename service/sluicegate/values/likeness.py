"""Whether a handler could tell one value from another."""

import base64
from collections import deque
from collections.abc import Collection, Mapping
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from sluicegate.values import records
from sluicegate.values.payloads import Unencodable

_MINUTE = timedelta(minutes=1)
_SCALARS = frozenset([str, int, float, bool, type(None)])


def check_arrival(
    given: Any, read: Any, declared: Collection[type], path: str = "", is_built: bool = False
) -> None:
    """Refuses a submitted value that reads back as another. `declared` has its type's classes.

    Plain data is yet to be converted, so it may change. What `is_built` has been inside a record.
    """
    cls = type(given)
    if cls in _SCALARS and given == read:
        return
    own, other = records.fields(given), records.fields(read)
    if own is not None and other is not None:
        if not isinstance(read, cls) and (cls in declared or isinstance(given, type(read))):
            cause = f"this {cls.__name__} would reach the handler as a {type(read).__name__}"
            raise Unencodable(cause, path)
        if isinstance(read, cls) and not records.is_model(cls):  # A model is checked when written.
            for name in own.keys() & other.keys():
                check_arrival(own[name], other[name], declared, f"{path}.{name}", True)
    elif isinstance(given, Mapping):
        found = read if isinstance(read, Mapping) else other or {}
        if len(found) < len(given) and len(set(map(str, given))) < len(given):
            raise Unencodable("has two keys that are the same in JSON", path)
        for key in given.keys() & found.keys():
            check_arrival(given[key], found[key], declared, f"{path}.{key}", is_built)
    elif isinstance(given, list | tuple):
        if _SCALARS.issuperset(map(type, given)) and given == read:
            return
        if isinstance(read, list | tuple) and len(read) == len(given):
            for index, pair in enumerate(zip(given, read, strict=True)):
                check_arrival(*pair, declared, f"{path}[{index}]", is_built)
        elif is_built:
            raise _changed(path)
    elif isinstance(given, bytes) and isinstance(read, str):
        if read != base64.b64encode(given).decode():  # This is its form where `Any` is declared.
            raise Unencodable("these bytes would reach the handler as a str", path)
    elif isinstance(given, datetime) and (given.utcoffset() or _MINUTE) % _MINUTE:
        raise Unencodable("has an offset that is not whole minutes; convert it to UTC", path)
    elif is_built and cls is type(read) and cls not in (set, frozenset) and not _equal(given, read):
        raise _changed(path)


def _changed(path: str) -> Unencodable:
    return Unencodable(
        "would not reach the handler as it is, because a validator or __post_init__ changes it"
        " again; submit the plain data instead",
        path,
    )


class Released(NamedTuple):
    """Says that a stored value is of format 1 or 2, which kept less of what they were sent.

    Format 1 stored every field of a model, gave Pydantic its bytes as
    base64, and stored a Decimal that came as a JSON number as a float.
    """

    rounded: Collection[Decimal]  # The stored numbers that have as many digits as a float can.


def same(new: Any, stored: Any, released: Released | None = None) -> bool:
    """Whether two values that one codec has read are the same work. Order does not count."""
    if type(new) is not type(stored):
        return False
    if records.is_model(type(new)):
        return _same_model(new, stored, released)
    if (own := records.fields(new)) is not None:
        return same(own, records.fields(stored), released)
    if isinstance(new, Mapping):
        return _same_members(new, stored, released) and all(
            key in stored and same(new[key], stored[key], released) for key in new
        )
    if isinstance(new, set | frozenset):
        return _same_members(new, stored, released)
    if isinstance(new, list | tuple | deque):
        pairs = zip(new, stored, strict=False)
        return len(new) == len(stored) and all(same(*pair, released) for pair in pairs)
    if isinstance(new, datetime | time):
        zone, other = (getattr(each.tzinfo, "key", None) for each in (new, stored))
        is_same_pass = new.tzinfo is not None or new.fold == stored.fold
        return _equal(new, stored) and zone == other and is_same_pass
    if released and isinstance(new, Decimal) and new.is_finite() and stored in released.rounded:
        return float(new) == float(stored)
    if released and isinstance(new, bytes):
        return stored in (new, base64.b64encode(new))
    return _equal(new, stored)


def _same_model(new: Any, stored: Any, released: Released | None) -> bool:
    """What is unset in both is not compared, as it may come from a factory."""
    given = stored.model_fields_set
    is_whole = released is not None and given >= (records.fields(stored) or {}).keys()
    if given != new.model_fields_set and not is_whole:
        return False
    own, other = (vars(each) | (each.__pydantic_extra__ or {}) for each in (new, stored))
    names = given | new.model_fields_set
    return all(same(own.get(name), other.get(name), released) for name in names)


def _same_members(new: Collection[Any], stored: Collection[Any], released: Released | None) -> bool:
    """`==` alone would take 1 for True, and one instant for the same in another zone."""
    twins = {each: each for each in stored}
    return len(new) == len(stored) and all(
        each in twins and same(each, twins[each], released) for each in new
    )


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, datetime | time):  # `==` ignores the offset, and fails in a repeated hour.
        return bool(one.isoformat() == other.isoformat())
    return one is other or (one == other) is True or (one != one and other != other) is True
