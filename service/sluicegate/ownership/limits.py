"""Converts limits between the form that callers use and the form that is stored."""

from collections.abc import Callable
from typing import Any, TypeVar

from sluicegate.errors import InvalidRequest
from sluicegate.models.limits import LimitOptions, Limits
from sluicegate.models.names import invalid
from sluicegate.models.numbers import check_count, check_rate
from sluicegate.models.time import to_micros, to_seconds
from sluicegate.store.commands import StoredLimits

T = TypeVar("T")


def fields_to_change(options: LimitOptions, *, is_for_kind: bool) -> dict[str, Any]:
    """The fields of a `LimitsChange`. Raises `InvalidRequest`, naming the option at fault."""
    for unknown in options.keys() - LimitOptions.__annotations__.keys():
        raise TypeError(f"set_limits() got an unexpected keyword argument {unknown!r}")
    fields: dict[str, Any] = {}
    if "limit" in options:
        fields["max_running"] = _checked("limit", options["limit"], _count("limit"))
    if "rate" in options:
        rate = _checked("rate", options["rate"], check_rate)
        fields |= {"max_starts": rate and rate[0], "period": rate and to_micros(rate[1])}
    if "capacity" in options:
        if is_for_kind and options["capacity"] is not None:
            raise invalid("capacity", "is for a group; a kind has none of its own")
        fields["capacity"] = _checked("capacity", options["capacity"], _count("capacity"))
    return fields


def _count(field: str) -> Callable[[object], int]:
    return lambda value: check_count(field, value, 1)


def _checked(field: str, value: object, check: Callable[[object], T]) -> T | None:
    try:
        return None if value is None else check(value)
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None


def as_limits(stored: StoredLimits) -> Limits:
    starts, period = stored.max_starts, stored.period
    return Limits(
        kind=None if stored.is_group else stored.name,
        group=stored.name if stored.is_group else None,
        paused=bool(stored.is_paused),
        limit=stored.max_running,
        rate=(starts, to_seconds(period)) if starts and period else None,
        capacity=stored.capacity,
    )
