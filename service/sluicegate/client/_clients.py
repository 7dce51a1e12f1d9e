"""The two clients: the same operations, each on its own wire."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Concatenate, ParamSpec, Self, TypeVar

import httpx2

from sluicegate.client._operations import Operations
from sluicegate.client._wires import AsyncWire, BlockingWire, finish
from sluicegate.models.tasks import Chunk, Duration, Task, TaskId

P = ParamSpec("P")
T = TypeVar("T")


class AsyncClient(Operations):
    """`Client` for asyncio, with the same arguments. Use it in `async with`, or call `aclose`."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: Duration = 10,
        patience: Duration = 30,
        http: httpx2.AsyncClient | None = None,
    ) -> None:
        super().__init__(AsyncWire, url, token, timeout, patience, http)

    async def aclose(self) -> None:
        await self._wire.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _blocking(
    operation: Callable[Concatenate[Operations, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(operation(self._operations, *args, **kwargs))

    return method


def _iterate(items: AsyncGenerator[T]) -> Generator[T]:
    try:
        while (item := finish(anext(items, None))) is not None:
            yield item
    finally:
        finish(items.aclose())


class Client:
    """A blocking client, which threads may share. Use it in `with`, or call `close`."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: Duration = 10,
        patience: Duration = 30,
        http: httpx2.Client | None = None,
    ) -> None:
        """Connects to nothing until it is used. A duration is seconds or a `timedelta`.

        Args:
            url: Where the service is, with the prefix that it is mounted under.
            token: The service's bearer token.
            timeout: The unexpected silence after which a try has failed.
            patience: How long to keep trying after a first failure. 0 makes one try.
            http: Your own HTTP client, for a host's authentication or TLS. It is left open.
        """
        self._operations = Operations(BlockingWire, url, token, timeout, patience, http)

    submit = _blocking(Operations.submit)
    submit_many = _blocking(Operations.submit_many)
    get = _blocking(Operations.get)
    wait = _blocking(Operations.wait)
    result = _blocking(Operations.result)
    cancel = _blocking(Operations.cancel)
    retry = _blocking(Operations.retry)
    attempts = _blocking(Operations.attempts)
    signal = _blocking(Operations.signal)
    steps = _blocking(Operations.steps)
    list = _blocking(Operations.list)
    set_schedule = _blocking(Operations.set_schedule)
    remove_schedule = _blocking(Operations.remove_schedule)
    schedules = _blocking(Operations.schedules)
    pause_schedule = _blocking(Operations.pause_schedule)
    resume_schedule = _blocking(Operations.resume_schedule)
    run_schedule = _blocking(Operations.run_schedule)
    pause = _blocking(Operations.pause)
    resume = _blocking(Operations.resume)
    set_limits = _blocking(Operations.set_limits)
    limits = _blocking(Operations.limits)
    groups = _blocking(Operations.groups)
    count = _blocking(Operations.count)
    retry_many = _blocking(Operations.retry_many)
    cancel_many = _blocking(Operations.cancel_many)
    delete_many = _blocking(Operations.delete_many)

    def watch(self, id: TaskId) -> Generator[Task]:
        """The task as it is now, then as it changes, until it is done. Reconnects as needed."""
        return _iterate(self._operations.watch(id))

    def output(self, id: TaskId, after: int = 0) -> Generator[Chunk]:
        """What the task has emitted after that chunk, and then what it emits, until it is done."""
        return _iterate(self._operations.output(id, after))

    def close(self) -> None:
        finish(self._operations._wire.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
