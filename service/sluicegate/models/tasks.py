"""What a task is: plain values, with no I/O.

Those that callers get back are dataclasses, so that a FastAPI route can return them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar
from uuid import UUID

from msgspec import Struct

if TYPE_CHECKING:
    import typing_extensions

    # With the default, a bare `Submission` is a whole type. Python 3.11 cannot say that.
    R = typing_extensions.TypeVar("R", default=Any, covariant=True)
else:
    R = TypeVar("R", covariant=True)

TaskId: TypeAlias = str
GroupName: TypeAlias = str | int | UUID  # A group is stored and shown as text.
Duration: TypeAlias = float | timedelta
Cleanup: TypeAlias = Literal["not_started", "finished", "killed", "unknown"]
AttemptOutcome: TypeAlias = Literal[
    "succeeded", "failed", "timeout", "cancelled", "shutdown", "lost", "crashed"
]


class TaskState(StrEnum):
    """Where a task is in its life. The last three are final."""

    QUEUED = "Queued"
    RUNNING = "Running"
    CANCELLING = "Cancelling"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    CANCELLED = "Cancelled"


class TaskDraft(Struct, frozen=True, omit_defaults=True, gc=False):
    """The work asked for. Two submissions of one id agree when their drafts are equal."""

    kind: str
    input: str  # A line of JSON, then a line of notes: see values/notes.py.
    is_named: bool = False  # The input is an object by parameter name, and not one bare value.

    @property
    def json(self) -> str:
        """The input as answers show it."""
        return self.input.partition("\n")[0]


@dataclass(frozen=True, slots=True)
class TaskError:
    """Why an attempt failed. `qualified_name` is the module and class of an exception, if known."""

    type: str
    message: str
    qualified_name: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Progress:
    """The handler's latest report."""

    fraction: float
    message: str | None = None


@dataclass(frozen=True, slots=True)
class Waiting:
    """Why a task is not running. More reasons may come, so expect ones that you do not know.

    `reason` is `time`, `key`, `paused`, `group`, `node`, `limit`, `rate`, `worker`, `children`,
    `signal`, `quota`, `undo` or `code`. `detail` is the name of the signal, the delay, the quota or
    the children, the id that holds the key, or why the code does not fit the task.
    """

    reason: str
    detail: str | None = None


@dataclass(slots=True, kw_only=True)  # not frozen, which costs a submit 4% of its time
class Task:
    """A snapshot of a task. `input` and `result` are JSON values."""

    id: TaskId
    kind: str
    state: TaskState
    done: bool = False
    input: Any = None
    note: str | None = None
    result: Any = None
    error: TaskError | None = None
    progress: Progress | None = None
    attempt: int = 0
    cleanup: Cleanup | None = None
    priority: int = 0
    key: str | None = None
    accepted_at: datetime
    run_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    meta: dict[str, str] = field(default_factory=dict)
    waiting: Waiting | None = None
    parent: TaskId | None = None
    is_undo: bool = False
    undo: str | None = None  # Once undos have run in its tree, it is "finished" or "failed".
    group: str | None = None
    restarts: int = 0  # How often its handler has called `ctx.restart`. `input` is the latest.


class Call(Generic[R]):
    """A handler and its arguments, as `call` makes them. `R` is the type of its result."""

    __slots__ = ("args", "handler", "kwargs")

    def __init__(
        self, handler: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.handler, self.args, self.kwargs = handler, args, kwargs

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        handler = getattr(self.handler, "__name__", repr(self.handler))
        return f"call({', '.join([handler, *map(repr, self.args), *named])})"


Work: TypeAlias = str | Callable[..., Any] | Call[Any]


@dataclass(frozen=True, slots=True)
class Submission(Generic[R]):
    """The answer to a submit. `accepted` is false when the task was already there."""

    accepted: bool
    task: Task


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One record that a handler logged. `message` ends with any traceback."""

    time: datetime
    level: str
    logger: str
    message: str


@dataclass(frozen=True, slots=True)
class ManualRetry:
    """The retry by hand that led to an attempt."""

    time: datetime
    from_step: str | None = None
    has_new_input: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One try at a task. `outcome` is null while it lasts."""

    number: int
    started_at: datetime
    ended_at: datetime | None = None
    outcome: AttemptOutcome | None = None
    cleanup: Cleanup | None = None
    error: TaskError | None = None
    traceback: str | None = None
    logs: list[LogEntry] = field(default_factory=list, hash=False)  # A success has none.
    retry: ManualRetry | None = None
    node: str | None = None  # The name of the node that ran it last.


@dataclass(frozen=True, slots=True)
class TaskPage:
    """Tasks, newest first. `next_cursor` asks for the page after; it is null on the last."""

    tasks: list[Task]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One durable call of a task, as it was recorded.

    `type` is `step`, `spawn`, `map`, `undo`, `receive` or `delay`. `state` is `waiting`,
    `succeeded`, `failed` or `cancelled`, or `registered` for an undo that has not
    started. A step is `waiting` for its next try until `deadline`, and then `running`. More of
    either may come.
    """

    name: str
    type: str
    state: str
    started_at: datetime
    ended_at: datetime | None = None
    deadline: datetime | None = None
    result: Any = None  # A step's or a signal's value. Null once an answer holds 4 MB of them.
    error: TaskError | None = None  # While a step has tries left, that of its last.
    tries: int | None = None  # How many of a step's tries have ended.
    child: TaskId | None = None  # A spawn's child, or the first of a map's that failed.
    children: int | None = None
    children_ended: int | None = None
    child_states: dict[TaskState, int] | None = None  # A state that no child is in is left out.


@dataclass(frozen=True, slots=True)
class Chunk:
    """One value of a task's output. Chunks are numbered from 1, across attempts."""

    number: int
    attempt: int
    value: Any


def id_of(given: Submission | TaskId) -> TaskId:
    return given.task.id if isinstance(given, Submission) else given
