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

        Each task of a batch gets its own outcome. The hook's own error after the `yield` is only
        logged, and the context variables that it sets stay its own. Over HTTP, `InvalidRequest` is
        a 400 and any other error a 500. For a child of a process handler it is called in the node,
        where it sees the inherited `meta` but not the handler's context variables.
        """
        return None

    def running(self, ctx: Context) -> AbstractContextManager[object]:
        """Surrounds each run of a handler, in that handler's own task, thread or process.

        It sees what the handler raises, and cannot suppress it. If it raises, the attempt fails as
        if the handler had.

        It is entered again around an awaitable that a plain `def` returns. After a fault before
        `yield`, the handler is not called.
        """
        return nullcontext()

    def ended(self, task: Task, attempt: Attempt) -> None:
        """Called in a thread, by the node that stored an attempt's outcome, soon after it did.

        `task` is read after that commit, so it may have moved on. If this raises, that is logged,
        and no task is harmed. A node that crashes loses the calls that it had yet to make.

        It is also called for timeouts, and for the crashes of other nodes.
        """

    def done(self, task: Task) -> None:
        """Called in a thread, by some node, at least once for each final ending of a task.

        `task` is as it was at that ending. The store keeps the call until it has returned, so a
        crash repeats it and never loses it. If this raises, that is logged, and it is not repeated.

        A stop repeats only a call that it cut short, and a crash also those of the last second or
        so. The calls begin when a node with the hook first starts, and one with `concurrency=0`
        makes them too.
        """
