"""Every way to change a store. A commit is a list of these, applied in one transaction.

Each command is carried out by the rule of its name, which is one file in each store's `rules/`.
Times are microseconds by the store's clock. Payloads are JSON text, which never holds a NUL.
"""

from collections.abc import Sequence
from enum import IntFlag
from typing import Any, Generic, Literal, TypeVar, get_args

from msgspec import UNSET, Struct, UnsetType

from sluicegate.models.filters import Filter
from sluicegate.models.records import RecordAction, RecordKey, RecordType, Restart
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import AttemptOutcome, Cleanup, TaskDraft, TaskId, TaskState
from sluicegate.store.statistics import Total

R = TypeVar("R")

SCHEDULES = 100_000
UNWOUND_AT_ONCE = 250

ClaimId = tuple[int, int]
"""A task's sequence number, and how many times it has been claimed. Neither is ever reused."""


class Blocker(IntFlag):
    """Why a task is not ready. A rule clears only its own bit, so a release can add more."""

    TIME = 1
    KEY = 2
    STAGED = 4  # Written without the store's lock, and in no lane yet.
    SUSPECT = 8  # Several nodes have died while running it, so it runs beside fewer tasks.
    TREE = 16  # Waiting for a child, a signal or an undo.
    REVIEW = 32  # The task will end. Check whether its children and undos have finished.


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
    version: str = ""


class Expected(Struct, frozen=True):
    """What the store's clock should show. Past `latest` it has jumped, and `now` counts instead."""

    now: int
    latest: int
    # An answer has shown the jump. Until then the commit may only be late, so no expiry is moved.
    has_jumped: bool = False


class RollUp(Command[bool]):
    """Adds new endings to the rollups, and samples the backlog. Answers whether more are left.

    It takes about `limit` roots and as many children, and never splits those that ended together.
    """

    limit: int


class Tally(Command[None]):
    """Adds to the totals, unless this node has already sent this number or a higher one.

    The store remembers a node's last number for `TALLIES_KEPT`. No two additions share a series.
    """

    number: int
    additions: list[Total]


class Crash(Struct, frozen=True, array_like=True):
    """An attempt that was taken from a dead node."""

    id: TaskId
    kind: str
    attempt: int
    is_final: int  # The task has failed, or will once its tree has unwound.


class Renewed(Struct, frozen=True):
    crashes: list[Crash]  # The oldest task's is first.
    should_prune: int  # Something is past its retention.
    schedules_due_at: int | None = None  # Some node should look at the schedules by then.
    declares: int = 0  # Whether this node's declarations of schedules still stand.
    is_recovering: int = 0  # Recovery from a dead node or a clock jump needs more commits.


class Renew(Command[Renewed]):
    """Extends this node's lease, joining if it has none, and recovers the tasks of dead nodes.

    It also makes due the held tasks that this node has not tried, since its code may fit them.
    Once all nodes of a kind have one version, it also wakes some tasks that another version parked
    for a signal, since this code may wait for a different signal or for none.
    """

    name: str
    concurrency: int
    timeout: int
    kinds: list[NodeKind]
    group_limit: int | None = None
    hang_timeout: int = 0  # A node that is silent but alive keeps its tasks for this long.
    declared: list[str] = []  # The kinds of all its handlers. The next two fields apply to them.
    retention: int = 0
    has_done_hook: bool = False
    limit: int = UNWOUND_AT_ONCE  # About how many tasks to take from each dead node.


class Confirm(Command[None]):
    """Says that tasks which were claimed ahead have started, so that their attempts count."""

    claims: list[ClaimId]


class Report(Command[None]):
    """Stores the progress of running tasks, each given as a claim's id and its JSON."""

    reports: list[tuple[int, int, str]]


class Succeed(Command[None]):
    """Ends tasks, each given as a claim's id and its result.

    A result beats a stored cancel, unless that cancel found a child to stop.
    """

    results: list[tuple[int, int, str]]


class UnsuccessfulRun(Struct, frozen=True, gc=False):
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
    stops_children: bool = False  # Any `state` but Queued stops them too.
    failed_records: Sequence[RecordKey] = ()  # A retry does these again.
    logs: str | None = None


