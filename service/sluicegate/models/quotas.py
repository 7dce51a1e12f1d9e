"""Quotas as code declares them, as steps use them and as operators see them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from numbers import Real
from typing import Any, TypeAlias

from sluicegate.models.names import clean_name
from sluicegate.models.numbers import MAX_COUNT

MAX_QUOTAS = 100

Estimate: TypeAlias = float | Callable[..., float]
Uses: TypeAlias = Mapping[str, Estimate] | Iterable[str] | str


@dataclass(frozen=True, slots=True, kw_only=True)
class Quota:
    """How a quota stands. `limit` and `rate` are those in force, from the code or `set_limits`."""

    name: str
    limit: int | None = None
    rate: tuple[int, float] | None = None  # So many units in so many seconds.
    paused: bool = False
    held_until: datetime | None = None  # The end of a `Retry(quota=)`.
    running: int = 0  # Steps.
    waiting: int = 0  # Steps.
    used: int = 0  # The units that count against the rate now.


@dataclass(frozen=True, slots=True)
class Quotas:
    quotas: list[Quota]


def check_units(what: str, units: object) -> int:
    """A fraction is rounded up, as an estimate is often worked out by a division."""
    if not (isinstance(units, Real) and 0 <= float(units) <= MAX_COUNT):
        raise ValueError(f"{what} must be a number from 0 to {MAX_COUNT:,}, not {units!r:.100}")
    return math.ceil(float(units))


def check_uses(option: str, uses: Any) -> dict[str, Estimate]:
    """A name alone stands for one unit."""
    if isinstance(uses, str | list | tuple | set | frozenset):
        uses = dict.fromkeys([uses] if isinstance(uses, str) else uses, 1)
    if not isinstance(uses, Mapping):
        raise ValueError(f'{option} is the units by quota, as in {{"model": 1}}, not {uses!r:.100}')
    return {
        clean_name(option, name): each
        if callable(each)
        else check_units(f"{option}[{name!r}]", each)
        for name, each in uses.items()
    }
