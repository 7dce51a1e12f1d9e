"""`schedule`: declares a schedule on a Django task, for the workers of that task's backend."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, Unpack

from django import tasks
from django.conf import settings
from msgspec import UNSET

from sluicegate import Call, Handlers, call
from sluicegate.django.declarations import AnyTask
from sluicegate.models.schedules import TickOptions

_Work = TypeVar("_Work", bound=AnyTask | Call[Any])


class Schedule(NamedTuple):
    backend: str
    add_to: Callable[[Handlers], object]


declared: list[Schedule] = []


def schedule(
    cron: str | None = None,
    *,
    input: Any = UNSET,
    name: str | None = None,
    **options: Unpack[TickOptions],
) -> Callable[[_Work], _Work]:
    """Enqueue a task on a schedule. Put it above `@task`, or give it a `call` of one.

    It takes what `Service.schedule` does, but `cron` is in the project's `TIME_ZONE` by default.
    Other backends ignore it. Raises `TypeError` or `ValueError` if the schedule is not valid.
    """
    if isinstance(cron, str) and "TZ=" not in cron:
        options.setdefault("timezone", settings.TIME_ZONE or "UTC")
    # A trial finds a bad option on the line that has it, while apps may still be loading.
    trial = Handlers()
    on_trial = trial.schedule(cron, name=name, **options)

    def declare(work: _Work) -> _Work:
        task: Any = work.handler if isinstance(work, Call) else work
        if not isinstance(task, tasks.Task):
            raise TypeError(f"put @schedule above @task: {task!r} is not a task")

        def add_to(handlers: Handlers) -> None:
            handlers.schedule(cron, input=input, name=name, **options)(work)  # type: ignore[type-var]

        declared.append(Schedule(task.backend, add_to))
        return work

    on_trial(call(trial.task(name="task")(lambda: None)))
    return declare
