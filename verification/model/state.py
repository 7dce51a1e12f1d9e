"""What the model remembers. Nothing here is an index or a count: those are worked out each time."""

from dataclasses import dataclass, field

from sluicegate.store.commands import NewTask, NodeKind, Renew
from sluicegate.store.constants import BYTE_BUDGET, CRASHES_OF_A_SUSPECT
from sluicegate.tasks import TaskState


@dataclass
class ModelTask:
    seq: int
    new: NewTask
    accepted_at: int
    run_at: int
    is_delayed: bool  # It stays so after its time has come, until a Release.
    is_staged: bool = False
    has_key: bool = False
    state: TaskState = TaskState.QUEUED
    node: str | None = None
    claim: int = 0
    attempt: int = 0
    failures: int = 0
    crashes: int = 0
    started_at: int | None = None
    ended_at: int | None = None
    cleanup: str = "not_started"
    progress: dict = field(default_factory=dict)  # It has the last report, by its attempt.
    error: str | None = None
    result: str | None = None
    setbacks: list = field(default_factory=list)  # Each is (number, start, end, Setback).

    @property
    def kind(self):
        return self.new.draft.kind

    @property
    def size(self):
        payloads = (self.new.draft.input, self.new.note, self.result)
        return sum(len(each.encode()) for each in payloads if each)

    @property
    def lacks_key(self):
        return self.new.key is not None and not self.has_key

    @property
    def is_suspect(self):
        return self.crashes >= CRASHES_OF_A_SUSPECT

    @property
    def can_start(self):
        is_held = self.is_delayed or self.lacks_key or self.is_staged
        return self.state == TaskState.QUEUED and not is_held


@dataclass
class ModelNode:
    renew: Renew
    started_at: int
    seen_at: int
    expires_at: int
    is_known_dead: bool = False  # Only SQLite can know this before the lease runs out.

    def options(self, kind) -> NodeKind | None:
        return next((each for each in self.renew.kinds if each.kind == kind), None)


class State:
    def __init__(self, now):
        self.now = now
        self.tasks = {}
        self.nodes = {}
        self.starts = []  # Each is a kind, and when that start stops counting against its rate.
        self.uncommitted = {}  # These tasks are in a caller's open transaction.
        self.last_seq = 0

    def where(self, **fields):
        """The tasks with these values, oldest first."""
        found = self.tasks.values()
        for name, value in fields.items():
            found = [task for task in found if getattr(task, name) == value]
        return sorted(found, key=lambda task: task.seq)

    def wait_of(self, options, also_started=0):
        """What a ready task waits for, on a node that has these options for its kind."""
        running = sum(task.node is not None for task in self.where(kind=options.kind))
        started = sum(kind == options.kind for kind, _ in self.starts)
        if options.max_running is not None and running + also_started >= options.max_running:
            return "limit"
        if options.max_starts is not None and started + also_started >= options.max_starts:
            return "rate"
        return "worker"

    def kind_waits_for(self, kind):
        """The most hopeful answer of any node."""
        options = [node.options(kind) for node in self.nodes.values()]
        waits = [self.wait_of(each) for each in options if each]
        return next((each for each in ("worker", "rate", "limit") if each in waits), "node")

    def due_at(self):
        times = [0 for _ in self.where(is_staged=True)]
        times += [task.run_at for task in self.where(is_delayed=True, ended_at=None)]
        return min(times + [frees_at for _, frees_at in self.starts], default=None)


def within_budget(tasks, size=lambda task: task.size):
    """The first tasks, up to and including the one that uses the byte budget up."""
    taken = []
    for task in tasks:
        if sum(map(size, taken)) < BYTE_BUDGET:
            taken.append(task)
    return taken
