"""The answers of the routes under `/overview`, which the dashboard is built on."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from sluicegate.models.limits import Group, Limits
from sluicegate.models.schedules import ScheduleStatus
from sluicegate.models.tasks import TaskId, TaskState

SPANS = {"hour": (1, 60), "day": (15, 96)}
"""For each span of the history: the minutes in a point, and the number of points."""


class KindOverview(Struct):
    """`declared` is false for a kind that is in the store but has no handler on this node.

    `limit` and `rate` are those in the code of the nodes that run it, or else in this node's. If
    the nodes differ, they are the loosest.
    """

    name: str
    declared: bool
    default: bool
    counts: dict[TaskState, int]
    waiting: int
    queue: str | None
    limit: int | None
    rate: tuple[int, float] | None
    oldest_due_at: datetime | None


class NodeOverview(Struct):
    """A node is late after three missed heartbeats, and silent after its `node_timeout`."""

    id: str
    name: str
    concurrency: int
    running: int
    kinds: list[str]
    started_at: datetime
    seen_at: datetime
    status: Literal["alive", "late", "silent"]


class LostNodeOverview(Struct):
    """A node that died or fell silent in the last hour. `tasks` were taken from it.

    It is listed until it comes back, and the latest 100 are kept. A node that stops cleanly is not.
    """

    id: str
    name: str
    started_at: datetime
    seen_at: datetime
    lost_at: datetime
    tasks: int


class Overview(Struct):
    """`now` is the store's clock. `oldest_due_at` is when the longest-waiting task fell due.

    `waiting` is how many of the Running and Cancelling tasks in `counts` hold no worker.
    """

    now: datetime
    capacity: int
    capacity_used: int
    waiting_capacity: int
    waiting_capacity_used: int
    group_limit: int | None
    group_capacity: int | None
    counts: dict[TaskState, int]
    waiting: int
    oldest_due_at: datetime | None
    kinds: list[KindOverview]
    nodes: list[NodeOverview]
    lost_nodes: list[LostNodeOverview]


class DeclaredKind(Struct):
    name: str
    default: bool


class Viewer(Struct):
    """What the caller may do, and the kinds that it may use. `now` is the store's clock.

    `scoped` says that it has only some tasks, and `group` names its group, if it has one.
    """

    now: datetime
    can: list[str]
    scoped: bool
    group: str | None
    kinds: list[DeclaredKind]


class HistoryPoint(Struct):
    """`backlog` is the most tasks that were seen Queued at once, or null if no node ran.

    The times are seconds, of the last attempts of the tasks that succeeded or failed. The medians
    and 99th percentiles are estimated from a histogram, to within a third or a millisecond. A wait
    counts from when a task was due, and is 0 for a task that made a durable wait. A run includes
    its durable waits.

    Children count as tasks. `accepted` includes ended tasks that were queued again, and an attempt
    that is retried is not an ending.
    """

    start_at: datetime
    accepted: int
    succeeded: int
    failed: int
    cancelled: int
    backlog: int | None
    mean_wait: float | None
    max_wait: float | None
    mean_run: float | None
    max_run: float | None
    median_wait: float | None
    p99_wait: float | None
    median_run: float | None
    p99_run: float | None


class History(Struct):
    """Each point covers `step` seconds. The oldest comes first, and the last is still filling.

    `whole` is one point for all of them.

    The store keeps a row for each kind and minute, for a day, whatever `retention` is. Heartbeats
    add to these rows, so they are about a second behind. A task that is retried, deleted or pruned
    within that second may go uncounted. Tasks that arrive while no node runs count as accepted when
    one starts.
    """

    now: datetime
    kind: str | None
    step: int
    points: list[HistoryPoint]
    whole: HistoryPoint


class FailureSample(Struct):
    id: TaskId
    message: str
    traceback: str | None


class FailureGroup(Struct):
    """`count` includes children, and `roots` does not. The sample is the latest failure."""

    kind: str
    error: str
    count: int
    roots: int
    first_at: datetime
    last_at: datetime
    sample: FailureSample


class Failures(Struct):
    """Failed tasks as of `now`, the largest group first. `more` counts the groups left out."""

    now: datetime
    groups: list[FailureGroup]
    more: int


class Holdups(Struct):
    """The schedules and the paused groups that the status names."""

    schedules: list[ScheduleStatus]
    paused_groups: list[str]


class FoundGroups(Struct):
    """The largest groups that match, and the limits stored for them. `more` says that others do."""

    groups: list[Group]
    limits: list[Limits]
    more: bool


class FormField(Struct):
    """`path` is empty for a bare input, and has `[]` for any item and `*` for any key.

    `default` and each of the `choices` are JSON text.
    """

    path: str
    type: str
    required: bool
    default: str | None
    limits: list[str]
    description: str | None
    choices: list[str]


class Form(Struct):
    """`example_text` is the example as indented JSON, whose large numbers a browser keeps exact.

    `example_fits` is false when a rule such as a pattern refuses it, and it has to be edited.
    """

    kind: str
    description: str
    queue: str
    takes_input: bool
    example: Any
    example_text: str
    example_fits: bool
    fields: list[FormField]


class SignalForm(Struct):
    name: str
    example_text: str
    fields: list[FormField]


class SignalForms(Struct):
    """The signals that a task's handler declares, if this node has that handler."""

    signals: list[SignalForm]
