"""The arguments that a Django task's function can take, which an enqueue is checked against."""

import inspect
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypedDict, cast

from msgspec import Meta

from sluicegate import InvalidRequest
from sluicegate.django.declarations import AnyTask

# A decorator may change its function's arguments. One like `transaction.atomic` is known not to.
_PASSES_THROUGH = ContextDecorator()(print).__code__


class Parameters(NamedTuple):
    """The parameters of a task's function. `most` is `None` with `*args`, `names` with `**kw`."""

    most: int | None = None
    names: tuple[str, ...] | None = None
    by_position: tuple[str, ...] = ()
    required: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: AnyTask) -> "Parameters":
        """Reads the code, because `inspect.signature` evaluates annotations that may not exist."""
        function: Any = inspect.unwrap(
            task.func, stop=lambda each: getattr(each, "__code__", None) is not _PASSES_THROUGH
        )
        if not inspect.isfunction(function):
            return cls()
        code = function.__code__
        first, end = int(task.takes_context), code.co_argcount
        every = code.co_varnames[: end + code.co_kwonlyargcount]
        return cls(
            None if code.co_flags & inspect.CO_VARARGS else end - first,
            None if code.co_flags & inspect.CO_VARKEYWORDS else every[first:],
            every[first:end],
            every[first : max(end - len(function.__defaults__ or ()), 0)]
            + tuple(name for name in every[end:] if name not in (function.__kwdefaults__ or ())),
        )


class WithSignature:
    """Gives a handler the signature of its Django function, to check arguments against."""

    task: AnyTask

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.task)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The handler's version comes from the source of this function's module."""
        return self.task.func

    def __check__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = self.parameters.by_position[: len(args)]
        for name in self.parameters.required:
            if name not in given and name not in kwargs:
                raise InvalidRequest(f"input.kwargs.{name}: is required", f"input.kwargs.{name}")

    @property
    def __signature__(self) -> inspect.Signature:
        most, names = self.parameters.most, self.parameters.names
        args: Any = Annotated[list[Any], Meta(max_length=most)]
        keys = dict.fromkeys(names or (), Any)
        kwargs = (
            dict[str, Any] if names is None else cast(Any, TypedDict)("Kwargs", keys, total=False)
        )
        signature = inspect.signature(self.__call__)  # type: ignore[operator]
        ctx, *inputs = signature.parameters.values()
        typed = [
            old.replace(annotation=new) for old, new in zip(inputs, (args, kwargs), strict=True)
        ]
        return signature.replace(parameters=[ctx, *typed])
