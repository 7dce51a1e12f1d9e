"""A running task's children and undos in the store, for its `Replay`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Raw

from sluicegate.common.records import RecordType, StoredRecord
from sluicegate.common.results import no_result
from sluicegate.common.text import size_of
from sluicegate.errors import InvalidCall, InvalidRequest, SluicegateError
from sluicegate.handlers.submits import Submits
from sluicegate.ownership.journal import MAX_RECORD_BYTES, SPLIT_IT, Journals, StoredJournal
from sluicegate.store import commands, constants
from sluicegate.store.commands import NewChildren, NewRecord, NewTask
from sluicegate.store.rows import decoded
from sluicegate.tasks import ChildOptions, Task, TaskId, TaskRequest, TaskState

CHILDREN_PER_COMMIT = 1000

_REFUSALS = {
    "too_many": f"would pass the limit of {constants.TASKS_IN_A_TREE:,} tasks in a tree:"
    " give each child more of the work, or start another tree with service.submit",
    "too_deep": f"would pass the limit of {constants.LEVELS_IN_A_TREE} levels in a tree:"
    " use a loop, or start another tree with service.submit",
}


class StoredChildren:
    """See `execution.journal.Children` for what each method promises."""

    def __init__(self, node: Journals, journal: StoredJournal) -> None:
        self._node = node
        self._journal = journal

    async def add_undo(self, name: str, handler: Any, input: Any) -> None:
        if (name, 0) in self._journal.records:
            return
        draft = self._checked(TaskRequest(handler, input)).draft
        await self._journal.write_record(
            NewRecord(self._journal.task.seq, self._journal.task.claim, name, 0, "undo", undo=draft)
        )

    async def add(
        self,
        name: str,
        type: RecordType,
        work: list[tuple[Any, Any]],
        options: dict[str, Any],
        fails_fast: bool,
    ) -> None:
        assert type in ("spawn", "map")
        record = self._journal.records.get((name, 0))
        if record and record.is_whole:
            return
        if record is None:
            self._journal.check_room(name, 0)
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
            head = (self._journal.task.seq, self._journal.task.claim, name, type, total)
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
                if not await asyncio.shield(self._journal.in_background(self._add_children(group))):
                    submits.end(tasks, repeat(asyncio.CancelledError("a sibling has failed")))
                    break
                submits.end(group.tasks, repeat(None))
        await self._journal.refresh()

    async def results(self, name: str) -> list[Any]:
        record = self._journal.records[name, 0]
        results: list[Any] = []
        unsuccessful: dict[TaskId, int] = {}
        size = 0
        async for task_id, kind, state, text in self._children(record):
            if state != TaskState.SUCCEEDED:
                unsuccessful[task_id] = len(results)
                results.append(None)
            elif (size := size + size_of(text)) > MAX_RECORD_BYTES:
                raise InvalidCall(f"the results of {record.name!r} are over 64 MiB: {SPLIT_IT}")
            else:
                results.append(self._result(record.name, kind, text))
        ids = list(unsuccessful)
        for start in range(0, len(ids), CHILDREN_PER_COMMIT):
            found = await self._journal.patiently(
                self._node.store.get, ids[start:][:CHILDREN_PER_COMMIT]
            )
            for task_id, stored in found.items():
                results[unsuccessful[task_id]] = no_result(decoded(stored.task))
        return results

    async def cancel(self, child: TaskId) -> None:
        by_parent = child, self._journal.task.seq, self._journal.task.claim
        await self._journal.patiently(self._node.committer.request, commands.Cancel, by_parent)
        self._node.watchers.anything_changed()

    async def get(self, child: TaskId) -> Task:
        return decoded((await self._journal.patiently(self._node.store.get, [child]))[child].task)

    async def _add_children(self, group: NewChildren) -> bool:
        """Returns false if a failure has stopped the map."""
        size = sum(size_of(each.draft.input) for each in group.tasks)
        # A commit takes only so many children, however small they are.
        size += (len(group.tasks) + len(group.again)) * constants.BYTE_BUDGET // CHILDREN_PER_COMMIT
        verdict = await self._journal.request(commands.Spawn, group, size)
        if verdict in _REFUSALS:
            raise InvalidCall(f"{group.name!r} {_REFUSALS[verdict]}")
        # Whether or not the caller is still there, the end of the run must know of these children.
        known = self._journal.records.setdefault(
            (group.name, 0), StoredRecord(group.name, 0, group.type)
        )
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
        if self._journal.task.meta:
            options = options | {
                "meta": msgspec.json.decode(self._journal.task.meta)
                | dict(options.get("meta") or {})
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
            rows = await self._journal.patiently(
                self._node.store.children, self._journal.task.seq, record.name, first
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
