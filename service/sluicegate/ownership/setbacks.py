"""What it means for a task when its attempt ends with no result."""

import logging
import re

from sluicegate.context import Context, current_context
from sluicegate.execution.run import Run
from sluicegate.handlers.endings import NOT_STARTED, Ending
from sluicegate.models.tasks import AttemptOutcome, TaskError, TaskState
from sluicegate.models.time import to_micros
from sluicegate.store.commands import ClaimedTask, UnsuccessfulRun
from sluicegate.store.constants import SHORTEST_HOLD
from sluicegate.values import payloads

log = logging.getLogger("sluicegate")

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def unsuccessful_run(run: Run[ClaimedTask], ending: Ending) -> UnsuccessfulRun:
    claimed, handler, interruption = run.work, run.handler, run.interruption
    if ending == NOT_STARTED:
        return UnsuccessfulRun(claimed.seq, claimed.claim)
    if ending.held:
        return UnsuccessfulRun(claimed.seq, claimed.claim, delay=SHORTEST_HOLD)

    # A handler that raises on its way out of memory has failed like any other.
    outcome: AttemptOutcome = (
        "failed" if interruption is None or interruption == "wait" else interruption
    )
    if ending.is_permanent and outcome in ("shutdown", "lost"):
        outcome = "failed"  # Giving the task back would run what the handler said not to.
    error, delay = ending.error, ending.retry_after
    if outcome == "timeout":
        error = TaskError("Timeout", f"the attempt ran for more than {handler.timeout:g} s")
    uses_retry = outcome == "timeout" or (outcome == "failed" and ending.uses_retry)

    may_run_again = handler.rerun or (ending.cleanup == "finished" and outcome != "lost")
    is_failure = outcome in ("failed", "timeout")
    if uses_retry:
        may_run_again &= claimed.failures < handler.retries and not ending.is_permanent
    if is_failure and delay is None:
        delay = handler.retry_delay(claimed.failures + 1)
    if not (may_run_again or is_failure or outcome == "cancelled"):
        error = error or TaskError("Interrupted", "it was stopped half way, and rerun is off")

    has_failed = outcome == "timeout" or (is_failure and not ending.asks_for_retry)

    if error and (is_failure or not (may_run_again or outcome == "cancelled")):
        level = logging.WARNING if uses_retry else logging.INFO
        log_failure(run.context, level if may_run_again else logging.ERROR, error, ending)
    return UnsuccessfulRun(
        claimed.seq,
        claimed.claim,
        TaskState.QUEUED if may_run_again else TaskState.FAILED,
        outcome=outcome,
        cleanup=None if ending.cleanup == "not_started" else ending.cleanup,
        error=payloads.encode(error) if error else None,
        traceback=ending.traceback and payloads.encode(ending.traceback),
        delay=to_micros(delay) if may_run_again and delay else 0,
        uses_retry=uses_retry,
        stops_children=has_failed,
        failed_records=ending.failed_records if is_failure or not may_run_again else (),
    )


def log_hold(task: Context, detail: str) -> None:
    labelled = current_context.set(task)
    log.error("%s %r is held: %s", task.kind, task.id, _CONTROL.sub("?", detail))
    current_context.reset(labelled)


def log_failure(task: Context, level: int, error: TaskError, ending: Ending) -> None:
    """A final failure is an error with its exception, which is what error trackers collect."""
    if not log.isEnabledFor(level):
        return
    exc_info = None
    trace = ending.traceback if ending.traceback and level > logging.INFO else ""
    # The error is JSON and the traceback is indented, so no text of theirs can pose as a record.
    lines = "".join(f"\n    {_CONTROL.sub('?', line)}" for line in trace.splitlines())
    when = f"attempt {task.attempt}" if task.attempt else "before it started"
    details = (task.kind, task.id, when, _CONTROL.sub("?", payloads.encode(error)), lines)
    if level == logging.ERROR:
        exception = _exception_for(error, ending)
        exc_info = (type(exception), exception, exception.__traceback__)
    verb = "failed" if level > logging.INFO else "ended"
    labelled = current_context.set(task)
    try:
        path, line, function, _ = log.findCaller()
        message = f"%s %r {verb} %s: %s%s"
        record = log.makeRecord(log.name, level, path, line, message, details, exc_info, function)
        if exc_info:  # A formatter prints this in place of the exception's own, unescaped, text.
            record.exc_text = "    The task will not run again."
        log.handle(record)
    finally:
        current_context.reset(labelled)


def _exception_for(error: TaskError, ending: Ending) -> BaseException:
    """The handler's own exception, or a stand-in for a timeout or for one in another process."""
    if ending.exception is not None and error is ending.error:
        return ending.exception
    stand_in: Exception = type(error.type, (Exception,), {"__module__": "sluicegate"})(
        error.message
    )
    stand_in.__cause__ = ending.exception
    return stand_in
