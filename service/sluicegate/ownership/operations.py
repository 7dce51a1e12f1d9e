"""What callers can ask of a running node, over HTTP or in Python. Each answer is already true.

The tasks in these answers hold their payloads as JSON text; see `store/rows.py`.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from kchannel import Channel, ChannelClosed
from sluicegate.context import current_context
from sluicegate.errors import (
    InvalidRequest,
    MailboxFull,
    NotRetryable,
    OutcomeUnknown,
    SluicegateError,
    TaskEnded,
    TaskNotFound,
    TooLarge,
    Unavailable,
    not_found,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.models import machine
from sluicegate.models.filters import Filter
from sluicegate.models.names import clean_id, clean_name, invalid, new_id
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.tasks import (
    Attempt,
    Chunk,
    Step,
    Submission,
    Task,
    TaskId,
    TaskPage,
    TaskState,
)
from sluicegate.models.text import NOTES, size_of
from sluicegate.ownership.admission import Admission
from sluicegate.ownership.bulk import BulkCalls, read_page_cursor, with_own_ids
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.outcomes import Outcomes
from sluicegate.ownership.watchers import Watchers
from sluicegate.store.commands import Cancel, NewSignal, NewTask, Requeue, Signal
from sluicegate.store.constants import UNREAD_SIGNALS
from sluicegate.store.interface import Store

P = ParamSpec("P")
T = TypeVar("T")

_OfTask = Callable[Concatenate["Operations", TaskId, P], Coroutine[Any, Any, T]]

MAX_BATCH_INPUT = 4_000_000


def _follows_aliases(operation: _OfTask[P, T]) -> _OfTask[P, T]:
    """An id that `unique` answered with another task stands for that task. Few ids are such."""

    @wraps(operation)
    async def follow(self: "Operations", task_id: TaskId, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await operation(self, task_id, *args, **kwargs)
        except TaskNotFound:
            if (own_id := await self.own_id(task_id)) == _lookup_id(task_id):
                raise
        return await operation(self, own_id, *args, **kwargs)

    return cast(_OfTask[P, T], follow)


class Operations:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        admission: Admission,
        watchers: Watchers,
        outcomes: Outcomes,
        catalog: Catalog,
    ) -> None:
        self._catalog = catalog
        self._store = store
        self._committer = committer
        self._watchers = watchers
        self._admission = admission
        self.bulk = BulkCalls(store, committer, watchers, outcomes, self.check_accepting)
        self.closed_because: str | None = None

    def submit(self, new: NewTask) -> Awaitable[Submission]:
        self.check_accepting()
        return self._admission.submit(new)

    async def submit_many(
        self, batch: Sequence[NewTask | InvalidRequest]
    ) -> list[Submission | SluicegateError]:
        """An answer for each, in order. An item that was found invalid is its own answer."""
        self.check_accepting()
        valid = [item for item in batch if isinstance(item, NewTask)]
        if sum(len(new.draft.input) for new in valid) > MAX_BATCH_INPUT:
            raise TooLarge(f"tasks: their inputs are over {MAX_BATCH_INPUT:,} characters", "tasks")
        answers = iter(await self._admission.submit_many(valid))
        return [next(answers) if isinstance(item, NewTask) else item for item in batch]

    @_follows_aliases
    async def get(self, task_id: TaskId) -> Task:
        task_id = _lookup_id(task_id)
        if stored := (await self._store.get([task_id])).get(task_id):
            return stored.task
        raise not_found(task_id)

    async def result(self, succeeded: Task) -> Any:
        """What a task's handler returned. Its JSON ends with a line break if it has notes."""
        if (text := str(succeeded.result, "utf-8")).endswith("\n"):
            stored = (await self._store.get([succeeded.id])).get(succeeded.id)
            if not stored or stored.task.ended_at != succeeded.ended_at:  # It was just deleted.
                raise not_found(succeeded.id)
            text = stored.result
        return self._catalog.read_result(succeeded.kind, text)

    async def own_id(self, task_id: TaskId) -> TaskId:
        [own_id] = await self._store.own_ids([_lookup_id(task_id)])
        return own_id

    def watch(self, task_id: TaskId) -> AbstractContextManager[Channel[Task]]:
        return self._watchers.watch(_lookup_id(task_id))

    @_follows_aliases
    async def wait(self, task_id: TaskId, seconds: float | None) -> Task:
        """The task once it is done, or as it is when the time runs out or the service stops."""
        return await self._wait_while(task_id, lambda task: not task.done, seconds)

    @_follows_aliases
    async def cancel(self, task_id: TaskId, seconds: float | None) -> Task:
        """The task once it has ended and been cleaned up, or still Cancelling."""
        task_id = _lookup_id(task_id)
        while True:
            await self._committer.request(Cancel, task_id)
            self._watchers.anything_changed()  # Its whole tree has.
            task = await self.after_commit(self._wait_while(task_id, _is_cancelling, seconds))
            if task.done or _is_cancelling(task):
                return task
            if task.is_undo:
                raise invalid("id", f"{task_id!r} is an undo, which cannot be cancelled")
            # It was submitted or retried just after our commit. This cancel is the later word.

    @_follows_aliases
    async def retry(self, task_id: TaskId) -> Task:
        self.check_accepting()
        task_id = _lookup_id(task_id)
        requeued = await self._committer.request(Requeue, task_id)
        if task_id in requeued:
            requeued.remove(task_id)  # Of two in one commit, the first wins.
            self._watchers.changed([task_id])
            return await self.after_commit(self.get(task_id))
        task = await self.get(task_id)
        raise NotRetryable(f"{task_id!r} {_why_not_retryable(task)}")

    @_follows_aliases
    async def signal(self, task_id: TaskId, name: str, value: str, signal_id: str | None) -> bool:
        """Takes JSON, or a `signal_text`. Returns false if this id was there already."""
        self.check_accepting()
        task_id = _lookup_id(task_id)
        signal_id = new_id() if signal_id is None else clean_name("signal_id", signal_id)
        name, value = clean_name("name", name), value if NOTES in value else value + NOTES
        if self._catalog.declares_signals:
            if not (stored := (await self._store.get([task_id], "none")).get(task_id)):
                raise not_found(task_id)
            if handler := self._catalog.handlers.get(stored.task.kind):
                value = handler.check_signal(name, value)
        signal = NewSignal(task_id, name, signal_id, value)
        verdict = await self._committer.request(Signal, signal, size_of(value))
        if verdict == "unknown":
            raise not_found(task_id)
        if verdict == "ended":
            raise TaskEnded(f"{task_id!r} has ended, so it can receive no signal")
        if verdict == "full":
            raise MailboxFull(
                f"{task_id!r} has {UNREAD_SIGNALS:,} signals that it has not received"
            )
        self._watchers.changed([task_id])
        return bool(verdict == "stored")

    @_follows_aliases
    async def steps(self, task_id: TaskId) -> list[Step]:
        steps = await self._store.steps(_lookup_id(task_id))
        if steps is None:
            raise not_found(task_id)
        return steps

    async def output(self, task_id: TaskId, after: int) -> AsyncGenerator[list[Chunk]]:
        """The chunks whose numbers are above `after`, some at a time, until the task is done."""
        task_id = await self.own_id(task_id)
        if type(after) is not int or not 0 <= after < 2**30:
            raise invalid("after", "must be the number of a chunk, or 0")
        if not (stored := (await self._store.get([task_id], "none")).get(task_id)):
            raise not_found(task_id)
        with self._watchers.watch(task_id, output=True) as snapshots:
            async for task in snapshots:
                # All output is stored before the ending is, so this read misses none of it.
                while chunks := await self._store.output(stored.seq, after):
                    after = chunks[-1].number
                    yield chunks
                if task.done:
                    return
        raise Unavailable(self.closed_because or "the service has stopped")

    @_follows_aliases
    async def attempts(self, task_id: TaskId) -> list[Attempt]:
        attempts = await self._store.attempts(_lookup_id(task_id))
        if attempts is None:
            raise not_found(task_id)
        return attempts

    async def page(
        self,
        filter: Filter,
        cursor: str | None,
        limit: int,
        *,
        payloads: bool = True,
        seconds: float = math.inf,
    ) -> TaskPage:
        """If the time runs out, the page is short, and has a cursor."""
        check_page_size(limit)
        before, deadline = read_page_cursor(cursor), machine.current.monotonic() + seconds
        filter = await with_own_ids(self._store, filter)
        return await self._store.page(
            filter, before, limit, "all" if payloads else "none", deadline
        )

    def check_accepting(self) -> None:
        # A handler that is being drained may still need to submit its follow-up work.
        if self.closed_because and current_context.get() is None:
            raise Unavailable(self.closed_because)

    async def after_commit(self, read: Awaitable[T]) -> T:
        """A read that fails here must not be taken to mean that nothing was written."""
        try:
            return await read
        except Unavailable as fault:
            raise OutcomeUnknown(str(fault)) from None

    async def _wait_while(
        self, task_id: TaskId, keep_waiting: Callable[[Task], bool], seconds: float | None
    ) -> Task:
        with self.watch(task_id) as snapshots:
            task = await snapshots.receive()
            with suppress(TimeoutError, ChannelClosed):
                async with asyncio.timeout(seconds):
                    while keep_waiting(task):
                        task = await snapshots.receive()
            return task


def check_page_size(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE_SIZE:
        raise invalid("limit", f"must be a whole number from 1 to {MAX_PAGE_SIZE}")


def _lookup_id(task_id: TaskId) -> TaskId:
    try:
        return clean_id(task_id)
    except InvalidRequest:
        raise not_found(task_id) from None


def _why_not_retryable(task: Task) -> str:
    if task.state not in (TaskState.FAILED, TaskState.CANCELLED):
        return f"is {task.state}; only Failed and Cancelled can be retried"
    if task.parent and not task.is_undo:
        return f"is a child of {task.parent!r}; retry the root of its tree"
    if task.undo == "failed":
        return "has an undo that failed; retry that first"
    return "was retried or pruned a moment ago"


def _is_cancelling(task: Task) -> bool:
    return task.state is TaskState.CANCELLING
