"""Turns the rows of both stores' queries into tasks, steps and schedules.

A task's input, note and result stay as the JSON text that was stored, in a `msgspec.Raw`. The HTTP
API sends that on as it is, and the Python API calls `decoded`. Times are microseconds by the
store's clock.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, json

from sluicegate.models.quotas import Quota
from sluicegate.models.records import HIDDEN_TYPES, StoredRecord
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import (
    Attempt,
    LogEntry,
    ManualRetry,
    Progress,
    Step,
    Submission,
    Task,
    TaskDraft,
    TaskError,
    TaskId,
    TaskPage,
    TaskState,
    Waiting,
)
from sluicegate.models.text import shown
from sluicegate.models.time import to_datetime, to_seconds
from sluicegate.store.commands import Admitted, Blocker
from sluicegate.store.constants import SCHEDULE_KEY

Row = Sequence[Any]

_KNOWN_BLOCKERS = sum(Blocker)

_decode = msgspec.json.decode
_decode_error = msgspec.json.Decoder(TaskError).decode
_decode_progress = msgspec.json.Decoder(Progress).decode
_waiting = cache(Waiting)


class StoredTask(Struct, gc=False):
    seq: int
    task: Task
    is_named: bool
    size: int
    chunks: int
    input: str = ""  # As stored, with the notes on types that `task.input` leaves out.
    result: str = ""  # As stored, likewise.
    first_draft: TaskDraft | None = None  # What was submitted, if the input has been replaced.

    @property
    def draft(self) -> TaskDraft:
        return TaskDraft(self.task.kind, self.input, self.is_named)


class StoredChild(Struct, gc=False):
    seq: int
    id: TaskId
    kind: str
    input: str
    is_named: bool
    ending: str | None  # The child's state, once it has ended.
    has_failed_undo: bool

    @property
    def draft(self) -> TaskDraft:
        return TaskDraft(self.kind, self.input, bool(self.is_named))


class RequestState(StrEnum):
    OPEN = "open"
    ANSWERED = "answered"
    REJECTED = "rejected"
    DROPPED = "dropped"  # The task has forgotten the record that took it.
    ENDED = "ended"
    NO_TASK = "no task"


class StoredReply(Struct, gc=False):
    state: RequestState
    text: str | None


def fits(row: Row) -> bool:
    """A row that did not fit into its read's byte budget has no payloads."""
    return bool(row[0])


def id_of(row: Row) -> TaskId:
    return str(row[2])


def reason_to_wait(blockers: int, once_ready: str | None) -> str:
    if blockers:
        if blockers & Blocker.KEY and not blockers & Blocker.STAGED:
            return "key"
        if blockers & Blocker.TIME:
            return "time"
        if blockers & ~_KNOWN_BLOCKERS:  # A later release holds it back, for a reason of its own.
            return "limit"
    return once_ready or "node"


def read_task(row: Row) -> StoredTask:
    _, seq, task_id, kind, state, blockers, once_ready, priority, key, attempt, *rest = row
    cleanup, progress, error, accepted_at, run_at, started_at, ended_at, size, *rest = rest
    is_named, meta, note, input, result, parent, is_undo, reason, detail, undo, chunks = rest[:11]
    group, first_input, first_is_named, restarts = rest[11:15]
    attempt = 0 if started_at is None else attempt  # See `Claim.ahead`.
    queued, done = state == TaskState.QUEUED, ended_at is not None
    waits_for = reason_to_wait(blockers, once_ready) if queued or reason else None
    waiting = _waiting(waits_for) if waits_for else None
    if waits_for == "key":
        waiting = Waiting("key", detail)
    elif reason and blockers & (Blocker.TIME | Blocker.TREE):  # Otherwise it has been woken.
        waiting = Waiting(reason, detail)
    task = Task(
        id=task_id,
        kind=kind,
        state=TaskState(state),
        done=done,
        input=input and Raw(input.partition("\n")[0]),
        note=note and Raw(note),  # type: ignore[arg-type]
        result=result and Raw(shown(result)),
        error=error and _decode_error(error),
        progress=_decode_progress(progress) if progress and not queued else None,
        attempt=attempt,
        cleanup=cleanup if done else None,
        priority=priority,
        key=key and key.lstrip(),  # The service's own keys begin with a space.
        accepted_at=to_datetime(accepted_at),
        run_at=to_datetime(run_at),
        started_at=to_datetime(started_at) if attempt else None,
        ended_at=to_datetime(ended_at) if done else None,
        meta=_decode(meta) if meta else {},
        waiting=waiting,
        parent=parent,
        is_undo=bool(is_undo),
        undo=undo,
        group=group,
        restarts=restarts,
    )
    first = TaskDraft(kind, first_input, bool(first_is_named)) if first_input else None
    return StoredTask(seq, task, bool(is_named), size, chunks or 0, input, result, first)


