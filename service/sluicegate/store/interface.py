"""What a node asks of a store: one write, `commit`, and a few reads.

Each read runs the query of its name. That is a file in `queries/`, or one in each store's own
`queries/` where their indexes or their JSON functions call for different SQL.

No read shows anything that a crash of the database could undo, except `peek`, which is a hint.
"""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sluicegate.errors import StoreError, Unavailable
from sluicegate.models.filters import Filter
from sluicegate.models.limits import Group
from sluicegate.models.quotas import Quota
from sluicegate.models.records import Fence, StoredRecord
from sluicegate.models.tasks import Attempt, Chunk, Step, TaskId, TaskPage
from sluicegate.store import rows
from sluicegate.store.commands import RESULT_TYPES, Command, NewRecord, StoredLimits
from sluicegate.store.formats import MustWait
from sluicegate.store.rows import (
    DueSchedules,
    RequestState,
    Row,
    ScheduleRow,
    StoredChild,
    StoredReply,
    StoredTask,
    read_schedules,
    read_steps,
)
from sluicegate.store.search import Search, SeqRange
from sluicegate.store.statistics import (
    DeclaredLimits,
    FailureGroups,
    Period,
    Rollups,
    Summary,
    Total,
    Troubles,
)

log = logging.getLogger("sluicegate")

OPEN_INTERVAL = 0.1
ROWS_PER_READ = 2000

Payloads = Literal["all", "result", "none"]

_RESULT_DECODERS = {command: msgspec.json.Decoder(shape) for command, shape in RESULT_TYPES.items()}
_split_results = msgspec.json.Decoder(list[msgspec.Raw]).decode


class DiskFull(Unavailable):
    """A commit did not fit, so a prune may help."""


class CommitRejected(Unavailable):
    """The store works, but it refused something in a commit, and wrote none of it."""


class Receipt(Struct):
    """The time of a commit, and the result of each of its commands."""

    now: int
    results: list[Any]

    @classmethod
    def read(cls, now: int, commands: Sequence[Command[Any]], results: str) -> "Receipt":
        pairs = zip(commands, _split_results(results), strict=True)
        return cls(now, [_RESULT_DECODERS[type(each)].decode(result) for each, result in pairs])


