"""What happens after a handler has ended: whether to retry, what to log, and storing the ending.

A task stays this node's until a commit has stored its ending, however long the store is away.
"""

import logging
import re
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from sluicegate.context import Context, current_context
from sluicegate.execution.run import Run
from sluicegate.handlers.endings import NOT_STARTED, Ending
from sluicegate.models.tasks import AttemptOutcome, TaskError, TaskId, TaskState
from sluicegate.models.text import size_of
from sluicegate.models.time import to_micros
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store import commands
from sluicegate.store.commands import (
    Advanced,
    ClaimedTask,
    ClaimId,
    Crash,
    NewHold,
    Parking,
    UnsuccessfulRun,
)
from sluicegate.store.constants import (
    BYTE_BUDGET,
    CRASH_ERROR,
    EXPIRED_ERROR,
    ROW_BYTES,
    SHORTEST_HOLD,
)
from sluicegate.store.interface import CommitRejected
from sluicegate.values import payloads

log = logging.getLogger("sluicegate")

_CRASHED = msgspec.json.decode(CRASH_ERROR, type=TaskError)
_EXPIRED = msgspec.json.decode(EXPIRED_ERROR, type=TaskError)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
ENDINGS_PER_COMMIT = 1000

_Ended = tuple[ClaimId, str | UnsuccessfulRun | Parking]
"""A claim, with its result, the reason why it has none, or what its task waits for."""

# The store's error message could itself be rejected, so only the log has it.
_REJECTED = payloads.encode(
    TaskError("InvalidResult", "the store rejected the way this attempt ended; the log says why")
)
_COMMANDS: dict[type, Callable[[list[Any]], commands.Command[None]]] = {
    str: lambda ended: commands.Succeed([(seq, claim, result) for (seq, claim), result in ended]),
    UnsuccessfulRun: lambda ended: commands.Settle([unsuccessful for _, unsuccessful in ended]),
    Parking: lambda ended: commands.Park([parking for _, parking in ended]),
}


class PendingEndings:
    """The endings of claims, from the end of each handler until a commit has stored them."""

    def __init__(self, committer: Committer, on_stored: Callable[[list[ClaimId]], None]) -> None:
        self._committer = committer
        self._on_stored = on_stored
        self._waiting: deque[_Ended] = deque()
        self._holds: dict[ClaimId, tuple[NewHold, Callable[[], None]]] = {}
        self.append = self._waiting.append

    def __len__(self) -> int:
        return len(self._waiting)

    def hold(self, claim: ClaimId, detail: str, on_first_hold: Callable[[], None]) -> None:
        """Marks the task as held. The claim's ending must leave the task waiting for a time."""
        self._holds[claim] = NewHold(*claim, detail), on_first_hold

    def add_to(self, commit: Commit) -> list[ClaimId]:
        """Returns the claims that this commit ends."""
        taken = self._take_smallest() if commit.is_probe else self._take()
        if not taken:
            return []
        for kind, command in _COMMANDS.items():
            if alike := [ended for ended in taken if type(ended[1]) is kind]:
                commit.add_items(alike, command, self._stored, self._fail_instead)
        claims = [claim for claim, _ in taken]
        if self._holds and (held := sorted(self._holds.keys() & claims)):
            commit.add_items(held, self._hold_command, self._held, self._drop_hold)
        # The store refuses an ending whose claim is over, so sending one twice is safe.
        commit.failed.append(lambda _: self._waiting.extendleft(reversed(taken)))
        if self._waiting:
            self._committer.wake()
        return claims

    def _stored(self, ended: list[_Ended], *_: object) -> None:
        self._on_stored([claim for claim, _ in ended])

    def _fail_instead(self, ended: _Ended, _: CommitRejected) -> None:
        claim, ending = ended
        cleanup = "finished" if isinstance(ending, str) else ending.cleanup
        failure = UnsuccessfulRun(*claim, TaskState.FAILED, "failed", cleanup, _REJECTED)
        if ending != failure:  # Otherwise the task stays claimed, as giving it back would rerun it.
            self.append((claim, failure))
            self._committer.wake()

    def _hold_command(self, claims: list[ClaimId]) -> commands.Hold:
        return commands.Hold([self._holds[claim][0] for claim in claims])

    def _held(self, claims: list[ClaimId], are_new: list[bool], _: int) -> None:
        for claim, is_new in zip(claims, are_new, strict=True):
            if (hold := self._holds.pop(claim, None)) and is_new:
                hold[1]()

    def _drop_hold(self, claim: ClaimId, _: CommitRejected) -> None:
        self._holds.pop(claim, None)

    def _take(self) -> list[_Ended]:
        taken: list[_Ended] = []
        size = 0
        for _ in range(min(len(self._waiting), ENDINGS_PER_COMMIT)):
            taken.append(ended := self._waiting.popleft())
            if (size := size + _size(ended)) >= BYTE_BUDGET:
                break
        return taken

    def _take_smallest(self) -> list[_Ended]:
        """A result that still fits the disk is saved, even while a larger one does not."""
        if not self._waiting:
            return []
        self._waiting.remove(smallest := min(self._waiting, key=_size))
        return [smallest]


