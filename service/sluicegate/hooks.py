"""`Hooks`: your own code at four moments of every task."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from sluicegate.context import Context
from sluicegate.models.submits import TaskRequest
from sluicegate.models.tasks import Attempt, Task

_Entries = Mapping[str, str] | None


class Hooks:
    """Override any of the methods with a plain `def`, and pass an instance: `Service(hooks=[...])`.

    Several are called in the order given. A method that is not overridden costs nothing.
    """

    def submitting(self, request: TaskRequest) -> _Entries | AbstractContextManager[_Entries]:
        """Called by the submitter, before the task is stored. Returns entries to set in its `meta`.

        The request has passed its checks. Its `kind` is a name, its `input` is the JSON value that
        will be stored, and it has an `id`. If this raises, so does the submit, and nothing is
        stored.

        As a context manager, it yields the entries and surrounds the commit. It then sees the error
        that refuses the task, and cannot suppress it.
        """
        return None

    def running(self, ctx: Context) -> AbstractContextManager[object]:
        """Surrounds each run of a handler, in that handler's own task, thread or process.

        It sees what the handler raises, and cannot suppress it. If it raises, the attempt fails as
        if the handler had.
        """
        return nullcontext()

    def ended(self, task: Task, attempt: Attempt) -> None:
        """Called in a thread, by the node that stored an attempt's outcome, soon after it did.

        `task` is read after that commit, so it may have moved on. If this raises, that is logged,
        and no task is harmed. A node that crashes loses the calls that it had yet to make.
        """

    def done(self, task: Task) -> None:
        """Called in a thread, by some node, at least once for each final ending of a task.

        `task` is as it was at that ending. The store keeps the call until it has returned, so a
        crash repeats it and never loses it. If this raises, that is logged, and it is not repeated.
        """
