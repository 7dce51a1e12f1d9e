"""What a store does. Every write is one `Batch` in one transaction.

Times are microseconds by the store's clock. Payloads are JSON text, which never holds a NUL.
"""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from sluicegate.tasks import (
    Attempt,
    AttemptOutcome,
    Cleanup,
    Task,
    TaskDraft,
    TaskId,
    TaskPage,
    TaskState,
    WaitingFor,
)

PRUNE_BATCH = 500


class Hold(IntEnum):
    """What keeps a Queued task out of the claim index. The SQL uses these numbers."""

    NONE = 0
    TIME = 1
    KEY = 2
    STAGED = 3  # written in a caller's transaction, and not yet counted


class NewTask(Struct, frozen=True, omit_defaults=True, gc=False):
    id: TaskId
    draft: TaskDraft
    note: str | None = None
    priority: int = 0
    key: str | None = None
    delay: int = 0
    run_at: int | None = None


class Offer(Struct, frozen=True):
    """A kind that a node can run, and on what terms."""

    kind: str
    process: bool = False
    rerun: bool = True
    max_running: int | None = None
    max_starts: int | None = None
    period: int | None = None


class Heartbeat(Struct, frozen=True):
    name: str
    concurrency: int
    timeout: int
    offers: list[Offer]


class Claim(Struct, frozen=True, gc=False):
    """The right to run a task once. No two claims ever share `seq` and `token`."""

    seq: int
    token: int
    id: TaskId
    kind: str
    input: str
    attempt: int
    failures: int


class Report(Struct, frozen=True, gc=False):
    seq: int
    token: int
    progress: str


class Outcome(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a claim ended. A stored cancel beats every `state` but Succeeded."""

    seq: int
    token: int
    state: TaskState
    ending: AttemptOutcome | None = None  # None: the handler never started
    cleanup: Cleanup | None = None
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    delay: int = 0


class Batch(Struct, kw_only=True, omit_defaults=True):
    """Everything that one node has to write, applied in the order of these fields."""

    heartbeat: Heartbeat | None = None  # renews this node, and recovers the tasks of dead ones
    reports: list[Report] = []
    outcomes: list[Outcome] = []
    retries: list[TaskId] = []
    submissions: list[NewTask] = []  # with distinct ids
    capacity: int = 0
    cancels: list[TaskId] = []
    slots: int = 0  # how many tasks to claim,
    process_slots: int = 0  # and how many of them may need a process
    retention: int | None = None  # prunes up to PRUNE_BATCH tasks that ended this long ago
    leaving: bool = False


class Receipt(Struct, kw_only=True):
    """What a committed batch did. A submission that is named nowhere met a full queue."""

    now: int
    sent: dict[TaskId, NewTask] = {}  # noted by the sender: whose submission stood for each id
    admitted: dict[TaskId, Hold] = {}
    known: set[TaskId] = set()
    contended: set[TaskId] = set()  # a caller's open transaction holds these ids
    waits: dict[str, WaitingFor] = {}  # what the admitted tasks of each kind wait for
    retried: set[TaskId] = set()
    claims: list[Claim] = []
    cancelling: list[tuple[int, int]] = []  # this node's claims that are to be cancelled
    held: list[tuple[int, int]] = []  # with a heartbeat: all of this node's claims
    recovered: int = 0
    pruned: int = 0
    due_at: int | None = None  # when time alone next makes a task claimable


class NodeStatus(Struct, frozen=True):
    id: str
    name: str
    concurrency: int
    running: int
    kinds: list[str]
    started_at: int
    seen_at: int


class Census(Struct, frozen=True):
    now: int
    counts: list[tuple[str, TaskState, int]]
    oldest_ready: dict[str, int]  # by kind: when the longest-waiting claimable task fell due
    nodes: list[NodeStatus]


class Store(Protocol):
    """One node's connection to the tasks. Once open, it fails only with `Unavailable`."""

    description: str  # safe to print
    presence: Path | None  # a file whose shared lock says that the node is alive, if it has one

    async def open(self) -> None:
        """Connect and migrate, or raise `StoreError`."""

    async def close(self) -> None: ...

    async def commit(self, batch: Batch) -> Receipt:
        """Apply all of the batch durably, or none. `OutcomeUnknown` means that it may be either."""

    async def get(self, ids: Sequence[TaskId], *, payloads: bool = True) -> dict[TaskId, Task]: ...

    async def page(
        self, state: TaskState | None, kind: str | None, before: int, limit: int, *, payloads: bool
    ) -> TaskPage:
        """The newest tasks whose sequence number is below `before`."""

    async def attempts(self, task_id: TaskId) -> list[Attempt] | None: ...

    async def key_is_held(self, key: str) -> bool:
        """Whether an unfinished task has this key."""

    async def census(self) -> Census: ...
