"""How many elements a channel buffers, and what it does with one more."""

import enum
import sys
from typing import Final, TypeAlias


class Overflow(enum.Enum):
    """What sending does when the buffer is full."""

    SUSPEND = "suspend"
    DROP_OLDEST = "drop_oldest"
    DROP_LATEST = "drop_latest"


class NamedCapacity(enum.Enum):
    # Not numbers, so that a computed -1 is an error instead of a lossy channel.
    CONFLATED = "conflated"
    UNLIMITED = "unlimited"

    def __repr__(self) -> str:
        return self.name


Capacity: TypeAlias = int | NamedCapacity

RENDEZVOUS: Final = 0
CONFLATED: Final = NamedCapacity.CONFLATED
UNLIMITED: Final = NamedCapacity.UNLIMITED


def resolve(capacity: Capacity, overflow: Overflow) -> tuple[int, Overflow]:
    """The buffer size and policy that the constructor's arguments stand for."""
    if not isinstance(overflow, Overflow):
        raise TypeError(f"overflow must be a member of Overflow, not {overflow!r}")
    if capacity is UNLIMITED:
        return sys.maxsize, Overflow.SUSPEND
    if capacity is CONFLATED:
        if overflow is not Overflow.SUSPEND:
            raise ValueError("CONFLATED already means DROP_OLDEST; leave overflow out")
        return 1, Overflow.DROP_OLDEST
    if isinstance(capacity, bool) or not isinstance(capacity, int):
        raise TypeError(f"capacity must be an int, CONFLATED or UNLIMITED, not {capacity!r}")
    if capacity < 0:
        raise ValueError(f"capacity must be 0 or more, not {capacity}; for no limit use UNLIMITED")
    if overflow is not Overflow.SUSPEND:
        return max(capacity, 1), overflow  # dropping needs a buffer to drop from
    return capacity, overflow
