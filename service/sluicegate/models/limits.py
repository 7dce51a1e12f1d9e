"""What operators set and see of kinds and groups: plain values, with no I/O."""

from dataclasses import dataclass
from typing import Annotated, TypedDict

from sluicegate.models.options import RATE, Option, count, declared
from sluicegate.models.tasks import Duration


class LimitOptions(TypedDict, total=False):
    """What `set_limits` takes. One that is left out stays, and `None` restores the code's."""

    limit: Annotated[int | None, Option(count(1), "How many may run at once.")]
    rate: Annotated[
        tuple[int, Duration] | None, Option(RATE, "So many starts, or units, in so many seconds.")
    ]
    capacity: Annotated[int | None, Option(count(1), "How many tasks a group may queue.")]


LIMIT_OPTIONS = declared(LimitOptions)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What has been set at run time for one kind, group or quota. Where null, the code's holds."""

    kind: str | None = None
    group: str | None = None
    quota: str | None = None
    paused: bool = False
    limit: int | None = None
    rate: tuple[int, float] | None = None  # So many starts in so many seconds.
    capacity: int | None = None


@dataclass(frozen=True, slots=True)
class LimitsPage:
    """Quotas, kinds and then groups, each by name. `next_cursor` is null on the last page."""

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
