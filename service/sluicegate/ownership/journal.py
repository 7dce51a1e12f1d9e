"""A running task's records, children and output in the store, for its `Replay`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sluicegate.common.records import RecordKey, RecordType, StoredRecord
from sluicegate.common.text import size_of
from sluicegate.common.time import to_micros
from sluicegate.errors import InvalidCall, InvalidRequest, Unavailable
from sluicegate.execution.emits import EarlierEmits, mark
from sluicegate.handlers.catalog import Catalog
from sluicegate.ownership.committer import RETRY_INTERVAL, Committer
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.watchers import Watchers
from sluicegate.ownership.workers import Workers
from sluicegate.store import commands
from sluicegate.store.commands import ClaimedTask, NewChunk, NewRecord
from sluicegate.store.interface import Store

T = TypeVar("T")

MAX_RECORDS = 10_000
MAX_RECORD_BYTES = 64 * 2**20
MAX_OUTPUT_BYTES = 16 * 2**20

SPLIT_IT = "keep large values elsewhere and pass their names, or split the work among children"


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
    following: "set[StoredJournal]"


class StoredJournal:
    """See `execution.journal.Journal` for what each method promises."""

    def __init__(self, node: Journals, workers: Workers, task: ClaimedTask) -> None:
        self.task = task
        self.records: dict[RecordKey, StoredRecord] = {}
        self.seen_change = 0
        self.now = node.now
        self.version = node.versions[task.kind]
        self._node = node
        self._workers = workers
        self._on_change: Callable[[list[RecordKey]], None] | None = None
        self._record_bytes = 0
        self._new_records = 0  # These are on their way to the store.
        self._writes: set[asyncio.Task[Any]] = set()
        self._next_read: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()
        self._emitting = asyncio.Lock()
        self._last_emit: asyncio.Task[Any] | None = None
        self._chunks = self._output_bytes = 0
        self._earlier_emits: EarlierEmits | None = None

    @property
    def on_change(self) -> Callable[[list[RecordKey]], None] | None:
        return self._on_change

    @on_change.setter
    def on_change(self, callback: Callable[[list[RecordKey]], None] | None) -> None:
        self._on_change = callback
        (self._node.following.add if callback else self._node.following.discard)(self)

    async def refresh(self) -> None:
        await asyncio.shield(self.refresh_soon())

    def refresh_soon(self) -> asyncio.Task[None]:
        """Callers share a read, as long as it has not begun."""
        if self._next_read is None:
            self._next_read = self.in_background(self._read())
        return self._next_read

    async def confirm_claim(self) -> None:
        lease = self._node.lease
        while lease.has_lapsed:  # A heartbeat's answer also says which claims have been taken.
            lease.renew_early()
            await self.patiently(self._node.committer.flush)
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
    ) -> Awaitable[None]:
        micros = None if timeout is None else to_micros(timeout)
        claim = self.task.seq, self.task.claim
        return self.write_record(
            NewRecord(*claim, *key, type, value, has_failed, seconds_ago, micros)
        )

    async def emit(self, text: str, anchor: str | None) -> bool:
        # Chunks are stored one after another, so that a reader never sees a gap.
        async with self._emitting:
            if self._earlier_emits is None:
                await self._read_output()
            assert self._earlier_emits is not None
            if anchor is not None:
                if (new := self._earlier_emits.to_store(anchor, text)) is None:
                    return False
                text, anchor = new, mark(anchor, new)
            if self._last_emit and not self._last_emit.done():  # Its caller was cancelled.
                await asyncio.wait([self._last_emit])
            size = self._output_bytes + size_of(text)
            if size > MAX_OUTPUT_BYTES:
                raise InvalidCall(f"the task's output would be over 16 MiB: {SPLIT_IT}")
            self._chunks, self._output_bytes = self._chunks + 1, size
            chunk = NewChunk(self.task.seq, self.task.claim, self._chunks, anchor, size, text)
            self._last_emit = self.in_background(self._add_chunk(chunk))
            await asyncio.shield(self._last_emit)
        return True

    async def finish_writes(self) -> None:
        while self._writes:
            await asyncio.wait(self._writes)

    def free_worker(self) -> None:
        self._workers.free_worker(self.task)

    async def take_worker(self) -> None:
        await self._workers.take_worker(self.task)

    async def _read(self) -> None:
        async with self._reading:
            self._next_read = None
            read = self._node.store.records
            self.seen_change, changed = await self.patiently(read, self.task.seq, self.seen_change)
        for record in changed:
            self._keep(record)
        if self._on_change:
            self._on_change([(record.name, record.number) for record in changed])

    async def _read_output(self) -> None:
        emits: dict[str, int] = {}
        if self.task.has_journal:
            found = await self.patiently(self._node.store.emits, self.task.seq, self.task.attempt)
            self._chunks, self._output_bytes, emits = found
        self._earlier_emits = EarlierEmits(emits)

    def _keep(self, record: StoredRecord) -> None:
        earlier = self.records.get((record.name, record.number))
        self._record_bytes += size_of(record.value) - size_of(earlier.value if earlier else None)
        self.records[record.name, record.number] = record

    def check_room(self, name: str, size: int) -> None:
        if len(self.records) + self._new_records >= MAX_RECORDS:
            raise InvalidCall(
                f"{name!r} would pass the limit of {MAX_RECORDS:,} durable calls in a task:"
                " use ctx.map, which counts as one, or split the work among children"
            )
        if self._record_bytes + size > MAX_RECORD_BYTES:
            raise InvalidCall(f"{name!r} would pass the limit of 64 MiB for a task: {SPLIT_IT}")

    def write_record(self, new: NewRecord) -> Awaitable[None]:
        earlier = self.records.get((new.name, new.number))
        size = size_of(new.undo.input if new.undo else new.value)
        if earlier is None and new.type != "result":
            self.check_room(new.name, size)

        async def write() -> None:
            try:
                await self.request(commands.Record, new, size)
            finally:
                self._new_records -= earlier is None
                self._record_bytes -= 0 if new.undo else size
            # A read may have found it first, and then knows more.
            if self.records.get((new.name, new.number)) is earlier and (
                not earlier or earlier.is_void
            ):
                is_done = new.type in ("step", "undo")
                ended_at = self.now() if is_done else None
                self._keep(
                    StoredRecord(new.name, new.number, new.type, ended_at=ended_at, value=new.value)
                )

        self._new_records += earlier is None
        self._record_bytes += size
        return asyncio.shield(self.in_background(write()))

    async def _add_chunk(self, chunk: NewChunk) -> None:
        await self.request(commands.Emit, chunk, size_of(chunk.value))
        self._node.watchers.changed([self.task.id])

    async def request(self, command: Any, item: object, size: int) -> Any:
        try:
            verdict = await self.patiently(self._node.committer.request, command, item, size)
        except InvalidRequest as rejection:
            raise InvalidCall(str(rejection)) from None
        if verdict in (False, "refused"):
            self._workers.lose(self.task)  # If a cancel was the cause, it has come first.
            raise asyncio.CancelledError
        return verdict

    async def patiently(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Every write here is harmless to repeat, so one whose answer was lost is sent again."""
        while not self._node.committer.has_stopped:
            try:
                return await call(*arguments)
            except Unavailable:
                await asyncio.sleep(RETRY_INTERVAL)
        raise asyncio.CancelledError

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.Task(work)
        self._writes.add(task)
        task.add_done_callback(self._writes.discard)
        return task
