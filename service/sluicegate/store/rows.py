"""Both stores have a `snapshots` view and an `attempt_history` view; this reads their rows."""

from collections.abc import Sequence
from typing import Any

import msgspec

from sluicegate._time import to_datetime
from sluicegate.store.interface import Hold, NewTask
from sluicegate.tasks import Attempt, Progress, Task, TaskError, TaskPage, TaskState, WaitingFor

Row = Sequence[Any]

_STATUS = (
    "seq, id, kind, state, hold, kind_waits_for, priority, key, attempt, cleanup, progress, error,"
    " accepted_at, run_at, started_at, ended_at"
)
ATTEMPT_COLUMNS = "number, started_at, ended_at, outcome, cleanup, error, traceback"

_decode = msgspec.json.decode
_decode_error = msgspec.json.Decoder(TaskError).decode
_decode_progress = msgspec.json.Decoder(Progress).decode


def task_columns(payloads: bool) -> str:
    return f"{_STATUS}, {'note, input, result' if payloads else 'NULL, NULL, NULL'}"


def waiting_for(hold: int, kind_waits_for: WaitingFor | None) -> WaitingFor:
    if hold == Hold.TIME:
        return "time"
    if hold == Hold.KEY:
        return "key"
    return kind_waits_for or "node"


def read_task(row: Row) -> Task:
    _, task_id, kind, state, hold, kind_waits_for, priority, key, attempt, cleanup, *rest = row
    progress, error, accepted_at, run_at, started_at, ended_at, note, input, result = rest
    queued, done = state == TaskState.QUEUED, ended_at is not None
    return Task(
        id=task_id,
        kind=kind,
        state=TaskState(state),
        done=done,
        input=input and _decode(input),
        note=note and _decode(note),
        result=result and _decode(result),
        error=error and _decode_error(error),
        progress=_decode_progress(progress) if progress and not queued else None,
        attempt=attempt,
        cleanup=cleanup if done else None,
        waiting_for=waiting_for(hold, kind_waits_for) if queued else None,
        priority=priority,
        key=key,
        accepted_at=to_datetime(accepted_at),
        run_at=to_datetime(run_at),
        started_at=to_datetime(started_at) if attempt else None,
        ended_at=to_datetime(ended_at) if done else None,
    )


def registered_task(new: NewTask, now: int, waits_for: WaitingFor) -> Task:
    """The snapshot of a task at its admission, which needs no read."""
    accepted_at = to_datetime(now)
    run_at = max(now + new.delay, new.run_at or 0)
    return Task(
        id=new.id,
        kind=new.draft.kind,
        state=TaskState.QUEUED,
        input=_decode(new.draft.input),
        note=new.note and _decode(new.note),
        waiting_for=waits_for,
        priority=new.priority,
        key=new.key,
        accepted_at=accepted_at,
        run_at=accepted_at if run_at == now else to_datetime(run_at),
    )


def read_page(rows: Sequence[Row], limit: int) -> TaskPage:
    """`rows` has one more than `limit` when there is another page."""
    cursor = str(rows[limit - 1][0]) if len(rows) > limit else None
    return TaskPage([read_task(row) for row in rows[:limit]], cursor)


def read_attempts(rows: Sequence[Row]) -> list[Attempt] | None:
    """`rows` is an outer join from the task: none if it is unknown, one of nulls if never run."""
    if not rows:
        return None
    return [
        Attempt(
            number=number,
            started_at=to_datetime(started_at),
            ended_at=ended_at and to_datetime(ended_at),
            outcome=outcome,
            cleanup=cleanup,
            error=error and _decode_error(error),
            traceback=traceback and _decode(traceback),
        )
        for number, started_at, ended_at, outcome, cleanup, error, traceback in rows
        if number is not None
    ]