class Settle(Command[None]):
    """Records attempts that gave no result, and queues their tasks again or ends them.

    All the runs count before any ending cancels a child or a sibling.
    """

    unsuccessful_runs: list[UnsuccessfulRun]


class Requeue(Command[set[TaskId]]):
    """Queues Failed and Cancelled roots and Failed undos again. Answers those that it did."""

    ids: list[TaskId]


class NewRepair(Struct, frozen=True):
    id: TaskId
    from_step: str | None = None  # Names the newest record of that name.
    draft: TaskDraft | None = None  # A new input, which a child or another kind of task refuses.


RepairVerdict = Literal[
    "queued", "refused", "being_tried", "no_such_step", "undone", "has_children"
]


class Repair(Command[list[RepairVerdict]]):
    """A `Requeue` that also takes held tasks, forgets records and replaces inputs.

    It forgets nothing once the task's own undos have run, nor a record with unfinished children.
    A task is "being_tried" during its first run after a hold, which may well end in another.
    """

    repairs: list[NewRepair]


class Admitted(Struct, frozen=True):
    """What became of each submitted task. One that no field names was refused by a full queue."""

    stored: dict[TaskId, int]  # The new tasks, each with its `Blocker` bits.
    waits: dict[str, str]  # By kind: what a ready task waits for, unless that is a node.
    known: set[TaskId]
    contended: set[TaskId] = set()  # A caller's open transaction holds these ids.
    too_many_wait: bool = False  # Whether the limit reached was `waiting_capacity`.
    aliases: dict[TaskId, TaskId] = {}  # Known ids that stand for other tasks.
    full_groups: dict[str, int] = {}  # The groups that refused a task, each with its capacity.
    # For each task with a key or a group: its own entry for `waits`, the task ahead, and its time.
    own_waits: dict[TaskId, tuple[str | None, TaskId | None, int]] = {}
    # For each debounced task that may have more to supersede: where a `Supersede` has to go on.
    backlogs: dict[TaskId, int] = {}


class Admit(Command[Admitted]):
    """Stores tasks with distinct ids, in order, while every capacity has room.

    A root takes a slot of `capacity` while it is Queued or waits for children, and one of
    `waiting_capacity` while it waits for a signal or a time. A slot of `capacity` is also one of
    its group's.

    `may_stage` promises at most `TASKS_PER_SEAT` tasks, with no key or group. If such a command is
    the whole commit, PostgreSQL may stage them without the lock: see `rules/_submits.sql`.
    Otherwise the rule first adds the tasks that are already staged to their lanes.
    """

    tasks: list[NewTask]
    capacity: int
    waiting_capacity: int = 1_000_000
    group_capacity: int | None = None
    may_stage: bool = False
    halves_groups: bool = False  # Half of each group's capacity is left to others.


class Supersede(Command[list[int | None]]):
    """Ends the older tasks that a debounced one replaces, if they were too many for its `Admit`.

    Each item is an entry of `Admitted.backlogs`: the task's id, and the last seq that was seen.
    Answers for each the next such seq, or None once the task has superseded all that it should.
    """

    backlogs: list[tuple[TaskId, int]]
    limit: int = UNWOUND_AT_ONCE


class StoredLimits(Struct, frozen=True, array_like=True):
    is_group: int
    name: str
    is_paused: int = 0
    max_running: int | None = None
    max_starts: int | None = None
    period: int | None = None
    capacity: int | None = None


class LimitsChange(Struct, frozen=True):
    """What is unset stays as it is. `max_starts` and `period` are set together."""

    is_group: bool
    name: str
    is_paused: bool | UnsetType = UNSET
    max_running: int | UnsetType | None = UNSET
    max_starts: int | UnsetType | None = UNSET
    period: int | UnsetType | None = UNSET
    capacity: int | UnsetType | None = UNSET


class Steer(Command[list[StoredLimits]]):
    """Changes what is set for kinds and groups, and answers how each then stands."""

    changes: list[LimitsChange]


class NewSchedule(Struct, frozen=True, gc=False):
    name: str
    version: str  # A digest of the next four fields and the priority.
    draft: TaskDraft
    group: str | None
    timing: str
    catch_up: int
    is_declared: bool  # From this node's code, so it ticks only while a node declares it.
    priority: int = 0


