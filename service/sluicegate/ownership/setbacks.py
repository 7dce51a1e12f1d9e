"""What it means for a task when its attempt ends with no result."""

import logging
import re

from sluicegate.common.time import to_micros
from sluicegate.context import current_context
from sluicegate.execution.endings import NOT_STARTED, Ending
from sluicegate.execution.run import Run
from sluicegate.handlers import payloads
from sluicegate.store.commands import ClaimedTask, Setback
from sluicegate.tasks import TaskError, TaskState

log = logging.getLogger("sluicegate")

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def setback_for(run: Run[ClaimedTask], ending: Ending) -> Setback:
    claimed, handler, interruption = run.work, run.handler, run.interruption
    if ending == NOT_STARTED:
        return Setback(claimed.seq, claimed.claim)

    error, delay = ending.error, 0.0
    if interruption == "timeout":
        error = TaskError("Timeout", f"the attempt ran for more than {handler.timeout:g} s")
    may_run_again = handler.rerun or (ending.cleanup == "finished" and interruption != "lost")
    is_failure = interruption in (None, "timeout")
    if is_failure:
        may_run_again &= claimed.failures < handler.retries and not ending.is_permanent
        delay = handler.retry_delay(claimed.failures + 1) if may_run_again else 0
    elif not may_run_again and interruption != "cancelled":
        error = error or TaskError("Interrupted", "it was stopped half way, and rerun is off")
    setback = Setback(
        claimed.seq,
        claimed.claim,
        TaskState.QUEUED if may_run_again else TaskState.FAILED,
        outcome=interruption or "failed",
        cleanup=None if ending.cleanup == "not_started" else ending.cleanup,
        error=payloads.encode(error) if error else None,
        traceback=ending.traceback and payloads.encode(ending.traceback),
        delay=to_micros(delay),
        uses_retry=is_failure,
    )
    if is_failure:
        _log_failure(run, setback, ending)
    return setback


def _log_failure(run: Run[ClaimedTask], setback: Setback, ending: Ending) -> None:
    task, trace = run.work, ending.traceback or ""
    # The error is JSON and the traceback is indented, so no text of theirs can pose as a record.
    lines = "".join(f"\n    {_CONTROL.sub('?', line)}" for line in trace.splitlines())
    labelled = current_context.set(run.context)
    log.warning(
        "%s %r failed attempt %d: %s%s", task.kind, task.id, task.attempt, setback.error, lines
    )
    current_context.reset(labelled)