class Store(ABC):
    """One node's connection to the tasks. Once open, it fails only with `Unavailable`."""

    _node: str
    description: str  # Has no password, so it is safe to print.
    presence: Path | None = None  # A shared lock on this file says that the node is alive.

    async def open(self, patience: float = math.inf) -> None:
        """Connects and migrates, waiting for older nodes if it must, or raises `StoreError`."""
        said, loop = None, asyncio.get_running_loop()
        deadline = loop.time() + patience
        while True:
            try:
                return await self._open()
            except MustWait as reason:
                if loop.time() >= deadline:
                    raise StoreError(f"cannot open {self.description} yet: {reason}") from None
                if said != str(reason):
                    log.warning("waiting for %s: %s", self.description, said := str(reason))
            await asyncio.sleep(OPEN_INTERVAL)

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def close(self, *, handlers_remain: bool = False) -> None:
        """With a handler still running, the node stays alive to others until the process exits."""

    async def raise_when_lost(self) -> None:
        """Raises `Unavailable` once the store can be used again only by opening it anew."""
        await asyncio.Future()

    @abstractmethod
    async def commit(self, commands: Sequence[Command[Any]]) -> Receipt:
        """Applies all the commands durably, or none. After `OutcomeUnknown`, it may be either."""

    @abstractmethod
    async def _query(self, name: str, **arguments: Any) -> Sequence[Row]: ...

    @abstractmethod
    def vouch_for_node(self, timeout: float) -> None:
        """Called after each heartbeat. Until the next, the store shows that this process lives.

        It does so with no help from the process, often enough for a lease of `timeout` seconds.
        """

    @abstractmethod
    def vouched_at(self) -> float:
        """The latest `time.monotonic()` at which other nodes could see that sign of life."""

    def fence(self, record: NewRecord) -> Fence | None:
        """What writes this record in a handler's own transaction, if the store can share one."""
        return None

    async def read(
        self, ids: Sequence[TaskId], payloads: Payloads = "all"
    ) -> AsyncIterator[StoredTask]:
        """The tasks that exist, read a byte budget at a time."""
        while ids:
            found = await self._query("get", ids=ids, payloads=payloads)
            ids = [rows.id_of(row) for row in found if not rows.fits(row)]
            for row in filter(rows.fits, found):
                yield rows.read_task(row)

    async def get(
        self, ids: Sequence[TaskId], payloads: Payloads = "all"
    ) -> dict[TaskId, StoredTask]:
        return {stored.task.id: stored async for stored in self.read(ids, payloads)}

    def search(self, filter: Filter, deadline: float = math.inf) -> Search:
        return Search(self._query, filter, deadline)

    async def page(
        self,
        filter: Filter,
        before: int,
        limit: int,
        payloads: Payloads,
        deadline: float = math.inf,
    ) -> TaskPage:
        """The newest matches whose sequence number is below `before`, within the byte budget."""
        search, within = self.search(filter, deadline), SeqRange(0, before)
        if filter.until is not None:
            within = await search.narrow(within)
        seqs, rest = await search.newest(within, limit + 1)
        if len(seqs) > limit:
            seqs, rest = seqs[:limit], SeqRange(0, seqs[limit - 1])
        found = await self._query(
            "page",
            filter=msgspec.json.encode(filter).decode(),
            seqs=msgspec.json.encode(seqs).decode(),
            payloads=payloads,
        )
        return rows.read_page(found, None if rest.is_empty else rest.before)

    async def records(self, seq: int, after: int) -> tuple[int, list[StoredRecord]]:
        """A journal's latest change, and the records that have changed since the one given."""
        found = await self._query("journal", task=seq, after=after)
        return found[0][0] or 0, rows.read_records(row[1:] for row in found)

    async def steps(self, task_id: TaskId) -> list[Step] | None:
        found = await self._query("steps", task_id=task_id)
        return read_steps(found) if found else None

    async def children(self, seq: int, record: str, first: int) -> list[Row]:
        """Some of a record's ended children, oldest first: seq, id, kind, state and result."""
        found = await self._query(
            "children", task=seq, of_record=record, first=first, most=ROWS_PER_READ
        )
        return sorted(found, key=lambda row: row[0])

    async def child_inputs(self, seq: int, record: str, first: int) -> list[StoredChild]:
        """Some of a record's children that have not been dropped, oldest first."""
        found = await self._query(
            "child_inputs", task=seq, of_record=record, first=first, most=ROWS_PER_READ
        )
        return sorted((StoredChild(*row) for row in found), key=lambda child: child.seq)

    async def output(self, seq: int, after: int) -> list[Chunk]:
        """Some of the chunks whose numbers are above `after`, in order."""
        found = await self._query("output", task=seq, after=after, most=ROWS_PER_READ)
        chunks = (Chunk(number, attempt, msgspec.Raw(value)) for number, attempt, value in found)
        return sorted(chunks, key=lambda chunk: chunk.number)

    async def emits(self, seq: int, attempt: int) -> tuple[int, int, int, dict[str, int]]:
        """The chunks and bytes of a task's output, its bytes at the last restart, and one
        attempt's emits since then by their anchors.
        """
        found = await self._query("emits", task=seq, of_attempt=attempt)
        chunks, size = max(((row[2], row[3]) for row in found), default=(0, 0))
        by_anchor = {anchor: emits for anchor, emits, *_ in found if emits and anchor is not None}
        return chunks, size, max((row[4] or 0 for row in found), default=0), by_anchor

    async def replies(self, requests: Sequence[tuple[TaskId, str]]) -> list[StoredReply]:
        """How each request stands. One is given as its task's id and its `signal_id`."""
        found = await self._query("replies", requests=msgspec.json.encode(requests).decode())
        in_order = sorted(found, key=lambda row: row[0])
        return [StoredReply(RequestState(state), text) for _, state, text in in_order]

    async def attempts(self, task_id: TaskId) -> list[Attempt] | None:
        return rows.read_attempts(await self._query("history", task_id=task_id))

    async def schedules(self, group: str | None, after: str, most: int) -> list[ScheduleRow]:
        """The first schedules whose names come after this one."""
        return read_schedules(
            await self._query("schedules", of_group=group, after=after, most=most)
        )

    async def schedules_named(self, names: Sequence[str]) -> list[ScheduleRow]:
        return read_schedules(await self._query("schedules_named", ids=names))

    async def due_schedules(self, most: int, with_held: bool) -> DueSchedules:
        """Some of the schedules that this node may tick and should look at, the latest last."""
        [(due,)] = await self._query("due_schedules", me=self._node, most=most, with_held=with_held)
        return msgspec.json.decode(due, type=DueSchedules)

    async def own_ids(self, ids: Sequence[TaskId]) -> list[TaskId]:
        """Each id, or that of the task which it was answered with when sent with `unique`."""
        aliases = {row[0]: row[1] for row in await self._query("alias", ids=ids)}
        return [aliases.get(each, each) for each in ids]

    async def secret(self) -> bytes:
        [(secret,)] = await self._query("secret")
        return str(secret).encode()

    async def has_kind(self, kind: str) -> bool:
        """Whether this kind has had a task, or has a node or limits."""
        [(has_kind,)] = await self._query("has_kind", wanted=kind)
        return bool(has_kind)

    async def limits(self, after_group: bool, after: str, most: int) -> list[StoredLimits]:
        """The limits of kinds and then of groups, each by name, that come after the one given."""
        found = await self._query("limits", after_group=after_group, after=after, most=most)
        return [StoredLimits(*row) for row in sorted(found, key=lambda row: (row[0], row[1]))]

    async def groups(self, after: str, most: int) -> list[Group]:
        found = await self._query("groups", after=after, most=most)
        return [Group(*row) for row in sorted(found, key=lambda row: row[0])]

    async def quotas(self) -> list[Quota]:
        """Every quota that a node has declared, by name."""
        return rows.read_quotas(await self._query("quotas"), await self._query("quota_lines"))

    async def largest_groups(self, text: str, most: int) -> list[tuple[Group, StoredLimits | None]]:
        """The groups whose names hold this text: an exact match, and then the largest first."""
        folded = text.encode().lower().decode()
        found = await self._query("largest_groups", exact=text, folded=folded, most=most)
        return [
            (Group(*row[:4]), None if row[4] is None else StoredLimits(True, row[0], *row[4:]))
            for row in sorted(found, key=lambda row: (row[0] != text, -sum(row[1:4]), row[0]))
        ]

    async def declared_limits(self) -> list[DeclaredLimits]:
        return [DeclaredLimits(*row) for row in await self._query("declared_limits")]

    async def troubles(self, group_capacity: int | None, most: int) -> Troubles:
        """`most` bounds each list of groups or schedules."""
        [(found,)] = await self._query("troubles", group_capacity=group_capacity, most=most)
        return msgspec.json.decode(found, type=Troubles)

    async def troubled_schedules(self, recent: int, overdue: int, most: int) -> list[str]:
        """The schedules that are paused, held, overdue or without a node, or have skipped a tick.

        A skipped tick counts for `recent` microseconds. The query reads every schedule.
        """
        found = await self._query("troubled_schedules", recent=recent, overdue=overdue, most=most)
        return [name for (name,) in found]

    async def summary(self) -> Summary:
        [(summary,)] = await self._query("summary")
        return msgspec.json.decode(summary, type=Summary)

    async def rollups(self, kind: str | None, minutes: int, periods: int) -> Rollups:
        """The latest periods of so many minutes each, for one kind or for all together."""
        found = await self._query("rollups", of_kind=kind or "", minutes=minutes, periods=periods)
        return Rollups(found[0][0], [Period.read(row[1:]) for row in found if row[1] is not None])

    async def totals(self) -> list[Total]:
        return sorted(Total(*row) for row in await self._query("totals"))

    async def failures(self, kind: str | None, since: int, most: int) -> FailureGroups:
        [(groups,)] = await self._query("failures", of_kind=kind, since=since, most=most)
        return msgspec.json.decode(groups, type=FailureGroups)

    async def peek(self, slots: int, process_slots: int) -> tuple[bool, int | None]:
        """Whether a commit would give this node something to do, and when time alone next may."""
        [(has_work, due_at)] = await self._query("peek", slots=slots, process_slots=process_slots)
        return bool(has_work), due_at
