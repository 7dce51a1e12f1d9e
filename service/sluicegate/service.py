"""`Service`: its settings, its lifecycle and its operations, both awaited and blocking."""

import asyncio
import builtins
import logging
import os
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self, TypeVar, Unpack, overload

from msgspec import UNSET
from msgspec.json import decode
from starlette.applications import Starlette
from starlette.requests import Request

from sluicegate.api.access import check_authorize
from sluicegate.api.app import create_app
from sluicegate.context import (
    Durable,
    Result,
    TakesNone,
    TakesOne,
    TakesSeveral,
    advise,
    current_context,
    label_log_records,
)
from sluicegate.errors import (
    InvalidRequest,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    Unavailable,
    no_reply,
)
from sluicegate.execution.processes import origin
from sluicegate.handlers.declarations import Handlers
from sluicegate.handlers.hook_list import HookList
from sluicegate.hooks import Hooks
from sluicegate.models import machine
from sluicegate.models.access import EXPIRES, GRANT_LIFETIME, Access, bounds_of
from sluicegate.models.backfill import Backfill, Progress, Requests, without_await
from sluicegate.models.filters import (
    BulkAction,
    BulkOptions,
    Filter,
    Filters,
    check_filters,
    split_options,
)
from sluicegate.models.handlers import check_name
from sluicegate.models.limits import LIMIT_OPTIONS, GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.names import new_id
from sluicegate.models.numbers import check_seconds
from sluicegate.models.options import checked
from sluicegate.models.paging import collect_schedules, run_in_parts
from sluicegate.models.protocol import CANCEL_WAIT, MAX_PAGE_SIZE, PAGE_SIZE
from sluicegate.models.quotas import Quota
from sluicegate.models.schedules import ScheduleOptions, ScheduleStatus
from sluicegate.models.settings import Settings
from sluicegate.models.status import Status
from sluicegate.models.submits import NewTask, SubmitOptions, TaskRequest, make_request
from sluicegate.models.tasks import (
    Attempt,
    Chunk,
    Duration,
    GroupName,
    Step,
    Submission,
    Task,
    TaskId,
    TaskPage,
    Work,
    id_of,
)
from sluicegate.ownership.admission import unless_refused
from sluicegate.ownership.blocking import Bridge, run_on
from sluicegate.ownership.connection import SharedConnections
from sluicegate.ownership.frontend import Frontend, find_store
from sluicegate.ownership.hosts import following_host
from sluicegate.ownership.node import Node
from sluicegate.ownership.operations import Kind, Operations
from sluicegate.ownership.resubmits import (
    Batch,
    ask_once,
    awaitable,
    blocks_once,
    calling_handler,
    grant_once,
    once,
    refuse_outside_a_step,
    send_once,
    signal_once,
    submit_one,
)
from sluicegate.ownership.scopes import issue_grant
from sluicegate.ownership.staged import StagedBatch
from sluicegate.runtime.threads import run_blocking
from sluicegate.schedules.schedule import Schedule
from sluicegate.store import create_store
from sluicegate.store.address import DEFAULT, named_store
from sluicegate.store.postgres import staging
from sluicegate.store.rows import decoded, decoded_submission
from sluicegate.values.results import read_reply, signal_text

log = logging.getLogger("sluicegate")

T = TypeVar("T")

_Answers = list[Submission | SluicegateError]


_NOT_STARTED = (
    "the service is not running: pass lifespan=service.lifespan to the host app,"
    " or enter `async with service` in the host's own lifespan. To use the store and run no task,"
    " enter `async with service.connect()`, or call service.blocking"
)
_HOLDS_A_WORKER = (
    "waiting for another task through the service holds a worker, and enough such waits deadlock"
    " it; use ctx.spawn and the child's result"
)
_NO_HANDLERS = (
    "this node has no handlers, so it will run no task: import the modules that declare them"
    " before it starts, or add them with service.include"
)


