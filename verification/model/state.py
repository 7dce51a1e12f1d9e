"""What the model remembers. Nothing here is an index or a count: those are worked out each time."""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

from msgspec import structs

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskState
from sluicegate.store.commands import NewHold, NodeKind, Parking, Renew, StoredLimits
from sluicegate.store.constants import (
    BYTE_BUDGET,
    CRASHES_OF_A_SUSPECT,
    LOOK_AHEAD,
    NO_BOUND,
    ROW_BYTES,
)

_SEQ = attrgetter("seq")


class Disagreement(AssertionError):
    """A store and the model differ."""


@dataclass(eq=False)
class ModelSignal:
    name: str
    value: str
    sent_at: int
    number: int
    request: str | None = None
    reply: str | None = None
    is_rejected: bool = False
    dropped_by: int | None = None  # Which restart dropped the record that took it.


@dataclass
class ModelRecord:
    type: str
    started_at: int
    deadline: int | None = None
    ended_at: int | None = None
    has_failed: bool = False
    is_void: bool = False
    value: str | None = None
    digest: str | None = None
    version: str | None = None
    is_given_up: bool = False
    tries: int = 1
    place: int = 0  # The journal's changes when it was made, and when it was last completed.
    change: int = 0
    signal: ModelSignal | None = None  # A receive has taken it, and may yet give it back.
    total: int | None = None
    fails_fast: bool = False
    children: list = field(default_factory=list)
    first_failure: "ModelTask | None" = None
    undo: "ModelTask | None" = None  # It is the task that a registered undo became.
    requeued: int | None = None  # Children up to this one were queued again since it became void.
    uses: dict | None = None  # This and the next two are for a step that waits for quotas.
    turn: int = 0
    was_woken: bool = False

    @property
    def is_in_line(self):
        return bool(self.type == "backoff" and self.digest and not (self.ended_at or self.is_void))

    @property
    def unfinished(self):
        return [child for child in self.children if child.ended_at is None]

    @property
    def is_stopped(self):
        return self.has_failed and self.fails_fast

    def make_void(self):
        self.is_void, self.requeued = True, None


