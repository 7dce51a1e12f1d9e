"""What operators set and see of kinds and groups: plain values, with no I/O."""

from dataclasses import dataclass
from typing import TypedDict

from sluicegate.models.tasks import Duration


class LimitOptions(TypedDict, total=False):
    """What `set_limits` takes. One that is left out stays as it is, and `None` is the code's."""

    limit: int | None
    rate: tuple[int, Duration] | None
    capacity: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What has been set at run time for one kind or one group. Where null, the code's holds."""

    kind: str | None = None
    group: str | None = None
    paused: bool = False
    limit: int | None = None
    rate: tuple[int, float] | None = None  # It is so many starts in so many seconds.
    capacity: int | None = None


@dataclass(frozen=True, slots=True)
class LimitsPage:
    """Kinds and then groups, each by name. `next_cursor` is null on the last page."""

    limits: list[Limits]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True)
class Group:
    """A group's unfinished tasks, children included. Those that wait have started."""

    name: str
    queued: int
    running: int
    waiting: int


@dataclass(frozen=True, slots=True)
class GroupPage:
    """Groups by name. `next_cursor` asks for the page after; it is null on the last."""

    groups: list[Group]
    next_cursor: str | None = None
