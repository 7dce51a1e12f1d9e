"""Finds the objects that a function can get at, without running any of the user's code."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from sluicegate.runtime import interpreter

MOST_STEPS = 10
MOST_OBJECTS = 200

_DATA = {str, bytes, int, float, bool, type(None), list, set}


def reachable(function: Any, is_wanted: Callable[[type], object]) -> list[Any]:
    """Follows arguments, closures, and the globals, attributes and keys that its code names."""
    first = function.func if type(function) is functools.partial else function
    walk = _Walk(first.__module__ if type(first) in (FunctionType, MethodType) else "")
    seen, wanted = {id(function): function}, {}
    for _ in range(MOST_STEPS):
        before = len(seen), len(walk.names)
        for value in list(seen.values()):  # New code may name more of an earlier object.
            for part in walk.parts_of(value):
                if type(part) in _DATA:
                    continue
                if is_wanted(type(part)):
                    wanted[id(part)] = part
                elif len(seen) < MOST_OBJECTS:
                    seen[id(part)] = part
        if before == (len(seen), len(walk.names)):
            break
    return list(wanted.values())


class _Walk:
    def __init__(self, module: str | None) -> None:
        self.names: set[str] = set()
        self._module = module or ""
        self._read: set[int] = set()  # The functions, whose parts no later name changes.

    def parts_of(self, value: Any) -> Iterator[Any]:
        kind = type(value)  # `isinstance` would load a lazy proxy.
        if kind is FunctionType:
            if id(value) not in self._read:
                self._read.add(id(value))
                yield from self._parts_of_function(value)
        elif kind is functools.partial:
            yield from (value.func, *value.args, *value.keywords.values())
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind is property:
            yield value.fget
        elif kind is ContextVar:
            yield value.get(None)
        elif kind is dict:
            yield from self._named(value)
        elif kind is ModuleType:
            yield from self._named(vars(value))
        else:
            yield from self._attributes(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        module = function.__globals__.get("__name__", "")
        # The service's code leads to the store's own connections.
        is_ours = module.startswith("sluicegate.")
        if not is_ours and interpreter.is_own(function.__code__, module, self._module):
            self.names |= (names := _names_in(function.__code__))
            yield from map(function.__globals__.get, names)
            yield from function.__defaults__ or ()
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The variable is not set yet.
                    yield cell.cell_contents

    def _attributes(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        for base in (value.__mro__ if issubclass(kind, type) else kind.__mro__)[:-1]:
            for each in self._named(vars(base)):
                if type(each).__name__ == "member_descriptor":  # A slot.
                    with suppress(AttributeError, TypeError):
                        yield each.__get__(value)
                elif type(each).__name__ != "method_descriptor":
                    yield each
        with suppress(AttributeError, TypeError):
            # A `threading.local` has its dict only through its own lookup.
            is_local = any(each.__name__ == "_local" for each in kind.__mro__)
            yield from self._named(
                vars(value) if is_local else object.__getattribute__(value, "__dict__")
            )

    def _named(self, mapping: Any) -> list[Any]:
        return [mapping.get(name) for name in mapping.keys() & self.names]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    texts = (each for each in code.co_consts if type(each) is str)
    return frozenset(code.co_names).union(texts, *inner)