class Define(Command[list[Literal["stored", "declared", "too_many", "not_a_node"]]]):
    """Stores schedules, each in place of any with its name, whose pause and history it keeps.

    While a live node declares a schedule, every other version of it gets "declared". New times
    apply from now, or from `catch_up` ago if they are declared with one. Only those that are not
    declared are refused when there are `most`.
    """

    schedules: list[NewSchedule]
    most: int = SCHEDULES


ScheduleAction = Literal["pause", "resume", "remove"]


class Amendment(Struct, frozen=True):
    name: str
    action: ScheduleAction


class Amend(Command[list[Literal["done", "unknown", "declared"]]]):
    """Pauses, resumes or removes schedules. One that a live node declares cannot be removed."""

    amendments: list[Amendment]


class Withdraw(Command[None]):
    """Ends this node's declarations of schedules, as its removal would."""


class NewTick(Struct, frozen=True, gc=False):
    """A change to a schedule, which counts only if its version and `settled_at` are as seen.

    The schedule takes these times, unless the task is stored: that settles `next_at`, and makes
    `following` the next. A run by hand has no `seen`, and moves no time.
    """

    name: str
    version: str
    task: TaskId | None
    seen: int | None = None
    settled_at: int | None = None
    next_at: int | None = None
    due_at: int | None = None  # A node should look again then.
    following: int | None = None
    skipped: int = 0
    skipped_at: int | None = None
    ran: str | None = None  # The schedule takes this history if the task is stored.


class Ticked(Struct, frozen=True):
    """`outcomes` is by schedule, and leaves out those that had changed since they were read."""

    outcomes: dict[str, Literal["planned", "submitted", "known", "last_run", "capacity"]]
    admitted: Admitted


class Tick(Command[Ticked]):
    """Moves on schedules with distinct names, and admits the tasks of the ticks that count.

    A task is left out while an earlier run of its schedule is unfinished.
    """

    ticks: list[NewTick]
    admit: Admit


class Cancel(Command[None]):
    """Makes tasks Cancelling, but for undos, and ends those that can end.

    No claim takes a task under them from now on, and `Advance` makes those Cancelling too.
    A parent's cancel of its child comes with the parent's claim, and counts only while that stands.
    """

    ids: Sequence[TaskId | tuple[TaskId, int, int]]


class Advanced(Struct, frozen=True):
    unwound: int  # Above zero if a tree has taken a step, and so may have another to take.
    expired: dict[TaskId, str]  # The tasks that it failed as expired, each with its kind.


class Advance(Command[Advanced]):
    """Makes delayed tasks ready once they are due, and fails some of those that have expired.

    It also forgets old starts of rates, and takes the next step for trees that are unwinding: it
    spreads cancels to about `limit` tasks, and reviews up to as many. A task that only a jump of
    the clock would expire keeps the time that it had left.
    """

    limit: int = UNWOUND_AT_ONCE
    expected: Expected | None = None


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
    is_child: int = 0
    has_journal: int = 0
    group: str | None = None
    rank: int = 0


Bookmarks = dict[str, tuple[int, int]]  # For each kind, a level and a turn in the line of groups.


class Claimed(Struct, frozen=True):
    tasks: list[ClaimedTask]
    was_cut_short: bool  # Something other than the slots ended it, so another claim may find more.
    bookmarks: Bookmarks | None = None  # Up to here, the groups' slots are for other nodes.


class Claim(Command[Claimed]):
    """Takes up to `slots` ready tasks, of which up to `process_slots` may need a process.

    It then claims up to `ahead` more, and stops at the first that has had an attempt, may expire,
    needs a process, must not rerun, or is under a limit or a rate. Until such a task is confirmed
    or ends, reads show no attempt. If its node dies meanwhile, nobody knows whether it started: no
    attempt or crash is recorded, but its attempt's number is spent and its cleanup is "unknown".
    """

    slots: int
    process_slots: int = 0
    ahead: int = 0
    bookmarks: Bookmarks | None = None  # `Claimed.bookmarks` from the previous commit.


