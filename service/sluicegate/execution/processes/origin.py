"""How a worker process finds its service, its hooks and its handlers.

A worker imports the user's modules afresh. Its copy of the `Service` therefore has the settings
that the module wrote, and none that a command line or a test gave the node. The node sends those in
an `Origin`. The copy is known by its name in the module that made it or, if it is no global there,
by the store that it was declared with.
"""

import importlib
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sluicegate.errors import DoNotRetry
from sluicegate.handlers.catalog import process_functions
from sluicegate.handlers.handler import Handler
from sluicegate.hooks import Hooks
from sluicegate.models.settings import Settings
from sluicegate.runtime import interpreter


@dataclass(frozen=True, slots=True)
class Origin:
    settings: Settings
    declared_store: tuple[str, str]  # An address and a schema.
    home: tuple[str, str] | None  # The names of the service's module and of its global there.
    hook_names: list[str]  # The classes of the hooks that have `running`.
    hooks: bytes | str  # Their pickle, or why they have none.

    def load_hooks(self) -> Sequence[Hooks]:
        """Prefers the hooks of the worker's own copy, as they may hold what cannot be pickled."""
        if not self.hook_names:
            return ()
        if self.home:
            with suppress(ModuleNotFoundError):  # The node may have loaded it from a file's path.
                importlib.import_module(self.home[0])
        own: Sequence[Hooks] = copy._catalog.hooks.running if (copy := self._copy()) else ()
        if _names(own) == self.hook_names:
            return own
        if isinstance(self.hooks, str):
            raise DoNotRetry(
                f"the hooks cannot reach a worker process ({self.hooks}): give them to a Service"
                " that is a global of the module that makes it, or let them be pickled"
            )
        copies: Sequence[Hooks] = pickle.loads(self.hooks)
        return copies

    def is_for(self, service: object, settings: Settings) -> bool:
        copy = self._copy()
        store = settings.store, settings.schema
        return store == self.declared_store if copy is None else service is copy

    def _copy(self) -> Any:
        return self.home and getattr(sys.modules.get(self.home[0]), self.home[1], None)


current: Origin | None = None
"""Set in a worker process, and so in that process's forks."""


class Declaration:
    """Where a `Service` was made, and with which store. Make it in the service's constructor."""

    def __init__(self, settings: Settings) -> None:
        self._store = settings.store, settings.schema
        self._globals = interpreter.globals_of_running_module()

    def describe(self, service: object, hooks: Sequence[Hooks], settings: Settings) -> Origin:
        pickled: bytes | str
        try:
            pickled = pickle.dumps(hooks)
        except Exception as error:
            pickled = str(error)
        module = self._globals.get("__name__")
        name = next((name for name, each in self._globals.copy().items() if each is service), None)
        home = (module, name) if module and name else None
        settings = replace(settings, clock=None, authorize=None)
        return Origin(settings, self._store, home, _names(hooks), pickled)


Describe = Callable[[Settings], Origin]
"""`Declaration.describe`, with all but the node's settings given."""


def pickle_function(handler: Handler) -> bytes:
    """pickle finds a function by its name, but a decorator above `@service.task` takes that name.

    The worker then imports the function's module, and finds it among the declared handlers.
    """
    function = handler.signature.function
    try:
        return pickle.dumps(function)
    except Exception:
        if not (function.__module__ and hasattr(function, "__qualname__")):
            raise
        return pickle.dumps(_Declared(function.__module__, function.__qualname__, handler.kind))


class _Declared:
    def __init__(self, *key: str) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_declared, self._key


def _find_declared(module: str, name: str, kind: str) -> Callable[..., Any]:
    module = importlib.import_module(module).__name__  # A worker's `__main__` has another name.
    if (function := process_functions.get((module, name, kind))) is None:
        raise pickle.PicklingError(
            f"{kind!r} cannot be pickled, and importing {module} does not declare it:"
            " a process handler needs a function at a module's top level"
        )
    return function


def _names(hooks: Sequence[Hooks]) -> list[str]:
    return [type(each).__qualname__ for each in hooks]
