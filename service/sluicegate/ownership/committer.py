"""The one writer of a node.

A sync costs far more than a row, so everything that the node has to write shares a commit: whatever
arrives during one goes into a later one, with no timer. Each part of the node adds its commands and
is told their results. As commits are serial, a part never has to reason about two in flight.

Sharing must not spread a failure. If the store rejects a commit for its content, the commit is
written again in ever smaller pieces, until the item at fault fails alone.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sluicegate.errors import InvalidRequest, OutcomeUnknown, Unavailable
from sluicegate.store.commands import ORDER, Command, Emit, Record
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.store.interface import CommitRejected, Store

log = logging.getLogger("sluicegate")

R = TypeVar("R")
T = TypeVar("T")

ITEMS_PER_COMMAND = 500
RETRY_INTERVAL = 0.2

_PLACE = {command: place for place, command in enumerate(ORDER)}
_INTERRUPTED = OutcomeUnknown("the service stopped during the commit")


class _Request(NamedTuple):
    item: object
    size: int
    answer: asyncio.Future[Any]


class _Entry(NamedTuple):
    command: Command[Any]
    on_result: Callable[[Any, int], None] | None
    split: "Callable[[CommitRejected], list[_Entry]]"  # Returns what to write in its place.


class Commit:
    """One commit as it is put together."""

    __slots__ = ("_entries", "failed", "is_for_journals", "is_probe", "succeeded", "takes_requests")

    def __init__(
        self, *, is_probe: bool = False, takes_requests: bool = True, is_for_journals: bool = False
    ) -> None:
        self.is_for_journals = is_for_journals  # Only records and output ask for it.
        self.is_probe = is_probe  # The store has failed, so this one is as small as can be.
        self.takes_requests = takes_requests
        self.succeeded: list[Callable[[int], None]] = []  # These get its time, after the results.
        self.failed: list[Callable[[Unavailable], None]] = []
        self._entries: list[_Entry] = []

    def add(
        self,
        command: Command[R],
        on_result: Callable[[R, int], None] | None = None,
        *,
        is_essential: bool = False,
    ) -> None:
        """`on_result` gets the command's result and the commit's time.

        A command that the store rejects is left out, or fails the commit if it is essential.
        """
        self._entries.append(_Entry(command, on_result, _fail if is_essential else _leave_out))

    def add_items(
        self,
        items: list[T],
        command: Callable[[list[T]], Command[R]],
        on_result: Callable[[list[T], R, int], None],
        on_rejected: Callable[[T, CommitRejected], None],
    ) -> None:
        """Adds one command for many items. After a rejection, `on_result` gets some at a time."""
        self._entries.append(_entry_for(items, command, on_result, on_rejected))

    def has_only(self, command: type[Command[Any]]) -> bool:
        return {type(entry.command) for entry in self._entries} == {command}

    async def write(self, store: Store) -> None:
        entries = sorted(self._entries, key=lambda entry: _PLACE[type(entry.command)])
        now = await _write(store, entries)
        for on_success in self.succeeded:
            on_success(now)


async def _write(store: Store, entries: list[_Entry]) -> int:
    """Returns the store's time."""
    try:
        receipt = await store.commit([entry.command for entry in entries])
    except CommitRejected as rejection:
        if not entries:
            raise
        pieces = entries if len(entries) > 1 else entries[0].split(rejection)
    else:
        for entry, result in zip(entries, receipt.results, strict=True):
            if entry.on_result:
                entry.on_result(result, receipt.now)
        return receipt.now
    for piece in [[each] for each in pieces] or [[]]:
        now = await _write(store, piece)
    return now


def _entry_for(
    items: list[T],
    command: Callable[[list[T]], Command[R]],
    on_result: Callable[[list[T], R, int], None],
    on_rejected: Callable[[T, CommitRejected], None],
) -> _Entry:
    def split(rejection: CommitRejected) -> list[_Entry]:
        if len(items) == 1:
            log.error("one item was left out of a commit: %s", rejection)
            on_rejected(items[0], rejection)
            return []
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [_entry_for(half, command, on_result, on_rejected) for half in halves]

    return _Entry(command(items), partial(on_result, items), split)


def _leave_out(rejection: CommitRejected) -> list[_Entry]:
    log.error("one command was left out of a commit: %s", rejection)
    return []


def _fail(rejection: CommitRejected) -> list[_Entry]:
    raise rejection


class Committer:
    def __init__(self, store: Store) -> None:
        self.parts: list[Callable[[Commit], None]] = [self._add_requests]
        self.fault: Unavailable | None = None
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._has_work = asyncio.Event()
        self._is_for_journals = True
        self._requests: dict[Any, deque[_Request]] = {}
        self.has_stopped = False
        self.must_unwind = False  # Only a connection reads it, as a node unwinds in any commit.

    def wake(self) -> None:
        self._is_for_journals = False
        self._has_work.set()

    def wake_to_unwind(self) -> None:
        """A tree may have a step left to take."""
        self.must_unwind = True
        self.wake()

    async def request(self, command: Any, item: object = None, size: int = 0) -> Any:
        """Commits one item of a command that takes a list, even if the caller goes away.

        Returns the item's own result if the command has a list of them, and otherwise the whole.
        Requests share a command, and never wait behind submissions. Raises `InvalidRequest` if the
        store rejects the item.
        """
        if self.has_stopped:
            raise self.refusal()
        answer = self._loop.create_future()
        self._requests.setdefault(command, deque()).append(_Request(item, size, answer))
        self._has_work.set() if command in (Record, Emit) else self.wake()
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
                commit, self._is_for_journals = Commit(is_for_journals=self._is_for_journals), True
                await self._write(commit)
                while self.fault:
                    await asyncio.sleep(RETRY_INTERVAL)
                    if await self._write(Commit(is_probe=True, takes_requests=False)):
                        # Callers may be what did not fit, so the node's own work gets a turn first.
                        await self._write(Commit(takes_requests=False))
                        self.wake()
        finally:
            self.has_stopped = True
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
            taken: list[_Request] = []
            size = 0
            while waiting and len(taken) < ITEMS_PER_COMMAND and size < BYTE_BUDGET:
                taken.append(waiting.popleft())
                size += taken[-1].size
            answer = partial(_answer, taken)
            if command:
                commit.add_items(taken, partial(_command_for, command), _answer, _reject)
            else:
                commit.succeeded.append(answer)
            commit.failed.append(answer)
            if waiting:
                self.wake()

    def _refuse_waiting(self, _: object = None) -> None:
        for waiting in self._requests.values():
            _answer(waiting, self.refusal())
            waiting.clear()


def unless_failed(answer: R | Unavailable | InvalidRequest) -> R:
    # Many callers may share a fault, and raising one that a future holds would make a cycle.
    if isinstance(answer, Unavailable):
        raise (OutcomeUnknown if isinstance(answer, OutcomeUnknown) else Unavailable)(str(answer))
    if isinstance(answer, InvalidRequest):
        raise InvalidRequest(str(answer))
    return answer


def _command_for(command: Callable[[list[Any]], Command[R]], taken: list[_Request]) -> Command[R]:
    return command([request.item for request in taken])


def _reject(request: _Request, rejection: CommitRejected) -> None:
    _answer([request], InvalidRequest(str(rejection)))


def _answer(requests: Iterable[_Request], result: object, _now: int = 0) -> None:
    for index, request in enumerate(requests):
        if not request.answer.done():
            request.answer.set_result(result[index] if isinstance(result, list) else result)