class Service(Handlers):
    """Accepts tasks, keeps them in a store, and runs them with the handlers declared on it."""

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        schema: str | None = None,
        capacity: int = Settings.capacity,
        waiting_capacity: int = Settings.waiting_capacity,
        group_capacity: int | None = None,
        concurrency: int = Settings.concurrency,
        group_limit: int | None = None,
        queues: Iterable[str] | None = None,
        processes: int | None = None,
        max_tasks_per_process: int | None = None,
        max_process_memory: int | str | None = None,
        grace: Duration = Settings.grace,
        kill_after: Duration = Settings.kill_after,
        retention: Duration = Settings.retention,
        node_timeout: Duration = Settings.node_timeout,
        hang_timeout: Duration = Settings.hang_timeout,
        version: str | None = None,
        token: str | None = None,
        authorize: Callable[[Request], Awaitable[Access | None] | Access | None] | None = None,
        origins: Iterable[str] = (),
        resources: Callable[["Service"], AbstractAsyncContextManager[object]] | None = None,
        hooks: Iterable[Hooks] = (),
    ) -> None:
        """Opens nothing until it is started. A duration is seconds or a `timedelta`.

        `Settings` says what each argument means, but for two. `resources` is entered with the
        service before any task runs, and left after the last. `hooks` are your own code, called as
        each task is submitted, runs and ends.

        `store`, `schema`, `version` and `token` default to their variables, such as
        `SLUICEGATE_STORE`. Raises `ValueError` for a setting that is not valid.
        """
        super().__init__()
        check_authorize(authorize)
        named = named_store(store)
        self._settings = Settings.from_arguments(
            locals(), store=DEFAULT if named is None else named, has_default_store=named is None
        )
        self.state: Any = SimpleNamespace()
        """Whatever handlers share, such as a connection pool. They see it as `ctx.state`."""
        self._resources = resources
        self._catalog.hooks = HookList(hooks)
        self._declaration = origin.Declaration(self._settings)
        self._connections = SharedConnections(self._catalog)
        self._node: Node | None = None
        self._exit_stack: AsyncExitStack | None = None
        label_log_records()

    # Running

    @property
    def settings(self) -> Settings:
        """The constructor's arguments as they now stand, as read-only attributes."""
        return self._settings

    @property
    def kinds_to_run(self) -> tuple[str, ...]:
        """The kinds in this service's `queues`. Raises `ValueError` for a queue with no handler."""
        return tuple(each.kind for each in self._catalog.in_queues(self._settings.queues))

    def configure(self, **settings: Any) -> None:
        """Change settings before the service starts, as a command line or a test does.

        It takes the constructor's arguments, but for `resources`, and six more. `schedules=False`
        submits no tick. `clock` stands in for `time.time` on a SQLite store. `linger` is how long a
        task that waits stays in memory, and `replay=True` replays after every durable call.
        `is_under_test=True` lets `ctx.transaction` run on SQLite, as it does in a `Harness`.
        `adapter` lets a framework's own task objects stand for handlers.

        `adapter(work, input)` returns the `TaskRequest` that such an object stands for, or `None`.
        """
        self._check_can_declare()
        check_authorize(settings.get("authorize"))
        hooks = HookList(settings.pop("hooks")) if "hooks" in settings else self._catalog.hooks
        self._catalog.adapter = settings.pop("adapter", self._catalog.adapter)
        if "store" in settings:
            settings.setdefault("has_default_store", False)
        self._settings, self._catalog.hooks = replace(self._settings, **settings), hooks

    async def migrate(self) -> str:
        """Create or upgrade the store, as starting does. Returns its address, with no password."""
        address = find_store(settings := self._real_settings(), self._catalog, may_create=True)
        store = create_store(address, new_id(), lambda: None, schema=settings.schema)
        await store.open()
        await store.close()
        return store.description

    @cached_property
    def app(self) -> Starlette:
        """The HTTP API and the dashboard, to serve or to mount under any prefix."""
        return create_app(self._catalog, lambda: self._settings, self._frontend, self.lifespan)

    @cached_property
    def blocking(self) -> "Blocking":
        """The same operations, for code that cannot `await`, in any thread or process.

        They use the node that runs in this process. With none, they connect by themselves.
        """
        # If two threads race to make it, both get the first one's.
        blocking: Blocking = vars(self).setdefault("blocking", Blocking(self))
        return blocking

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Self]:
        """Use the store on this event loop, and claim no task and run no schedule."""
        async with AsyncExitStack() as stack:
            node = self._node
            if not (node and node.has_started and node.loop is asyncio.get_running_loop()):
                await stack.enter_async_context(self._connections.use(self._real_settings()))
            yield self

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Runs the service for as long as a Starlette or FastAPI app does."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        if self._exit_stack is not None:
            raise RuntimeError("the service is already running")
        stack = self._exit_stack = AsyncExitStack()
        try:
            if self._resources:
                await stack.enter_async_context(self._resources(self))
            if self._settings.concurrency and not self.kinds:
                log.warning(_NO_HANDLERS)
            hooks = self._catalog.hooks.running
            describe = partial(self._declaration.describe, self, hooks)
            node = self._node = Node(self._settings, self._catalog, self.state, describe)
            await node.start([*self._schedules.values()] if self._settings.schedules else [])
            if machine.current.is_real:
                stack.enter_context(following_host(node.begin_stop, node.stopping))
            stack.push_async_callback(node.stop)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Drains running tasks for up to `grace` seconds, then gives the rest back."""
        try:
            if self._exit_stack:
                await self._exit_stack.aclose()
        finally:
            self._node = self._exit_stack = None

    def stop(self) -> None:
        """Begin to drain, as SIGTERM does. Calling it again hurries the drain."""
        self._frontend().begin_stop()

    async def stopped(self) -> None:
        """Return once the service has been told to stop and has drained. Reads still work then.

        Raises `Unavailable` if the service stopped by itself, because a part of it failed.
        """
        node = self._frontend_on_this_loop()
        await node.stopping.wait()
        await node.drained()
        if node.has_failed:
            raise Unavailable(node.not_ready_because)

    async def poll(self, *, until_idle: bool = False) -> float | None:
        """Start whatever can start now, and return the seconds until time alone lets more start.

        With `until_idle`, go on until this process has no task running, and no `done` hook due.
        """
        return await self._frontend_on_this_loop().poll(until_idle)

    # Tasks

    @overload
    async def submit(
        self, kind: TakesNone[Result], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[Result]: ...
    @overload
    async def submit(
        self,
        kind: TakesOne[T, Result],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Result]: ...
    @overload
    async def submit(
        self,
        kind: TakesSeveral[Result],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Result]: ...
    async def submit(
        self,
        kind: Work,
        input: Any = UNSET,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission:
        """Store a task, and return after the commit. The same id and input again is harmless.

        `kind` is a handler, its name or a `call`. The options are the fields of `TaskRequest`.
        With an asyncpg, psycopg or SQLAlchemy `connection`, the task is written in its transaction,
        and exists only if that commits.

        Raises `InvalidRequest`, `TaskConflict`, `QueueFull` or `Unavailable`.
        """
        with self._catalog.hooks.submits() as submits:
            new = self._catalog.prepare(make_request(kind, input, options), submits)
            if connection is not None:
                return unless_refused((await self._send_batch([new], connection))[0])
            handler = calling_handler()
            return await (submit_one(handler, new, self._submit) if handler else self._submit(new))

    def check(self, request: TaskRequest) -> None:
        """Raise the `InvalidRequest` that submitting this would. It uses no store and no hook."""
        self._catalog.check(request)

    async def submit_many(
        self, requests: Sequence[TaskRequest], *, connection: Any = None
    ) -> _Answers:
        """Store up to 1,000 tasks, in order. Each gets a `Submission`, or its own error.

        With a `connection`, they are written in its transaction, as with `submit`.
        """
        with self._catalog.hooks.submits() as submits:
            batch = self._catalog.prepare_many(requests, submits)
            submits.end(batch, answers := await self._send_batch(batch, connection))
            return answers

    async def submit_all(self, requests: Requests, *, progress: Progress = None) -> int:
        """Store any number of tasks, waiting for room, and return how many were new.

        It leaves half of `capacity` to others. `progress` is told how many requests, from the
        first, are stored. Raises the `InvalidRequest` or `TaskConflict` of the first request that
        is refused, once all before it are stored, or `Unavailable` after an outage of 30 seconds.

        An error of the iterable is raised in the same way.
        """
        return await self._backfill(requests, self._submit_part, asyncio.sleep, progress)

    async def get(self, id: TaskId) -> Task:
        """The task as it is now. Raises `TaskNotFound`."""
        return decoded(await self._operations.get(id))

    async def wait(self, id: TaskId, timeout: Duration | None = None) -> Task:
        """The task once it is done, whether it succeeded or not.

        Raises `TimeoutError`, or `Unavailable` if the service stops first. The task goes on.
        """
        return decoded(await self._wait(id, timeout))

    async def result(
        self, id: Submission[Result] | TaskId, timeout: Duration | None = None
    ) -> Result:
        """What the task's handler returned, as its return type, once it has.

        Raises `TaskFailed` or `TaskCancelled`, and whatever `wait` does.
        """
        result: Result = await self._operations.result(await self._wait(id_of(id), timeout))
        return result

    async def watch(self, id: TaskId) -> AsyncGenerator[Task]:
        """The task as it is now, then as it changes, until it is done.

        A slow reader skips to the latest. Raises `Unavailable` if the service stops first.
        """
        operations = self._operations
        with operations.watch(await operations.own_id(id)) as snapshots:
            async for task in snapshots:
                yield decoded(task)
                if task.done:
                    return
        raise Unavailable(operations.closed_because or "the service has stopped")

    async def cancel(self, id: TaskId, wait: Duration | None = CANCEL_WAIT) -> Task:
        """Cancel a task, and return it once it has ended and its cleanup has run.

        If `wait` passes first it is still Cancelling. If its work finished anyway, it is
        Succeeded.
        """
        seconds = None if wait is None else check_seconds("wait", wait)
        return decoded(await self._operations.cancel(id, seconds))

    @once
    async def retry(self, id: TaskId, *, from_step: str | None = None, input: Any = UNSET) -> Task:
        """Queue a Failed, Cancelled or held task again, keeping its attempts.

        `from_step` forgets the record of that name and all later ones. `input`, a value or a
        `call`, replaces the input. Raises `NotRetryable`, or `InvalidRequest` for either of those.
        """
        return decoded(await self._operations.retry(id, from_step, input))

    async def attempts(self, id: TaskId) -> builtins.list[Attempt]:
        """The task's latest attempts, oldest first."""
        return await self._operations.attempts(id)

    async def signal(
        self, id: TaskId, name: str, value: Any = None, *, signal_id: str | None = None
    ) -> bool:
        """Put a value in a task's mailbox, for `ctx.receive`, and return after the commit.

        The same `signal_id` again is harmless, and returns false. Raises `TaskNotFound`,
        `TaskEnded` or `MailboxFull`.
        """
        send = partial(self._signal, id, name, signal_text(value))
        if handler := calling_handler():
            return await signal_once(handler, (id, name, value), signal_id, send)
        return await send(signal_id)

    async def ask(
        self,
        id: TaskId,
        name: str,
        value: Any = None,
        *,
        signal_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Send a signal for `ctx.request`, and return the handler's reply.

        The same `signal_id` again gets the same reply. Raises `Rejected`, `TaskConflict` and what
        `signal` does. After `TimeoutError` the request stands. After `OutcomeUnknown`, ask again.
        """
        ask = partial(self._ask, id, name, signal_text(value), timeout)
        if handler := calling_handler():
            return read_reply(await ask_once(handler, (id, name, value), signal_id, ask))
        return read_reply(await ask(signal_id))

    async def output(self, id: TaskId, after: int = 0) -> AsyncGenerator[Chunk]:
        """What the task has emitted after that chunk, and then what it emits, until it is done."""
        async with aclosing(self._operations.output(id, after)) as parts:
            async for chunks in parts:
                for chunk in chunks:
                    yield Chunk(chunk.number, chunk.attempt, decode(chunk.value))

    async def steps(self, id: TaskId) -> builtins.list[Step]:
        """The task's durable calls, oldest first. A step is listed once it has ended."""
        steps = await self._operations.steps(id)
        return [replace(each, result=each.result and decode(each.result)) for each in steps]

    async def list(
        self,
        *,
        roots: bool = False,
        cursor: str | None = None,
        limit: int = PAGE_SIZE,
        **filters: Unpack[Filters],
    ) -> TaskPage:
        """A page of the tasks that match, newest first. With `roots`, it leaves out children.

        Where `unique` has given a task a second id, `parent` and a bulk call's `ids` take either,
        but `id_prefix` looks only at the task's own.
        """
        page = await self._operations.list(self._filter(filters, roots=roots), cursor, limit)
        return TaskPage([decoded(task) for task in page.tasks], page.next_cursor)

    async def count(self, *, roots: bool = False, **filters: Unpack[Filters]) -> int:
        """How many tasks `list` would give, over all its pages."""
        return (await self._operations.count(self._filter(filters, roots=roots))).count

    # Bulk calls

    @once
    async def retry_many(self, **options: Unpack[BulkOptions]) -> int:
        """Queue the Failed and Cancelled roots that match again, and return how many.

        It skips superseded tasks and, like `retry`, is not held to `capacity`.
        """
        return await self._bulk("retry", options)

    async def cancel_many(self, **options: Unpack[BulkOptions]) -> int:
        """Cancel the Queued and Running roots that match, and return how many cancels it stored.

        It waits for no cleanup, so those that had started may still be Cancelling.
        """
        return await self._bulk("cancel", options)

    async def delete_many(self, **options: Unpack[BulkOptions]) -> int:
        """Delete the ended roots that match, each with its tree, and return how many roots."""
        return await self._bulk("delete", options)

    # Access

    async def grant(self, access: Access, *, expires: Duration | None = None) -> str:
        """A token that gives its holder this access over HTTP, by default for an hour.

        Any node takes it, as a bearer token or as `?access_token=`. A handler that wakes gets the
        same token again. Raises `InvalidRequest` or `Unavailable`.
        """
        token, handler = await self._grant(access, expires), calling_handler()
        return await grant_once(handler, bounds_of(access), token) if handler else token

    async def _grant(self, access: Access, expires: Duration | None) -> str:
        seconds = EXPIRES.check_field("expires", expires) or GRANT_LIFETIME
        node = self._frontend_on_this_loop()
        return (await issue_grant(node.store, node.grants, access, seconds)).token

    # Schedules

    async def set_schedule(
        self, name: str, kind: Work, input: Any = UNSET, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        """Store a schedule, in place of any with this name. The same again is harmless.

        `kind` is a handler, its name or a `call`, and the options are those of `schedule`.
        Raises `InvalidRequest` or `ScheduleRefused`.

        The zone must be one that another machine can find: a name, a `ZoneInfo` or a fixed offset.
        If no node runs in this process, the nodes notice the schedule at their next heartbeat.
        """
        schedule = Schedule.checked(name, *self._catalog.for_schedule(kind, input), **options)
        return _with_input(await self._operations.set_schedule(schedule))

    async def remove_schedule(self, name: str) -> bool:
        """Delete a schedule, but not its tasks. Returns false if there was none.

        Raises `ScheduleRefused` while a live node declares it.
        """
        return await self._operations.remove_schedule(name)

    async def schedules(
        self, *, group: GroupName | None = None, after: str | None = None, limit: int | None = None
    ) -> builtins.list[ScheduleStatus]:
        """The schedules by name: all of them, or up to `limit` whose names come `after` this."""
        found = await collect_schedules(partial(self._operations.schedules, group), after, limit)
        return [_with_input(each) for each in found]

    async def pause_schedule(self, name: str) -> ScheduleStatus:
        """Stop a schedule's ticks on every node, until it is resumed. Raises `ScheduleNotFound`."""
        return _with_input(await self._operations.pause_schedule(name))

    async def resume_schedule(self, name: str) -> ScheduleStatus:
        """Let a paused schedule tick again, from now on. Raises `ScheduleNotFound`."""
        return _with_input(await self._operations.resume_schedule(name))

    @once
    async def run_schedule(self, name: str, *, id: TaskId | None = None) -> Submission:
        """Submit a schedule's task now, even if it is paused. The same `id` again is harmless.

        If its last run is unfinished, that is returned, with `accepted` false. Raises
        `ScheduleNotFound`, `TaskConflict` or `QueueFull`.
        """
        return decoded_submission(await self._operations.run_schedule(name, id))

    # Pauses and limits

    def quota(
        self, name: str, *, rate: tuple[int, Duration] | None = None, limit: int | None = None
    ) -> None:
        """Declare a quota for `@step(uses=...)`, which all kinds, groups and nodes share.

        `rate` is so many units in so many seconds, and `limit` is how many steps may run at once.
        Raises `ValueError` if one is not valid, or the name has been declared with others.
        """
        self._check_can_declare()
        bounds = checked("quota", {"rate": rate, "limit": limit}, LIMIT_OPTIONS)
        quota = Quota(name=check_name("quota", name), rate=bounds["rate"], limit=bounds["limit"])
        self._catalog.add_quota(quota)

    async def pause(
        self, *, kind: Kind | None = None, group: GroupName | None = None, quota: str | None = None
    ) -> Limits:
        """Let no task of a kind or a group, or step of a quota, start anywhere until `resume`.

        Tasks are still accepted, and those that are running go on.
        """
        return await self._operations.pause(kind, group, quota)

    async def resume(
        self, *, kind: Kind | None = None, group: GroupName | None = None, quota: str | None = None
    ) -> Limits:
        """End a pause."""
        return await self._operations.resume(kind, group, quota)

    async def set_limits(
        self,
        *,
        kind: Kind | None = None,
        group: GroupName | None = None,
        quota: str | None = None,
        **limits: Unpack[LimitOptions],
    ) -> Limits:
        """Store a `limit` or `rate` for a kind, a group or a quota, or a group's `capacity`.

        What is left out stays as it is. `None` restores what the code says.
        """
        return await self._operations.set_limits(kind, group, quota, limits)

    async def status(self) -> Status:
        """What needs an operator's attention, worst first."""
        return await self._operations.status()

    async def limits(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> LimitsPage:
        """A page of the pauses and limits that are stored: those of quotas, kinds and groups."""
        return await self._operations.limits(cursor, limit)

    async def quotas(self) -> Sequence[Quota]:
        """How each quota stands, by name."""
        return (await self._operations.quotas()).quotas

    async def groups(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> GroupPage:
        """A page of the groups that have unfinished tasks, by name."""
        return await self._operations.groups(cursor, limit)

    async def _bulk(self, action: BulkAction, options: BulkOptions) -> int:
        filters, ids, how = split_options(options)
        part = partial(self._operations.bulk, action, self._filter(filters, ids=ids))
        return await run_in_parts(part, *how)

    def _filter(self, filters: Mapping[str, Any], **more: Any) -> Filter:
        if callable(kind := filters.get("kind")):
            filters = {**filters, "kind": self._catalog.find(kind).kind}
        return check_filters(filters, **more)

    async def _submit(self, new: NewTask) -> Submission:
        return decoded_submission(await self._operations.submit(new))

    async def _submit_many(self, batch: Sequence[NewTask | InvalidRequest]) -> _Answers:
        return _decoded(await self._operations.submit_many(batch))

    async def _send_batch(self, batch: Batch, connection: Any) -> _Answers:
        async def stage(batch: Batch) -> _Answers:
            own = StagedBatch(batch, self._real_settings(), self._catalog.same_work)
            return self._staged(own, await staging.stage(connection, own.tasks, own.settings))

        send, handler = self._submit_many if connection is None else stage, calling_handler()
        return await (self._send_once(handler, batch, send, connection) if handler else send(batch))

    async def _send_once(
        self,
        handler: Durable,
        batch: Batch,
        send: Callable[[Batch], Awaitable[_Answers]],
        connection: Any,
    ) -> _Answers:
        if connection is None:
            return await send_once(handler, batch, send)
        transaction = staging.Transaction(connection, self._real_settings().schema)
        return await send_once(handler, batch, send, transaction)

    async def _submit_part(self, part: Sequence[NewTask]) -> Sequence[Submission | SluicegateError]:
        return await self._operations.submit_all(part)

    async def _backfill(
        self,
        requests: Requests,
        send: Callable[[Sequence[NewTask]], Awaitable[Sequence[Submission | SluicegateError]]],
        sleep: Callable[[float], Awaitable[None]],
        progress: Progress,
    ) -> int:
        refuse_outside_a_step()
        with self._catalog.hooks.submits() as submits:

            def prepare(request: TaskRequest) -> tuple[NewTask, int]:
                new = self._catalog.prepare(request, submits)
                return new, len(new.draft.input)

            async def send_part(part: Sequence[NewTask]) -> Sequence[Submission | SluicegateError]:
                for new, answer in zip(part, answers := await send(part), strict=True):
                    if not isinstance(answer, QueueFull | Unavailable):  # Those are sent again.
                        submits.end([new], [answer])
                return answers

            return await Backfill(prepare, send_part, sleep, progress).run(requests)

    async def _signal(self, id: TaskId, name: str, text: str, signal_id: str | None) -> bool:
        return await self._operations.signal(id, name, text, signal_id)

    async def _ask(
        self, id: TaskId, name: str, text: str, timeout: Duration | None, signal_id: str | None
    ) -> str:
        if context := current_context.get():
            advise(context.kind, "service.ask holds a worker while it waits for the reply")
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        operations = self._operations
        signal_id, reply = await operations.ask(id, name, text, signal_id, seconds)
        if reply is not None:
            return reply
        if operations.closed_because:
            raise OutcomeUnknown(f"{operations.closed_because}; {no_reply(id, signal_id)}")
        raise no_reply(id, signal_id)

    async def _wait(self, id: TaskId, timeout: Duration | None) -> Task:
        if context := current_context.get():
            advise(context.kind, _HOLDS_A_WORKER)
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        return await self._operations.until_done(id, seconds)

    def _add_schedule(self, schedule: Schedule) -> None:
        if (schedule.catch_up or 0) > self._settings.retention:
            raise ValueError("catch_up must not exceed retention, or a tick could run twice")
        super()._add_schedule(schedule)

    def _check_can_declare(self) -> None:
        if self._node is not None:
            raise RuntimeError(
                "handlers, schedules and settings are given before the service starts"
            )

    @property
    def _operations(self) -> Operations:
        return self._frontend_on_this_loop().operations

    def _frontend(self) -> Frontend:
        """The node or the connection on this loop, or else this process's node on another loop."""
        node, loop = self._node, asyncio._get_running_loop()
        if node and node.has_started and node.loop is loop:
            return node
        if connection := self._connections.get(loop):
            return connection
        if node and node.has_started and node.process == os.getpid():
            return node
        raise Unavailable(_NOT_STARTED)

    def _frontend_on_this_loop(self) -> Frontend:
        frontend = self._frontend()
        if frontend.loop is not asyncio.get_running_loop():
            raise RuntimeError(
                "the service runs on another event loop: use service.blocking or service.connect()"
            )
        return frontend

    def _real_settings(self) -> Settings:
        """The settings in force. A fork or a worker process uses those of its parent's node."""
        if node := self._node:
            return node.settings_elsewhere
        if origin.current and origin.current.is_for(self, self._settings):
            return origin.current.settings
        return self._settings

    def _staged(self, batch: StagedBatch, staged: Sequence[staging.Staged]) -> _Answers:
        node = self._node
        if node and node.process == os.getpid() and any(each.is_new for each in staged):
            node.loop.call_soon_threadsafe(node.expect_staged_task)
        return _decoded(batch.answers(staged))


class Blocking:
    """`service.blocking`. Each method takes and raises what the one of `Service` does."""

    def __init__(self, service: Service) -> None:
        self._service = service
        bridge = self._bridge = Bridge(
            service._connections, lambda: service._node, service._real_settings
        )
        blocks, iterates = bridge.blocks, bridge.iterates

        self.get = blocks(service.get)
        self.wait = blocks(service.wait)
        self.result = blocks(service.result)
        self.watch = iterates(service.watch)
        self.cancel = blocks(service.cancel)
        self.retry = blocks_once(blocks, service.retry)
        self.attempts = blocks(service.attempts)
        self.output = iterates(service.output)
        self.steps = blocks(service.steps)
        self.list = blocks(service.list)
        self.set_schedule = blocks(service.set_schedule)
        self.remove_schedule = blocks(service.remove_schedule)
        self.schedules = blocks(service.schedules)
        self.pause_schedule = blocks(service.pause_schedule)
        self.resume_schedule = blocks(service.resume_schedule)
        self.run_schedule = blocks_once(blocks, service.run_schedule)
        self.pause = blocks(service.pause)
        self.resume = blocks(service.resume)
        self.set_limits = blocks(service.set_limits)
        self.status = blocks(service.status)
        self.limits = blocks(service.limits)
        self.quotas = blocks(service.quotas)
        self.groups = blocks(service.groups)
        self.count = blocks(service.count)
        self.retry_many = blocks_once(blocks, service.retry_many)
        self.cancel_many = blocks(service.cancel_many)
        self.delete_many = blocks(service.delete_many)

    def migrate(self) -> str:
        """Create or upgrade the store, as starting does. Returns its address, with no password."""
        service = self._service
        # The connection that serves the call would not create the default store.
        find_store(service._real_settings(), service._catalog, may_create=True)
        return run_on(self._bridge.loop(), service.migrate)

    # A submit is prepared in the caller's thread, which its hooks, input and connection may need.

    @overload
    def submit(
        self, kind: TakesNone[Result], *, connection: Any = None, **options: Unpack[SubmitOptions]
    ) -> Submission[Result]: ...
    @overload
    def submit(
        self,
        kind: TakesOne[T, Result],
        input: T,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Result]: ...
    @overload
    def submit(
        self,
        kind: TakesSeveral[Result],
        input: Mapping[str, Any],
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission[Result]: ...
    def submit(
        self,
        kind: Work,
        input: Any = UNSET,
        *,
        connection: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Submission:
        """Store a task, and return after the commit. A `connection` is one that blocks."""
        service = self._service
        with service._catalog.hooks.submits() as submits:
            new = service._catalog.prepare(make_request(kind, input, options), submits)
            if connection is not None:
                return unless_refused(self._send_batch([new], connection)[0])

            def send(new: NewTask) -> Submission:
                return run_on(self._bridge.loop(), partial(service._submit, new))

            if handler := calling_handler():
                return handler.block(lambda calls: submit_one(calls, new, awaitable(send)))
            return send(new)

    def submit_many(self, requests: Sequence[TaskRequest], *, connection: Any = None) -> _Answers:
        """Store up to 1,000 tasks, in order. Each gets a `Submission`, or its own error."""
        with self._service._catalog.hooks.submits() as submits:
            batch = self._service._catalog.prepare_many(requests, submits)
            submits.end(batch, answers := self._send_batch(batch, connection))
            return answers

    def submit_all(self, requests: Iterable[TaskRequest], *, progress: Progress = None) -> int:
        """Store any number of tasks, waiting for room, and return how many were new."""
        service = self._service

        def send(part: Sequence[NewTask]) -> Sequence[Submission | SluicegateError]:
            if context := current_context.get():  # Nothing else stops a thread that waits for room.
                context.raise_if_cancelled()
            return run_on(self._bridge.loop(), partial(service._submit_part, part))

        source, sleep = without_await(requests), awaitable(time.sleep)
        return run_blocking(service._backfill(source, awaitable(send), sleep, progress))

    def signal(
        self, id: TaskId, name: str, value: Any = None, *, signal_id: str | None = None
    ) -> bool:
        """Put a value in a task's mailbox, for `ctx.receive`, and return after the commit."""
        send = partial(self._bridge.blocks(self._service._signal), id, name, signal_text(value))
        if handler := calling_handler():
            signal = id, name, value
            return handler.block(
                lambda calls: signal_once(calls, signal, signal_id, awaitable(send))
            )
        return send(signal_id)

    def ask(
        self,
        id: TaskId,
        name: str,
        value: Any = None,
        *,
        signal_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Send a signal for `ctx.request`, and return the handler's reply."""
        ask = partial(
            self._bridge.blocks(self._service._ask), id, name, signal_text(value), timeout
        )
        if handler := calling_handler():
            signal = id, name, value
            return read_reply(
                handler.block(lambda calls: ask_once(calls, signal, signal_id, awaitable(ask)))
            )
        return read_reply(ask(signal_id))

    def grant(self, access: Access, *, expires: Duration | None = None) -> str:
        """A token that gives its holder this access over HTTP, by default for an hour."""
        token = run_on(self._bridge.loop(), partial(self._service._grant, access, expires))
        if handler := calling_handler():
            return handler.block(lambda calls: grant_once(calls, bounds_of(access), token))
        return token

    def close(self) -> None:
        """Close the connection that a call opened, as exiting does. A later call opens another."""
        self._bridge.close()

    def _send_batch(self, batch: Batch, connection: Any) -> _Answers:
        service = self._service
        loop = self._bridge.loop() if connection is None else None

        def send(batch: Batch) -> _Answers:
            if loop:
                return run_on(loop, partial(service._submit_many, batch))
            own = StagedBatch(batch, service._real_settings(), service._catalog.same_work)
            return service._staged(own, staging.stage_blocking(connection, own.tasks, own.settings))

        if handler := calling_handler():
            once = service._send_once
            return handler.block(lambda calls: once(calls, batch, awaitable(send), connection))
        return send(batch)


def _decoded(answers: _Answers) -> _Answers:
    return [decoded_submission(each) if isinstance(each, Submission) else each for each in answers]


def _with_input(schedule: ScheduleStatus) -> ScheduleStatus:
    return replace(schedule, input=decode(schedule.input))
