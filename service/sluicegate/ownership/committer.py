"""The one writer of a node.

A sync costs far more than a row, so everything that the node has to write shares a commit: whatever
arrives during one goes into a later one, with no timer. Each part of the node adds its commands and
gets their results by callback. Commits are serial, so a part never has two in flight.

Sharing must not spread a failure. If the store rejects a commit for its content, the commit is
written again in ever smaller pieces, until the item at fault fails alone.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol, TypeVar, overload

from sluicegate.errors import InvalidRequest, OutcomeUnknown, Unavailable
from sluicegate.models.records import FACT_TYPES
from sluicegate.ownership.steady_clock import SteadyClock
from sluicegate.store.commands import ORDER, Command, Emit, Record
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.store.interface import CommitRejected, Store

log = logging.getLogger("sluicegate")

R = TypeVar("R")
T = TypeVar("T")
C = TypeVar("C", bound=Command[Any])

_MakeCommand = Callable[[list[T]], Command[R]]

ITEMS_PER_COMMAND = 250
FEWEST_RECORDS_TO_HALVE = 32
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
    split: "Callable[[CommitRejected], list[_Entry]]"  # What to write if the store rejects it.


class Commit:
    """The commands of one transaction, and the callbacks for its outcome."""

    __slots__ = (
        "_entries",
        "failed",
        "has_large_record",
        "is_for_journals",
        "is_probe",
        "succeeded",
        "takes_requests",
    )

    def __init__(
        self, *, is_probe: bool = False, takes_requests: bool = True, is_for_journals: bool = False
    ) -> None:
        self.is_for_journals = is_for_journals  # Only a record or output asked for this commit.
        self.has_large_record = False  # Its one record is over `BYTE_BUDGET`.
        self.is_probe = is_probe  # A minimal commit, to see whether a failed store is back.
        self.takes_requests = takes_requests  # False while callers' writes are held back.
        # Callbacks that receive the commit's timestamp, after each command has its result.
        self.succeeded: list[Callable[[int], None]] = []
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
        command: _MakeCommand[T, R],
        on_result: Callable[[list[T], R, int], None],
        on_rejected: Callable[[T, CommitRejected], None],
    ) -> None:
        """Adds one command for many items. After a rejection, `on_result` gets some at a time."""
        self._entries.append(_entry_for(items, command, on_result, on_rejected))

    def commands(self, command: type[C]) -> list[C]:
        return [entry.command for entry in self._entries if isinstance(entry.command, command)]

    def has_only(self, command: type[Command[Any]]) -> bool:
        return {type(entry.command) for entry in self._entries} == {command}

    @property
    def has_only_facts(self) -> bool:
        """Whether the commit writes only `FACT_TYPES`, for which PostgreSQL needs no lock."""
        match self._entries:
            case [_Entry(Record(records))]:
                return all(each.type in FACT_TYPES for each in records)
        return False

    async def write(self, store: Store, between_pieces: "_AddTo | None" = None) -> None:
        entries = sorted(self._entries, key=lambda entry: _PLACE[type(entry.command)])
        pieces = [entries]
        if self.has_large_record:  # On its own, a step's result needs no lock on PostgreSQL.
            pieces = [[*run] for _, run in groupby(entries, lambda e: type(e.command) is Record)]
        for piece in pieces:
            now = await _write(store, piece, between_pieces)
        for on_success in self.succeeded:
            on_success(now)


_AddTo = Callable[[Commit], None]


async def _write(store: Store, entries: list[_Entry], between_pieces: _AddTo | None) -> int:
    """Commits the entries, in pieces if the store rejects them, and returns the store's time."""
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
        if between_pieces:
            between_pieces(urgent := Commit())
            if urgent._entries:
                await urgent.write(store)
        now = await _write(store, piece, between_pieces)
    return now


