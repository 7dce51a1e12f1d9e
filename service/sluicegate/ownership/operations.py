"""One method for each operation that a caller can ask for, over HTTP or in Python.

The methods have the names of those of `Service`. Each returns only once its answer is true in the
store. Tasks and schedules in the answers hold their payloads as JSON text; see `store/rows.py`.
"""

import asyncio
import builtins
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgspec
from msgspec import UNSET, structs

from kchannel import Channel, ChannelClosed
from sluicegate.context import current_context
from sluicegate.errors import (
    InvalidRequest,
    MailboxFull,
    SluicegateError,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    Unavailable,
    no_result,
    not_found,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.models import machine
from sluicegate.models.filters import BulkAction, Filter
from sluicegate.models.limits import GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.names import clean_group, clean_id, clean_name, invalid, new_id
from sluicegate.models.protocol import MAX_PAGE_SIZE, BulkOutcome, Count
from sluicegate.models.quotas import Quotas
from sluicegate.models.schedules import SchedulePage, ScheduleStatus
from sluicegate.models.settings import Settings
from sluicegate.models.status import Status
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import (
    Attempt,
    Chunk,
    GroupName,
    Step,
    Submission,
    Task,
    TaskId,
    TaskPage,
    TaskState,
)
from sluicegate.models.text import NOTES, shown, size_of
from sluicegate.ownership.admission import Admission, valid_tasks
from sluicegate.ownership.ahead import LONGEST_WAIT
from sluicegate.ownership.bulk import BulkCalls, read_page_cursor, with_own_ids
from sluicegate.ownership.committer import Committer, after_commit
from sluicegate.ownership.health import read_status
from sluicegate.ownership.limits import as_limits, fields_to_change
from sluicegate.ownership.retries import Retries
from sluicegate.ownership.schedules import Schedules
from sluicegate.ownership.watchers import Watchers
from sluicegate.schedules.schedule import Schedule, schedule_name
from sluicegate.store.commands import Cancel, LimitsChange, NewSignal, Signal, Steer
from sluicegate.store.constants import QUOTA_PREFIX, UNREAD_SIGNALS
from sluicegate.store.interface import Store
from sluicegate.store.rows import decoded
from sluicegate.values.digests import digest

P = ParamSpec("P")
T = TypeVar("T")

_OfTask = Callable[Concatenate["Operations", TaskId, P], Coroutine[Any, Any, T]]

Kind = str | Callable[..., Any]


def _follows_aliases(operation: _OfTask[P, T]) -> _OfTask[P, T]:
    """Lets an operation take an alias: the id of a submit that `unique` answered with another task.

    Aliases are rare, so one is looked up only after no task was found under the id.
    """

    @wraps(operation)
    async def follow(self: "Operations", task_id: TaskId, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await operation(self, task_id, *args, **kwargs)
        except TaskNotFound:
            if (own_id := await self.own_id(task_id)) == _lookup_id(task_id):
                raise
        return await operation(self, own_id, *args, **kwargs)

    return cast(_OfTask[P, T], follow)


class Operations:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        admission: Admission,
        backfills: Admission,
        watchers: Watchers,
        schedules: Schedules,
        catalog: Catalog,
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._store = store
        self._committer = committer
        self._watchers = watchers
        self._admission = admission
        self._backfills = backfills
        self._schedules = schedules
        self._retries = Retries(store, committer, catalog)
        self._bulk = BulkCalls(store, committer, watchers)
        self.closed_because: str | None = None

    # One task

    def submit(self, new: NewTask) -> Awaitable[Submission]:
        self.check_accepting()
        return self._admission.submit(new)

    async def submit_many(
        self, batch: Sequence[NewTask | InvalidRequest], *, is_backfill: bool = False
    ) -> builtins.list[Submission | SluicegateError]:
        """An answer for each, in order. An item that was found invalid is its own answer."""
        self.check_accepting()
        admission = self._backfills if is_backfill else self._admission
        answers = iter(await admission.submit_many(valid_tasks(batch)))
        return [next(answers) if isinstance(item, NewTask) else item for item in batch]

    async def submit_all(self, part: Sequence[NewTask]) -> Sequence[Submission | SluicegateError]:
        """Stores one batch of a `submit_all`.

        In an outage, each task's answer is `Unavailable`. Only a stopped service raises that.
        """
        self.check_accepting()
        try:
            return await self._backfills.submit_many(part)
        except Unavailable as fault:
            return [fault] * len(part)

    @_follows_aliases
    async def get(self, task_id: TaskId) -> Task:
        task_id = _lookup_id(task_id)
        if stored := (await self._store.get([task_id])).get(task_id):
            return stored.task
        raise not_found(task_id)

    async def result(self, task: Task) -> Any:
        """What the handler of an ended task returned. Raises `TaskFailed` or `TaskCancelled`."""
        if task.state is not TaskState.SUCCEEDED:
            raise no_result(decoded(task))
        # A final line break says that the stored result has notes on its types, which `task` lacks.
        if (text := str(task.result, "utf-8")).endswith("\n"):
            stored = (await self._store.get([task.id])).get(task.id)
            if not stored or stored.task.ended_at != task.ended_at:  # It was just deleted.
                raise not_found(task.id)
            text = stored.result
        return self._catalog.read_result(task.kind, text)

    async def own_id(self, task_id: TaskId) -> TaskId:
        """The id of the task that an alias stands for. Any other id is returned as it is."""
        [own_id] = await self._store.own_ids([_lookup_id(task_id)])
        return own_id

    def watch(self, task_id: TaskId) -> AbstractContextManager[Channel[Task]]:
        return self._watchers.watch(_lookup_id(task_id))

    @_follows_aliases
    async def wait(self, task_id: TaskId, seconds: float | None) -> Task:
        """The task once it is done, or as it is when the time runs out or the service stops."""
        return await self._wait_while(task_id, lambda task: not task.done, seconds)

    async def until_done(self, task_id: TaskId, seconds: float | None) -> Task:
        """`wait`, but raises `TimeoutError` or `Unavailable` for a task that is not done."""
        task = await self.wait(task_id, seconds)
        if task.done:
            return task
        if self.closed_because:
            raise Unavailable(self.closed_because)
        raise TimeoutError(f"{task.id!r} is still {task.state}")

    @_follows_aliases
    async def cancel(self, task_id: TaskId, seconds: float | None) -> Task:
        """The task once it has ended and been cleaned up, or still Cancelling."""
        task_id = _lookup_id(task_id)
        while True:
            await self._committer.request(Cancel, task_id)
            self._watchers.anything_changed()  # A cancel changes the whole subtree.
            task = await after_commit(self._wait_while(task_id, _is_cancelling, seconds))
            if task.done or _is_cancelling(task):
                return task
            if task.is_undo:
                raise invalid("id", f"{task_id!r} is an undo, which cannot be cancelled")
            # The task was submitted or retried just after the commit, so it is cancelled again.

    @_follows_aliases
    async def retry(
        self, task_id: TaskId, from_step: str | None = None, input: Any = UNSET
    ) -> Task:
        """`input` is a value, a `call`, or JSON in a `Raw`."""
        self.check_accepting()
        task_id = _lookup_id(task_id)
        await self._retries.retry(task_id, from_step, input)
        self._watchers.changed([task_id])
        return await after_commit(self.get(task_id))

    @_follows_aliases
    async def signal(self, task_id: TaskId, name: str, value: str, signal_id: str | None) -> bool:
        """`value` is JSON or a `signal_text`. Returns false if `signal_id` is a duplicate."""
        return await self._send(await self._new_signal(task_id, name, value, signal_id))

    @_follows_aliases
    async def ask(
        self, task_id: TaskId, name: str, value: str, signal_id: str | None, seconds: float | None
    ) -> tuple[str, str | None]:
        """The signal's id and its reply, which is `None` if the time or the service ends first."""
        signal = await self._new_signal(task_id, name, value, signal_id)
        # The digest is of the JSON as it was sent, so a resend may come through another surface.
        sent = digest([signal.name, msgspec.json.decode(shown(value))], {})
        send = self._send(structs.replace(signal, request=sent))
        reply = await self._watchers.replies.wait(signal.id, signal.signal_id, send, seconds)
        return signal.signal_id, reply

    @_follows_aliases
    async def steps(self, task_id: TaskId) -> builtins.list[Step]:
        steps = await self._store.steps(_lookup_id(task_id))
        if steps is None:
            raise not_found(task_id)
        return steps

    async def output(self, task_id: TaskId, after: int) -> AsyncGenerator[builtins.list[Chunk]]:
        """The chunks whose numbers are above `after`, some at a time, until the task is done."""
        task_id = await self.own_id(task_id)
        if type(after) is not int or not 0 <= after < 2**30:
            raise invalid("after", "must be the number of a chunk, or 0")
        if not (stored := (await self._store.get([task_id], "none")).get(task_id)):
            raise not_found(task_id)
        with self._watchers.watch(task_id, output=True) as snapshots:
            async for task in snapshots:
                # All output is stored before the ending is, so this read misses none of it.
                while chunks := await self._store.output(stored.seq, after):
                    after = chunks[-1].number
                    yield chunks
                if task.done:
                    return
        raise Unavailable(self.closed_because or "the service has stopped")

    @_follows_aliases
    async def attempts(self, task_id: TaskId) -> builtins.list[Attempt]:
        attempts = await self._store.attempts(_lookup_id(task_id))
        if attempts is None:
            raise not_found(task_id)
        return attempts

    # Many tasks

    async def list(
        self,
        filter: Filter,
        cursor: str | None,
        limit: int,
        *,
        payloads: bool = True,
        seconds: float = math.inf,
    ) -> TaskPage:
        """If the time runs out, the page is short, and has a cursor."""
        _check_page_size(limit)
        before, deadline = read_page_cursor(cursor), machine.current.monotonic() + seconds
        filter = await with_own_ids(self._store, filter)
        return await self._store.page(
            filter, before, limit, "all" if payloads else "none", deadline
        )

    async def count(
        self, filter: Filter, cursor: str | None = None, seconds: float = math.inf
    ) -> Count:
        """If the time runs out, the count is of a part, and has a cursor."""
        return await self._bulk.count(filter, cursor, seconds)

    async def bulk(
        self, action: BulkAction, filter: Filter, dry_run: bool = False, cursor: str | None = None
    ) -> BulkOutcome:
        """About a second's worth of `retry_many`, `cancel_many` or `delete_many`."""
        if action == "retry":
            self.check_accepting()
        return await self._bulk.act(action, filter, dry_run, cursor)

    async def status(self) -> Status:
        return await read_status(self._store, self._settings)

    # Schedules

    async def set_schedule(self, schedule: Schedule) -> ScheduleStatus:
        return await self._schedules.set(schedule)

    async def remove_schedule(self, name: str) -> bool:
        return await self._schedules.amend(schedule_name(name), "remove")

    async def schedules(self, group: object, after: str | None, limit: int) -> SchedulePage:
        _check_page_size(limit)
        return await self._schedules.page(group, after, limit)

    async def schedules_named(self, names: Sequence[str]) -> builtins.list[ScheduleStatus]:
        return await self._schedules.named(names)

    async def pause_schedule(self, name: str) -> ScheduleStatus:
        return await self._schedules.switch(schedule_name(name), "pause")

    async def resume_schedule(self, name: str) -> ScheduleStatus:
        return await self._schedules.switch(schedule_name(name), "resume")

    async def run_schedule(self, name: str, task_id: TaskId | None) -> Submission:
        self.check_accepting()
        name = schedule_name(name)
        task_id = new_id() if task_id is None else await self.own_id(clean_id(task_id))
        if earlier := await self._schedules.run(name, task_id):
            return Submission(False, earlier)
        return Submission(True, await after_commit(self.get(task_id)))

    # Pauses and limits. Claims read them from the store, so each holds once it is committed.

    async def pause(self, kind: Kind | None, group: GroupName | None, quota: str | None) -> Limits:
        limits = await self._steer(kind, group, quota, {"is_paused": True})
        await asyncio.sleep(LONGEST_WAIT)  # Other nodes may yet start tasks claimed ahead.
        return limits

    async def resume(self, kind: Kind | None, group: GroupName | None, quota: str | None) -> Limits:
        return await self._steer(kind, group, quota, {"is_paused": False})

    async def set_limits(
        self, kind: Kind | None, group: GroupName | None, quota: str | None, options: LimitOptions
    ) -> Limits:
        return await self._steer(
            kind,
            group,
            quota,
            fields_to_change(options, is_for_group=kind is None and quota is None),
        )

    async def limits(self, cursor: str | None, limit: int) -> LimitsPage:
        scope, _, after = ("kind", "", None) if cursor is None else str(cursor).partition(":")
        if scope not in ("kind", "group"):
            raise invalid("cursor", "must be the next_cursor of an earlier page")
        _check_page_size(limit)
        prefix = QUOTA_PREFIX if after and after.startswith(QUOTA_PREFIX) else ""
        found = await self._store.limits(scope == "group", prefix + _after(after), limit + 1)
        if len(found) <= limit:
            return LimitsPage([*map(as_limits, found)])
        last = found[limit - 1]
        following = f"{'group' if last.is_group else 'kind'}:{last.name}"
        return LimitsPage([*map(as_limits, found[:limit])], following)

    async def groups(self, cursor: str | None, limit: int) -> GroupPage:
        _check_page_size(limit)
        found = await self._store.groups(_after(cursor), limit + 1)
        return GroupPage(found[:limit], found[limit - 1].name if len(found) > limit else None)

    async def quotas(self) -> Quotas:
        return Quotas(await self._store.quotas())

    def check_accepting(self) -> None:
        # A handler that is being drained may still need to submit its follow-up work.
        if self.closed_because and current_context.get() is None:
            raise Unavailable(self.closed_because)

    async def _new_signal(
        self, task_id: TaskId, name: str, value: str, signal_id: str | None
    ) -> NewSignal:
        self.check_accepting()
        task_id = _lookup_id(task_id)
        signal_id = new_id() if signal_id is None else clean_name("signal_id", signal_id)
        name, value = clean_name("name", name), value if NOTES in value else value + NOTES
        if self._catalog.declares_signals:
            if not (stored := (await self._store.get([task_id], "none")).get(task_id)):
                raise not_found(task_id)
            if handler := self._catalog.handlers.get(stored.task.kind):
                value = handler.check_signal(name, value)
        return NewSignal(task_id, name, signal_id, value)

    async def _send(self, signal: NewSignal) -> bool:
        """Returns false if the signal was already there."""
        verdict = await self._committer.request(Signal, signal, size_of(signal.value))
        if verdict == "unknown":
            raise not_found(signal.id)
        if verdict == "ended":
            raise TaskEnded(f"{signal.id!r} has ended, so it can receive no signal")
        if verdict == "full":
            raise MailboxFull(
                f"{signal.id!r} has {UNREAD_SIGNALS:,} signals that it has not received"
            )
        if verdict == "conflict":
            raise TaskConflict(
                f"the signal_id {signal.signal_id!r} belongs to a plain signal, or to a request"
                " with another name or value"
            )
        self._watchers.changed([signal.id])
        return verdict == "stored"

    async def _steer(
        self, kind: Kind | None, group: GroupName | None, quota: str | None, fields: dict[str, Any]
    ) -> Limits:
        if [kind, group, quota].count(None) != 2:
            raise invalid("kind", "give either a kind or a group, or else a quota")
        if quota is not None:
            name = QUOTA_PREFIX + await self._known_quota(quota)
        else:
            name = clean_group(group) if kind is None else await self._known_kind(kind)
        change = LimitsChange(group is not None, name, **fields)
        stored = await self._committer.request(Steer, change)
        self._watchers.anything_changed()  # Tasks now wait for other reasons.
        return as_limits(stored)

    async def _known_quota(self, quota: str) -> str:
        known = {*self._catalog.quotas, *(each.name for each in await self._store.quotas())}
        if (name := clean_name("quota", quota)) not in known:
            names = ", ".join(sorted(known)) or "(none)"
            raise invalid("quota", f"{name!r} is unknown; the quotas are: {names}")
        return name

    async def _known_kind(self, kind: Kind) -> str:
        """Takes a kind that only other nodes declare too. Pausing a misspelt one must not work."""
        if not callable(kind):
            name = clean_name("kind", kind)
            if name in self._catalog.handlers or await self._store.has_kind(name):
                return name
        return self._catalog.find(kind).kind

    async def _wait_while(
        self, task_id: TaskId, keep_waiting: Callable[[Task], bool], seconds: float | None
    ) -> Task:
        with self.watch(task_id) as snapshots:
            task = await snapshots.receive()
            with suppress(TimeoutError, ChannelClosed):
                async with asyncio.timeout(seconds):
                    while keep_waiting(task):
                        task = await snapshots.receive()
            return task


def _check_page_size(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE_SIZE:
        raise invalid("limit", f"must be a whole number from 1 to {MAX_PAGE_SIZE}")


def _after(name: str | None) -> str:
    return "" if name is None else clean_name("cursor", name)


def _lookup_id(task_id: TaskId) -> TaskId:
    try:
        return clean_id(task_id)
    except InvalidRequest:
        raise not_found(task_id) from None


def _is_cancelling(task: Task) -> bool:
    return task.state is TaskState.CANCELLING
