"""A running task's children and undos in the store, for its `Replay`.

A replay may give a map its inputs in another order, and new code may give it other inputs. So the
digest of a spawn or a map has two parts: one of its inputs in any order, and one of them in the
order of its children. While the whole digest agrees, places say which child is whose. Otherwise the
children's inputs are read and paired with the call's.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sluicegate.errors import InvalidCall, InvalidRequest, SluicegateError, no_result
from sluicegate.handlers.input_keys import digest, given_key, paced, pair
from sluicegate.handlers.submits import Submits
from sluicegate.models.records import Held, RecordType, StoredRecord, or_retry_from
from sluicegate.models.submits import ChildOptions, NewTask, TaskRequest, new_task
from sluicegate.models.tasks import Call, Task, TaskDraft, TaskId, TaskState
from sluicegate.models.text import size_of
from sluicegate.ownership.journal import MAX_RECORD_BYTES, SPLIT_IT, Journals, StoredJournal
from sluicegate.store import commands, constants
from sluicegate.store.commands import NewChildren
from sluicegate.store.rows import StoredChild, decoded
from sluicegate.values.results import Inexact

CHILDREN_PER_COMMIT = 1000

_REFUSALS = {
    "too_many": f"would pass the limit of {constants.TASKS_IN_A_TREE:,} tasks in a tree:"
    " give each child more of the work, or start another tree with service.submit",
    "too_deep": f"would pass the limit of {constants.LEVELS_IN_A_TREE} levels in a tree:"
    " use a loop, or start another tree with service.submit",
}


@dataclass(slots=True)
class _Plan:
    """What a spawn or a map has to change in the store."""

    new: list[int]  # The places of the inputs that have no child.
    digest: str
    paired: dict[int, TaskId] | None = None  # By place, unless the children are in that order.
    again: list[TaskId] = field(default_factory=list)
    dropped: list[TaskId] = field(default_factory=list)
    draft: TaskDraft | None = None  # A spawn's child runs again with this other input.


class StoredChildren:
    """See `durable.journal.Children` for what each method promises."""

    def __init__(self, node: Journals, journal: StoredJournal) -> None:
        self._node = node
        self._journal = journal
        self._paired: dict[str, dict[int, TaskId]] = {}  # By name: see `_Plan.paired`.

    async def add_undo(self, name: str, handler: Any, input: Any) -> None:
        journal = self._journal
        record = journal.records.get((name, 0))
        is_forgotten = record is not None and record.is_void  # Its undo is still registered.
        if record and not (is_forgotten or self._is_of_this_code(record)):
            return
        draft = self._draft(handler, input)
        own = digest([given_key(self._node.catalog, draft)])
        if record is None or (is_forgotten and record.digest != own):
            new = journal.new_record((name, 0), "undo", undo=draft, digest=own)
            await journal.write_record(new)
        elif record.digest != own:
            raise _conflict(record)

    async def add(
        self,
        name: str,
        type: RecordType,
        work: list[tuple[Any, Any]],
        options: dict[str, Any],
        fails_fast: bool,
    ) -> None:
        assert type in ("spawn", "map")
        journal = self._journal
        record = journal.records.get((name, 0))
        if record is None:
            journal.check_room(name)
        elif _is_final(record) and not self._is_of_this_code(record):
            return
        if len(work) >= constants.TASKS_IN_A_TREE:
            raise InvalidCall(f"{name!r} {_REFUSALS['too_many']}")
        drafts = [self._draft(*each, ChildOptions.__annotations__) async for each in paced(work)]
        plan = await self._plan(record, drafts)
        if plan.paired is not None:
            self._paired[name] = plan.paired
        if record and record.is_whole and not (plan.new or plan.dropped):
            return

        options, catalog = self._child_options(options), self._node.catalog

        def request(place: int) -> TaskRequest:
            return catalog.adapted(TaskRequest(*work[place], **options))

        first = (record.spawned or 0) if record else 0
        part = NewChildren(
            *(journal.task.seq, journal.task.claim, name, type, first + len(plan.new), first, []),
            fails_fast=fails_fast,
            inherits_priority=options.get("priority") is None,
            digest=plan.digest,
            version=journal.version,
        )
        if plan.again:
            timed = new_task(request(0), drafts[0])
            part = replace(part, delay=timed.delay, run_at=timed.run_at)
        with catalog.hooks.submits() as submits:
            tasks = [
                _new_child(request(place), drafts[place], submits)
                async for place in paced(plan.new)
            ]
            if plan.paired is not None:
                plan.paired.update(zip(plan.new, (task.id for task in tasks), strict=True))
            for group in _parts(part, plan, tasks, is_void=bool(record and record.is_void)):
                if not await asyncio.shield(journal.in_background(self._add_children(group))):
                    submits.end(tasks, repeat(asyncio.CancelledError("a sibling has failed")))
                    break
                submits.end(group.tasks, repeat(None))
        await journal.refresh()

    async def results(self, name: str) -> list[Any]:
        record = self._journal.records[name, 0]
        paired = {0: record.value or ""} if record.type == "spawn" else self._paired.get(name)
        wanted = None if paired is None else set(paired.values())
        results: dict[TaskId, Any] = {}
        unsuccessful = []
        size = 0
        async for task_id, kind, state, text in self._children(record):
            if wanted is not None and task_id not in wanted:
                continue
            if state != TaskState.SUCCEEDED:
                unsuccessful.append(task_id)
                results[task_id] = None
            elif (size := size + size_of(text)) > MAX_RECORD_BYTES:
                raise InvalidCall(f"the results of {record.name!r} are over 64 MiB: {SPLIT_IT}")
            else:
                results[task_id] = self._result(record, kind, text)
        for ids in _batches(unsuccessful):
            found = await self._journal.retrying(self._node.store.get, ids)
            results |= {id: no_result(decoded(stored.task)) for id, stored in found.items()}
        if paired is None:
            return list(results.values())
        return [results[paired[place]] for place in range(len(paired))]

    async def cancel(self, child: TaskId) -> None:
        by_parent = child, self._journal.task.seq, self._journal.task.claim
        await self._journal.retrying(self._node.committer.request, commands.Cancel, by_parent)
        self._node.watchers.anything_changed()

    async def get(self, child: TaskId) -> Task:
        return decoded((await self._journal.retrying(self._node.store.get, [child]))[child].task)

    def own_draft(self, input: Any) -> TaskDraft:
        catalog, kind = self._node.catalog, self._journal.task.kind
        try:
            draft = catalog.draft(input) if type(input) is Call else catalog.draft(kind, input)
        except InvalidRequest as error:
            raise InvalidCall(f"{kind!r} cannot restart with this; {error}") from None
        if draft.kind != kind:
            raise InvalidCall(
                f"a task restarts as its own kind, {kind!r}: spawn or submit {draft.kind!r} instead"
            )
        return draft

    def _is_of_this_code(self, record: StoredRecord) -> bool:
        return record.is_of(self._journal.version)

    async def _plan(self, record: StoredRecord | None, drafts: list[TaskDraft]) -> _Plan:
        catalog, places = self._node.catalog, range(len(drafts))
        keys = [given_key(catalog, draft) async for draft in paced(drafts)]
        any_order = digest(sorted(keys))
        in_order = f"{any_order} {digest(keys)}"
        if record is None:
            return _Plan(list(places), in_order)
        if record.digest == in_order and not record.is_void:
            return _Plan([] if record.is_whole else list(places[record.spawned :]), in_order)

        children = await self._child_inputs(record)
        pairs = await pair(catalog, drafts, [child.draft for child in children])
        taken = set(pairs.values())
        left_over = [child for index, child in enumerate(children) if index not in taken]
        new = [place for place in places if place not in pairs]

        if self._is_of_this_code(record) and not (record.digest or "").startswith(any_order):
            if record.is_void:  # A retry may correct what failed, but repeats nothing that did not.
                conflicts = any(child.ending == TaskState.SUCCEEDED for child in left_over)
            else:
                conflicts = bool(left_over or new) or len(drafts) != record.total
            if conflicts:
                raise _conflict(record)
        if _is_final(record):
            return _Plan([], in_order)

        is_in_order = len(children) == record.spawned and all(
            pairs.get(index) == index for index in range(len(children))
        )
        paired = {place: children[index].id for place, index in pairs.items()}
        plan = _Plan(new, in_order if is_in_order else any_order, paired)
        if record.type == "spawn" and left_over:
            # Only a child of another kind has to be replaced by a new task.
            [child], [draft] = left_over, drafts
            has_failed = child.ending not in (None, TaskState.SUCCEEDED)
            if child.kind == draft.kind or child.has_failed_undo or not has_failed:
                again = [child.id] if has_failed else []
                return _Plan([], in_order, again=again, draft=draft)
        plan.dropped = [
            child.id
            for child in left_over
            if child.ending != TaskState.SUCCEEDED and not (child.ending and child.has_failed_undo)
        ]
        if record.is_void:
            ended = (children[index] for index in sorted(taken) if children[index].ending)
            plan.again = [child.id for child in ended if child.ending != TaskState.SUCCEEDED]
        return plan

    async def _add_children(self, group: NewChildren) -> bool:
        """Returns false if a failure has stopped the map."""
        size = sum(size_of(each.draft.input) for each in group.tasks)
        size += size_of(group.draft.input) if group.draft else 0
        # A commit takes only so many children, however small they are.
        count = len(group.tasks) + len(group.again) + len(group.dropped)
        size += count * constants.BYTE_BUDGET // CHILDREN_PER_COMMIT
        before = self._journal.records.get((group.name, 0))
        verdict = await self._journal.request(commands.Spawn, group, size)
        if verdict in _REFUSALS:
            raise InvalidCall(f"{group.name!r} {_REFUSALS[verdict]}")
        # Whether or not the caller is still there, the end of the run must know of these children.
        known = self._journal.records.setdefault(
            (group.name, 0), StoredRecord(group.name, 0, group.type)
        )
        is_reopened = verdict == "ok" and (known.is_void or group.total > (known.total or 0))
        if is_reopened and known is before:  # A record that was read since then is newer.
            known.ended_at = None
        self._node.watchers.anything_changed()
        return bool(verdict == "ok")

    def _draft(self, handler: Any, input: Any, *allowed: Collection[str]) -> TaskDraft:
        try:
            return self._node.catalog.draft(handler, input, *allowed)
        except InvalidRequest as error:
            if error.field != "kind":
                raise
            raise InvalidCall(
                f"a child or an undo needs a handler, declared with @service.task, and any other"
                f" function can be a step; {error}"
            ) from None

    def _child_options(self, options: dict[str, Any]) -> dict[str, Any]:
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
        return options

    async def _child_inputs(self, record: StoredRecord) -> list[StoredChild]:
        children: list[StoredChild] = []
        first = record.first_child
        while first is not None and len(children) != record.spawned:
            found = await self._journal.retrying(
                self._node.store.child_inputs, self._journal.task.seq, record.name, first
            )
            children += found
            first = found[-1].seq + 1 if found else None
        return children

    async def _children(self, record: StoredRecord) -> AsyncIterator[Any]:
        first = record.first_child
        while first is not None:
            rows = await self._journal.retrying(
                self._node.store.children, self._journal.task.seq, record.name, first
            )
            for _, *child in rows:
                yield child
            is_all = not rows or len(rows) == record.spawned
            first = None if is_all else rows[-1][0] + 1

    def _result(self, record: StoredRecord, kind: str, text: str) -> Any:
        try:
            return self._node.catalog.read_result(kind, Raw(text))
        except SluicegateError as error:
            if isinstance(error.__cause__, Inexact):  # No other code could read it either.
                raise InvalidCall(f"in the {record.type} {record.name!r}, {error}") from None
            raise Held(
                f"in the {record.type} {record.name!r}, {error}: restore that type, or give the"
                " call a new name" + or_retry_from(record.name)
            ) from None


def _is_final(record: StoredRecord) -> bool:
    """Whether other inputs cannot change the record: it is a spawn, or a map that has stopped."""
    is_stopped = record.has_failed and record.fails_fast
    return not record.is_void and (record.type == "spawn" or is_stopped)


def _conflict(record: StoredRecord) -> Held:
    return Held(
        f"the {record.type} {record.name!r} was recorded with other inputs: make its inputs in a"
        " step, so that a replay gets the same, or deploy another version if the change is meant"
        + or_retry_from(record.name)
    )


def _new_child(request: TaskRequest, draft: TaskDraft, submits: Submits) -> NewTask:
    new = new_task(request, draft)
    return submits.begin(request, new) if submits.hooks else new


def _parts(
    part: NewChildren, plan: _Plan, tasks: list[NewTask], *, is_void: bool
) -> Iterator[NewChildren]:
    """Splits a spawn or a map into commits: dropped children, those to run again, then new ones.

    A void record is reopened in a part with no new children, since that part may stop it.
    """
    for ids in _batches(plan.dropped):
        yield replace(part, dropped=ids, is_void=is_void)
    if is_void:
        batches = _batches(plan.again) or [[]]
        for ids in batches:
            yield replace(part, again=ids, is_void=ids is not batches[-1], draft=plan.draft)
    sent = part.first
    for some in _within_budget(tasks):
        yield replace(part, first=sent, tasks=some)
        sent += len(some)


def _batches(ids: list[TaskId]) -> list[list[TaskId]]:
    starts = range(0, len(ids), CHILDREN_PER_COMMIT)
    return [ids[start : start + CHILDREN_PER_COMMIT] for start in starts]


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
