"""Gives each caller of `ask` its reply. All who wait share the reads.

Every answer is read from the store, so it is the same on any node and after any crash.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from sluicegate.context import current_context
from sluicegate.errors import OutcomeUnknown, Rejected, TaskEnded, Unavailable, not_found
from sluicegate.models.tasks import TaskId
from sluicegate.store.interface import Store
from sluicegate.store.rows import RequestState, StoredReply

READ_BATCH = 200


@dataclass(slots=True, eq=False)
class _Ask:
    task_id: TaskId
    signal_id: str
    outlasts_drain: bool
    answer: asyncio.Future[StoredReply | None]
    is_stored: bool = False
    has_missed_news: bool = False  # A sweep passed while its own commit was on the way.


class Replies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._asks: dict[TaskId, dict[_Ask, None]] = {}
        self._stale: dict[_Ask, None] = {}
        self._has_stale = asyncio.Event()
        self._is_draining = self._has_stopped = False
        self.joined = asyncio.Event()  # Set by each new wait, here and in `Watchers`.

    def __len__(self) -> int:
        return len(self._asks)

    async def wait(
        self, task_id: TaskId, signal_id: str, send: Awaitable[bool], seconds: float | None
    ) -> str | None:
        """Awaits `send`, which says whether the request is new, and then the reply.

        Returns `None` if the time runs out or the service stops. Raises `Rejected`, `TaskEnded`
        or `TaskNotFound`, and `OutcomeUnknown` if a request that was sent before cannot be read.
        """
        is_from_a_handler = current_context.get() is not None
        answer = asyncio.get_running_loop().create_future()
        ask = _Ask(task_id, signal_id, is_from_a_handler, answer)
        self._asks.setdefault(task_id, {})[ask] = None
        try:
            is_new, ask.is_stored = await send, True
            if ask.has_missed_news or not is_new:
                self.changed(task_id)
            self.joined.set()
            if not (self._has_stopped or (self._is_draining and not is_from_a_handler)):
                await asyncio.wait([answer], timeout=seconds)
            found = answer.result() if answer.done() else None
            if found is None:
                try:
                    [found] = await self._store.replies([(task_id, signal_id)])
                except Unavailable as fault:  # The request is stored, and the answer must say so.
                    if not is_new:
                        raise OutcomeUnknown(f"{fault}; the request may have its reply") from None
        finally:
            self._stale.pop(ask, None)
            del self._asks[task_id][ask]
            if not self._asks[task_id]:
                del self._asks[task_id]
        return None if found is None else _reply_in(found, task_id)

    def changed(self, task_id: TaskId) -> None:
        """A commit of this node may have answered the task's requests."""
        for ask in self._asks.get(task_id, ()):
            if ask.is_stored:
                self._stale[ask] = None
                self._has_stale.set()

    async def sweep(self) -> None:
        """Finds what other nodes have answered. Raises `Unavailable`."""
        asks = [ask for of_task in self._asks.values() for ask in of_task]
        for ask in asks:
            ask.has_missed_news = not ask.is_stored
        await self._read([ask for ask in asks if ask.is_stored])

    def begin_drain(self) -> None:
        self._is_draining = True
        self._end_waits()

    async def refresh(self) -> None:
        try:
            while True:
                await self._has_stale.wait()
                self._has_stale.clear()
                stale, self._stale = self._stale, {}
                with suppress(Unavailable):  # The next sweep reads them again.
                    await self._read([*stale])
        finally:
            self._has_stopped = True
            self._end_waits()

    async def _read(self, asks: list[_Ask]) -> None:
        for start in range(0, len(asks), READ_BATCH):
            batch = asks[start : start + READ_BATCH]
            found = await self._store.replies([(ask.task_id, ask.signal_id) for ask in batch])
            for ask, stored in zip(batch, found, strict=True):
                if stored.state is not RequestState.OPEN and not ask.answer.done():
                    ask.answer.set_result(stored)

    def _end_waits(self) -> None:
        for asks in self._asks.values():
            for ask in asks:
                if (self._has_stopped or not ask.outlasts_drain) and not ask.answer.done():
                    ask.answer.set_result(None)


def _reply_in(stored: StoredReply, task_id: TaskId) -> str | None:
    match stored.state:
        case RequestState.REJECTED:
            raise Rejected(msgspec.json.decode(stored.text or ""))
        case RequestState.DROPPED:
            raise Rejected(f"{task_id!r} took the request, and started again without answering it")
        case RequestState.ENDED:
            raise TaskEnded(f"{task_id!r} has ended without answering the request")
        case RequestState.NO_TASK:
            raise not_found(task_id)
    return stored.text
