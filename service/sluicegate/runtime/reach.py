"""Finds the objects that a function can get at, without running any of the user's code."""

import functools
import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from sluicegate.runtime import interpreter

MOST_STEPS = 10
MOST_OBJECTS = 200
MOST_ITEMS = 16  # Of each collection. A longer one holds data.

_KEYS = {str, int}
_DATA = {bytes, float, bool, type(None)}
_CACHED = type(functools.cache(int))
_CODE = (FunctionType, MethodType, functools.partial)  # No later name changes their parts.

_Test = Callable[[type], object]


def reachable(function: Any, own: list[Any], is_wanted: _Test, is_wrapper: _Test) -> list[Any]:
    """Follows arguments, closures, and the globals, attributes and keys that they or its code name.

    A library's code is not read, so all attributes of a wrapper are followed. All items are
    followed only of the caller's `own` collections, since a shared one may be a pool.
    """
    first = function.func if type(function) is functools.partial else function
    walk = _Walk(first.__module__ if type(first) in (FunctionType, MethodType) else "", own)
    seen, wanted = {id(function): function}, {}
    unread, holders = [function], []
    for _ in range(MOST_STEPS):
        level, unread, known = unread, [], walk.known
        for value in level:
            held = _held_by(value, is_wanted, is_wrapper) if is_wrapper(type(value)) else ()
            for part in (*walk.parts_of(value), *held):
                if type(kind := type(part)).__hash__ is None or kind in _DATA:
                    continue
                if kind in _KEYS:
                    walk.keys.add(part)
                elif is_wanted(kind):
                    wanted[id(part)] = part
                elif len(seen) < MOST_OBJECTS and id(part) not in seen:
                    seen[id(part)] = part
                    unread.append(part)
            if type(value) not in _CODE:
                holders.append(value)
        if holders and known != walk.known:  # New code may name more of an earlier object.
            unread, holders = holders + unread, []
        if not unread:
            break
    return list(wanted.values())


def _held_by(wrapper: Any, is_wanted: _Test, is_wrapper: _Test) -> Iterator[Any]:
    for value in _variables(wrapper).values():
        for each in (value, *(_variables(value).values() if _is_local(type(value)) else ())):
            if is_wanted(type(each)) or is_wrapper(type(each)):
                yield each


def _variables(value: Any) -> Mapping[str, Any]:
    with suppress(AttributeError, TypeError):
        # A `threading.local` has its dict only through its own lookup.
        found: Mapping[str, Any] = (
            vars(value) if _is_local(type(value)) else object.__getattribute__(value, "__dict__")
        )
        return found
    return {}


def _is_local(kind: type) -> bool:
    return issubclass(kind, threading.local)


class _Walk:
    def __init__(self, module: str | None, own: list[Any]) -> None:
        self.names: set[str] = set()
        self.keys: set[str | int] = set()  # The values that were met, which may pick an item.
        self._own = set(map(id, own))
        self._module = module or ""

    @property
    def known(self) -> int:
        return len(self.names) + len(self.keys)

    def parts_of(self, value: Any) -> Iterator[Any]:
        kind = type(value)  # `isinstance` would load a lazy proxy.
        if kind is FunctionType:
            yield from self._parts_of_function(value)
        elif kind is functools.partial:
            yield from (value.func, *value.args, *value.keywords.values())
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind is property:
            yield value.fget
        elif kind is ContextVar:
            yield value.get(None)
        elif kind is _CACHED:
            yield value.__wrapped__
            if value.cache_info().currsize == 1:  # Only the collector is shown what it holds.
                for each in gc.get_referents(value):
                    yield from each.values() if type(each) is dict and len(each) == 1 else [each]
        elif issubclass(kind, dict):
            yield from (dict.get(value, key) for key in dict.keys(value) & (self.names | self.keys))
            yield from islice(dict.values(value), MOST_ITEMS * (id(value) in self._own))
        elif kind in (list, set, deque) or issubclass(kind, tuple):
            is_own = id(value) in self._own or hasattr(kind, "_fields")
            yield from islice(value, MOST_ITEMS * is_own)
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
            yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The variable is not set yet.
                    yield cell.cell_contents

    def _attributes(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        for base in (value.__mro__ if issubclass(kind, type) else kind.__mro__)[:-1]:
            if type(meta := vars(base).get("_meta")).__module__ == "peewee":
                yield meta.database  # type: ignore[union-attr]
            for each in self._named(vars(base)):
                if type(each).__name__ == "member_descriptor":  # A slot.
                    with suppress(AttributeError, TypeError):
                        yield each.__get__(value)
                elif type(each).__name__ != "method_descriptor":
                    yield each
        yield from self._named(_variables(value))

    def _named(self, mapping: Any) -> list[Any]:
        return [mapping.get(name) for name in mapping.keys() & self.names]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    texts = (each for each in code.co_consts if type(each) is str)
    return frozenset(code.co_names).union(texts, *inner)
