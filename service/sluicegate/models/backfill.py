"""`submit_all`, for `Service` and for the clients: stores any number of requests, in batches.

A request gets its id before it is first sent, so a batch can be sent again until all of it has
found room. Only one batch is in memory at a time.
"""

import asyncio
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import structs

from sluicegate.errors import OutcomeUnknown, QueueFull, SluicegateError, TooLarge, Unavailable
from sluicegate.models import machine
from sluicegate.models.names import new_id
from sluicegate.models.submits import COMPARED_PER_COMMIT, TaskRequest
from sluicegate.models.tasks import Submission, TaskId

T = TypeVar("T")

Requests = Iterable[TaskRequest] | AsyncIterable[TaskRequest]
Progress = Callable[[int], object] | None

TASKS_PER_BATCH = 500
BYTES_PER_BATCH = 1_000_000  # A batch of several tasks must fit an HTTP body.
LINGER = 0.1  # A slow source's batch is sent once it is this many seconds old.
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.5
PATIENCE = 30.0


class _Pending(NamedTuple, Generic[T]):
    place: int
    task: T
    made_id: TaskId | None


class Backfill(Generic[T]):
    """One call. `prepare` checks a request, and gives what `send` takes for it, and its bytes."""

    def __init__(
        self,
        prepare: Callable[[TaskRequest], tuple[T, int]],
        send: Callable[[list[T]], Awaitable[Sequence[Submission | SluicegateError]]],
        sleep: Callable[[float], Awaitable[None]],
        progress: Progress,
    ) -> None:
        self._prepare = prepare
        self._send = send
        self._sleep = sleep
        self._progress = progress
        self._batch: list[_Pending[T]] = []
        self._bytes = self._compared = 0
        self._group_by_key: dict[str, object] = {}
        self._send_at = math.inf
        self._taken = 0
        self._stored = 0  # Every request before this place is stored.
        self._new = 0
        self._may_have_written = False

    async def run(self, requests: Requests) -> int:
        try:
            try:
                if isinstance(requests, AsyncIterable):
                    await self._take_as_they_come(requests)
                else:
                    for request in requests:
                        await self._take(request)
            except Exception:
                await self._flush()  # What came before a bad request, or a source's error, counts.
                raise
            await self._flush()
        except BaseException as error:
            stored = f"submit_all has stored the first {self._stored:,} of its requests"
            if isinstance(error, Unavailable) and (self._new or self._may_have_written):
                # Plain `Unavailable` would say that nothing was written.
                raise OutcomeUnknown(f"{error}; {stored}") from None
            error.add_note(stored)
            raise
        return self._new

    async def _take_as_they_come(self, requests: AsyncIterable[TaskRequest]) -> None:
        """Reads in a task of its own, so that a batch is sent even while the source is silent."""
        turn = asyncio.Lock()

        async def read() -> None:
            async for request in requests:
                async with turn:
                    await self._take(request)

        reading = asyncio.create_task(read())
        try:
            while not reading.done():
                await asyncio.wait([reading], timeout=LINGER)
                async with turn:
                    await self._flush_if_due()
            await reading
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _take(self, request: TaskRequest) -> None:
        if not isinstance(request, TaskRequest):
            raise TypeError("submit_all takes an iterable of TaskRequest(kind, input, ...)")
        made_id = new_id() if request.id is None else None
        task, size = self._prepare(structs.replace(request, id=made_id) if made_id else request)
        key = None if request.key is None else str(request.key).strip()
        # A task could pass a refused one with its key if their groups or their commits differed.
        may_pass = self._compared >= COMPARED_PER_COMMIT or (
            key and self._group_by_key.get(key, request.group) != request.group
        )
        if may_pass or self._bytes + size > BYTES_PER_BATCH:
            await self._flush()
        if not self._batch:
            self._send_at = machine.current.monotonic() + LINGER
        if key:
            self._group_by_key[key] = request.group
        self._batch.append(_Pending(self._taken, task, made_id))
        self._compared += request.unique or request.debounce is not None
        self._taken, self._bytes = self._taken + 1, self._bytes + size
        await self._flush_if_due()

    async def _flush_if_due(self) -> None:
        if len(self._batch) >= TASKS_PER_BATCH or machine.current.monotonic() >= self._send_at:
            await self._flush()

    async def _flush(self) -> None:
        """Stores the batch, or else all of it that comes before a request that is refused."""
        left, self._batch, self._group_by_key = self._batch, [], {}
        self._bytes = self._compared = 0
        self._send_at, end, refusal = math.inf, self._taken, None
        pause, gives_up_at = FIRST_PAUSE, math.inf
        while left:
            sent, left, fault = left, [], None
            answers = await self._send([each.task for each in sent])
            for each, answer in zip(sent, answers, strict=True):
                if isinstance(answer, Submission):
                    # Under an id made here, a task that was there came from an earlier try.
                    self._new += answer.accepted or answer.task.id == each.made_id
                elif isinstance(answer, QueueFull | Unavailable):
                    left.append(each)
                    fault = answer if isinstance(answer, Unavailable) else fault
                    self._may_have_written |= isinstance(answer, OutcomeUnknown)
                elif not _is_a_large_duplicate(answer):
                    end, refusal = each.place, answer
                    break
            self._note_stored(left[0].place if left else end)
            now = machine.current.monotonic()
            gives_up_at = min(gives_up_at, now + PATIENCE) if fault else math.inf
            if fault and now >= gives_up_at:
                raise fault
            if left:
                pause = FIRST_PAUSE if len(left) < len(sent) else min(2 * pause, LONGEST_PAUSE)
                await self._sleep(pause)
        if refusal:
            raise refusal

    def _note_stored(self, stored: int) -> None:
        if stored > self._stored:
            self._stored = stored
            if self._progress:
                self._progress(stored)


def without_await(requests: Iterable[TaskRequest]) -> Iterable[TaskRequest]:
    """The requests of a caller that blocks. Some sources, as Django's, can be read either way."""
    if isinstance(requests, AsyncIterable) and not isinstance(requests, Iterable):
        raise TypeError("these requests are asynchronous: use await submit_all")
    return (each for each in requests)


def _is_a_large_duplicate(answer: SluicegateError) -> bool:
    return isinstance(answer, TooLarge) and answer.field == "tasks"
