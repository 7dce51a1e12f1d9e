"""Turns a task's records into the steps that callers see."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

from sluicegate.models.records import HIDDEN_TYPES, StoredRecord
from sluicegate.models.tasks import Step, TaskError, TaskState
from sluicegate.models.text import shown
from sluicegate.models.time import to_datetime
from sluicegate.store.rows import Row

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
    has_error = record.type == "step" and record.has_failed
    value = record.value
    return Step(
        name=record.name,
        type=record.type,
        state=_state(record, child_states or {}, is_over),
        started_at=to_datetime(record.started_at),
        ended_at=None if record.ended_at is None else to_datetime(record.ended_at),
        deadline=None if record.deadline is None else to_datetime(record.deadline),
        result=Raw(shown(value)) if value and not has_children and not has_error else None,
        error=TaskError(**msgspec.json.decode(record.value or "")[0]) if has_error else None,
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
    if record.ended_at is None and (record.unfinished or not is_over):
        return "waiting"
    if record.ended_at is not None and not record.has_failed:
        return "succeeded"
    is_own_failure = record.has_failed and record.total is None
    return "failed" if is_own_failure or TaskState.FAILED in child_states else "cancelled"