@dataclass(eq=False, repr=False)
class ModelTask:
    seq: int
    new: NewTask
    accepted_at: int
    run_at: int
    is_delayed: bool  # It stays so after its time has come, until an Advance.
    is_staged: bool = False
    has_key: bool = False
    first_is_named: bool = False
    first_input: str | None = None  # It is kept once the input has been replaced.
    expires_at: int | None = None
    first_sent: int | None = None
    timed_at: int | None = None
    parked_by: str | None = ""
    state: TaskState = TaskState.QUEUED
    node: str | None = None
    claim: int = 0
    attempt: int = 0
    failures: int = 0
    crashes: int = 0
    is_ahead: bool = False  # It was claimed ahead, and is not known to have started.
    started_at: int | None = None
    retried_at: int | None = None
    ended_at: int | None = None
    cleanup: str = "not_started"
    progress: dict = field(default_factory=dict)  # It has the last report, by its attempt.
    error: str | None = None
    result: str | None = None
    unsuccessful_runs: list = field(
        default_factory=list
    )  # Each is (number, start, end, UnsuccessfulRun).
    ran_on: str | None = None
    ended_on: dict = field(default_factory=dict)  # The node of each unsuccessful attempt.

    parent: "ModelTask | None" = None
    record_key: tuple | None = None  # This is its record in its parent. An undo has none.
    is_dropped: bool = False
    has_journal: bool = False
    journal_size: int = 0
    changes: int = 0
    new_input_at: int = 0
    retries: dict = field(default_factory=dict)  # By the attempt that each leads to.
    records: dict = field(default_factory=dict)
    chunks: dict = field(default_factory=dict)  # By number: its attempt and its NewChunk.
    mailbox: list = field(default_factory=list)
    signals: dict = field(default_factory=dict)  # By id, whether or not they have been taken.
    restarts: int = 0
    earlier_chunks: int = 0  # The last chunk's number at the last restart.
    is_detached: bool = False  # Its parent has restarted.
    undos: dict = field(default_factory=dict)  # These have not started. The newest is the highest.
    descendants: int = 0
    parking: Parking | None = None  # It stays until the attempt ends.
    is_asleep: bool = False  # It is parked with no time to wake at.
    verdict: TaskState | None = None
    needs_review: bool = False
    worst_below: str = "not_started"
    has_undone: bool = False
    tree_has_undone: bool = False
    is_failed_undo: bool = False  # It stays so during a retry by hand.
    hold: NewHold | None = None  # The latest.
    held_at: int | None = None

    @property
    def was_just_held(self):
        return self.hold is not None and self.hold.claim == self.claim

    @property
    def shown_attempt(self):
        return 0 if self.started_at is None or (self.node and self.is_ahead) else self.attempt

    @property
    def is_held(self):
        return self.was_just_held and self.is_delayed

    @property
    def ancestors(self):
        return [self.parent, *self.parent.ancestors] if self.parent else []

    @property
    def is_undo(self):
        return self.parent is not None and self.record_key is None

    @property
    def bound_by(self):
        """The group whose turns and limits it shares. Undos and all under them have none."""
        if self.parent and any(each.is_undo for each in (self, *self.ancestors)):
            return None
        return self.new.group

    @property
    def is_waiting(self):
        """It is Running or Cancelling, and no node has it."""
        return self.node is None and bool(self.parking or self.verdict)

    @property
    def bound(self):
        """The setting that it counts against, if any."""
        if self.parent or self.state == TaskState.CANCELLING:
            return None
        if self.is_waiting and not self.verdict and not self.parking.awaits_children:
            return "waiting_capacity"
        return "capacity" if self.is_waiting or self.state == TaskState.QUEUED else None

    @property
    def kind(self):
        return self.new.draft.kind

    @property
    def size(self):
        payloads = (self.new.draft.input, self.first_input, self.new.note, self.result)
        return sum(len(each.encode()) for each in payloads if each)

    def set_input(self, draft):
        if self.first_input is None:
            self.first_input, self.first_is_named = self.new.draft.input, self.new.draft.is_named
        self.new = structs.replace(self.new, draft=draft)

    def note_change(self, value=None):
        self.has_journal = True
        self.changes += 1
        self.journal_size += len((value or "").encode()) + ROW_BYTES

    @property
    def lacks_key(self):
        return self.new.key is not None and not self.has_key

    @property
    def is_suspect(self):
        return self.crashes >= CRASHES_OF_A_SUSPECT

    @property
    def can_start(self):
        is_blocked = self.is_delayed or self.lacks_key or self.is_staged or self.is_asleep
        is_parked = self.is_waiting and not self.verdict
        return (self.state == TaskState.QUEUED or is_parked) and not is_blocked


@dataclass
class ModelCancel:
    """It has yet to reach the children after `reached`."""

    reached: int
    last_child: int
    asked_at: int


@dataclass
class ModelNode:
    renew: Renew
    started_at: int
    seen_at: int
    expires_at: int
    is_known_dead: bool = False  # Only SQLite can know this before the lease runs out.
    tried_holds_to: int = 0

    def options(self, kind) -> NodeKind | None:
        return next((each for each in self.renew.kinds if each.kind == kind), None)


