"""Group commit: writes that arrive during one commit share a later one, with no timer."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kchannel import Channel, ChannelClosed
from sluicegate._time import to_seconds
from sluicegate.errors import OutcomeUnknown, Unavailable
from sluicegate.store.interface import Batch, NewTask, Outcome, Receipt, Store
from sluicegate.tasks import TaskId

log = logging.getLogger("sluicegate")

INBOX_SIZE = 2048
BATCH_SUBMISSIONS = 1000
BATCH_BYTES = 4_000_000
SMALLEST_SHARE = 16  # fewer would not repay a commit of their own
RETRY_INTERVAL = 0.2


@dataclass(slots=True)
class _Request:
    answer: asyncio.Future[Receipt | Unavailable]
    submissions: Sequence[NewTask] = ()
    cancel: TaskId | None = None
    retry: TaskId | None = None


class Committer:
    """The only writer of a node. Callers are answered after the commit, never before."""

    def __init__(
        self,
        store: Store,
        capacity: int,
        prepare: Callable[[Batch], None],
        committed: Callable[[Batch, Receipt], None],
    ) -> None:
        """`prepare` adds the node's own needs to each batch, and `committed` sees each result."""
        self._store = store
        self._capacity = capacity
        self._prepare = prepare
        self._committed = committed
        self._loop = asyncio.get_running_loop()
        self._inbox = Channel[_Request](INBOX_SIZE, on_undelivered=self._refuse)
        self._urgent: list[_Request] = []  # these and outcomes never wait behind submissions
        self._outcomes: deque[Outcome] = deque()
        self._has_work = asyncio.Event()
        self._due_timer: asyncio.TimerHandle | None = None
        self._last_taken = 0
        self._stopped = False
        self.fault: Unavailable | None = None

    async def admit(self, submissions: Sequence[NewTask]) -> Receipt:
        request = _Request(self._loop.create_future(), submissions)
        self._has_work.set()
        with suppress(ChannelClosed):  # `_refuse` has answered it
            await self._inbox.send(request)
        return _receipt_from(await request.answer)

    async def write(self, *, cancel: TaskId | None = None, retry: TaskId | None = None) -> Receipt:
        """Commit a cancel, a retry, or just what is pending, even if the caller goes away."""
        request = _Request(self._loop.create_future(), cancel=cancel, retry=retry)
        if self._stopped:
            self._refuse(request)
        else:
            self._urgent.append(request)
            self._has_work.set()
        return _receipt_from(await request.answer)

    def record(self, outcome: Outcome) -> None:
        """Store an outcome, trying for as long as it takes."""
        self._outcomes.append(outcome)
        self._has_work.set()

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                await self._commit_waiting()
                while self.fault:
                    await self._probe()
                if self._outcomes or len(self._inbox):
                    self._has_work.set()
        finally:
            self._stopped = True
            self._set_due_timer(None, 0)
            self._inbox.cancel()
            self._refuse_waiting()

    async def _commit_waiting(self) -> None:
        requests = self._take_requests()
        batch = Batch(outcomes=self._take_outcomes(), capacity=self._capacity)
        distinct: dict[TaskId, NewTask] = {}
        for request in requests:
            for new in request.submissions:
                distinct.setdefault(new.id, new)
            if request.cancel is not None:
                batch.cancels.append(request.cancel)
            if request.retry is not None:
                batch.retries.append(request.retry)
        batch.submissions = list(distinct.values())

        try:
            receipt = await self._commit(batch)
        except BaseException as error:
            fault = error if isinstance(error, Unavailable) else _INTERRUPTED
            for request in requests:
                self._refuse(request, fault)
            if fault is not error:
                raise
            return
        receipt.sent = distinct
        for request in requests:
            if not request.answer.done():
                request.answer.set_result(receipt)

    async def _probe(self) -> None:
        """Try the smallest useful write, so that a result that still fits the disk is saved."""
        await asyncio.sleep(RETRY_INTERVAL)
        batch = Batch()
        if self._outcomes:
            batch.outcomes.append(min(self._outcomes, key=_size))
            self._outcomes.remove(batch.outcomes[0])
        try:
            await self._commit(batch)
        except Unavailable:
            self._refuse_waiting()

    async def _commit(self, batch: Batch) -> Receipt:
        self._prepare(batch)
        try:
            receipt = await self._store.commit(batch)
        except Unavailable as fault:
            self._outcomes.extendleft(reversed(batch.outcomes))  # fenced, so safe to send twice
            if not self.fault:
                log.error("%s", fault)
            self.fault = fault
            raise
        if self.fault:
            log.warning("the store can be written again")
            self.fault = None
        self._set_due_timer(receipt.due_at, receipt.now)
        self._committed(batch, receipt)
        return receipt

    def _take_requests(self) -> list[_Request]:
        requests, self._urgent = self._urgent, []
        share = self._share_of_inbox()
        self._last_taken = count = size = 0
        while self._last_taken < share and count < BATCH_SUBMISSIONS and size < BATCH_BYTES:
            requests.append(self._inbox.try_receive().value)
            self._last_taken += 1
            for new in requests[-1].submissions:
                count += 1
                size += len(new.draft.input)
        return requests

    def _share_of_inbox(self) -> int:
        """Busy callers fall into two groups: the loop serves one while the other is committed.

        Left alone, groups of 1 and 63 would stay so, with the loop and the store idle in turn.
        """
        waiting = len(self._inbox)
        if not self._last_taken:
            return waiting
        return min(waiting, max((waiting + self._last_taken + 1) // 2, SMALLEST_SHARE))

    def _take_outcomes(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        size = 0
        while self._outcomes and size < BATCH_BYTES:
            outcomes.append(self._outcomes.popleft())
            size += _size(outcomes[-1])
        return outcomes

    def _refuse_waiting(self) -> None:
        while requests := self._take_requests():
            for request in requests:
                self._refuse(request)

    def _refuse(self, request: _Request, fault: Unavailable | None = None) -> None:
        """Without a `fault` of its own, the request never reached the store."""
        if not request.answer.done():
            request.answer.set_result(
                fault or Unavailable(str(self.fault or "the service has stopped"))
            )

    def _set_due_timer(self, due_at: int | None, now: int) -> None:
        if self._due_timer:
            self._due_timer.cancel()
        self._due_timer = None
        if due_at is not None:
            self._due_timer = self._loop.call_later(to_seconds(due_at - now), self.wake)


_INTERRUPTED = OutcomeUnknown("the service stopped during the commit")


def _receipt_from(answer: Receipt | Unavailable) -> Receipt:
    if isinstance(answer, Unavailable):
        # A copy: many share the fault, and one that its future holds would be a reference cycle.
        raise type(answer)(str(answer))
    return answer


def _size(outcome: Outcome) -> int:
    return len(outcome.result or outcome.traceback or "")
