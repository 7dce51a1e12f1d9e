"""Every way to change a store. A commit is a list of these, applied in one transaction.

Each command is carried out by the rule of its name, which is one file in each store's `rules/`.
Times are microseconds by the store's clock. Payloads are JSON text, which never holds a NUL.
"""

from enum import IntFlag
from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct

from sluicegate.tasks import AttemptOutcome, Cleanup, TaskDraft, TaskId, TaskState, WaitingFor

R = TypeVar("R")

ClaimId = tuple[int, int]
"""A task's sequence number, and how many times it has been claimed. Neither is ever reused."""


class Blocker(IntFlag):
    """Why a Queued task is not ready. A rule clears only its own bit, so a release can add more."""

    TIME = 1
    KEY = 2
    STAGED = 4  # It was written in a caller's transaction, and no node has counted it yet.
    SUSPECT = 8  # Its node has died more than once, so it runs in ever smaller company.


class Command(Struct, Generic[R], tag_field="rule", tag=str.lower):
    """`R` is what the command answers."""


class NodeKind(Struct, frozen=True):
    """A kind that a node runs, with the options that the store has to know."""

    kind: str
    process: bool = False
    rerun: bool = True
    max_running: int | None = None
    max_starts: int | None = None
    period: int | None = None


class Renewed(Struct, frozen=True):
    recovered: int  # This many tasks were taken from dead nodes.
    oldest_ended_at: int | None


class Renew(Command[Renewed]):
    """Extends this node's lease, joining if it has none, and recovers the tasks of dead nodes."""

    name: str
    concurrency: int
    timeout: int
    kinds: list[NodeKind]


class Report(Command[None]):
    """Stores the progress of running tasks, each given as a claim's id and its JSON."""

    reports: list[tuple[int, int, str]]


class Succeed(Command[None]):
    """Ends tasks, each given as a claim's id and its result. A result beats a stored cancel."""

    results: list[tuple[int, int, str]]


class Setback(Struct, frozen=True, gc=False):
    """How a claim ended without a result. A stored cancel beats the `state` asked for."""

    seq: int
    claim: int
    state: TaskState = TaskState.QUEUED
    outcome: AttemptOutcome | None = None  # With none, the handler never started.
    cleanup: Cleanup | None = None
    error: str | None = None
    traceback: str | None = None
    delay: int = 0
    uses_retry: bool = False


class Settle(Command[None]):
    """Records attempts that gave no result, and queues their tasks again or ends them."""

    setbacks: list[Setback]


class Requeue(Command[set[TaskId]]):
    """Queues Failed and Cancelled tasks again, with fresh retries. Answers those that it did."""

    ids: list[TaskId]


class NewTask(Struct, frozen=True, omit_defaults=True, gc=False):
    id: TaskId
    draft: TaskDraft
    note: str | None = None
    priority: int = 0
    key: str | None = None
    delay: int = 0
    run_at: int | None = None
    meta: str | None = None


class Admitted(Struct, frozen=True):
    """A task that is named nowhere here met a full queue."""

    stored: dict[TaskId, int]  # Each has its blockers.
    waits: dict[str, WaitingFor]  # By kind: what a ready task waits for, if a node runs the kind.
    known: set[TaskId]
    contended: set[TaskId] = set()  # A caller's open transaction holds these ids.


class Admit(Command[Admitted]):
    """Stores tasks with distinct ids, in order, while fewer than `capacity` are Queued."""

    tasks: list[NewTask]
    capacity: int


class Cancel(Command[None]):
    """Ends Queued tasks, and makes Running ones Cancelling."""

    ids: list[TaskId]


class Release(Command[None]):
    """Lets time pass: unblocks tasks that are due, and forgets starts that no rate counts."""


class ClaimedTask(Struct, frozen=True, array_like=True, gc=False):
    """The right to run a task once, and what a handler needs to do so."""

    seq: int
    claim: int
    id: TaskId
    kind: str
    input: str
    is_named: int
    meta: str | None
    attempt: int
    failures: int


class Claimed(Struct, frozen=True):
    tasks: list[ClaimedTask]
    was_cut_short: bool  # Something other than the slots ended it, so another claim may find more.


class Claim(Command[Claimed]):
    """Takes up to `slots` ready tasks, of which up to `process_slots` may need a process."""

    slots: int
    process_slots: int = 0


class Leave(Command[None]):
    """Removes this node. Any task that it still has counts as crashed."""


class Prune(Command[int]):
    """Deletes up to `limit` tasks that ended `retention` ago or more. Answers how many."""

    retention: int
    limit: int


class Polled(Struct, frozen=True):
    cancelling: list[ClaimId]
    claims: list[ClaimId]
    due_at: int | None  # When time alone next makes a task claimable.


class Poll(Command[Polled]):
    """Changes nothing. Answers this node's cancelled claims and, if asked, all of its claims."""

    lists_claims: bool = False


ORDER: tuple[type[Command[Any]], ...] = (
    *(Renew, Report, Succeed, Settle, Requeue, Admit, Cancel),
    *(Release, Claim, Leave, Prune, Poll),
)
"""The order within a commit. It lets one commit end a task, pass its key on and claim the next."""

RESULT_TYPES: dict[type[Command[Any]], Any] = {
    command: get_args(vars(command)["__orig_bases__"][0])[0] for command in ORDER
}
