"""What a type checker sees of `submit`: the input must fit the handler, which types the result."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol, TypeVar, Unpack, cast, overload

from sluicegate.context import Async, TakesNone, TakesOne, TakesSeveral
from sluicegate.models.submits import SubmitOptions
from sluicegate.models.tasks import Call, Duration, Submission, TaskId

R = TypeVar("R")
T = TypeVar("T")


class Submit(Protocol):
    @overload
    async def __call__(
        self, kind: Call[R], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self,
        kind: str,
        input: Any = ...,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Any]: ...
    @overload
    async def __call__(
        self, kind: TakesNone[Async[R]], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self,
        kind: TakesOne[T, Async[R]],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self,
        kind: TakesSeveral[Async[R]],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self, kind: TakesNone[R], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self,
        kind: TakesOne[T, R],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    async def __call__(
        self,
        kind: TakesSeveral[R],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...


class SubmitBlocking(Protocol):
    @overload
    def __call__(
        self, kind: Call[R], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self,
        kind: str,
        input: Any = ...,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Any]: ...
    @overload
    def __call__(
        self, kind: TakesNone[Async[R]], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self,
        kind: TakesOne[T, Async[R]],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self,
        kind: TakesSeveral[Async[R]],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self, kind: TakesNone[R], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self,
        kind: TakesOne[T, R],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...
    @overload
    def __call__(
        self,
        kind: TakesSeveral[R],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[R]: ...


class ResultBlocking(Protocol):
    @overload
    def __call__(self, id: Submission[R], timeout: Duration | None = None) -> R: ...
    @overload
    def __call__(self, id: TaskId, timeout: Duration | None = None) -> Any: ...


def as_submit(method: Callable[..., Coroutine[Any, Any, Submission]]) -> Submit:
    return cast(Submit, method)


def as_submit_blocking(method: Callable[..., Submission]) -> SubmitBlocking:
    return cast(SubmitBlocking, method)
