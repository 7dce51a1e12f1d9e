"""The shapes of a handler, as a type checker matches them to an input."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Protocol, TypeAlias, TypeVar

from sluicegate.context import Context

R = TypeVar("R")
T = TypeVar("T")
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)

# Once one function has matched a generic callback protocol, mypy takes every function to match it,
# and then infers wrong results. So mypy, which reads this name as true, gets its own spelling.
MYPY = False
if MYPY:
    from mypy_extensions import NamedArg

    _NoInputAndKeyword = Callable[[NamedArg(Context, "ctx")], R]
    _InputAndKeyword = Callable[[T, NamedArg(Context, "ctx")], R]
else:

    class _NoInputAndKeyword(Protocol[_Out]):
        def __call__(self, *, ctx: Context) -> _Out: ...

    class _InputAndKeyword(Protocol[_In, _Out]):
        def __call__(self, input: _In, /, *, ctx: Context) -> _Out: ...


Async: TypeAlias = Coroutine[Any, Any, R]
TakesNone: TypeAlias = Callable[[], R] | Callable[[Context], R] | _NoInputAndKeyword[R]
TakesOne: TypeAlias = (
    Callable[[T], R]
    | Callable[[Context, T], R]
    | Callable[[T, Context], R]
    | _InputAndKeyword[T, R]
)
TakesSeveral: TypeAlias = Callable[Concatenate[Any, Any, ...], R]
