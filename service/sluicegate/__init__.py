"""A durable, bounded task service, where cancelled means cleaned up.

The public API is the names here, `sluicegate.client` and `sluicegate.testing`.
"""

from sluicegate.calls import call
from sluicegate.context import Context
from sluicegate.errors import (
    AccessDenied,
    DoNotRetry,
    InvalidRequest,
    MailboxFull,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    StepFailed,
    StoreError,
    TaskCancelled,
    TaskConflict,
    TaskEnded,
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
    Chunk,
    Progress,
    Step,
    Submission,
    Task,
    TaskError,
    TaskPage,
    TaskRequest,
    TaskState,
    Waiting,
)
from sluicegate.tree import Child

__all__ = [
    "AccessDenied",
    "Attempt",
    "BoundedTaskQueue",
    "Child",
    "Chunk",
    "Context",
    "DoNotRetry",
    "Handlers",
    "InvalidRequest",
    "MailboxFull",
    "NotRetryable",
    "OutcomeUnknown",
    "Progress",
    "QueueFull",
    "Retry",
    "Service",
    "SluicegateError",
    "Step",
    "StepFailed",
    "StoreError",
    "Submission",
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
]
