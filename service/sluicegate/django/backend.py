"""The backend: what `enqueue`, `get_result` and the system checks call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend

import sluicegate
from sluicegate.django import checks, declarations, enqueuing, services
from sluicegate.django.declarations import AnyTask, Task
from sluicegate.django.results import Result


class Backend(BaseTaskBackend):
    task_class = Task
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    @property
    def service(self) -> "sluicegate.Service":
        """The service behind this backend, to cancel, retry, signal, pause and schedule with."""
        registry = services.of(self)
        enqueuing.act_out_commits(self)
        return registry.discover()

    def validate_task(self, task: AnyTask) -> None:
        super().validate_task(task)
        if declarations.is_new(task):  # A bad option is refused on the line that declares it.
            services.check_options(task)
            declarations.declaration_of(task)

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
        """Inside a transaction, the task exists only if that commits."""
        return enqueuing.enqueue(self, task, args, kwargs)

    def enqueue_many(self, calls: Iterable[Any]) -> None:
        """What `sluicegate.django.enqueue_many` does with the calls of this backend's tasks."""
        enqueuing.enqueue_all(self, calls)

    def get_result(self, result_id: str) -> Result:
        return enqueuing.get_result(self, str(result_id))

    def check(self, **kwargs: Any) -> list[Any]:
        return list(checks.problems(self))


def backends() -> Iterator[Backend]:
    return (each for each in task_backends.all() if isinstance(each, Backend))
