"""`Handlers`: the decorators that declare handlers and schedules. A `Service` has them too."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import tzinfo
from typing import Any, TypedDict, TypeVar, Unpack, overload

from msgspec import UNSET, structs

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler, check_name
from sluicegate.handlers.signature import Signature
from sluicegate.models.tasks import Call, Duration, GroupName
from sluicegate.schedules.schedule import Schedule

_F = TypeVar("_F", bound=Callable[..., Any])
_Work = TypeVar("_Work", bound=Callable[..., Any] | Call[Any])


class TaskOptions(TypedDict, total=False):
    """Each but `name` is a field of `Handler`, which has its default."""

    name: str | None
    default: bool
    retries: int
    backoff: Duration
    timeout: Duration | None
    process: bool
    rerun: bool
    limit: int | None
    rate: tuple[int, Duration] | None
    queue: str
    signals: Mapping[str, Any] | None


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
        """Declare a handler. The function is returned as it was.

        Args:
            name: The kind. The default is the function's name.
            default: Use it for requests that name no kind.
            retries: How many more attempts follow a failure or a timeout. The default is none.
            backoff: The wait before the first retry, 1 s by default. It doubles, up to an hour.
            timeout: How long an attempt may run before it is interrupted and fails.
            process: Run this plain `def` in a worker process, not a thread.
            rerun: False fails it after a crash, when it may have been half done.
            limit: How many may run at once, across all nodes.
            rate: `(starts, period)`: how many may start in any such period, across all nodes.
            queue: Only nodes of this queue run it. The default is `"default"`.
            signals: The type of each signal, by name. The sender of any other is refused.
        """
        for unknown in options.keys() - TaskOptions.__annotations__.keys():
            raise TypeError(f"task() got an unexpected keyword argument {unknown!r}")
        name = options.pop("name", None)

        def declare(function: _F) -> _F:
            self._check_can_declare()
            kind = getattr(function, "__name__", "") if name is None else name
            self._catalog.add(Handler(kind, Signature(function, kind), **options))
            return function

        if isinstance(function, str):
            raise TypeError(f"give the kind by keyword: @service.task(name={function!r})")
        return declare if function is None else declare(function)

    def schedule(
        self,
        cron: str | None = None,
        *,
        timezone: str | tzinfo = "UTC",
        every: Duration | None = None,
        input: Any = UNSET,
        name: str | None = None,
        catch_up: Duration | None = None,
        group: GroupName | None = None,
    ) -> Callable[[_Work], _Work]:
        """Submit a handler's task on a schedule. Put it above `@service.task`, or give it a `call`.

        Args:
            cron: A cron expression, read in `timezone`.
            every: Or an interval, counted from 1970 so that all nodes agree.
            input: The input of every run.
            name: Starts each run's id. The default is the kind; a second schedule needs its own.
            catch_up: How late a tick may still be submitted. By default, until the next is due.
            group: The group of every run.
        """
        if not isinstance(cron, str | None):
            raise TypeError(
                'schedule takes a cron expression, such as "@daily", or an interval as every=;'
                f" it was given a {type(cron).__name__}"
            )

        def declare(work: _Work) -> _Work:
            self._check_can_declare()
            if callable(work) and not self._catalog.declared_as(work):
                raise TypeError("put @service.schedule above @service.task")
            draft = self._catalog.for_schedule(self._catalog.draft(work, input))
            check_name("schedule", own_name := name or draft.kind)
            try:
                schedule = Schedule.checked(
                    own_name,
                    draft,
                    cron=cron,
                    timezone=timezone,
                    every=every,
                    catch_up=catch_up,
                    group=group,
                )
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