class NewRecord(Struct, frozen=True, gc=False):
    seq: int
    claim: int
    name: str
    number: int
    type: RecordType
    value: str | None = None  # A step's result or error, or a handler's own result.
    has_failed: bool = False
    seconds_ago: float = 0  # When a step began.
    timeout: int | None = None  # A delay or a receive is over after this long.
    undo: TaskDraft | None = None
    digest: str | None = None
    version: str | None = None
    action: RecordAction = "write"
    tries: int = 1


class Record(Command[list[bool]]):
    """Writes records, and answers for each whether its claim allowed it.

    A record that exists stays as it is, unless it is void. Sent again after its deadline, a delay
    becomes done, and a receive fails. A new record resets the task's count of crashes.
    A backoff ends as a delay does, and gives way to a later try's, or to a record of another type.

    "give_up" ends a receive or a delay, and puts a receive's signal back in the mailbox.
    "set_aside" fails a receive that has a signal, which then stays with it, even if it is given up.
    If that signal is a request, `value` rejects it.
    A Cancelling task may do these two, and write nothing but backoffs and `constants.FACTS`.
    """

    records: list[NewRecord]


class StartingStep(Struct, frozen=True):
    seq: int
    claim: int
    name: str
    line: str  # The names in `uses`, sorted, with spaces between.
    uses: dict[str, int]
    version: str | None = None


Acquired = Literal["started", "waiting", "refused"] | tuple[str, int]


class Acquire(Command[list[Acquired]]):
    """Gives each step a slot and its units in all the quotas that it uses, or in none.

    A step that is "waiting" has an open backoff, whose digest is a quota that it lacked, and asks
    again once that has ended. A lost claim is "refused". A step that needs more than a whole rate
    gets that quota's name and units. Sending a step twice is harmless.
    """

    steps: list[StartingStep]


class EndedStep(Struct, frozen=True):
    seq: int
    claim: int
    name: str
    used: dict[str, int] = {}  # The units that take the place of its estimates.
    holds: dict[str, int] = {}  # No step may start on these quotas for so long.


class Free(Command[None]):
    """Takes back each step's slots, or its offer. Its units count until their period is over."""

    steps: list[EndedStep]


class DeclaredQuota(Struct, frozen=True):
    name: str
    max_running: int | None = None
    max_units: int | None = None
    period: int | None = None


class Offer(Command[int | None]):
    """Ends the waits of the steps whose turn has come, and sets their slots and units aside.

    With `sweeps`, it first takes back the slots of claims that have ended, and offers that were
    not taken in time. Answers when time alone may next end a wait.
    """

    declared: list[DeclaredQuota] = []
    sweeps: bool = False


class NewChildren(Struct, frozen=True):
    """Some of the `total` children under one name. Sending them twice is harmless.

    The record takes this `total`, `digest` and `version`. Dropped children count in the total.
    """

    seq: int
    claim: int
    name: str
    type: Literal["spawn", "map"]
    total: int
    first: int  # How many children earlier commands have sent.
    tasks: list[NewTask]
    fails_fast: bool = False  # The first that does not succeed cancels the rest.
    inherits_priority: bool = True  # For each child whose own is 0.
    again: list[TaskId] = []  # Children of a void record to queue again, oldest first.
    is_void: bool = False  # More of those are to come.
    delay: int = 0  # With `run_at`, when the children in `again` are due.
    run_at: int | None = None
    draft: TaskDraft | None = None  # A new input, with which those of its kind start afresh.
    dropped: list[TaskId] = []  # Children to cancel, whose endings do not fail the record.
    digest: str | None = None
    version: str | None = None


SpawnVerdict = Literal["ok", "refused", "stopped", "too_many", "too_deep"]


class Spawn(Command[list[SpawnVerdict]]):
    """Adds children. A cancel or a lost claim gives "refused", and a failed map "stopped".

    A child with a failed undo at or below it is not queued again, and fails its record once more.
    If that record fails fast, none of its children is queued again.
    """

    groups: list[NewChildren]


class NewChunk(Struct, frozen=True, gc=False):
    seq: int
    claim: int
    number: int
    anchor: str | None  # The durable call before it, unless it is inside a step.
    bytes: int  # The size of the task's output so far, including this chunk.
    value: str
    drops_below: int = 0  # Some of the oldest chunks whose `bytes` are below this are deleted.