class State:
    def __init__(self, now):
        self.now = now
        self.tasks = {}
        self.nodes = {}
        self.starts = []  # Each is a kind or " GROUP", when it stops counting, and its time.
        self.uncommitted = {}  # These tasks are in a caller's open transaction.
        self.limits = {}  # By whether it is a group, and its name.
        self.aliases = {}  # By id: a task, and when the id was sent.
        self.cancels = {}  # By parent and record's name, which is "" for all children.
        self.turns = {}  # By group and kind, and then by priority. None is any other priority.
        self.kinds = {}  # By kind: its retention, and whether it has a `done` hook.
        self.announcements = []  # Each is a kind, a snapshot, a size and the node that has it.
        self.sees_presence = False  # SQLite knows that a silent node is alive.
        self.last_seq = self.last_signal = self.last_undo = self.last_turn = 0

    def where(self, **fields):
        """The tasks with these values, oldest first."""
        found = self.tasks.values()
        for name, value in fields.items():
            found = [task for task in found if getattr(task, name) == value]
        return sorted(found, key=_SEQ)

    def claimed(self, seq, claim):
        return next((task for task in self.where(seq=seq, claim=claim) if task.node), None)

    def children(self, task):
        """Those that have not ended, undos included."""
        return self.where(parent=task, ended_at=None)

    def awaits_cancel(self, task):
        """Whether a cancel is on its way down to the task."""
        line = takewhile(attrgetter("record_key"), [task, *task.ancestors])
        above = ((each.parent, name) for each in line for name in ("", each.record_key[0]))
        return task.state != TaskState.CANCELLING and any(each in self.cancels for each in above)

    def failed_undos(self, task):
        return [undo for undo in self.where(is_failed_undo=True) if task in undo.ancestors]

    def exists(self, task):
        return self.tasks.get(task.new.id) is task

    def orphans(self):
        """Their parents have restarted or been pruned, so the next prune takes them."""
        detached = [task for task in self.where(is_detached=True) if self.exists(task.parent)]
        return [task for task in self.where() if task.parent and not self.exists(task.parent)] + [
            task for task in detached if not self.failed_undos(task)
        ]

    def expiring(self):
        return [task for task in self.where(ended_at=None, attempt=0) if task.expires_at]

    def limits_of(self, is_group, name):
        return self.limits.get((is_group, name), StoredLimits(is_group, name))

    def in_force(self, options):
        """A node's options for a kind, with what has been set at run time."""
        stored = structs.asdict(self.limits_of(False, options.kind))
        names = ("max_running", "max_starts", "period")
        return structs.replace(options, **{name: stored[name] for name in names if stored[name]})

    def usual_group_limit(self):
        return min((node.renew.group_limit or NO_BOUND for node in self.nodes.values()), default=0)

    def has_limit(self, group):
        limits = self.limits_of(True, group)
        return bool(group) and bool(
            limits.max_running or limits.max_starts or self.usual_group_limit() < NO_BOUND
        )

    def group_room(self, group):
        if group is None:
            return NO_BOUND
        limits = self.limits_of(True, group)
        running = sum(task.node is not None for task in self.where(bound_by=group))
        started = sum(name == f" {group}" for name, *_ in self.starts)
        return (not limits.is_paused) * min(
            (limits.max_running or self.usual_group_limit() or NO_BOUND) - running,
            (limits.max_starts or NO_BOUND) - started,
        )

    def enter_lane(self, task):
        group = task.bound_by
        if group and (group, task.kind) not in self.turns:
            self.last_turn += 1
            self.turns[group, task.kind] = {None: self.last_turn}
        self.turns.setdefault((None, task.kind), {None: 0})

    def forget_lanes(self):
        used = {(task.bound_by, task.kind) for task in self.where(ended_at=None, is_staged=False)}
        self.turns = {
            lane: each for lane, each in self.turns.items() if lane in used or not lane[0]
        }

    def once_ready(self, kind, group=None):
        """What a task waits for when nothing blocks it."""
        if self.limits_of(False, kind).is_paused or self.limits_of(True, group).is_paused:
            return "paused"
        has_lane = any(whose == group for whose, _ in self.turns)
        return "group" if has_lane and self.group_room(group) <= 0 else self.kind_waits_for(kind)

    def ahead_of(self, task):
        holders = [each for each in self.where(has_key=True) if each.new.key == task.new.key]
        return holders[0].new.id if task.lacks_key and not task.is_staged and holders else None

    def wait_of(self, options, also_started=0):
        """What a ready task waits for, on a node that has these options for its kind."""
        options = self.in_force(options)
        running = sum(task.node is not None for task in self.where(kind=options.kind))
        started = sum(kind == options.kind for kind, *_ in self.starts)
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

    def due_at(self, me):
        """A node is woken for its own kinds, and at the end of how far it looks past others."""
        if me not in self.nodes:
            return None
        times = [0 for _ in self.where(is_staged=True) + self.where(needs_review=True)]
        times += [0 for _ in self.cancels]
        times += [task.expires_at for task in self.expiring()]
        delayed = [(task.kind, task.run_at) for task in self.where(is_delayed=True, ended_at=None)]
        for due in (delayed, [start[:2] for start in self.starts]):
            times += [time for kind, time in due if self.nodes[me].options(kind) or kind[0] == " "]
            times += sorted(time for _, time in due)[LOOK_AHEAD:]
        return min(times, default=None)


def within_budget(tasks, size=lambda task: task.size):
    """The first tasks, up to and including the one that uses the byte budget up."""
    taken = []
    for task in tasks:
        if sum(map(size, taken)) < BYTE_BUDGET:
            taken.append(task)
    return taken
