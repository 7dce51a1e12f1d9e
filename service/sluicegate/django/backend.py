"""The backend: what `enqueue`, `get_result` and the system checks call."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from django.db import Error, connections
from django.tasks import signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.utils import timezone

import sluicegate
from sluicegate import StoreError, Submission, TaskRequest
from sluicegate.django import checks, declarations, options, results, services
from sluicegate.django.declarations import AnyTask, Task
from sluicegate.django.results import Result
from sluicegate.models.submits import RootOptions


class Backend(BaseTaskBackend):
    task_class = Task
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    @property
    def service(self) -> "sluicegate.Service":
        """The service behind this backend, to cancel, retry, signal, pause and schedule with."""
        return services.of(self).discover()

    def validate_task(self, task: AnyTask) -> None:
        super().validate_task(task)
        if declarations.is_new(task):  # A bad option is refused on the line that declares it.
            services.check_options(task)
            declarations.declaration_of(task)

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
        """Inside a transaction, the task exists only if that commits."""
        self.validate_task(task)
        if task.backend != self.alias:
            task = task.using(backend=self.alias)
        registry = services.of(self)
        service, kind = registry.service, registry.kind_of(task)
        input = {"args": results.as_json(args), "kwargs": results.as_json(kwargs)}
        given = _submit_options(task)

        def submit(connection: Any = None) -> Submission:
            return service.blocking.submit(kind, input, connection=connection, **given)

        def result_of(submission: Submission) -> Result:
            if submission.accepted or not results.has_history(submission.task):
                return results.of(task, submission.task)
            return registry.describe(submission.task)

        def announce(submission: Submission, result: Result) -> None:
            object.__setattr__(result, "enqueued_at", results.local(submission.task.accepted_at))
            if submission.accepted:
                signals.task_enqueued.send_robust(type(self), task_result=result)

        connection = connections[options.database(self)]
        if not _is_in_transaction(connection):
            result = result_of(submission := submit())
            announce(submission, result)
        elif registry.shares_database and not (given.get("unique") or "debounce" in given):
            result = result_of(submission := _naming_migrate(submit, connection))
            if connection.in_atomic_block:
                _to_notify.add(connection)
                connection.on_commit(partial(_wake_workers, connection))
                _OnCommit(connection, result, lambda: announce(submission, result))
            else:  # Django does not say when a manual transaction commits.
                announce(submission, result)
        else:
            service.check(TaskRequest(kind, input, **given))  # After the commit it is too late.
            result = results.unstored(task, str(given["id"]), input["args"], input["kwargs"])
            _OnCommit(connection, result, lambda: announce(submit(), result))
        return result

    def get_result(self, result_id: str) -> Result:
        pending = _pending.get((id(connections[options.database(self)]), str(result_id)))
        if pending and pending.result.backend == self.alias:
            return pending.result
        return services.of(self).describe(str(result_id))

    def check(self, **kwargs: Any) -> list[Any]:
        return list(checks.problems(self))


def backends() -> Iterator[Backend]:
    return (each for each in task_backends.all() if isinstance(each, Backend))


class _OnCommit:
    """The rest of an enqueue. Until it runs, only its own transaction can see the task.

    Django holds the only strong reference, so a rollback also removes it from `_pending`.
    """

    def __init__(self, connection: Any, result: Result, finish: Callable[[], None]) -> None:
        self.result, self._finish, self._key = result, finish, (id(connection), result.id)
        connection.on_commit(self)
        _pending.setdefault(self._key, self)

    def __call__(self) -> None:
        _pending.pop(self._key, None)
        self._finish()


_pending: WeakValueDictionary[tuple[int, str], _OnCommit] = WeakValueDictionary()
"""The enqueues that wait for a commit, by their connection and their task's id."""

_to_notify: WeakSet[Any] = WeakSet()
"""The connections that have stored tasks since their last NOTIFY."""


def _wake_workers(connection: Any) -> None:
    """Notifies once for each commit. Every enqueue registers it, as a savepoint may drop some."""
    if connection in _to_notify:
        _to_notify.discard(connection)
        # Inside the transaction, NOTIFY would have held a global lock through its commit.
        # If it fails, the tasks are still stored, and a worker's next heartbeat finds them.
        with suppress(Error), connection.cursor() as cursor:
            cursor.execute("NOTIFY sluicegate")


def _is_in_transaction(connection: Any) -> bool:
    # Asking a closed connection about autocommit would open it.
    return bool(
        connection.in_atomic_block
        or (connection.connection is not None and not connection.get_autocommit())
    )


def _submit_options(task: AnyTask) -> dict[str, Any]:
    given: dict[str, Any] = {"id": uuid.uuid4().hex, "priority": int(task.priority)}
    given |= declarations.options_of(task, RootOptions)
    if moment := task.run_after:
        if timezone.is_naive(moment):
            moment = timezone.make_aware(moment, timezone.get_default_timezone())
        meta = {**given.get("meta", {}), results.RUN_AFTER: moment.isoformat()}
        given |= {"run_at": moment.astimezone(UTC), "meta": meta}
    return given


def _naming_migrate(submit: Callable[[Any], Submission], connection: Any) -> Submission:
    try:
        return submit(connection)
    except StoreError as error:
        raise StoreError("the database has no store for tasks: run `manage.py migrate`") from error
