"""A running task's records, children and output in the store, for its `Replay`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from sluicegate.common.records import RecordKey, RecordType, StoredRecord
from sluicegate.common.results import no_result
from sluicegate.common.text import size_of
from sluicegate.common.time import to_micros
from sluicegate.errors import InvalidCall, InvalidRequest, SluicegateError, Unavailable
from sluicegate.execution.emits import EarlierEmits, mark
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.submits import Submits
from sluicegate.ownership.committer import RETRY_INTERVAL, Committer
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.watchers import Watchers
from sluicegate.ownership.workers import Workers
from sluicegate.store import commands, constants
from sluicegate.store.commands import ClaimedTask, NewChildren, NewChunk, NewRecord, NewTask
from sluicegate.store.interface import Store
from sluicegate.store.rows import decoded
from sluicegate.tasks import ChildOptions, Task, TaskId, TaskRequest, TaskState

T = TypeVar("T")

MAX_RECORDS = 10_000
MAX_RECORD_BYTES = 64 * 2**20
MAX_OUTPUT_BYTES = 16 * 2**20
CHILDREN_PER_COMMIT = 1000

_SPLIT_IT = "keep large values elsewhere and pass their names, or split the work among children"
_REFUSALS = {
    "too_many": f"would pass the limit of {constants.TASKS_IN_A_TREE:,} tasks in a tree:"
    " give each child more of the work, or start another tree with service.submit",
    "too_deep": f"would pass the limit of {constants.LEVELS_IN_A_TREE} levels in a tree:"
    " use a loop, or start another tree with service.submit",
}


@dataclass(frozen=True, slots=True)
class Journals:
    """What the journals of one node share."""

    store: Store
    committer: Committer
    lease: Lease
    catalog: Catalog
    watchers: Watchers
    now: Callable[[], int]
    following: "set[StoredJournal]"


class StoredJournal:
    """See `execution.journal.Journal` for what each method promises."""

    def __init__(self, node: Journals, workers: Workers, task: ClaimedTask) -> None:
        self.task = task
        self.records: dict[RecordKey, StoredRecord] = {}
        self.seen_change = 0
        self.now = node.now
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
            self._next_read = self._in_background(self._read())
        return self._next_read

    async def confirm_claim(self) -> None:
        lease = self._node.lease
        while lease.has_lapsed:  # A heartbeat's answer also says which claims have been taken.
            lease.renew_early()
            await self._patiently(self._node.committer.flush)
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
        return self._write(NewRecord(*claim, *key, type, value, has_failed, seconds_ago, micros))

    async def add_undo(self, name: str, handler: Any, input: Any) -> None:
        draft = self._checked(TaskRequest(handler, input)).draft
        await self._write(NewRecord(self.task.seq, self.task.claim, name, 0, "undo", undo=draft))

    async def spawn(
        self,
        name: str,
        type: RecordType,
        work: list[tuple[Any, Any]],
        options: dict[str, Any],
        fails_fast: bool,
    ) -> None:
        assert type in ("spawn", "map")
        record = self.records.get((name, 0))
        if record is None:
            self._check_room(name, 0)
        total = len(work) if record is None else record.total or 0
        first = 0 if record is None else record.spawned or 0
        if first < total != len(work):
            raise InvalidCall(
                f"the map {name!r} began with {total:,} inputs, and now has {len(work):,}:"
                " make its inputs in a step, so that a replay gets the same"
            )
        if total >= constants.TASKS_IN_A_TREE:
            raise InvalidCall(f"{name!r} {_REFUSALS['too_many']}")
        again = []
        if record and record.is_void:
            again = [id async for id, _, state, _ in self._children(record) if state != "Succeeded"]

        def groups(tasks: list[NewTask]) -> Iterator[NewChildren]:
            head = (self.task.seq, self.task.claim, name, type, total)
            tail = (fails_fast, "priority" not in options)
            for start in range(0, len(again), CHILDREN_PER_COMMIT):
                end = start + CHILDREN_PER_COMMIT
                yield NewChildren(*head, first, [], *tail, again[start:end], end < len(again))
            sent = first
            for part in _within_budget(tasks):
                yield NewChildren(*head, sent, part, *tail)
                sent += len(part)

        with self._node.catalog.hooks.submits() as submits:
            tasks = await self._new_tasks(work[first:total], options, submits)
            for group in groups(tasks):
                if not await asyncio.shield(self._in_background(self._add_children(group))):
                    submits.end(tasks, repeat(asyncio.CancelledError("a sibling has failed")))
                    break
                submits.end(group.tasks, repeat(None))
        await self.refresh()

    async def results(self, record: StoredRecord) -> list[Any]:
        results: list[Any] = []
        unsuccessful: dict[TaskId, int] = {}
        size = 0
        async for task_id, kind, state, text in self._children(record):
            if state != TaskState.SUCCEEDED:
                unsuccessful[task_id] = len(results)
                results.append(None)
            elif (size := size + size_of(text)) > MAX_RECORD_BYTES:
                raise InvalidCall(f"the results of {record.name!r} are over 64 MiB: {_SPLIT_IT}")
            else:
                results.append(self._result(record.name, kind, text))
        ids = list(unsuccessful)
        for start in range(0, len(ids), CHILDREN_PER_COMMIT):
            found = await self._patiently(self._node.store.get, ids[start:][:CHILDREN_PER_COMMIT])
            for task_id, stored in found.items():
                results[unsuccessful[task_id]] = no_result(decoded(stored.task))
        return results

    async def cancel(self, child: TaskId) -> None:
        by_parent = child, self.task.seq, self.task.claim
        await self._patiently(self._node.committer.request, commands.Cancel, by_parent)
        self._node.watchers.anything_changed()

    async def get(self, child: TaskId) -> Task:
        return decoded((await self._patiently(self._node.store.get, [child]))[child].task)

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
                raise InvalidCall(f"the task's output would be over 16 MiB: {_SPLIT_IT}")
            self._chunks, self._output_bytes = self._chunks + 1, size
            chunk = NewChunk(self.task.seq, self.task.claim, self._chunks, anchor, size, text)
            self._last_emit = self._in_background(self._add_chunk(chunk))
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
            self.seen_change, changed = await self._patiently(read, self.task.seq, self.seen_change)
        for record in changed:
            self._keep(record)
        if self._on_change:
            self._on_change([(record.name, record.number) for record in changed])

    async def _read_output(self) -> None:
        emits: dict[str, int] = {}
        if self.task.has_journal:
            found = await self._patiently(self._node.store.emits, self.task.seq, self.task.attempt)
            self._chunks, self._output_bytes, emits = found
        self._earlier_emits = EarlierEmits(emits)

    def _keep(self, record: StoredRecord) -> None:
        earlier = self.records.get((record.name, record.number))
        self._record_bytes += size_of(record.value) - size_of(earlier.value if earlier else None)
        self.records[record.name, record.number] = record

    def _check_room(self, name: str, size: int) -> None:
        if len(self.records) + self._new_records >= MAX_RECORDS:
            raise InvalidCall(
                f"{name!r} would pass the limit of {MAX_RECORDS:,} durable calls in a task:"
                " use ctx.map, which counts as one, or split the work among children"
            )
        if self._record_bytes + size > MAX_RECORD_BYTES:
            raise InvalidCall(f"{name!r} would pass the limit of 64 MiB for a task: {_SPLIT_IT}")

    def _write(self, new: NewRecord) -> Awaitable[None]:
        earlier = self.records.get((new.name, new.number))
        size = size_of(new.undo.input if new.undo else new.value)
        if earlier is None and new.type != "result":
            self._check_room(new.name, size)

        async def write() -> None:
            try:
                await self._request(commands.Record, new, size)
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
        return asyncio.shield(self._in_background(write()))

    async def _add_chunk(self, chunk: NewChunk) -> None:
        await self._request(commands.Emit, chunk, size_of(chunk.value))
        self._node.watchers.changed([self.task.id])

    async def _add_children(self, group: NewChildren) -> bool:
        """Returns false if a failure has stopped the map."""
        size = sum(size_of(each.draft.input) for each in group.tasks)
        # A commit takes only so many children, however small they are.
        size += (len(group.tasks) + len(group.again)) * constants.BYTE_BUDGET // CHILDREN_PER_COMMIT
        verdict = await self._request(commands.Spawn, group, size)
        if verdict in _REFUSALS:
            raise InvalidCall(f"{group.name!r} {_REFUSALS[verdict]}")
        # Whether or not the caller is still there, the end of the run must know of these children.
        known = self.records.setdefault((group.name, 0), StoredRecord(group.name, 0, group.type))
        if known.is_void and verdict == "ok":
            known.ended_at = None
        self._node.watchers.anything_changed()
        return bool(verdict == "ok")

    def _checked(self, request: TaskRequest, submits: Submits | None = None) -> NewTask:
        catalog = self._node.catalog
        try:
            return catalog.prepare(request, submits) if submits else catalog.check(request)
        except InvalidRequest as error:
            if error.field != "kind":
                raise
            raise InvalidCall(
                f"a child or an undo needs a handler, declared with @service.task, and any other"
                f" function can be a step; {error}"
            ) from None

    async def _new_tasks(
        self, work: list[tuple[Any, Any]], options: dict[str, Any], submits: Submits
    ) -> list[NewTask]:
        for name in options.keys() - ChildOptions.__annotations__:
            raise InvalidCall(
                f"a child takes {', '.join(ChildOptions.__annotations__)}, and not {name}:"
                " for work that is no child, call service.submit inside a step"
            )
        if self.task.meta:
            options = options | {
                "meta": msgspec.json.decode(self.task.meta) | dict(options.get("meta") or {})
            }
        tasks = []
        for handler, input in work:
            tasks.append(self._checked(TaskRequest(handler, input, **options), submits))
            if len(tasks) % CHILDREN_PER_COMMIT == 0:
                await asyncio.sleep(0)  # A large map must not hold up the loop.
        return tasks

    async def _children(self, record: StoredRecord) -> AsyncIterator[Any]:
        first = record.first_child
        while first is not None:
            rows = await self._patiently(
                self._node.store.children, self.task.seq, record.name, first
            )
            for _, *child in rows:
                yield child
            is_all = not rows or len(rows) == record.spawned
            first = None if is_all else rows[-1][0] + 1

    def _result(self, name: str, kind: str, text: str) -> Any:
        try:
            return self._node.catalog.read_result(kind, Raw(text))
        except SluicegateError as error:
            raise InvalidCall(
                f"in {name!r}, {error}: use a new name, or restore that type"
            ) from None

    async def _request(self, command: Any, item: object, size: int) -> Any:
        try:
            verdict = await self._patiently(self._node.committer.request, command, item, size)
        except InvalidRequest as rejection:
            raise InvalidCall(str(rejection)) from None
        if verdict in (False, "refused"):
            self._workers.lose(self.task)  # If a cancel was the cause, it has come first.
            raise asyncio.CancelledError
        return verdict

    async def _patiently(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Every write here is harmless to repeat, so one whose answer was lost is sent again."""
        while not self._node.committer.has_stopped:
            try:
                return await call(*arguments)
            except Unavailable:
                await asyncio.sleep(RETRY_INTERVAL)
        raise asyncio.CancelledError

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.Task(work)
        self._writes.add(task)
        task.add_done_callback(self._forget_write)
        return task

    def _forget_write(self, task: asyncio.Task[Any]) -> None:
        self._writes.discard(task)
        if not task.cancelled():
            task.exception()  # An interrupted caller never reads it, and asyncio would log that.


def _within_budget(tasks: list[NewTask]) -> Iterator[list[NewTask]]:
    """There is always a part, so that even a map of nothing is recorded."""
    part: list[NewTask] = []
    size = 0
    for task in tasks:
        if len(part) == CHILDREN_PER_COMMIT or size >= constants.BYTE_BUDGET:
            yield part
            part, size = [], 0
        part.append(task)
        size += size_of(task.draft.input)
    yield part
