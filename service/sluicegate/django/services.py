"""The `Service` behind each backend, and the kinds that stand for its tasks.

Django makes a backend object for each thread and async task, so what they share is kept here.
"""

import hashlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import django
from django.apps import apps
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist

import sluicegate
from sluicegate import Handlers, InvalidRequest, TaskNotFound, TaskRequest, Unavailable
from sluicegate.django import adapter, declarations, options, results, schedules
from sluicegate.django.declarations import AnyTask, options_of
from sluicegate.django.outbox import Outbox
from sluicegate.django.results import Result
from sluicegate.django.running import AsyncHandler, Runner, SyncHandler, process_name
from sluicegate.django.sites import Site
from sluicegate.django.test_runs import TestStore, current_test
from sluicegate.models.handlers import RunOptions

MAX_KIND = 100


class Registry:
    """A service, and the Django task that each of its kinds runs."""

    def __init__(self, backend: BaseTaskBackend, **overrides: Any) -> None:
        self._backend = backend
        self.runner = Runner(type(backend), self.describe)
        self._tasks: dict[str, AnyTask] = {}
        self._handlers: dict[str, AsyncHandler | SyncHandler] = {}
        self._has_searched = False
        self._tasks_seen = self._schedules_seen = 0
        self._postgres = options.postgres_address(backend)
        arguments = options.service_arguments(backend) | overrides
        arguments["hooks"].append(self.runner)
        self._resources = arguments.pop("resources", None) or nullcontext
        self.service = sluicegate.Service(**arguments, resources=self._while_running)
        self.site, self.outbox = Site(backend, self.service), Outbox(backend, self.service)
        self.service.configure(adapter=self._request_for)
        self.test_store: TestStore | None = None

    @property
    def shares_database(self) -> bool:
        """Whether the store is in the project's database. `--store` can move it elsewhere."""
        return self.service.settings.store == self._postgres

    def discover(self) -> "sluicegate.Service":
        """The service, with every task of the project declared on it."""
        self._has_searched = self._has_searched or declarations.search(
            options.imports(self._backend)
        )
        # A worker that has started takes no more, and says so if such a task is enqueued.
        with _lock, suppress(RuntimeError):
            for task in declarations.known()[self._tasks_seen :]:
                for queue in (None, *self._other_queues()):
                    if (queue or task.queue_name) in (self._backend.queues or [task.queue_name]):
                        with suppress(InvalidTask):  # Another backend's task may not suit this one.
                            self._declare(task, queue)
                self._tasks_seen += 1
            for schedule in schedules.declared[self._schedules_seen :]:
                if schedule.backend == self._backend.alias:
                    schedule.add_to(self.service)
                self._schedules_seen += 1
        return self.service

    def follow_tests(self) -> None:
        """Gives each test an empty store, so that it never runs what another has left."""
        test = current_test()
        with _lock, suppress(RuntimeError):  # A worker that several tests share keeps its store.
            if self.test_store is None or test not in (None, self.test_store.test):
                self.service.configure(**(store := TestStore(test)).settings)
                self.test_store = store

    def kind_of(self, task: AnyTask) -> str:
        declared = declarations.declaration_of(task)
        if options_of(task, RunOptions) != options_of(declared, RunOptions):
            raise InvalidTask(
                f"{task.module_path} is declared twice, with different options: give each"
                " declaration its own function."
            )
        queue = None if task.queue_name == declared.queue_name else task.queue_name
        if queue and (shared := options_of(task, RunOptions).keys() & {"limit", "rate"}):
            raise InvalidTask(
                f"{task.module_path} has a {min(shared)}, which holds only on its own queue,"
                f" {declared.queue_name!r}: it cannot be sent to {task.queue_name!r}."
            )
        if queue and not self._backend.queues:
            raise InvalidTask(
                f"No worker could know of {task.module_path} on the queue {task.queue_name!r}:"
                " list the queues in the backend's QUEUES."
            )
        try:
            return self._declare(declared, queue)
        except RuntimeError:
            raise InvalidTask(
                f"{task.module_path} was declared after this worker started: add its module to"
                " the backend's OPTIONS['imports']."
            ) from None

    def describe(self, id_or_task: str | sluicegate.Task, worker: str | None = None) -> Result:
        """A task's Django result. The node that runs it gives its own name as `worker`.

        A first attempt then needs no read of `attempts`.
        """
        blocking, attempts = self.service.blocking, []
        if isinstance(stored := id_or_task, sluicegate.Task):
            with suppress(TaskNotFound, Unavailable):  # The snapshot has the outcome all the same.
                attempts = blocking.attempts(stored.id) if stored.attempt else []
        else:
            try:
                stored = blocking.get(stored)
                attempts = blocking.attempts(stored.id) if stored.attempt > bool(worker) else []
            except (TaskNotFound, InvalidRequest):
                raise TaskResultDoesNotExist(id_or_task) from None
        if stored.kind not in self._tasks:
            self.discover()
        if (task := self._tasks.get(stored.kind)) is None:
            raise TaskResultDoesNotExist(
                f"{stored.id} is of the kind {stored.kind!r}, which is no task of this backend"
            )
        return results.of(task, stored, attempts, worker)

    def _request_for(self, work: Any, input: Any) -> TaskRequest | None:
        if isinstance(work, str) and work not in self._tasks:
            self.discover()
        return adapter.request_for(work, input, self.kind_of)

    @asynccontextmanager
    async def _while_running(self, service: "sluicegate.Service") -> AsyncIterator[None]:
        self.discover()  # The service may have been taken while its tasks were being imported.
        await self.site.claim_for_a_worker()
        async with self._resources(service), self.outbox.sweeping():
            yield

    def _other_queues(self) -> list[str]:
        # A task's own queue is among them, for what was enqueued before the task was moved to it.
        return sorted(self._backend.queues) if len(self._backend.queues) > 1 else []

    def _declare(self, declared: AnyTask, queue: str | None) -> str:
        """A queue belongs to a kind, so a task has a kind for each queue that it can go to."""
        alias = self._backend.alias
        kind = _kind(alias, declared.module_path, queue)
        known = self._tasks.get(kind)
        if known is not None and known.func is declared.func:
            return kind
        task = replace(declared, backend=alias, queue_name=queue or declared.queue_name)
        handler = (
            AsyncHandler(task, self.runner)
            if inspect.iscoroutinefunction(task.func)
            else SyncHandler(task, self.runner, partial(self._reduce, kind))
        )
        with _lock:
            if kind not in self._tasks:
                _add(self.service, kind, task, handler)
                self._handlers[kind] = handler
            self._tasks[kind] = task
        return kind

    def _reduce(self, kind: str) -> tuple[Any, ...]:
        alias, settings = self._backend.alias, self.service.settings
        return _handler_in_process, (alias, settings.store, settings.schema, kind, process_name())


