"""A durable, bounded task service, where cancelled means cleaned up.

The public API is the names here, `sluicegate.client` and `sluicegate.testing`.
"""

from sluicegate.calls import call
from sluicegate.context import Context
from sluicegate.errors import (
    AccessDenied,
    DoNotRetry,
    InvalidRequest,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    StoreError,
    TaskCancelled,
    TaskConflict,
    TaskFailed,
    TaskNotFound,
    TooLarge,
    Unavailable,
)
from sluicegate.handlers.declarations import Handlers
from sluicegate.queue import BoundedTaskQueue
from sluicegate.retry import Retry
from sluicegate.service import Service
from sluicegate.tasks import (
    Attempt,
    Progress,
    Submission,
    Task,
    TaskError,
    TaskPage,
    TaskRequest,
    TaskState,
)

__all__ = [
    "AccessDenied",
    "Attempt",
    "BoundedTaskQueue",
    "Context",
    "DoNotRetry",
    "Handlers",
    "InvalidRequest",
    "NotRetryable",
    "OutcomeUnknown",
    "Progress",
    "QueueFull",
    "Retry",
    "Service",
    "SluicegateError",
    "StoreError",
    "Submission",
    "Task",
    "TaskCancelled",
    "TaskConflict",
    "TaskError",
    "TaskFailed",
    "TaskNotFound",
    "TaskPage",
    "TaskRequest",
    "TaskState",
    "TooLarge",
    "Unavailable",
    "call",
]
