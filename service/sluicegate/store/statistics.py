"""What a store answers about many tasks at once. Times are microseconds by the store's clock."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec import Struct, json, structs

from sluicegate.models.tasks import TaskState


class Period(Struct, frozen=True, array_like=True):
    """Some minutes of rollups, added up. `timed` is how many tasks the times are about."""

    start_at: int
    accepted: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    backlog: int | None = None  # With none, no node ran then.
    timed: int = 0
    total_wait: int = 0
    max_wait: int = 0
    total_run: int = 0
    max_run: int = 0
    waits: dict[int, int] = {}  # Tasks by bucket: see histograms.py. Format 2 counted none.
    runs: dict[int, int] = {}

    @classmethod
    def read(cls, row: Sequence[Any]) -> Self:
        """The row ends with JSON text that has each minute's buckets as JSON text."""
        *numbers, by_minute = row
        buckets: Counter[str] = Counter()
        for text in json.decode(by_minute or "{}").values():
            buckets.update(json.decode(text))
        waits, runs = (
            {int(key[1:]): tasks for key, tasks in buckets.items() if key[0] == letter}
            for letter in "wr"
        )
        return structs.replace(cls(*numbers), waits=waits, runs=runs)


class Rollups(Struct, frozen=True):
    now: int
    periods: list[Period]  # In no order. A period with no rollup is left out.


class Total(Struct, frozen=True, array_like=True, order=True):
    """How often something has happened, and how long that took in all."""

    metric: Literal["attempts", "refusals"]
    kind: str
    label: str  # An attempt's outcome, or a refusal's reason.
    bucket: str  # The upper bound of an attempt's bucket in the histogram, in seconds.
    events: int
    micros: int = 0


class LostNode(Struct, frozen=True, array_like=True):
    id: str
    name: str
    started_at: int
    seen_at: int
    lost_at: int
    tasks: int  # How many tasks were taken from the node.


class StoredFailures(Struct, frozen=True, array_like=True):
    """The Failed tasks of one kind and error type. The last three fields are the latest one's."""

    kind: str
    tasks: int
    roots: int
    first_at: int
    last_at: int
    id: str
    error: str
    traceback: str | None


FailureGroups = tuple[int, int, list[StoredFailures]]
"""The time, the number of groups, and the largest of them, the largest first."""


class NodeStatus(Struct, frozen=True):
    id: str
    name: str
    concurrency: int
    running: int
    kinds: list[str]
    started_at: int
    seen_at: int
    timeout: int


class Summary(Struct, frozen=True):
    now: int
    counts: list[tuple[str, TaskState, int]]
    oldest_ready: dict[str, int]  # By kind: when the longest-waiting ready task fell due.
    nodes: list[NodeStatus]
    waiting: dict[str, int] = {}  # By kind: the Running and Cancelling tasks that no node has.
    capacity_used: int = 0
    waiting_capacity_used: int = 0
    lost_nodes: list[LostNode] = []  # The newest comes first.


class DeclaredLimits(Struct, frozen=True):
    kind: str
    max_running: int | None
    max_starts: int | None
    period: int | None
    group_limit: int | None  # The lowest that any node has, and so the same for every kind.


class ErrorCount(Struct, frozen=True, array_like=True):
    """The Failed tasks of one kind and error type that ended in the last day."""

    kind: str
    type: str
    tasks: int
    lately: int  # Those within `RECENT`.
    first_at: int


class Troubled(Struct, frozen=True, array_like=True):
    """Some tasks of one kind. `sample` is the error type or the cause of the oldest."""

    name: str
    tasks: int
    since: int | None
    sample: str | None = None


class Troubles(Struct, frozen=True):
    """What the status is decided from, besides the summary."""

    failed: list[ErrorCount]
    succeeded: dict[str, tuple[int, int]]  # By kind: in the last day, and within `RECENT`.
    retrying: list[Troubled]
    held: list[Troubled]
    stuck: list[Troubled]  # Cancelled over `LONG_WAIT` ago, and still running or undoing.
    failed_undos: list[Troubled]
    full_groups: list[tuple[str, int, int]]  # Each has its places in use, and its capacity.
    paused_kinds: set[str]
    paused_groups: list[tuple[str, int]]  # Each has its Queued tasks.
    failing_schedules: set[str]
