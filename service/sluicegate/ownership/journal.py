"""A running task's records and output in the store, for its `Replay`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import Context as Variables
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from sluicegate.durable.journal import Suspension
from sluicegate.durable.output import EarlierEmits, mark
from sluicegate.errors import InvalidCall, InvalidRequest, Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.filters import Filter
from sluicegate.models.records import (
    HIDDEN_TYPES,
    WAIT_TYPES,
    Fence,
    Held,
    RecordAction,
    RecordKey,
    RecordType,
    StoredRecord,
)
from sluicegate.models.text import size_of
from sluicegate.models.time import to_micros
from sluicegate.ownership.committer import RETRY_INTERVAL, Committer
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.quotas import StoredQuotas
from sluicegate.ownership.watchers import Watchers
from sluicegate.ownership.workers import Workers
from sluicegate.store import commands
from sluicegate.store.commands import ClaimedTask, NewChunk, NewRecord, NewReply, Parking
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.store.interface import Store

T = TypeVar("T")

MAX_RECORDS = 10_000
MAX_RECORD_BYTES = 64 * 2**20
MAX_OUTPUT_BYTES = 16 * 2**20

# `should_restart` turns true at any of these. Each wake replays all records, so they are low.
LONG_RECORDS = 1000
LONG_BYTES = 4 * 2**20  # Of records and output together.
LONG_CHILDREN = 10_000

# The limits are this many times higher for a handler that reads `should_restart`. A task that was
# held at a limit then has room to reach its `restart`, once a deploy has added one.
HEADROOM = 1.5

SPLIT_IT = "keep large values elsewhere and pass their names, or split the work among children"
_RESTART_IT = "deploy code that calls ctx.restart when ctx.should_restart is true"

# Names the markers that store the output's size, one for each `LONG_BYTES` of it. They give that
# size to a run that emits nothing, and so never reads the output.
_OUTPUT = " output"

_REASONS = {"receive": "signal", "delay": "time", "backoff": "time"}


@dataclass(frozen=True, slots=True)
class Journals:
    """What the journals of one node share."""

    store: Store
    committer: Committer
    lease: Lease
    catalog: Catalog
    watchers: Watchers
    now: Callable[[], int]
    versions: Mapping[str, str]  # By kind.
    is_under_test: bool
    following: "dict[StoredJournal, None]"  # A set's order would differ from run to run.


class _Write(NamedTuple):
    new: NewRecord
    size: int
    written: asyncio.Future[None]  # The caller's. Cancelling it does not stop the write.


class StoredJournal:
    """See `durable.journal.Journal` for what each method promises."""

    def __init__(self, node: Journals, workers: Workers, task: ClaimedTask) -> None:
        self.task = task
        self.records: dict[RecordKey, StoredRecord] = {}
        self.seen_change = 0
        self.is_watched = False
        self.now = node.now
        self.version = node.versions[task.kind]
        self._node = node
        self._workers = workers
        self._on_change: Callable[[list[RecordKey]], None] | None = None
        self._record_bytes = self._children = 0
        self._calls: set[RecordKey] = set()  # The user's records, those on their way included.
        self._deferred: list[NewRecord] = []
        self._has_opened = False
        self._lacking_workers = 0
        self._limit_check: asyncio.Task[bool] | None = None
        self._loop = asyncio.get_running_loop()
        self._variables = Variables()  # In the handler's context, a callback would be its work.
        self._writes: set[asyncio.Future[Any]] = set()
        self._next_read: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()
        self._emitting = asyncio.Lock()
        self._chunks = self._output_bytes = 0
        self._output_before_restart = self._marked_output = 0
        self._earlier_emits: EarlierEmits | None = None

    @cached_property
    def quotas(self) -> StoredQuotas:
        return StoredQuotas(self, self._node.catalog.quotas, self._node.watchers)

    def follow(self, on_poll: Callable[[list[RecordKey]], None] | None) -> None:
        self._on_change = on_poll
        if on_poll:
            self._node.following[self] = None
        else:
            self._node.following.pop(self, None)

    def note_poll(self) -> None:
        """No record has changed, but time has passed."""
        if self._on_change:
            self._on_change([])

    async def refresh(self) -> None:
        await asyncio.shield(self.refresh_soon())

    def refresh_soon(self) -> asyncio.Task[None]:
        """Reads the changed records. Callers share a read that has not yet begun."""
        if self._next_read is None:
            self._next_read = self.in_background(self._read())
        return self._next_read

    async def confirm_claim(self) -> None:
        lease = self._node.lease
        while lease.has_lapsed:  # A heartbeat's answer also says which claims have been taken.
            lease.renew_early()
            await self.retrying(self._node.committer.flush)
        if self._workers.is_lost(self.task):
            raise asyncio.CancelledError

    def write(
        self,
        key: RecordKey,
        type: RecordType,
        value: str | None = None,
        *,
        has_failed: bool = False,
        seconds_ago: float = 0,
        timeout: float | None = None,
        digest: str | None = None,
        action: RecordAction = "write",
        tries: int = 1,
    ) -> asyncio.Future[None]:
        micros = None if timeout is None else to_micros(timeout)
        new = self.new_record(
            key,
            type,
            value=value,
            has_failed=has_failed,
            digest=digest,
            seconds_ago=seconds_ago,
            timeout=micros,
            action=action,
            tries=tries,
        )
        return self.write_record(new)

    @property
    def bytes_left(self) -> int:
        return MAX_RECORD_BYTES - self._record_bytes

    async def fence(self, name: str, digest: str) -> Fence | None:
        fence = self._node.store.fence(self.new_record((name, 0), "step", digest=digest))
        if not (fence or self._node.is_under_test):
            raise InvalidCall(
                f"the transaction {name!r} needs the store's own PostgreSQL database, and this"
                " store is SQLite: move the store there, or use a step that is safe to repeat"
            )
        # The handler's transaction cannot create the journal or reset the count of crashes. Any new
        # record in a node's commit does both, so an `opening` record goes first where needed.
        opening = _opening_of(name)
        is_needed = not self.records or (self.task.attempt > 1 and not self._has_opened)
        if fence and is_needed and opening not in self.records:
            await self.write(opening, "opening")
            self._has_opened = True
        return fence

    def defer(
        self,
        key: RecordKey,
        type: RecordType,
        value: str,
        has_failed: bool = False,
        digest: str | None = None,
    ) -> None:
        new = self.new_record(key, type, value=value, has_failed=has_failed, digest=digest)
        self._deferred.append(new)

    def flush(self) -> Awaitable[object] | None:
        deferred, self._deferred = self._deferred, []
        writes = list(map(self.write_record, deferred))
        return asyncio.gather(*writes, return_exceptions=True) if writes else None

    def emit(self, text: str, anchor: str | None) -> Awaitable[bool]:
        return asyncio.shield(self.in_background(self._emit(text, anchor)))

    async def _emit(self, text: str, anchor: str | None) -> bool:
        # Chunks are stored one after another, so that a reader never sees a gap.
        async with self._emitting:
            if self._earlier_emits is None:
                await self._read_output()
            assert self._earlier_emits is not None
            if anchor is not None:
                if (new := self._earlier_emits.to_store(anchor, text)) is None:
                    return False
                text, anchor = new, mark(anchor, new)
            size = self._output_bytes + size_of(text)
            own = size - self._output_before_restart
            self._check_output(own, is_in_step=anchor is None)
            chunk = NewChunk(
                self.task.seq,
                self.task.claim,
                self._chunks + 1,
                anchor,
                size,
                text,
                max(min(size - MAX_OUTPUT_BYTES, self._output_before_restart), 0),
            )
            await self.request(commands.Emit, chunk, size_of(text))
            self._chunks, self._output_bytes = chunk.number, size
            self._node.watchers.changed([self.task.id])
            if (part := (own - 1) // LONG_BYTES) and (_OUTPUT, part) not in self.records:
                await self.write((_OUTPUT, part), "marker", str(own))
        return True

    def _check_output(self, size: int, *, is_in_step: bool) -> None:
        """A step is held only before it runs, so it gets a whole limit's room to finish in."""
        if size <= MAX_OUTPUT_BYTES * (self._headroom + is_in_step):
            return
        # Each try of a held task would repeat all that no record covers.
        if is_in_step or not (self._calls or self.is_watched):
            raise InvalidCall(f"the task's output would be over 16 MiB: {SPLIT_IT}")
        raise Held(f"the task's output would be over 16 MiB: {_RESTART_IT}")

    def reply(self, request: RecordKey, text: str, is_rejection: bool) -> Awaitable[None]:
        async def write() -> None:
            new = NewReply(self.task.seq, self.task.claim, *request, text, is_rejection)
            await self.request(commands.Reply, new, size_of(text))
            self._node.watchers.replies.changed(self.task.id)

        return asyncio.shield(self.in_background(write()))

    async def finish_writes(self) -> None:
        while self._writes:
            await asyncio.wait(self._writes)

    def free_worker(self) -> None:
        self._workers.free_worker(self.task)

    async def take_worker(self) -> None:
        self._lacking_workers += 1
        try:
            await self._workers.take_worker(self.task)
        finally:
            self._lacking_workers -= 1

    @property
    def lacks_worker(self) -> bool:
        return self._lacking_workers > 0

    def note_long_stay(self, until: int | None) -> None:
        self._workers.note_long_stay(self.task, until)

    def holds_others_back(self) -> bool:
        last = self._limit_check
        if last is None or last.done():
            self._limit_check = self.in_background(self._has_tasks_at_a_limit())
        return last is not None and last.done() and last.result()

    async def _has_tasks_at_a_limit(self) -> bool:
        filters = [Filter(kind=self.task.kind, waiting="limit")]
        filters += [Filter(group=self.task.group, waiting="group")] if self.task.group else []
        with suppress(Unavailable):
            for each in filters:
                if (await self._node.store.page(each, 2**62, 1, "none")).tasks:
                    return True
        return False

    def new_record(self, key: RecordKey, type: RecordType, **fields: Any) -> NewRecord:
        return NewRecord(self.task.seq, self.task.claim, *key, type, version=self.version, **fields)

    async def _read(self) -> None:
        async with self._reading:
            self._next_read = None
            read = self._node.store.records
            self.seen_change, changed = await self.retrying(read, self.task.seq, self.seen_change)
        for record in changed:
            self._keep(record)
        if self._on_change:
            self._on_change([(record.name, record.number) for record in changed])

    async def _read_output(self) -> None:
        emits: dict[str, int] = {}
        if self.task.has_journal:
            found = await self.retrying(self._node.store.emits, self.task.seq, self.task.attempt)
            self._chunks, self._output_bytes, self._output_before_restart, emits = found
        self._earlier_emits = EarlierEmits(emits)

    def _keep(self, record: StoredRecord) -> None:
        earlier = self.records.get((record.name, record.number))
        self._record_bytes += size_of(record.value) - size_of(earlier.value if earlier else None)
        self._children += (record.total or 0) - ((earlier and earlier.total) or 0)
        self.records[record.name, record.number] = record
        if record.type not in HIDDEN_TYPES:
            self._calls.add((record.name, record.number))
        elif record.name == _OUTPUT:
            self._marked_output = max(self._marked_output, int(record.value or 0))

    @property
    def _headroom(self) -> float:
        return HEADROOM if self.is_watched else 1

    @property
    def is_long(self) -> bool:
        output = max(self._output_bytes - self._output_before_restart, self._marked_output)
        return (
            len(self.records) >= LONG_RECORDS
            or self._record_bytes + output >= LONG_BYTES
            or self._children >= LONG_CHILDREN
        )

    def check_room(self, name: str, *, at_work: int = 0) -> None:
        headroom = self._headroom
        is_new = (name, 0) not in self._calls
        if is_new and len(self._calls) + at_work >= MAX_RECORDS * headroom:
            raise Held(
                f"{name!r} would pass the limit of {MAX_RECORDS:,} durable calls in a task:"
                f" {_RESTART_IT}, or that uses ctx.map, which counts as one"
            )
        if self._record_bytes >= MAX_RECORD_BYTES * headroom:
            raise Held(f"{name!r} is past the limit of 64 MiB for a task's records: {_RESTART_IT}")
        if self._marked_output > MAX_OUTPUT_BYTES * headroom:
            raise Held(f"{name!r} is past the limit of 16 MiB for a task's output: {_RESTART_IT}")

    def write_record(self, new: NewRecord) -> asyncio.Future[None]:
        key, size = (new.name, new.number), size_of(new.undo.input if new.undo else new.value)
        if new.action == "write" and new.type not in HIDDEN_TYPES and key not in self._calls:
            if new.type not in ("step", "backoff"):  # A step was checked before it ran.
                self.check_room(new.name)
            self._calls.add(key)

        if size > BYTE_BUDGET and new.type == "step" and not self.records:
            self.write(_opening_of(new.name), "opening")  # A first record needs the store's lock.

        self._record_bytes += size
        written = self._loop.create_future()
        self._send(_Write(new, size, written))
        return written

    def _send(self, write: _Write) -> None:
        """Does what `request` does with callbacks, to spare each step an asyncio task."""
        if self._node.committer.has_stopped:
            write.written.cancel()
            return
        answer = self._node.committer.enqueue(commands.Record, write.new, write.size)
        self._writes.add(answer)
        answer.add_done_callback(partial(self._answered, write), context=self._variables)

    async def _send_again(self, write: _Write) -> None:
        await asyncio.sleep(RETRY_INTERVAL)
        self._send(write)

    def _answered(self, write: _Write, answer: asyncio.Future[Any]) -> None:
        self._writes.discard(answer)
        if isinstance(verdict := answer.result(), Unavailable):
            self.in_background(self._send_again(write))
            return
        new, size, written = write
        self._record_bytes -= 0 if new.undo else size
        if verdict is False:
            self._workers.lose(self.task)  # A cancel that caused this has already stopped the run.
            written.cancel()
        elif verdict is True:
            # A read may have found the record first, and that copy has more fields.
            if new.action == "write" and _is_new(new, self.records.get((new.name, new.number))):
                self._keep(_as_stored(new, self.now()))
            if not written.done():
                written.set_result(None)
        elif not written.done():
            written.set_exception(InvalidCall(str(verdict)))
            written.exception()  # A caller that does not wait never reads it.

    async def request(self, command: Any, item: object, size: int) -> Any:
        try:
            verdict = await self.retrying(self._node.committer.request, command, item, size)
        except InvalidRequest as rejection:
            raise InvalidCall(str(rejection)) from None
        if verdict in (False, "refused"):
            self._workers.lose(self.task)  # A cancel that caused this has already stopped the run.
            raise asyncio.CancelledError
        return verdict

    async def retrying(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Every write here is harmless to repeat, so one whose answer was lost is sent again."""
        while not self._node.committer.has_stopped:
            try:
                return await call(*arguments)
            except Unavailable:
                await asyncio.sleep(RETRY_INTERVAL)
        raise asyncio.CancelledError

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.Task(work, context=Variables())
        self._writes.add(task)
        task.add_done_callback(self._forget_write)
        return task

    def _forget_write(self, task: asyncio.Task[Any]) -> None:
        self._writes.discard(task)
        if not task.cancelled():
            task.exception()  # An interrupted caller never reads it, and asyncio would log that.


def parking_for(task: ClaimedTask, suspension: Suspension) -> Parking:
    """What the store is told when a task leaves memory to wait.

    Of several waits, it shows the one that somebody can do most about, so a signal comes first.
    """
    by_reason = {
        "quota" if each.quota else _REASONS.get(each.type, "children"): each.quota or each.name
        for each in reversed(suspension.awaited)
    }
    reason = next((each for each in ("signal", "children", "quota") if each in by_reason), "time")
    times = [suspension.until, *(each.deadline for each in suspension.awaited)]
    deadlines = [each for each in times if each is not None]
    return Parking(
        task.seq,
        task.claim,
        [(each.name, each.number) for each in suspension.awaited],
        reason,
        by_reason.get(reason) or None,
        min(deadlines, default=None),
        "children" in by_reason,
        suspension.cleanup,
        suspension.restart,
    )


def _opening_of(name: str) -> RecordKey:
    return f" opening {name}", 0


def _is_new(new: NewRecord, stored: StoredRecord | None) -> bool:
    return stored is None or stored.gives_way_to(new.type, new.tries)


def _as_stored(new: NewRecord, now: int) -> StoredRecord:
    record = StoredRecord(new.name, new.number, new.type, value=new.value, tries=new.tries)
    record.digest, record.version = new.digest, new.version
    if new.type not in WAIT_TYPES and new.type != "result":
        record.ended_at = now
    if new.type == "timeout":
        record.deadline = now + (new.timeout or 0)
    return record
