"""Makes an enqueue part of the project's transaction.

Outside a transaction, a task goes straight to the store. Inside one, it is *staged* through the
project's connection if the store is that database, and otherwise it is written to the outbox.
"""

import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from django import tasks
from django.db import Error, connections, transaction
from django.tasks import signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist

import sluicegate
from sluicegate import Call, SluicegateError, StoreError, Submission, TaskRequest, prepared
from sluicegate.django import adapter, options, results, services
from sluicegate.django.declarations import AnyTask
from sluicegate.django.outbox import NOT_MIGRATED, Row
from sluicegate.django.results import Result
from sluicegate.django.transactions import is_in_transaction, refuse_another_databases
from sluicegate.models.submits import NewTask

log = logging.getLogger("sluicegate")


def enqueue(
    backend: BaseTaskBackend, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Result:
    route = _Route(backend)
    if task.backend != backend.alias:
        task = task.using(backend=backend.alias)
    submission = route.submit(route.requests_for(task)(args, kwargs))
    if submission.accepted or not results.has_history(submission.task):
        result = results.of(task, submission.task)
    else:
        result = route.registry.describe(submission.task)
    if submission.accepted:
        route.announce(result)
    return result


def enqueue_many(calls: Iterable[Call[Any]]) -> int:
    """Enqueues each `call(task, ...)` of any iterable, in batches, and returns how many it read.

    Inside a transaction it is part of that, and enqueues all or none. Outside one it waits for
    room, as `submit_all` does. It sends no `task_enqueued`. Raises what `enqueue` does.
    """
    count = 0

    def alias_of(call: Any) -> str:
        nonlocal count
        if not isinstance(task := getattr(call, "handler", None), tasks.Task):
            raise TypeError(f"enqueue_many takes an iterable of call(task, ...), not {call!r:.100}")
        count += 1
        return task.backend

    for alias, run in groupby(calls, alias_of):
        backend = task_backends[alias]
        getattr(backend, "enqueue_many", partial(_one_by_one, backend))(run)
    return count


def enqueue_all(backend: BaseTaskBackend, calls: Iterable[Call[Any]]) -> None:
    _Route(backend).submit_all(calls)


def get_result(backend: BaseTaskBackend, task_id: str) -> Result:
    connection = connections[options.database(backend)]
    pending = _pending.get((id(connection), task_id))
    # `run_tasks` runs a task although a `TestCase` never commits.
    if pending and pending.result.backend == backend.alias and not options.is_testing():
        return pending.result
    registry = services.of(backend)
    with suppress(TaskResultDoesNotExist):
        return registry.describe(task_id)
    # A task that is not in the outbox either may have been moved between the two reads.
    new = registry.outbox.find(task_id)
    return registry.describe(prepared.snapshot(new) if new else task_id)


def act_out_commits(backend: BaseTaskBackend) -> None:
    """Moves the rows of `atomic` blocks that have ended, as a `TestCase` never commits them."""
    if not options.is_testing():
        return
    connection = connections[options.database(backend)]
    if connection.in_atomic_block and not is_in_transaction(connection):
        for written in [*_unmoved.get(connection, ())]:
            written()


class _Route:
    """The way to the store, for one call that enqueues."""

    def __init__(self, backend: BaseTaskBackend) -> None:
        self._backend = backend
        self.registry = services.of(backend)
        self.registry.site.claim()
        self._service, self._outbox = self.registry.service, self.registry.outbox
        self._connection = connections[options.database(backend)]
        self._is_in_transaction = is_in_transaction(self._connection)
        if not self._is_in_transaction:
            refuse_another_databases(self._connection)
            act_out_commits(backend)
        self._has_own_ids = False
        self._written: _Written | None = None

    def requests_for(self, task: AnyTask) -> Callable[[Any, Any], TaskRequest]:
        """Checks a task once, and gives a function that makes its request from arguments."""
        self._backend.validate_task(task)
        kind, given = self.registry.kind_of(task), adapter.submit_options(task)
        self._has_own_ids |= "id" in given
        return lambda args, kwargs: TaskRequest(kind, adapter.as_input(args, kwargs), **given)

    def submit(self, request: TaskRequest) -> Submission:
        begun = _Transaction(self._connection) if self._is_in_transaction else None
        return prepared.submit(self._service, request, self._send, begun)

    def submit_all(self, calls: Iterable[Call[Any]]) -> None:
        requests = self._requests(calls)
        if self._is_in_transaction:
            with transaction.atomic(self._connection.alias):
                begun = _Transaction(self._connection)
                prepared.submit_all(self._service, requests, self._send, begun)
        elif prepared.is_replayed():
            prepared.submit_all(self._service, requests, self._send, None)
        else:
            self._service.blocking.submit_all(self._after_the_outbox(requests))

    def announce(self, result: Result) -> None:
        """Sends `task_enqueued` for the task that was just submitted, once that is committed."""
        announcement = _Announcement(type(self._backend), self._connection, result, self._written)
        if self._is_in_transaction and self._connection.in_atomic_block:
            if not self._written:  # `get_result` finds an outbox row by itself.
                _pending.setdefault(announcement.key, announcement)
            self._connection.on_commit(announcement)
        else:  # Django does not say when a manual transaction commits.
            announcement()

    def _requests(self, calls: Iterable[Call[Any]]) -> Iterator[TaskRequest]:
        task: Any = None
        for call in calls:
            if call.handler is not task:
                task = call.handler
                request = self.requests_for(cast(AnyTask, task))
            yield request(call.args, call.kwargs)

    def _after_the_outbox(self, requests: Iterator[TaskRequest]) -> Iterator[TaskRequest]:
        """Before the first request with a key, moves the outbox's keyed rows, to keep key order."""
        for request in requests:
            if request.key is not None:
                self._outbox.empty_of_keys()
                yield from chain([request], requests)
            else:
                yield request

    def _send(self, batch: list[NewTask]) -> Sequence[prepared.Answer | None]:
        if self._is_in_transaction:
            # `unique` and `debounce` need the lock that only the store's own commits take.
            is_compared = any(new.unique or new.debounce is not None for new in batch)
            if is_compared or not self.registry.shares_database:
                return self._write(batch)
        if self._outbox.with_keys(_keys(batch)):
            return self._write(batch)
        if self._is_in_transaction:
            return self._stage(batch)
        return prepared.send_now(self._service, batch)

    def _stage(self, batch: list[NewTask]) -> Sequence[prepared.Answer]:
        try:
            answers = prepared.stage(self._service, batch, self._connection)
        except StoreError as error:
            raise StoreError(NOT_MIGRATED) from error
        if self._connection.in_atomic_block:
            _to_notify.add(self._connection)
            self._connection.on_commit(partial(_wake_workers, self._connection))
        return answers

    def _write(self, batch: list[NewTask]) -> Sequence[prepared.Answer | None]:
        rows, answers = self._outbox.write(batch, ids_may_repeat=self._has_own_ids)
        self._written = _Written(self.registry, self._connection, rows, batch)
        if not self._is_in_transaction:
            self._written()
        elif self._connection.in_atomic_block:  # A sweep finds the rows of a manual transaction.
            self._connection.on_commit(self._written)
        return answers


class _Transaction(NamedTuple):
    """Tells a handler's later runs that the transaction of its enqueue has committed."""

    connection: Any

    async def follow(self, staged: str, note: Callable[[str], Coroutine[Any, Any, None]]) -> None:
        if self.connection.in_atomic_block:
            self.connection.on_commit(lambda: prepared.run_blocking(note("committed")))

    async def has_committed(self, noted: str) -> bool:
        return True


class _Written:
    """The `on_commit` callback that moves one write's outbox rows to the store.

    The first such callback of a commit moves the rows of the others too.

    Django holds the only lasting reference, so a rollback also removes this from `_unmoved`.
    """

    def __init__(
        self, registry: services.Registry, connection: Any, rows: list[Row], batch: list[NewTask]
    ) -> None:
        self._outbox, self._rows, self._keys = registry.outbox, rows, _keys(batch)
        self._id = batch[0].id if len(batch) == 1 else None
        self.stored: sluicegate.Task | None = None  # What the store answered for a lone task.
        self._unmoved = _unmoved.setdefault(connection, WeakSet())
        self._unmoved.add(self)

    def __call__(self) -> None:
        if self not in self._unmoved:
            return
        together = [each for each in self._unmoved if each._outbox is self._outbox]
        self._unmoved.difference_update(together)
        by_id = {each._id: each for each in together}
        try:
            earlier = self._outbox.with_keys(key for each in together for key in each._keys)
            rows = sorted({*earlier, *(row for each in together for row in each._rows)})
            for new, submission in self._outbox.move(rows):
                if written := by_id.get(new.id):
                    written.stored = submission.task
        except (Error, SluicegateError) as error:  # The commit stands, so its caller must go on.
            log.warning("tasks stay in the outbox until a worker moves them: %s", error)


class _Announcement:
    """An enqueue's `on_commit` callback. Until it runs, only its transaction can see the task.

    Django holds the only strong reference, so a rollback also removes this from `_pending`.
    """

    def __init__(
        self, sender: type, connection: Any, result: Result, written: _Written | None
    ) -> None:
        self._sender, self.result, self._written = sender, result, written
        self.key = id(connection), result.id

    def __call__(self) -> None:
        _pending.pop(self.key, None)
        if stored := self._written and self._written.stored:
            object.__setattr__(self.result, "enqueued_at", results.local(stored.accepted_at))
            if stored.id != self.result.id:  # `unique` has kept an earlier task.
                return
        signals.task_enqueued.send_robust(self._sender, task_result=self.result)


_pending: WeakValueDictionary[tuple[int, str], _Announcement] = WeakValueDictionary()
"""The staged tasks that wait for a commit, by their connection and their task's id."""

_unmoved: WeakKeyDictionary[Any, WeakSet[_Written]] = WeakKeyDictionary()
"""The outbox rows that wait for a commit, by their connection."""

_to_notify: WeakSet[Any] = WeakSet()
"""The connections that have staged tasks since their last NOTIFY."""


def _wake_workers(connection: Any) -> None:
    """Sends one NOTIFY for each commit.

    Every enqueue registers this callback, since the rollback of a savepoint drops those inside it.
    """
    if connection in _to_notify:
        _to_notify.discard(connection)
        # Inside the transaction, NOTIFY would have held a global lock through its commit.
        # If it fails, the tasks are still stored, and a worker's next heartbeat finds them.
        with suppress(Error), connection.cursor() as cursor:
            cursor.execute("NOTIFY sluicegate")


def _one_by_one(backend: BaseTaskBackend, calls: Iterable[Any]) -> None:
    for call in calls:
        backend.enqueue(call.handler, call.args, call.kwargs)


def _keys(batch: list[NewTask]) -> set[str]:
    return {new.key for new in batch if new.key}