def _entry_for(
    items: list[T],
    command: _MakeCommand[T, R],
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


class Part(Protocol):
    """A part of a node that may have something to write in any commit."""

    def add_to(self, commit: Commit) -> None: ...


class Committer:
    def __init__(self, store: Store, clock: SteadyClock) -> None:
        self.clock = clock
        self.parts: list[Part] = []
        # Adds what cannot wait while a rejected commit is written again, which can take seconds.
        self.between_pieces: _AddTo | None = None
        self.fault: Unavailable | None = None
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._has_work = asyncio.Event()
        self._is_for_journals = True
        self._was_idle = True
        self._requests: dict[_MakeCommand[Any, Any] | None, deque[_Request]] = {}
        self.has_stopped = False
        self.must_unwind = False  # Even a commit that only submits has to advance.

    def wake(self) -> None:
        self._is_for_journals = False
        self._has_work.set()

    def wake_to_unwind(self) -> None:
        """Asks for a commit with an `Advance`, as a cancelled or failed tree may need another."""
        self.must_unwind = True
        self.wake()

    @overload
    async def request(self, command: _MakeCommand[T, list[R]], item: T, size: int = 0) -> R: ...
    @overload
    async def request(self, command: _MakeCommand[T, R], item: T, size: int = 0) -> R: ...
    async def request(self, command: _MakeCommand[T, Any], item: T, size: int = 0) -> Any:
        """Commits one item of a command that takes a list, even if the caller goes away.

        Returns the item's own result if the command has a list of them, and otherwise the whole.
        Requests share a command, and never wait behind submissions. Raises `InvalidRequest` if the
        store rejects the item.
        """
        return unless_failed(await self.enqueue(command, item, size))

    async def flush(self) -> int:
        """Commits what is pending, and returns the store's time."""
        now: int = unless_failed(await self.enqueue(None, None, 0))
        return now

    def refusal(self) -> Unavailable:
        """The answer to a request that never reached the store."""
        return Unavailable(str(self.fault or "the service has stopped"))

    async def run(self) -> None:
        try:
            while True:
                self._was_idle = not self._has_work.is_set()
                await self._has_work.wait()
                self._has_work.clear()
                commit, self._is_for_journals = Commit(is_for_journals=self._is_for_journals), True
                await self._write(commit)
                while self.fault:
                    await asyncio.sleep(RETRY_INTERVAL)
                    if await self._write(Commit(is_probe=True, takes_requests=False)):
                        # Callers' writes may have filled the disk, so the node's own go first.
                        await self._write(Commit(takes_requests=False))
                        self.wake()
        finally:
            self.has_stopped = True
            self._refuse_waiting()

    def enqueue(
        self, command: _MakeCommand[T, Any] | None, item: T, size: int
    ) -> asyncio.Future[Any]:
        """Like `request`, but gives a future, whose result is the error if there is one."""
        if self.has_stopped:
            raise self.refusal()
        answer = self._loop.create_future()
        self._requests.setdefault(command, deque()).append(_Request(item, size, answer))
        self._wake_for(command)
        return answer

    def _wake_for(self, command: _MakeCommand[Any, Any] | None) -> None:
        self._has_work.set() if command in (Record, Emit) else self.wake()

    async def _write(self, commit: Commit) -> bool:
        self._add_requests(commit)
        for part in self.parts:
            part.add_to(commit)
        try:
            await commit.write(self._store, self.between_pieces)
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
            size, most = 0, ITEMS_PER_COMMAND
            if command is Record and self._was_idle and len(waiting) >= FEWEST_RECORDS_TO_HALVE:
                # From now on, half of the handlers run while the other half's records are written.
                most = min(most, len(waiting) // 2)
            while waiting and len(taken) < most:
                size += waiting[0].size
                if taken and size > BYTE_BUDGET:
                    break
                taken.append(waiting.popleft())
            commit.has_large_record |= command is Record and taken[0].size > BYTE_BUDGET
            answer = partial(_answer, taken)
            if command:
                commit.add_items(taken, partial(_command_for, command), _answer, _reject)
            else:
                commit.succeeded.append(answer)
            commit.failed.append(answer)
            if waiting:
                self._wake_for(command)

    def _refuse_waiting(self, _: object = None) -> None:
        for waiting in self._requests.values():
            _answer(waiting, self.refusal())
            waiting.clear()


def unless_failed(answer: R | Unavailable | InvalidRequest) -> R:
    # Each caller raises a copy. Raising the exception that a future holds makes a reference cycle.
    if isinstance(answer, Unavailable):
        raise (OutcomeUnknown if isinstance(answer, OutcomeUnknown) else Unavailable)(str(answer))
    if isinstance(answer, InvalidRequest):
        raise InvalidRequest(str(answer))
    return answer


async def after_commit(read: Awaitable[T]) -> T:
    """Awaits a read that follows a write. Plain `Unavailable` would say that nothing was stored."""
    try:
        return await read
    except Unavailable as fault:
        raise OutcomeUnknown(str(fault)) from None


def _command_for(command: _MakeCommand[Any, R], taken: list[_Request]) -> Command[R]:
    return command([request.item for request in taken])


def _reject(request: _Request, rejection: CommitRejected) -> None:
    _answer([request], InvalidRequest(str(rejection)))


def _answer(requests: Iterable[_Request], result: object, _now: int = 0) -> None:
    for index, request in enumerate(requests):
        if not request.answer.done():
            request.answer.set_result(result[index] if isinstance(result, list) else result)
