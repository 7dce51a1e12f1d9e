"""What a function's annotations say: which parameter is the `Context`, and the result's type.

Annotations are resolved one at a time, because a name that is imported only under `TYPE_CHECKING`
would make `typing.get_type_hints` fail for the whole function.
"""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from sluicegate.context import Context
from sluicegate.values import results
from sluicegate.values.results import ResultCodec

_NAMES_CONTEXT = re.compile(r"(Optional\[)?['\"]?(\w+\.)*Context['\"]?(\]| ?\| ?None)?").fullmatch

# Reading a signature would be a third of a step's work. The keys are weak so that closures can die.
_result_codecs: WeakKeyDictionary[Callable[..., Any], ResultCodec] = WeakKeyDictionary()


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


def context_parameter(function: Callable[..., Any]) -> tuple[int | None, str] | None:
    """The position, if it can be passed by one, and the name of a function's `Context`."""
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):  # A built-in may have no signature.
        return None
    for position, each in enumerate(parameters):
        if is_context(each, function):
            return None if each.kind is each.KEYWORD_ONLY else position, each.name
    return None


def result_codec(function: Callable[..., Any]) -> ResultCodec:
    """The codec for what any callable returns. Never raises."""
    plain = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(plain):
        return _result_codec(function)
    if plain.__name__ == "<lambda>":  # Each step makes a new lambda, which no cache would have.
        return results.for_type(Any)
    return _result_codecs.get(plain) or _result_codecs.setdefault(plain, _result_codec(function))


def _result_codec(function: Callable[..., Any]) -> ResultCodec:
    annotation = Any
    with suppress(Exception):  # An annotation is any expression, and need not be a type.
        return results.for_type(annotation := _result_type(function))
    return ResultCodec(annotation, results.for_type(Any).codec)


def _result_type(function: Callable[..., Any]) -> Any:
    if isinstance(function, type):
        return function
    # The next two have no annotations, and formats 1 and 2 stored their results as these types.
    if inspect.isbuiltin(function) and isinstance(function.__self__, type):
        return function.__self__  # A constructor, such as `datetime.now`.
    if getattr(function, "__module__", None) == "uuid" and function.__name__[:4] == "uuid":
        return UUID
    return resolve(signature_of(function).return_annotation, function)


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    if not inspect.isroutine(function):
        method = "__init__" if isinstance(function, type) else "__call__"
        function = inspect.unwrap(getattr(function, method))
    return getattr(function, "__globals__", {})
