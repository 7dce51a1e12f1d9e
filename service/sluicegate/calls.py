"""`call`: a handler with its arguments, which a type checker matches to its parameters."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple, overload

from sluicegate.context import Context
from sluicegate.handler_types import Async
from sluicegate.models.tasks import Call

P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


@overload
def call(
    handler: Callable[Concatenate[Context, P], Async[R]], /, *args: P.args, **kwargs: P.kwargs
) -> Call[R]: ...
@overload
def call(handler: Callable[P, Async[R]], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]: ...
@overload
def call(handler: Callable[[*Ts, Context], Async[R]], /, *args: *Ts) -> Call[R]: ...
@overload
def call(
    handler: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs
) -> Call[R]: ...
@overload
def call(handler: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]: ...
@overload
def call(handler: Callable[[*Ts, Context], R], /, *args: *Ts) -> Call[R]: ...
@overload
def call(handler: str, /, *args: Any, **kwargs: Any) -> Call[Any]: ...
def call(handler: Any, /, *args: Any, **kwargs: Any) -> Call[Any]:  # type: ignore[misc]
    """A handler with its arguments, for wherever a handler and an input are taken.

    Leave the context out. The arguments are checked when the call is submitted.
    """
    return Call(handler, args, kwargs)
