"""Django's `Task` with Sluicegate's options, and the search for every declared task."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, make_dataclass, replace
from datetime import datetime
from importlib import import_module
from types import ModuleType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import django
from django import tasks
from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string, module_has_submodule

from sluicegate.models.handlers import RunOptions
from sluicegate.models.submits import RootOptions

P = ParamSpec("P")
R = TypeVar("R")

if TYPE_CHECKING:
    AnyTask = tasks.Task[..., Any]
    _Base = tasks.Task
else:
    AnyTask = tasks.Task
    _Base = make_dataclass(
        "_Base",
        [
            (name, Any, field(default=None, hash=False))  # Some are dicts.
            for name in RunOptions.__annotations__ | RootOptions.__annotations__
        ],
        bases=(tasks.Task, Generic[P, R]),  # Django's class is generic only in its stubs.
        frozen=True,
        kw_only=True,
    )


class _Options(RunOptions, RootOptions, total=False):
    priority: int
    queue_name: str
    backend: str


@dataclass(frozen=True, kw_only=True)
class Task(_Base[P, R]):
    """Django's `Task`, with a field for each of `RunOptions` and `RootOptions`.

    An option that is `None` has Sluicegate's default. Other backends ignore them all.
    """

    do_not_call_in_templates: ClassVar[bool] = True

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the function here and now, as calling any handler does."""
        return self.func(*args, **kwargs)

    if django.VERSION < (6, 1):  # A `process=True` task sends its children to the node as pickles.

        def __reduce__(self) -> tuple[Any, ...]:
            own = {each.name: getattr(self, each.name) for each in fields(self)}
            return _unpickle, (own | {"func": self.module_path},)

    def using(
        self,
        *,
        priority: int | None = None,
        queue_name: str | None = None,
        run_after: datetime | None = None,
        backend: str | None = None,
        **options: Unpack[RootOptions],
    ) -> Self:
        """A copy with these options. One that is `None` stays as it was."""
        for name in options.keys() - RootOptions.__annotations__.keys():
            advice = ": give it to @task" if name in RunOptions.__annotations__ else ""
            raise TypeError(f"using() does not take {name!r}{advice}")
        changes: dict[str, Any] = dict(
            options, priority=priority, queue_name=queue_name, run_after=run_after, backend=backend
        )
        return replace(self, **{name: new for name, new in changes.items() if new is not None})


def _unpickle(own: dict[str, Any]) -> AnyTask:
    return Task(**own | {"func": import_string(own["func"]).func})


class _WithContext(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R]: ...


class _WithoutContext(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(function: Callable[P, R], /, **options: Unpack[_Options]) -> Task[P, R]: ...
@overload
def task(*, takes_context: Literal[True], **options: Unpack[_Options]) -> _WithContext: ...
@overload
def task(*, takes_context: bool = False, **options: Unpack[_Options]) -> _WithoutContext: ...
def task(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Django's `@task` with Sluicegate's options, whichever backend is configured."""
    defaults: dict[str, Any] = {"priority": 0, "queue_name": "default", "backend": "default"}

    def declare(function: Callable[..., Any]) -> AnyTask:
        return Task(func=function, run_after=None, **defaults | options)

    return declare if function is None else declare(function)


def options_of(task: AnyTask, kind: type) -> dict[str, Any]:
    """The options of one kind that a task sets. A task made for another backend has none."""
    found = {name: getattr(task, name, None) for name in kind.__annotations__}
    return {name: value for name, value in found.items() if value is not None}


_first_seen: dict[str, AnyTask] = {}


def is_new(task: AnyTask) -> bool:
    """Whether this is the first task seen for its function."""
    first = _first_seen.get(task.module_path)
    return first is None or first.func is not task.func


def declaration_of(task: AnyTask) -> AnyTask:
    """The task as its decorator made it, before any `using`."""
    if is_new(task):
        # A task of another backend arrives as a copy made by `using`. Its module has the original.
        named = getattr(sys.modules.get(task.func.__module__), task.name, None)
        is_original = isinstance(named, tasks.Task) and named.func is task.func
        _first_seen[task.module_path] = cast(AnyTask, named) if is_original else task
    return _first_seen[task.module_path]


def known() -> list[AnyTask]:
    """Every task that has been declared so far."""
    return [*_first_seen.values()]


def search(modules: Iterable[str]) -> bool:
    """Imports the places where tasks are kept, so that every task is `known`.

    Returns false, and imports nothing, if the project's apps or one of those places are loading.
    Another of them may need a name from further down that file.
    """
    if not apps.ready:
        return False
    names = [f"{app.name}.tasks" for app in apps.get_app_configs() if _has_tasks(app.module)]
    urls = getattr(settings, "ROOT_URLCONF", None)
    places = [*names, *modules, urls, *(each.func.__module__ for each in known())]
    if _is_importing({f"{each}." for each in places if each != "__main__"}):
        return False
    for name in (*names, *modules):
        _import_with_submodules(name)
    if urls:
        import_module(urls)
    # `using` can send another backend's task to this one. Django tells only that backend of its
    # declaration, so the top level of each loaded module is searched as well.
    for module in sys.modules.copy().values():
        if type(module) is ModuleType:
            # `isinstance` would wake lazy objects, such as Django's own settings.
            for each in [*vars(module).values()]:
                if tasks.Task in type(each).__mro__:
                    declaration_of(each)
    return True


def _is_importing(packages: set[str]) -> bool:
    return any(
        frame.f_code.co_name == "<module>"
        and f"{frame.f_globals.get('__name__')}.".startswith(tuple(packages))
        for frame, _ in traceback.walk_stack(None)
    )


def _has_tasks(module: ModuleType | None) -> bool:
    return module is not None and module_has_submodule(module, "tasks")


def _import_with_submodules(name: str) -> None:
    for each in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
        if not each.name.startswith(("__", "test_")) and each.name not in ("tests", "conftest"):
            _import_with_submodules(f"{name}.{each.name}")
