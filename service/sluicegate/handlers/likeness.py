"""Whether a handler could tell one value from another."""

import base64
from collections.abc import Collection, Mapping
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

from sluicegate.handlers import records
from sluicegate.handlers.payloads import Unencodable

_MINUTE = timedelta(minutes=1)


def check_arrival(
    given: Any, read: Any, declared: Collection[type], path: str = "", is_built: bool = False
) -> None:
    """Refuses a submitted value that reads back as another. `declared` has its type's classes.

    Plain data is yet to be converted, so it may change. What `is_built` has been inside a record.
    """
    own, other = records.fields(given), records.fields(read)
    cls = type(given)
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


def repeats(new: Any, stored: Any) -> bool:
    """Whether two values that one codec has read stand for the same submission.

    Version 0.1 stored every field of a model, rounded a Decimal that came as a number, and gave
    Pydantic its bytes as base64. What it stored is still repeated by what it was sent.
    """
    if type(new) is not type(stored):
        return False
    if (own := records.fields(new)) is not None:
        other = records.fields(stored) or {}
        if records.is_model(type(new)):
            given = stored.model_fields_set
            if given != new.model_fields_set and not given >= other.keys():
                return False
            if not given >= other.keys():  # What is unset in both may come from a factory.
                own, other = ({k: getattr(each, k) for k in given} for each in (new, stored))
            elif any(getattr(new, k) != getattr(stored, k) for k in given - other.keys()):
                return False  # They differ in a field that is excluded from output.
        return repeats(own, other)
    if isinstance(new, dict):
        return new.keys() == stored.keys() and all(repeats(new[key], stored[key]) for key in new)
    if isinstance(new, list | tuple):
        return len(new) == len(stored) and all(map(repeats, new, stored))
    if isinstance(new, Decimal) and new.is_finite():
        return stored in (new, Decimal(repr(float(new))))
    if isinstance(new, bytes):
        return stored in (new, base64.b64encode(new))
    return _equal(new, stored)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, datetime | time):  # `==` ignores the offset, and fails in a repeated hour.
        return bool(one.isoformat() == other.isoformat())
    return one is other or (one == other) is True or (one != one and other != other) is True
