"""Tells a worker process which service it works for.

A worker imports the user's modules afresh. Its copy of the `Service` therefore has the settings
that the module wrote, and none that a command line or a test gave the node. The copy is known by
the module global that holds it or, if none does, by the store that it was declared with.
"""

import importlib
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from sluicegate.errors import DoNotRetry
from sluicegate.hooks import Hooks
from sluicegate.models.settings import Settings


@dataclass(frozen=True, slots=True)
class Origin:
    settings: Settings
    declared_store: tuple[str, str]  # It is an address and a schema.
    home: tuple[str, str] | None  # It is a module's name, and that of the global.
    hook_names: list[str]  # These are the classes of the hooks that have `running`.
    hooks: bytes | str  # It is their pickle, or why there is none.

    def load_hooks(self) -> Sequence[Hooks]:
        """The worker's own if it can find them, as they may hold what cannot be copied."""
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
                " that is a global of a module, or let them be pickled"
            )
        copies: Sequence[Hooks] = pickle.loads(self.hooks)
        return copies

    def is_for(self, service: object, settings: Settings) -> bool:
        copy = self._copy()
        store = settings.store, settings.schema
        return store == self.declared_store if copy is None else service is copy

    def _copy(self) -> Any:
        return self.home and getattr(sys.modules.get(self.home[0]), self.home[1], None)


Describe = Callable[[Settings], Origin]
"""It is `describe`, with all but the node's settings given."""

current: Origin | None = None
"""It is set in a worker process, and so in that process's forks."""


def describe(
    service: object, declared_store: tuple[str, str], hooks: Sequence[Hooks], settings: Settings
) -> Origin:
    pickled: bytes | str
    try:
        pickled = pickle.dumps(hooks)
    except Exception as error:
        pickled = str(error)
    settings = replace(settings, clock=None, store_factory=None, authorize=None)
    return Origin(settings, declared_store, _home_of(service), _names(hooks), pickled)


def _names(hooks: Sequence[Hooks]) -> list[str]:
    return [type(each).__qualname__ for each in hooks]


def _home_of(service: object) -> tuple[str, str] | None:
    """Modules are listed as their imports end, so the one that made it precedes its importers."""
    modules = sorted(sys.modules.copy().items(), key=lambda item: item[0].endswith("_main__"))
    for module_name, module in modules:
        if issubclass(type(module), ModuleType):
            # Asking a lazy module for its attributes in the usual way would load it.
            for name, value in object.__getattribute__(module, "__dict__").copy().items():
                if value is service:
                    return module_name, name
    return None