def check_options(task: AnyTask) -> None:
    """Raises `InvalidTask` for a bad option. Uses no service, as apps may still be loading."""
    _add(Handlers(), "task", task, _nothing)


def _nothing() -> None:
    pass


def _add(handlers: Handlers, kind: str, task: AnyTask, handler: Callable[..., Any]) -> None:
    given = options_of(task, RunOptions)
    if given.get("process") and inspect.iscoroutinefunction(task.func):
        raise InvalidTask(f"{task.module_path}: process=True needs a plain def, not an async def")
    if options.is_testing():  # Another process would use the project's real database.
        given.pop("process", None)
    try:
        handlers.task(handler, name=kind, queue=task.queue_name, **given)
    except (TypeError, ValueError) as error:
        raise InvalidTask(f"{task.module_path}: {error}") from None


def _kind(alias: str, path: str, queue: str | None) -> str:
    # The alias keeps apart the backends that share a store.
    kind = ("" if alias == "default" else f"{alias}:") + path + (f":{queue}" if queue else "")
    plain = "".join(each if each.isalnum() or each in "_.:-" else "_" for each in kind)
    if plain == kind and len(kind) <= MAX_KIND:
        return kind
    return f"{hashlib.sha256(kind.encode()).hexdigest()[:12]}-{plain[13 - MAX_KIND :]}"


def _handler_in_process(alias: str, store: str, schema: str, kind: str, node: str) -> object:
    if not apps.ready:
        django.setup()
    registry = of(task_backends[alias])
    registry.discover().configure(store=store, schema=schema)
    registry.runner.node = node
    return registry._handlers[kind]


_lock = threading.RLock()
_registries: dict[tuple[str, bool], Registry] = {}


def of(backend: BaseTaskBackend) -> Registry:
    key = backend.alias, options.is_testing()
    if (registry := _registries.get(key)) is None:
        registry = _registries.setdefault(key, Registry(backend))
    if key[1]:
        registry.follow_tests()
    return registry


def forget() -> None:
    """The next use of a backend makes its service anew."""
    while _registries:
        _registries.popitem()[1].service.blocking.close()


@receiver(setting_changed)
def _follow_settings(setting: str, **_: Any) -> None:
    if setting == "TASKS":
        forget()
