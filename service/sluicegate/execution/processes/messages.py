"""What the service and a worker process say to each other over their pipe.

The service sends `Perform`. The worker answers with any number of `Started`, `Progress`, `Logged`,
`LogEntry` and `FromHandler`, and then one `Ended`. An interruption is not a message, as the handler
may be too busy to read one: the service sets the worker's `StopFlag`, and sends it a signal.
"""

import multiprocessing
import signal
from typing import Any, TypeAlias, get_args

from msgspec import Struct

from sluicegate.context import StopReason
from sluicegate.execution.relay import Answer, FromHandler
from sluicegate.handlers.endings import Ending
from sluicegate.models.tasks import LogEntry, Progress, TaskId

INTERRUPT = signal.SIGUSR1

_REASONS: tuple[StopReason, ...] = get_args(StopReason)


class Perform(Struct, frozen=True):
    job: int  # A worker's jobs are numbered from 1.
    function: bytes  # A pickle.
    input: str
    is_named: bool
    id: TaskId
    kind: str
    attempt: int
    meta: str | None
    group: str | None
    log_levels: dict[str, int]
    kill_after: float


class Started(Struct, frozen=True):
    """The handler's module is imported, so the handler's own time begins."""


class Logged(Struct, frozen=True):
    record: dict[str, Any]
    handled_by: list[str]  # These loggers have handlers in the worker, which have had the record.
    was_observed: bool  # A library that wraps `callHandlers`, as Sentry does, saw it in the worker.


class Ended(Struct, frozen=True):
    ending: Ending
    is_reusable: bool
    memory: int = 0  # The worker's resident bytes.


ToWorker: TypeAlias = Perform | Answer
ToService: TypeAlias = Started | Progress | Logged | LogEntry | FromHandler | Ended


class StopFlag:
    """Shared memory that says which job has been asked to stop, why, and whether it knows."""

    def __init__(self) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._shared = spawning.RawValue("q", 0)  # One number holds both, so they change at once.
        self._acknowledged = spawning.RawValue("q", 0)

    def set(self, job: int, reason: StopReason) -> None:
        self._shared.value = job * len(_REASONS) + _REASONS.index(reason)

    def reason_for(self, job: int) -> StopReason | None:
        """The job's number tells a signal that came late, for the job before, from its own."""
        stopped_job, reason = divmod(self._shared.value, len(_REASONS))
        return _REASONS[reason] if stopped_job == job else None

    def acknowledge(self, job: int) -> None:
        self._acknowledged.value = job

    def was_acknowledged(self, job: int) -> bool:
        return bool(self._acknowledged.value == job)
