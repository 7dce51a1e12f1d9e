"""Requests that stay open: how many there may be, and noticing that a client has gone."""

import asyncio
import resource
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.types import Receive

from sluicegate.errors import Unavailable

T = TypeVar("T")


class Waits:
    """Each wait holds a socket. They may use half of the process's files, and leave the rest."""

    def __init__(self) -> None:
        self._open = 0

    def is_full(self) -> bool:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return files != resource.RLIM_INFINITY and self._open >= files // 2

    def check_room(self) -> None:
        if self.is_full():
            raise Unavailable(
                f"{self._open:,} requests are already waiting on this node, which is half of its"
                " limit of open files; try again, or raise that limit"
            )

    @contextmanager
    def counted(self) -> Iterator[None]:
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def unless_client_leaves(
        self, receive: Receive, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T | None:
        """For waiting only: uvicorn lets a request go on after its client has gone."""
        waiting = asyncio.create_task(work())
        listening = asyncio.create_task(_disconnect(receive))
        try:
            with self.counted():
                await asyncio.wait([waiting, listening], return_when=asyncio.FIRST_COMPLETED)
            return waiting.result() if waiting.done() else None
        finally:
            waiting.cancel()
            listening.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
