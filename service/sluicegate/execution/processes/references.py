"""Names a handler's function so that a worker process can find it.

pickle finds a function by its name in its module. A decorator above `@service.task` gives that name
to something else, which still holds the function. So the function is then named by the path to it,
through attributes and closures, and the worker follows that path in its own copy of the module.
"""

import functools
import importlib
import pickle
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal

MAX_VISITS = 100_000

_Step = tuple[Literal["attribute", "item", "cell"], Any]


def pickled(function: Callable[..., Any]) -> bytes:
    try:
        return pickle.dumps(function)
    except Exception:
        if not isinstance(function, Hashable) or (path := _path_to(function)) is None:
            raise
        return pickle.dumps(_Reference(function.__module__, path))


class _Reference:
    def __init__(self, module: str, path: tuple[_Step, ...]) -> None:
        self._arguments = module, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, self._arguments


def _follow(module: str, path: tuple[_Step, ...]) -> Any:
    found: Any = importlib.import_module(module)
    for kind, key in path:
        if kind == "attribute":
            found = getattr(found, key)
        else:
            found = found[key] if kind == "item" else found.__closure__[key].cell_contents
    return found


@functools.lru_cache(maxsize=1024)
def _path_to(function: Callable[..., Any]) -> tuple[_Step, ...] | None:
    """It looks under the function's own name first, and then in the rest of its module."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    members = vars(module).copy() if module else {}
    own_name = getattr(function, "__qualname__", "").partition(".")[0]
    for names in (members.keys() & {own_name}, [name for name in members if name[:2] != "__"]):
        pending: deque[tuple[Any, tuple[_Step, ...]]]
        pending = deque((members[name], (("attribute", name),)) for name in names)
        seen: dict[int, Any] = {}
        while pending and len(seen) < MAX_VISITS:
            holder, path = pending.popleft()
            if holder is function:
                return path
            if id(holder) not in seen:
                seen[id(holder)] = holder
                with suppress(Exception):  # A proxy may refuse to be looked at.
                    pending += [(held, (*path, step)) for step, held in _held_by(holder)]
    return None


def _held_by(holder: Any) -> Iterator[tuple[_Step, Any]]:
    kind = type(holder)
    if issubclass(kind, ModuleType):
        return
    if kind is dict:
        yield from (
            (("item", key), each) for key, each in holder.copy().items() if type(key) is str
        )
    elif kind in (list, tuple):
        yield from ((("item", index), each) for index, each in enumerate(holder[:1000]))
    elif kind is FunctionType:
        for index, cell in enumerate(holder.__closure__ or ()):
            with suppress(ValueError):  # The cell is empty.
                yield ("cell", index), cell.cell_contents
        yield from (
            (("attribute", n), getattr(holder, n)) for n in ("__defaults__", "__kwdefaults__")
        )
    if kind not in (FunctionType, type):
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType and (kind is MethodType or name[:2] != "__"):
                    with suppress(AttributeError):
                        yield ("attribute", name), slot.__get__(holder)
    for name, each in dict(getattr(holder, "__dict__", {})).items():
        yield ("attribute", name), each
