"""A function's parameters and types, read one at a time so that one bad name spoils no other."""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sluicegate.context import Context

_NAMES_CONTEXT = re.compile(r"(Optional\[)?['\"]?(\w+\.)*Context['\"]?(\]| ?\| ?None)?").fullmatch


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """Raises `NameError` for a name that exists only for a type checker, or not yet."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"it": annotation})
    own = {each.__name__: each for each in getattr(function, "__type_params__", ())}
    return typing.get_type_hints(holder, _globals_of(function), own, include_extras=True)["it"]


def is_context(parameter: inspect.Parameter, function: Callable[..., Any]) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "ctx"
    try:
        annotation = resolve(parameter.annotation, function)
    except NameError:
        written = [parameter.annotation, *typing.get_args(parameter.annotation)]
        return any(_NAMES_CONTEXT(str(getattr(each, "__forward_arg__", each))) for each in written)
    return annotation is Context or Context in typing.get_args(annotation)


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    if not inspect.isroutine(function):
        method = "__init__" if isinstance(function, type) else "__call__"
        function = inspect.unwrap(getattr(function, method))
    return getattr(function, "__globals__", {})