def admitted_task(new: NewTask, now: int, admitted: Admitted) -> Task:
    """The snapshot of a task at its admission, which needs no read."""
    accepted_at = run_at = to_datetime(now)
    once_ready, ahead, due_at = admitted.own_waits.get(new.id) or (
        admitted.waits.get(new.draft.kind),
        None,
        max(now + new.delay + (new.debounce or 0), new.run_at or 0),
    )
    if due_at != now:
        run_at = to_datetime(due_at)
    reason = reason_to_wait(admitted.stored[new.id], once_ready)
    return Task(
        id=new.id,
        kind=new.draft.kind,
        state=TaskState.QUEUED,
        input=Raw(new.draft.json),
        note=new.note and Raw(new.note),  # type: ignore[arg-type]
        priority=new.priority,
        key=new.key,
        accepted_at=accepted_at,
        run_at=run_at,
        meta=_decode(new.meta) if new.meta else {},
        waiting=Waiting(reason, ahead) if ahead else _waiting(reason),
        group=new.group,
    )


def decoded(task: Task) -> Task:
    """A copy whose payloads are Python values."""
    return _decode_payloads(replace(task))


def _decode_payloads(task: Task) -> Task:
    task.input = _decode(task.input) if isinstance(task.input, Raw) else task.input
    task.note = _decode(task.note) if isinstance(task.note, Raw) else task.note
    task.result = _decode(task.result) if isinstance(task.result, Raw) else task.result
    return task


def read_page(found: Sequence[Row], cursor: int | None) -> TaskPage:
    """`cursor` is where the next page starts, if all of these fit into this one."""
    tasks = sorted(map(read_task, filter(fits, found)), key=lambda stored: -stored.seq)
    cursor = tasks[-1].seq if len(found) > len(tasks) else cursor
    return TaskPage([stored.task for stored in tasks], None if cursor is None else str(cursor))


def read_attempts(found: Sequence[Row]) -> list[Attempt] | None:
    """`found` is an outer join from the task: no row if it is unknown, and nulls if never run."""
    if not found:
        return None
    attempts = [_attempt(row) for row in found if row[0] is not None]
    return sorted(attempts, key=lambda attempt: attempt.number)


def _attempt(row: Row) -> Attempt:
    number, started_at, ended_at, outcome, cleanup, error, traceback, logs, node, *retry = row
    retried_at, from_step, has_new_input = retry
    return Attempt(
        number=number,
        started_at=to_datetime(started_at),
        ended_at=ended_at and to_datetime(ended_at),
        outcome=outcome,
        cleanup=cleanup,
        error=error and _decode_error(error),
        traceback=traceback and _decode(traceback),
        logs=_decode(logs, type=list[LogEntry]) if logs else [],
        retry=retried_at and ManualRetry(to_datetime(retried_at), from_step, bool(has_new_input)),
        node=node,
    )


def read_records(found: Iterable[Row]) -> list[StoredRecord]:
    """`found` is an outer join, whose one row is all nulls if there is no record."""
    return [StoredRecord(*row) for row in found if row[0] is not None]


def read_quotas(found: Iterable[Row], lines: Sequence[Row]) -> list[Quota]:
    by_name = sorted(found, key=lambda row: row[0])
    return [
        Quota(
            name=name,
            limit=limit,
            rate=(units, to_seconds(period)) if period else None,
            paused=bool(is_paused),
            held_until=held_until and to_datetime(held_until),
            running=running,
            waiting=sum(steps for line, steps in lines if name in line.split()),
            used=spent,
        )
        for name, is_paused, limit, units, period, held_until, running, spent in by_name
    ]


def decoded_submission(submission: Submission) -> Submission:
    """Decodes in place, as a copy is slow. Only a repeat in the same batch can share the task."""
    _decode_payloads(submission.task)
    return submission


_UNDO_STATES = {TaskState.SUCCEEDED: "succeeded", TaskState.FAILED: "failed"}
_decode_states = msgspec.json.Decoder(dict[TaskState, int]).decode