class Emit(Command[list[bool]]):
    """Stores output, and answers for each chunk whether its claim allowed it."""

    chunks: list[NewChunk]


class Parking(Struct, frozen=True):
    seq: int
    claim: int
    awaited: list[RecordKey]
    reason: str
    detail: str | None
    until: int | None
    awaits_children: bool
    cleanup: Cleanup = "finished"
    restart: Restart | None = None


class Park(Command[None]):
    """Takes tasks from this node until one of their awaited records is done, or the time comes.

    If one is done already, the task is ready at once, so no wake-up is lost. So is one that awaits
    neither a record nor a time.

    A task that has no child left can `restart`. It takes the new input, and loses its records,
    undos and count of failures. Its children are left to the next prunes. Of the signals that it
    took before its last restart, it forgets those that `KEPT_SIGNALS` later ones have followed.
    """

    parkings: list[Parking]


class NewHold(Struct, frozen=True):
    seq: int
    claim: int
    detail: str


class Hold(Command[list[bool]]):
    """Marks as held the tasks that this commit left waiting for a time, and sets their backoff.

    Answers for each whether the hold is new, and not a further try of a task that was held.
    """

    holds: list[NewHold]


class NewSignal(Struct, frozen=True):
    id: TaskId
    name: str
    signal_id: str
    value: str
    request: str | None = None  # If the sender waits for a reply: a digest of name and value.


SignalVerdict = Literal["stored", "duplicate", "conflict", "full", "ended", "unknown"]


class Signal(Command[list[SignalVerdict]]):
    """Puts signals in their tasks' mailboxes, and hands each to a receive that waits for it."""

    signals: list[NewSignal]


class NewReply(Struct, frozen=True, gc=False):
    seq: int
    claim: int
    name: str  # With `number`, the key of the receive that took the request.
    number: int
    value: str
    is_rejection: bool


class Reply(Command[list[bool]]):
    """Stores the first reply to each request, and answers for each whether its claim allowed it."""

    replies: list[NewReply]


class Leave(Command[None]):
    """Removes this node. Any task that it still has counts as crashed."""


class Prune(Command[int]):
    """Deletes up to `limit` tasks that are past their kind's retention, and as many old aliases.

    A tree with a failed undo is kept. Answers how many in all. While a deleted task has left rows
    of a large journal behind, a prune deletes some of those instead, and counts them.
    """

    limit: int
    expected: Expected | None = None


class Announce(Command[list[tuple[int, list[Any]]]]):
    """Deletes the announcements that the `done` hooks have `seen`, and takes up to `limit` more.

    Answers the number and the task's row of each that this node now has, oldest first.
    """

    seen: list[int]
    limit: int


class Acted(Struct, frozen=True):
    tasks: int
    stopped_at: int | None = None  # The byte budget left out this task, and those after it.


class Bulk(Command[Acted]):
    """Carries out the filter's action on those of the tasks that still match it."""

    filter: Filter
    seqs: list[int]


class Polled(Struct, frozen=True):
    cancelling: list[ClaimId]
    claims: list[ClaimId]
    due_at: int | None  # When time alone next makes a task claimable.
    changed: list[int] = []  # The journals that have changed since the node read them.


class Poll(Command[Polled]):
    """Changes nothing. Answers this node's cancelled claims and, if asked, all of its claims."""

    lists_claims: bool = False
    journals: list[tuple[int, int]] = []  # Pairs of a task's seq and the last change seen.


ORDER: tuple[type[Command[Any]], ...] = (
    RollUp,
    Tally,
    *(Renew, Confirm),
    *(Report, Reply, Free, Acquire, Record, Spawn, Emit),
    *(Succeed, Settle, Park, Hold, Requeue, Repair, Admit, Signal),
    *(Supersede, Cancel, Define, Amend, Withdraw, Tick),
    *(Steer, Advance, Offer, Claim, Announce, Leave, Bulk, Prune, Poll),
)
"""The order within a commit. It lets one commit end a task, pass its key on and claim the next."""

RESULT_TYPES: dict[type[Command[Any]], Any] = {
    command: get_args(vars(command)["__orig_bases__"][0])[0] for command in ORDER
}
