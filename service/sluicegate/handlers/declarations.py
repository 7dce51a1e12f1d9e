"""`Handlers`: the decorators that declare handlers and schedules. A `Service` has them too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, Unpack, overload

from msgspec import UNSET, structs

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.handlers.signature import Signature
from sluicegate.models.handlers import TASK_OPTIONS, TaskOptions, check_name
from sluicegate.models.options import checked, refuse_unknown
from sluicegate.models.schedules import SCHEDULE_OPTIONS, TickOptions
from sluicegate.models.tasks import Call
from sluicegate.schedules.schedule import Schedule

_F = TypeVar("_F", bound=Callable[..., Any])
_Work = TypeVar("_Work", bound=Callable[..., Any] | Call[Any])


class Handlers:
    """Handlers and schedules, for a module that does not import the service. See `include`."""

    def __init__(self) -> None:
        self._catalog = Catalog()
        self._schedules: dict[str, Schedule] = {}
        self._is_included = False

    @overload
    def task(self, function: _F, /, **options: Unpack[TaskOptions]) -> _F: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[_F], _F]: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Any
    ) -> Callable[..., Any]:
        """Declare a handler, and return the function as it was. See `TaskOptions`.

        Raises `TypeError` or `ValueError` if the function or an option is not valid.

        An object with an `async def __call__`, or a `partial` of an `async def`, counts as an
        `async def`. If a plain `def` returns an awaitable, as a decorator's wrapper may, the `def`
        runs in a thread and the awaitable then runs on the loop. A wrapper that needs the loop
        itself must be an `async def`.
        """
        options = checked("task", options, TASK_OPTIONS)
        name = options.pop("name")

        def declare(function: _F) -> _F:
            self._check_can_declare()
            kind = getattr(function, "__name__", "") if name is None else name
            self._catalog.add(Handler(kind=kind, signature=Signature(function, kind), **options))
            return function

        if isinstance(function, str):
            raise TypeError(f"give the kind by keyword: @service.task(name={function!r})")
        return declare if function is None else declare(function)

    def schedule(
        self,
        cron: str | None = None,
        *,
        input: Any = UNSET,
        name: str | None = None,
        **options: Unpack[TickOptions],
    ) -> Callable[[_Work], _Work]:
        """Submit a handler's task on a schedule. Put it above `@service.task`, or give it a `call`.

        `input` is the input of every run. `name` starts each run's id; it is the kind by default,
        so a second schedule needs its own. `ScheduleOptions` says what the rest mean.

        Raises `TypeError` or `ValueError` if the schedule is not valid.
        """
        refuse_unknown("schedule", options, SCHEDULE_OPTIONS)
        if not isinstance(cron, str | None):
            raise TypeError(
                'schedule takes a cron expression, such as "@daily", or an interval as every=;'
                f" it was given a {type(cron).__name__}"
            )

        def declare(work: _Work) -> _Work:
            self._check_can_declare()
            if callable(work) and not self._catalog.declared_as(work):
                raise TypeError("put @service.schedule above @service.task")
            draft, priority = self._catalog.for_schedule(work, input)
            check_name("schedule", own_name := name or draft.kind)
            try:
                schedule = Schedule.checked(own_name, draft, priority, cron=cron, **options)
            except ValueError as error:
                raise ValueError(f"schedule {own_name!r}: {error}") from None
            self._add_schedule(schedule)
            return work

        return declare

    def include(self, handlers: "Handlers", *, prefix: str = "") -> None:
        """Add the handlers and schedules of another, with `prefix` before each of their names."""
        self._check_can_declare()
        if not isinstance(handlers, Handlers):
            raise TypeError(f"include takes a Handlers, not a {type(handlers).__name__}")
        for handler in [*handlers._catalog.handlers.values()]:
            self._catalog.add(replace(handler, kind=prefix + handler.kind))
        for schedule in [*handlers._schedules.values()]:
            draft = structs.replace(schedule.draft, kind=prefix + schedule.draft.kind)
            check_name("schedule", prefix + schedule.name)
            self._add_schedule(replace(schedule, name=prefix + schedule.name, draft=draft))
        handlers._is_included = True

    @property
    def kinds(self) -> tuple[str, ...]:
        """The names of the handlers that have been declared."""
        return tuple(self._catalog.handlers)

    def _add_schedule(self, schedule: Schedule) -> None:
        if schedule.name in self._schedules:
            raise ValueError(f"there is already a schedule named {schedule.name!r}; see name=")
        self._schedules[schedule.name] = schedule

    def _check_can_declare(self) -> None:
        if self._is_included:
            raise RuntimeError("these handlers have been included already; declare this one first")
