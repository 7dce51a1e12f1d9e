"""The one writer of a node.

A sync costs far more than a row, so everything that the node has to write shares a commit: whatever
arrives during one goes into a later one, with no timer. Each part of the node adds its commands and
is told their results. As commits are serial, a part never has to reason about two in flight.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sluicegate.errors import OutcomeUnknown, Unavailable
from sluicegate.store.commands import ORDER, Cancel, Command, Requeue
from sluicegate.store.interface import Store
from sluicegate.tasks import TaskId

log = logging.getLogger("sluicegate")

R = TypeVar("R")

IDS_PER_COMMAND = 500
RETRY_INTERVAL = 0.2

_PLACE = {command: place for place, command in enumerate(ORDER)}
_INTERRUPTED = OutcomeUnknown("the service stopped during the commit")


class Commit:
    """One commit as it is put together."""

    __slots__ = ("_entries", "failed", "is_probe", "succeeded", "takes_requests")

    def __init__(self, *, is_probe: bool = False, takes_requests: bool = True) -> None:
        self.is_probe = is_probe  # The store has failed, so this one is as small as can be.
        self.takes_requests = takes_requests
        self.succeeded: list[Callable[[int], None]] = []  # These get its time, after the results.
        self.failed: list[Callable[[Unavailable], None]] = []
        self._entries: list[tuple[Command[Any], Callable[[Any, int], None] | None]] = []

    def add(self, command: Command[R], on_result: Callable[[R, int], None] | None = None) -> None:
        """`on_result` gets the command's result and the commit's time."""
        self._entries.append((command, on_result))

    async def write(self, store: Store) -> None:
        entries = sorted(self._entries, key=lambda entry: _PLACE[type(entry[0])])
        receipt = await store.commit([command for command, _ in entries])
        for (_, on_result), result in zip(entries, receipt.results, strict=True):
            if on_result:
                on_result(result, receipt.now)
        for on_success in self.succeeded:
            on_success(receipt.now)


class Committer:
    def __init__(self, store: Store) -> None:
        self.parts: list[Callable[[Commit], None]] = [self._add_requests]
        self.fault: Unavailable | None = None
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._has_work = asyncio.Event()
        self.wake = self._has_work.set
        self._requests: dict[Any, deque[tuple[TaskId, asyncio.Future[Any]]]] = {
            kind: deque() for kind in (Requeue, Cancel, None)
        }
        self._stopped = False

    async def request(self, command: type[Requeue | Cancel] | None, task_id: TaskId = "") -> Any:
        """Commits the command for one task, even if the caller goes away, and returns its result.

        Requests share a command, and never wait behind submissions.
        """
        if self._stopped:
            raise self.refusal()
        answer = self._loop.create_future()
        self._requests[command].append((task_id, answer))
        self.wake()
        return unless_failed(await answer)

    async def flush(self) -> int:
        """Commits what is pending, and returns the store's time."""
        now: int = await self.request(None)
        return now

    def refusal(self) -> Unavailable:
        """The answer to a request that never reached the store."""
        return Unavailable(str(self.fault or "the service has stopped"))

    async def run(self) -> None:
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                await self._write(Commit())
                while self.fault:
                    await asyncio.sleep(RETRY_INTERVAL)
                    if await self._write(Commit(is_probe=True, takes_requests=False)):
                        # Callers may be what did not fit, so the node's own work gets a turn first.
                        await self._write(Commit(takes_requests=False))
                        self.wake()
        finally:
            self._stopped = True
            self._refuse_waiting()

    async def _write(self, commit: Commit) -> bool:
        for part in self.parts:
            part(commit)
        try:
            await commit.write(self._store)
        except BaseException as error:
            fault = error if isinstance(error, Unavailable) else _INTERRUPTED
            if fault is error:
                if not self.fault:
                    log.error("%s", fault)
                self.fault = fault
            for on_failure in commit.failed:
                on_failure(fault)
            if fault is not error:
                raise
            return False
        if self.fault:
            log.warning("the store can be written again")
            self.fault = None
        return True

    def _add_requests(self, commit: Commit) -> None:
        if not commit.takes_requests:
            commit.failed.append(self._refuse_waiting)
            return
        for command, waiting in self._requests.items():
            if not waiting:
                continue
            taken = [waiting.popleft() for _ in range(min(len(waiting), IDS_PER_COMMAND))]
            answer = partial(_answer, [future for _, future in taken])
            if command:
                commit.add(command([task_id for task_id, _ in taken]), answer)
            else:
                commit.succeeded.append(answer)
            commit.failed.append(answer)
            if waiting:
                self.wake()

    def _refuse_waiting(self, _: object = None) -> None:
        for waiting in self._requests.values():
            _answer([future for _, future in waiting], self.refusal())
            waiting.clear()


def unless_failed(answer: R | Unavailable) -> R:
    if isinstance(answer, Unavailable):
        # Many callers share the fault, and raising one that a future holds would make a cycle.
        raise (OutcomeUnknown if isinstance(answer, OutcomeUnknown) else Unavailable)(str(answer))
    return answer


def _answer(futures: list[asyncio.Future[Any]], answer: object, _now: int = 0) -> None:
    for future in futures:
        if not future.done():
            future.set_result(answer)