def _size(ended: _Ended) -> int:
    if isinstance(end := ended[1], str):
        return size_of(end)
    if isinstance(end, UnsuccessfulRun):
        return size_of(end.traceback) + size_of(end.logs)
    if restart := end.restart:
        return size_of(restart.input) + restart.dropped_bytes + ROW_BYTES * restart.dropped_rows
    return 0


def unsuccessful_run(run: Run[ClaimedTask], ending: Ending) -> UnsuccessfulRun:
    """Decides whether a run with no result is retried, given back or failed, and logs a failure."""
    claimed, handler, interruption = run.work, run.handler, run.interruption
    if ending == NOT_STARTED:
        return UnsuccessfulRun(claimed.seq, claimed.claim)
    if ending.held:
        return UnsuccessfulRun(claimed.seq, claimed.claim, delay=SHORTEST_HOLD)

    # A handler that raises while it is being suspended has failed like any other.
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
        may_run_again &= claimed.failures < handler.retries and (
            not ending.is_permanent if outcome == "timeout" else handler.is_worth_retrying(ending)
        )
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
        logs=run.context._logs.as_json() if run.context._logs else None,
    )


def log_crash(crash: Crash) -> None:
    """The node that ran the task is gone, so the node that recovered it reports the failure."""
    if crash.is_final:
        context = bare_context(crash.id, crash.kind, crash.attempt)
        log_failure(context, logging.ERROR, _CRASHED, Ending())


def log_expired(advanced: Advanced) -> None:
    for id, kind in advanced.expired.items():
        log_failure(bare_context(id, kind, 0), logging.ERROR, _EXPIRED, Ending())


def bare_context(id: TaskId, kind: str, attempt: int, state: Any = None) -> Context:
    """A context with no run. It labels log records, and lets a hook submit during a drain."""
    return Context(id, kind, attempt, state, on_progress=lambda: None)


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
    # The error is one line and the traceback is indented, so neither can pose as a record.
    lines = "".join(f"\n    {_CONTROL.sub('?', line)}" for line in trace.splitlines())
    when = f"attempt {task.attempt}" if task.attempt else "before it started"
    details = (task.kind, task.id, when, _one_line(error), lines)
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


def _one_line(error: TaskError) -> str:
    text = f"{error.type}: {error.message}" if error.message else error.type
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _exception_for(error: TaskError, ending: Ending) -> BaseException:
    """The handler's own exception, or a stand-in for a timeout or for one in another process."""
    if ending.exception is not None and error is ending.error:
        return ending.exception
    stand_in: Exception = type(error.type, (Exception,), {"__module__": "sluicegate"})(
        error.message
    )
    stand_in.__cause__ = ending.exception
    return stand_in