def read_steps(found: Sequence[Row]) -> list[Step]:
    """`found` is an outer join from the task, so it may have one row with no record."""
    steps = []
    for *fields, child_states, is_over in found:
        if fields[0] is not None and (record := StoredRecord(*fields)).type not in HIDDEN_TYPES:
            states = child_states and _decode_states(child_states)
            step = step_of(record, states, is_over=is_over)
            steps.append((record.started_at, record.place, step))
    return [step for *_, step in sorted(steps, key=lambda each: each[:2])]


def step_of(
    record: StoredRecord,
    child_states: dict[TaskState, int] | None,
    *,
    is_over: bool,
) -> Step:
    """`is_over` says that the task's handler waits for no more."""
    has_children = record.total is not None
    is_step = record.call_type == "step"
    has_error = is_step and record.has_failed
    value = record.value
    state = _state(record, child_states or {}, is_over)
    ended_at, deadline = record.ended_at, record.deadline
    if record.type == "backoff":  # The wait may have ended, but the step has not.
        ended_at, deadline = None, deadline if state == "waiting" else None
    return Step(
        name=record.name,
        type=record.call_type,
        state=state,
        started_at=to_datetime(record.started_at),
        ended_at=None if ended_at is None else to_datetime(ended_at),
        deadline=None if deadline is None else to_datetime(deadline),
        result=Raw(shown(value)) if value and not has_children and not has_error else None,
        error=TaskError(**msgspec.json.decode(record.value or "")[0]) if has_error else None,
        tries=record.tries if is_step else None,
        child=record.value if record.type == "spawn" else record.first_failure,
        children=record.total,
        children_ended=(record.spawned or 0) - (record.unfinished or 0) if has_children else None,
        child_states=child_states if has_children else None,
    )


def _state(record: StoredRecord, child_states: dict[TaskState, int], is_over: bool) -> str:
    if record.type == "undo":
        states = [_UNDO_STATES.get(state, "waiting") for state in child_states]
        return states[0] if states else "registered"
    if record.type == "receive" and record.has_failed and record.value is not None:
        return "set_aside"
    if record.is_given_up:
        return "cancelled"
    if record.type == "backoff":
        is_left = record.is_void or is_over
        return "cancelled" if is_left else "running" if record.ended_at else "waiting"
    if record.ended_at is None and (record.unfinished or not is_over):
        return "waiting"
    if record.ended_at is not None and not record.has_failed:
        return "succeeded"
    is_own_failure = record.has_failed and record.total is None
    return "failed" if is_own_failure or TaskState.FAILED in child_states else "cancelled"


class StoredSchedule(Struct, frozen=True, gc=False):
    name: str
    version: str
    timing: str
    catch_up: int
    settled_at: int  # Every tick up to this time has been submitted or skipped.
    kind: str
    group: str | None
    is_named: int
    input: str
    begins_at: int  # When the times were defined. An earlier tick is not counted as skipped.
    ran: str  # A `TickHistory`, as JSON.
    priority: int

    @property
    def key(self) -> str:
        return SCHEDULE_KEY + self.name

    def task(self, task_id: TaskId) -> NewTask:
        draft = TaskDraft(self.kind, self.input, bool(self.is_named))
        return NewTask(task_id, draft, priority=self.priority, key=self.key, group=self.group)

    def id_of(self, tick: int) -> TaskId:
        return f"{self.name}@{to_datetime(tick).isoformat().replace('+00:00', 'Z')}"


class ScheduleRow(Struct, frozen=True, gc=False):
    """A schedule, and how it has fared."""

    schedule: StoredSchedule
    origin: Literal["set", "declared", "undeclared"]
    is_paused: int
    next_at: int | None  # Unknown until a node has looked at the schedule.
    held_by: str | None
    last_at: int | None
    last_task: TaskId | None
    last_state: TaskState | None
    unfinished: TaskId | None  # The run that holds the schedule's key.
    skipped: int
    skipped_at: int | None
    skipped_for: str | None


class DueSchedules(Struct, frozen=True):
    now: int
    due: list[StoredSchedule]
    held: list[StoredSchedule]  # Their ticks have waited longest, and might now get through.
    are_held: int  # Some tick waits, even if it is not listed.
    due_at: int | None  # The next schedule falls due then.


def read_schedules(found: Iterable[Row]) -> list[ScheduleRow]:
    rows = (json.decode(document, type=ScheduleRow) for (document,) in found)
    return sorted(rows, key=lambda row: row.schedule.name)
