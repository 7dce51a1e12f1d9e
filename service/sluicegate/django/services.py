"""The `Service` behind each backend, and the kinds that stand for its tasks.

Django makes a backend object for each thread and async task, so what they share is kept here.
"""

import hashlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

import django
from django.apps import apps
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist

import sluicegate
from sluicegate import Handlers, InvalidRequest, TaskNotFound
from sluicegate.django import declarations, options, results
from sluicegate.django.declarations import AnyTask, options_of
from sluicegate.django.outbox import Outbox
from sluicegate.django.results import Result
from sluicegate.django.running import AsyncHandler, Parameters, Runner, SyncHandler
from sluicegate.django.sites import Site
from sluicegate.models.handlers import RunOptions

MAX_KIND = 100


class Registry:
    """A service, and the Django task that each of its kinds runs."""

    def __init__(self, backend: BaseTaskBackend, **overrides: Any) -> None:
        self._backend = backend
        self.runner = Runner(type(backend), self.describe)
        self._tasks: dict[str, AnyTask] = {}
        self._has_discovered = False
        self._postgres = options.postgres_address(backend)
        arguments = options.service_arguments(backend) | overrides
        arguments["hooks"].append(self.runner)
        self._resources = arguments.pop("resources", None) or nullcontext
        self.service = sluicegate.Service(**arguments, resources=self._while_running)
        self.site, self.outbox = Site(backend, self.service), Outbox(backend, self.service)
        self.service.configure(is_under_test=options.is_testing())

    @property
    def shares_database(self) -> bool:
        """Whether the store is in the project's database. `--store` can move it elsewhere."""
        return self.service.settings.store == self._postgres

    def discover(self) -> "sluicegate.Service":
        """The service, with every task of the project declared on it."""
        if not self._has_discovered:
            for task in declarations.discover(options.imports(self._backend)):
                for queue in (None, *self._other_queues()):
                    if (queue or task.queue_name) in (self._backend.queues or [task.queue_name]):
                        self._declare(task, queue)
            self._has_discovered = True
        return self.service

    def kind_of(self, task: AnyTask) -> str:
        declared = declarations.declaration_of(task)
        if options_of(task, RunOptions) != options_of(declared, RunOptions):
            raise InvalidTask(
                f"{task.module_path} is declared twice, with different options: give each"
                " declaration its own function."
            )
        if task.queue_name == declared.queue_name:
            return self._declare(declared, None)
        if shared := options_of(task, RunOptions).keys() & {"limit", "rate"}:
            raise InvalidTask(
                f"{task.module_path} has a {min(shared)}, which holds only on its own queue,"
                f" {declared.queue_name!r}: it cannot be sent to {task.queue_name!r}."
            )
        if not self._backend.queues:
            raise InvalidTask(
                f"No worker could know of {task.module_path} on the queue {task.queue_name!r}:"
                " list the queues in the backend's QUEUES."
            )
        return self._declare(declared, task.queue_name)

    def describe(self, id_or_task: str | sluicegate.Task) -> Result:
        blocking, stored = self.service.blocking, id_or_task
        try:
            if not isinstance(stored, sluicegate.Task):
                stored = blocking.get(stored)
            attempts = blocking.attempts(stored.id) if results.has_history(stored) else []
        except (TaskNotFound, InvalidRequest):
            raise TaskResultDoesNotExist(getattr(stored, "id", stored)) from None
        if stored.kind not in self._tasks:
            self.discover()
        if (task := self._tasks.get(stored.kind)) is None:
            raise TaskResultDoesNotExist(
                f"{stored.id} is of the kind {stored.kind!r}, which is no task of this backend"
            )
        return results.of(task, stored, attempts)

    @asynccontextmanager
    async def _while_running(self, service: "sluicegate.Service") -> AsyncIterator[None]:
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
            AsyncHandler(self.runner, Parameters.of(task))
            if inspect.iscoroutinefunction(task.func)
            else SyncHandler(self.runner, self._reduce, Parameters.of(task))
        )
        with _lock:
            try:
                if kind not in self._tasks:
                    _add(self.service, kind, task, handler)
            except RuntimeError:
                raise InvalidTask(
                    f"{task.module_path} was declared after this worker started: add its module to"
                    " the backend's OPTIONS['imports']."
                ) from None
            self._tasks[kind] = task
        return kind

    def _reduce(self) -> tuple[Any, ...]:
        settings = self.service.settings
        return _handler_in_process, (self._backend.alias, settings.store, settings.schema)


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


def _handler_in_process(alias: str, store: str, schema: str, parameters: Parameters) -> SyncHandler:
    if not apps.ready:
        django.setup()
    registry = of(task_backends[alias])
    registry.discover().configure(store=store, schema=schema)
    registry.runner.keeps_exceptions = False  # `ended` runs in the node's process, not here.
    return SyncHandler(registry.runner, registry._reduce, parameters)


_lock = threading.RLock()
_registries: dict[tuple[str, bool], Registry] = {}


def of(backend: BaseTaskBackend) -> Registry:
    key = backend.alias, options.is_testing()
    if (registry := _registries.get(key)) is None:
        registry = _registries.setdefault(key, Registry(backend))
    return registry


def forget() -> None:
    """The next use of a backend makes its service anew."""
    while _registries:
        _registries.popitem()[1].service.blocking.close()


@receiver(setting_changed)
def _follow_settings(setting: str, **_: Any) -> None:
    if setting == "TASKS":
        forget()
