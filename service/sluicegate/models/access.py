"""What a caller of the HTTP API may do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

Permission: TypeAlias = Literal["read", "submit", "signal", "cancel", "steer"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """What `Service(authorize=)` returns for a caller that it lets in. `Access()` is everything.

    `can` holds any of `read`, `submit`, `signal`, `cancel` and `steer`, and none implies another.
    `steer` covers retries, bulk calls, limits, schedules, nodes, metrics, tracebacks and logs.

    Raises `ValueError` for any other name.
    """

    can: Collection[str] = PERMISSIONS

    def __post_init__(self) -> None:
        given = self.can
        if isinstance(given, Mapping):  # Iterating `{"steer": False}` would give `steer`.
            raise TypeError(f"can must be a set of names, not a {type(given).__name__}")
        can = frozenset(given.replace(",", " ").split() if isinstance(given, str) else given)
        if unknown := sorted(map(repr, can.difference(PERMISSIONS))):
            raise ValueError(f"can takes {', '.join(PERMISSIONS)}, not {', '.join(unknown)}")
        object.__setattr__(self, "can", can)
