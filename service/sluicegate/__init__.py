"""A durable, bounded task service, where cancelled means cleaned up.

The public API is the names here, and the modules `client`, `testing`, `django`, `otel` and
`pydantic_ai`.
"""

from typing import TYPE_CHECKING

from sluicegate.context import Child, Context, ReceivedRequest, call
from sluicegate.errors import (
    AccessDenied,
    DoNotRetry,
    InvalidRequest,
    MailboxFull,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    Rejected,
    Retry,
    ScheduleNotFound,
    ScheduleRefused,
    SluicegateError,
    StepFailed,
    StoreError,
    Suspended,
    TaskCancelled,
    TaskConflict,
    TaskEnded,
    TaskFailed,
    TaskNotFound,
    TooLarge,
    Unavailable,
)
from sluicegate.handlers.declarations import Handlers
from sluicegate.handlers.retries import step
from sluicegate.hooks import Hooks
from sluicegate.models.access import Access
from sluicegate.models.limits import Group, GroupPage, Limits, LimitsPage
from sluicegate.models.quotas import Quota
from sluicegate.models.schedules import ScheduleStatus
from sluicegate.models.status import Concern, Status
from sluicegate.models.submits import TaskRequest
from sluicegate.models.tasks import (
    Attempt,
    Call,
    Chunk,
    LogEntry,
    ManualRetry,
    Progress,
    Step,
    Submission,
    Task,
    TaskError,
    TaskPage,
    TaskState,
    Waiting,
)
from sluicegate.queue import BoundedTaskQueue

if TYPE_CHECKING:
    from sluicegate.service import Service
else:
    # The server needs POSIX and is slow to import. A program that is only a client never loads it.
    def __getattr__(name):
        if name != "Service":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from sluicegate.service import Service

        return Service

    def __dir__():
        return [*globals(), "Service"]


__all__ = [
    "Access",
    "AccessDenied",
    "Attempt",
    "BoundedTaskQueue",
    "Call",
    "Child",
    "Chunk",
    "Concern",
    "Context",
    "DoNotRetry",
    "Group",
    "GroupPage",
    "Handlers",
    "Hooks",
    "InvalidRequest",
    "Limits",
    "LimitsPage",
    "LogEntry",
    "MailboxFull",
    "ManualRetry",
    "NotRetryable",
    "OutcomeUnknown",
    "Progress",
    "QueueFull",
    "Quota",
    "ReceivedRequest",
    "Rejected",
    "Retry",
    "ScheduleNotFound",
    "ScheduleRefused",
    "ScheduleStatus",
    "Service",
    "SluicegateError",
    "Status",
    "Step",
    "StepFailed",
    "StoreError",
    "Submission",
    "Suspended",
    "Task",
    "TaskCancelled",
    "TaskConflict",
    "TaskEnded",
    "TaskError",
    "TaskFailed",
    "TaskNotFound",
    "TaskPage",
    "TaskRequest",
    "TaskState",
    "TooLarge",
    "Unavailable",
    "Waiting",
    "call",
    "step",
]
