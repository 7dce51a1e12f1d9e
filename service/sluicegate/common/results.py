"""What `result` means, for the service and the clients alike."""

from sluicegate.errors import TaskCancelled, TaskFailed
from sluicegate.tasks import Submission, Task, TaskId, TaskState


def id_of(given: Submission | TaskId) -> TaskId:
    return given.task.id if isinstance(given, Submission) else given


def no_result(ended: Task) -> TaskFailed | TaskCancelled:
    return TaskFailed(ended) if ended.state is TaskState.FAILED else TaskCancelled(ended)
