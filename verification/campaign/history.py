"""Everything that was said and done in a campaign: plain values, for the checker to judge."""

import math
from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from verification.campaign.ledger import Attempt, Fact


class Waiting(Struct, frozen=True, gc=False):
    reason: str


class Error(Struct, frozen=True, gc=False):
    type: str


class Snapshot(Struct, frozen=True, gc=False):
    """A task as it was reported."""

    id: str
    kind: str
    state: str
    done: bool
    note: str | None  # names the submission that stored it
    attempt: int = 0
    result: int | None = None  # the number of the attempt that returned it
    cleanup: str | None = None
    key: str | None = None
    ended_at: str | None = None
    parent: str | None = None
    waiting: Waiting | None = None
    group: str | None = None
    error: Error | None = None
    is_undo: bool = False
    accepted_at: str | None = None
    run_at: str | None = None
    started_at: str | None = None  # This is when its latest attempt was claimed.


class Answer(Struct, gc=False):
    """What a request said of one task. It was true at some time from `sent` to `received`."""

    verb: str
    id: str
    sent: float
    received: float
    status: int | None  # None: the client hung up, or the node died
    task: Snapshot | None = None
    problem: str | None = None
    note: str | None = None  # Each submission has its own. That of an ask is its message.
    expires: float | None = None
    alias: str | None = None  # The request had this id, and it led to this task.
    blames_a_rejection: bool = False  # The problem says that the store rejected something.
    reply: tuple[str, ...] | None = None

    @property
    def is_refusal(self):
        return (
            self.verb == "submit"
            and self.status in (400, 409, 429, 503)
            and self.problem != "outcome-unknown"
        )


class Setting(Struct, gc=False):
    """A request to change one field, such as "paused" or "limit", of a kind or a group."""

    scope: str
    name: str
    field: str
    value: object
    sent: float
    received: float
    is_stored: bool  # If not, nobody knows.


class ScheduleRun(Struct, frozen=True, gc=False):
    task: str


class ScheduleView(Struct, frozen=True, gc=False):
    name: str
    every: float
    next_at: str | None
    skipped: int
    last_run: ScheduleRun | None


class Fault(Struct):
    name: str
    node: str
    began: float
    ended: float


class History(Struct):
    answers: list[Answer] = []
    attempts: list[Attempt] = []
    faults: list[Fault] = []
    stored: dict[str, Snapshot] = {}  # every task as a new node read it at the end, or as last seen
    written_off: set[tuple[str, int]] = set()  # frozen attempts that the store calls crashed
    mishaps: list[str] = []  # nodes that exited unasked, or logged an error of their own
    facts: list[Fact] = []
    settings: list[Setting] = []
    schedules: list[ScheduleView] = []
    orders: set[str] = set()  # The rows that handlers' transactions left in the database.
    charges: list[str] = []  # The rows that `ctx.transaction` left there.
    retention: float = math.inf
    removed: dict[str, float] = {}  # Each ended task that the audit did not find, and when.
    overdue: list[str] = []  # The audit waited in vain for these to be pruned.
    hooked_since: float = math.inf  # When the first node with a `done` hook began to serve.
    clock_offset: float = 0  # The store's clock is this far ahead of the monotonic one.

    @property
    def signalled(self):
        """The tasks whose signal is known to be stored."""
        return {
            each.id for each in self.answers if each.verb == "signal" and each.status in (200, 202)
        }

    @property
    def unannounced(self):
        """Each final ending that was reported, and that no `done` hook has seen."""
        seen = {
            (fact.id, state, seconds(ended_at))
            for fact in self.facts
            if fact.event == "done"
            for state, ended_at in [fact.detail.split()]
        }
        return [
            task
            for task in {answer.task for answer in self.answers}
            if task and task.done and task.ended_at
            if (ended_at := seconds(task.ended_at)) > self.hooked_since + self.clock_offset
            if (task.id, task.state, ended_at) not in seen
        ]

    def story(self, task_id):
        """All that is known of one task, and the faults of that time, in order."""
        events = [(each.sent, each) for each in self.answers if each.id == task_id]
        events += [(each.first, each) for each in self.attempts if each.id == task_id]
        events += [(each.at, each) for each in self.facts if each.id == task_id]
        times = [at for at, each in events if getattr(each, "verb", None) != "list"] or [0]
        events += [
            (each.began, each)
            for each in self.faults
            if each.ended >= min(times) and each.began <= max(times)
        ]
        return [event for _, event in sorted(events, key=lambda event: event[0])]


def seconds(time):
    """A time of the store, as a number."""
    return datetime.fromisoformat(time).timestamp()


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
