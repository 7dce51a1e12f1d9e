"""What an id and `result` mean, for the service and the clients alike."""

from sluicegate.errors import TaskCancelled, TaskFailed, TaskNotFound
from sluicegate.models.tasks import Submission, Task, TaskId, TaskState


def id_of(given: Submission | TaskId) -> TaskId:
    return given.task.id if isinstance(given, Submission) else given


def not_found(given: object) -> TaskNotFound:
    # `result` takes a submission, so callers try one elsewhere. Its repr would show the input.
    if isinstance(given, Submission | Task):
        field = "submission.task.id" if isinstance(given, Submission) else "task.id"
        return TaskNotFound(f"a {type(given).__name__} is not an id: pass {field}")
    return TaskNotFound(f"no task has the id {given!r:.220}")


def no_result(ended: Task) -> TaskFailed | TaskCancelled:
    return TaskFailed(ended) if ended.state is TaskState.FAILED else TaskCancelled(ended)
