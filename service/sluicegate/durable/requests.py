"""What a handler's side of a durable call asks of its run's `Replay`. `A` is the answer's type."""

from typing import Any, Generic, TypeVar

from msgspec import Struct

from sluicegate.models.records import RecordKey
from sluicegate.models.tasks import Task, TaskId

A = TypeVar("A")


class Caller(Struct, frozen=True):
    """What the node cannot see of a caller in another thread or process."""

    is_shielded: bool = False  # An interruption leaves its call alone.
    is_alone: bool = False  # The handler's own thread blocks in the call.
    may_leave: bool = False  # It has nothing that it would lose by leaving memory.
    anchor: str = ""  # Its last durable call, which tells it from the handler's other threads.


class Request(Struct, Generic[A], frozen=True):
    pass


class Outcome(Struct, frozen=True):
    """How a step or a submit ended, as it is stored."""

    text: str
    has_failed: bool = False


class BeginStep(Request[Outcome | None], frozen=True):
    """With no recorded outcome, the caller runs the step, and must then send `EndStep`."""

    name: str
    digest: str


class BeginSubmit(Request[tuple[RecordKey, Outcome | None]], frozen=True):
    """Like `BeginStep`, but it also answers the record's key, which names it in `EndStep`."""

    kinds: str
    anchor: str
    digest: str


class EndStep(Request[Outcome | None], frozen=True):
    """Answers the outcome that is stored. If the caller was cancelled, it raises the cancel."""

    name: str
    outcome: Outcome | None
    seconds: float = 0
    was_cancelled: bool = False


class Spawn(Request[TaskId], frozen=True):
    name: str
    handler: Any
    input: Any
    options: dict[str, Any]


class Map(Request[list[Any]], frozen=True):
    name: str
    work: list[tuple[Any, Any]]
    return_errors: bool
    options: dict[str, Any]


class Result(Request[Any], frozen=True):
    name: str


class CancelChild(Request[Task], frozen=True):
    name: str


class AddUndo(Request[None], frozen=True):
    name: str
    handler: Any
    input: Any


class Received(Struct, frozen=True):
    number: int
    text: str | None  # With none, the time ran out.
    was_taken: bool  # Other code took this signal and went on, so it cannot be set aside.


class Receive(Request[Received], frozen=True):
    """With `instead_of`, it first sets that receive's signal aside, and keeps its deadline."""

    name: str
    timeout: float | None
    instead_of: int | None = None


class Delay(Request[None], frozen=True):
    name: str
    seconds: float


class Emit(Request[None], frozen=True):
    text: str
    anchor: str | None  # An emit inside a step has none.


class Hold(Request[None], frozen=True):
    """Takes the task out of memory, and so never answers."""

    detail: str


WAITS = (Map, Result, CancelChild, Receive, Delay)
