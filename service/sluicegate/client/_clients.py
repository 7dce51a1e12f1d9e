"""The two clients. Each call is written once, for asyncio, and `Client` runs it with no loop."""

import functools
import math
import time
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast
from uuid import UUID

import httpx2
from msgspec import UNSET, Raw

from sluicegate.api import operations, problems
from sluicegate.api.operations import Effect, Operation
from sluicegate.client._encoding import Prepared, decode, encode_body, prepare, submission_fields
from sluicegate.client._transport import (
    RECONNECT_PAUSE,
    AsyncTransport,
    BlockingTransport,
    Transport,
)
from sluicegate.errors import (
    InvalidRequest,
    OutcomeUnknown,
    SluicegateError,
    Unavailable,
    no_reply,
    no_result,
)
from sluicegate.models.access import Access, bounds_of
from sluicegate.models.backfill import Backfill, Progress, Requests, without_await
from sluicegate.models.filters import BulkOptions, Filters, as_text, split_options
from sluicegate.models.limits import GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.names import clean_id, clean_name, new_id
from sluicegate.models.numbers import check_seconds
from sluicegate.models.paging import collect_schedules, run_in_parts
from sluicegate.models.protocol import (
    CANCEL_WAIT,
    END,
    MAX_PAGE_SIZE,
    PAGE_SIZE,
    BatchOutcomes,
    BulkOutcome,
)
from sluicegate.models.quotas import Quota
from sluicegate.models.schedules import ScheduleOptions, SchedulePage, ScheduleStatus
from sluicegate.models.status import Status
from sluicegate.models.submits import SubmitOptions, TaskRequest, check_requests, make_request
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
    TaskState,
    id_of,
)
from sluicegate.runtime.threads import run_blocking
from sluicegate.values.payloads import signal_value

P = ParamSpec("P")
T = TypeVar("T")

# Inside the clients, `list` names a method.
_Answers = list[Submission | SluicegateError]
_Attempts = list[Attempt]
_Steps = list[Step]
_Schedules = list[ScheduleStatus]


class AsyncClient:
    """`Client` for asyncio, with the same arguments. Use it in `async with`, or call `aclose`."""

    _transport_type: Callable[..., Transport] = AsyncTransport

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: Duration = 10,
        patience: Duration = 30,
        http: httpx2.AsyncClient | None = None,
    ) -> None:
        self._transport = self._transport_type(url, token, timeout, patience, http)

    async def aclose(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def submit(
        self, kind: str | None = None, input: Any = UNSET, **options: Unpack[SubmitOptions]
    ) -> Submission:
        """Store a task, and return after the commit. With no kind, it goes to the default handler.

        Raises `OutcomeUnknown`, with the id in `ids`, if it may have been stored. After
        `InvalidRequest`, `TaskConflict`, `QueueFull` or any other `Unavailable`, it was not.
        """
        request = make_request(kind, input, options)
        task_id = _id_for(request)
        body = encode_body(submission_fields(request, task_id))
        return await self._submit(prepare(operations.SUBMIT, {}, body), task_id, request.id is None)

    async def submit_many(self, requests: Sequence[TaskRequest]) -> _Answers:
        """Store up to 1,000 tasks in one commit. Each gets a `Submission`, or its own error."""
        check_requests(requests)
        ids = [_id_for(request) for request in requests]
        answers: dict[int, Submission | SluicegateError] = {}
        sent = {}
        for index, request in enumerate(requests):
            try:
                sent[index] = submission_fields(request, ids[index])
            except InvalidRequest as error:
                answers[index] = error
        with _reporting_ids(*ids):
            received = await self._send_batch(operations.SUBMIT_MANY, [*sent.values()])
        for index, answer in zip(sent, received, strict=True):
            if isinstance(answer, Submission) and requests[index].id is None:
                answer = _submission(answer.accepted, answer.task, ids[index])
            elif isinstance(answer, OutcomeUnknown):
                answer.ids = (ids[index],)
            answers[index] = answer
        return [answers[index] for index in range(len(requests))]

    async def submit_all(self, requests: Requests, *, progress: Progress = None) -> int:
        """Store any number of tasks, waiting for room, and return how many were new.

        It leaves half of `capacity` to others. `progress` is told how many requests, from the
        first, are stored. Raises the `InvalidRequest` or `TaskConflict` of the first request that
        is refused, once all before it are stored, or `Unavailable`.
        """
        send = functools.partial(self._send_batch, operations.SUBMIT_ALL)
        return await Backfill(_encoded, send, self._transport.sleep, progress).run(requests)

    async def get(self, id: TaskId) -> Task:
        """The task as it is now. Raises `TaskNotFound`."""
        return await self._transport.call(operations.GET, id=id)

    async def wait(self, id: TaskId, timeout: Duration | None = None) -> Task:
        """The task once it is done, whether it succeeded or not.

        Raises `TimeoutError`, or `Unavailable` if the service stays away. The task goes on.
        """
        prepared, deadline = prepare(operations.GET, {"id": id}), _deadline("timeout", timeout)
        task = await self._until_done(await self._poll(prepared, deadline), prepared, deadline)
        if not task.done:
            raise TimeoutError(f"{task.id!r} is still {task.state}")
        return task

    async def result(self, id: Submission | TaskId, timeout: Duration | None = None) -> Any:
        """What the task's handler returned, as a JSON value, once it has.

        Raises `TaskFailed` or `TaskCancelled`, and whatever `wait` does.
        """
        task = await self.wait(id_of(id), timeout)
        if task.state is not TaskState.SUCCEEDED:
            raise no_result(task)
        return task.result

    async def watch(self, id: TaskId) -> AsyncGenerator[Task]:
        """The task as it is now, then as it changes, until it is done. Reconnects as needed."""
        latest: Task | None = None
        async with aclosing(self._transport.events(operations.WATCH, id=id)) as events:
            async for event in events:
                if event.event == "message":
                    earlier, latest = latest, decode(event.data, Task)
                    if latest != earlier:
                        yield latest
                    if latest.done:
                        return

    async def cancel(self, id: TaskId, wait: Duration | None = CANCEL_WAIT) -> Task:
        """Cancel a task, and return it once it has ended and its cleanup has run.

        If `wait` passes first, or the service goes away, it is still Cancelling. If its work
        finished anyway, it is Succeeded.
        """
        prepared, deadline = prepare(operations.CANCEL, {"id": id}), _deadline("wait", wait)
        task = await self._poll(prepared, deadline)
        with suppress(Unavailable):  # The cancel is stored, and the answer must say so.
            task = await self._until_done(task, prepared, deadline)
        return task

    async def retry(self, id: TaskId, *, from_step: str | None = None, input: Any = UNSET) -> Task:
        """Queue a Failed, Cancelled or held task again, keeping its attempts.

        `from_step` forgets the record of that name and all later ones, and `input` replaces the
        input. Raises `NotRetryable`, or `InvalidRequest` for either of those.

        A lost answer raises `OutcomeUnknown` at once: asking again could run the task twice more.
        """
        return await self._transport.call(operations.RETRY, id=id, from_step=from_step, input=input)

    async def attempts(self, id: TaskId) -> _Attempts:
        """The task's latest attempts, oldest first."""
        return (await self._transport.call(operations.ATTEMPTS, id=id)).attempts

    async def signal(
        self, id: TaskId, name: str, value: Any = None, *, signal_id: str | None = None
    ) -> bool:
        """Put a value in a task's mailbox, for `ctx.receive`, and return after the commit.

        The same `signal_id` again is harmless, and returns false. Raises `TaskNotFound`,
        `TaskEnded`, `MailboxFull`, or `OutcomeUnknown` with the signal's id in `ids`.
        """
        sent_id = new_id() if signal_id is None else clean_name("signal_id", signal_id)
        arguments = {"id": id, "name": name, "signal_id": sent_id}
        prepared = prepare(operations.SIGNAL, arguments, signal_value(value).encode())
        with _reporting_ids(sent_id):
            response = await self._transport.send(prepared)
        # Under an id made for this call, a signal that was already there came from an earlier try.
        return decode(response.content, operations.SIGNAL.response).accepted or signal_id is None

    async def ask(
        self,
        id: TaskId,
        name: str,
        value: Any = None,
        *,
        signal_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Send a signal for `ctx.request`, and return the handler's reply as a JSON value.

        The same `signal_id` again gets the same reply. Raises `Rejected`, `TaskConflict` and what
        `signal` does. After `TimeoutError`, the request stands.
        """
        sent_id = new_id() if signal_id is None else clean_name("signal_id", signal_id)
        arguments = {"id": id, "name": name, "signal_id": sent_id}
        prepared = prepare(operations.ASK, arguments, signal_value(value).encode())
        deadline, is_stored = _deadline("timeout", timeout), False
        with _reporting_ids(sent_id):
            while True:
                try:
                    response = await self._transport.send(prepared, poll_until=deadline)
                except Unavailable as fault:  # A plain one would say that nothing was stored.
                    raise OutcomeUnknown(str(fault)) if is_stored else fault from None
                outcome, is_stored = decode(response.content, operations.ASK.response), True
                if outcome.answered:
                    return outcome.reply
                if (left := deadline - time.monotonic()) <= 0:
                    raise no_reply(id, sent_id)
                await self._transport.sleep(min(RECONNECT_PAUSE, left))

    async def output(self, id: TaskId, after: int = 0) -> AsyncGenerator[Chunk]:
        """What the task has emitted after that chunk, and then what it emits, until it is done.

        The stream reconnects as needed, and neither repeats nor skips a chunk.
        """
        async with aclosing(
            self._transport.events(operations.OUTPUT, id=id, after=after)
        ) as events:
            async for event in events:
                if event.event == END:
                    return
                if event.event == "message":
                    yield decode(event.data, Chunk)

    async def steps(self, id: TaskId) -> _Steps:
        """The task's durable calls, oldest first. A step is listed once it has ended."""
        return (await self._transport.call(operations.STEPS, id=id)).steps

    async def list(
        self,
        *,
        roots: bool = False,
        cursor: str | None = None,
        limit: int = PAGE_SIZE,
        **filters: Unpack[Filters],
    ) -> TaskPage:
        """A page of the tasks that match, newest first. With `roots`, it leaves out children."""
        query = as_text(filters) | {"roots": bool(roots), "limit": limit}
        while True:
            page = await self._transport.call(operations.LIST, cursor=cursor, **query)
            if page.tasks or (cursor := page.next_cursor) is None:
                return page

    async def count(self, *, roots: bool = False, **filters: Unpack[Filters]) -> int:
        """How many tasks `list` would give, over all its pages."""
        total, cursor, query = 0, None, as_text(filters) | {"roots": bool(roots)}
        while True:
            part = await self._transport.call(operations.COUNT, cursor=cursor, **query)
            total += part.count
            if (cursor := part.next_cursor) is None:
                return total

    async def retry_many(self, **options: Unpack[BulkOptions]) -> int:
        """Queue the Failed and Cancelled roots that match again, and return how many.

        It skips superseded tasks and, like `retry`, is not held to `capacity`.
        """
        return await self._bulk(operations.RETRY_MANY, options)

    async def cancel_many(self, **options: Unpack[BulkOptions]) -> int:
        """Cancel the Queued and Running roots that match, and return how many cancels it stored.

        It waits for no cleanup, so those that had started may still be Cancelling.
        """
        return await self._bulk(operations.CANCEL_MANY, options)

    async def delete_many(self, **options: Unpack[BulkOptions]) -> int:
        """Delete the ended roots that match, each with its tree, and return how many roots."""
        return await self._bulk(operations.DELETE_MANY, options)

    async def set_schedule(
        self, name: str, kind: str | None, input: Any = UNSET, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        """Store a schedule, in place of any with this name. The same again is harmless.

        Raises `InvalidRequest` or `ScheduleRefused`.
        """
        return await self._transport.call(
            operations.SET_SCHEDULE, name=name, kind=kind, input=input, **options
        )

    async def remove_schedule(self, name: str) -> bool:
        """Delete a schedule, but not its tasks. Raises `ScheduleRefused` if a node declares it.

        Returns false if there was none, or if it was a try whose answer was lost that deleted it.
        """
        return (await self._transport.call(operations.REMOVE_SCHEDULE, name=name)).removed

    async def schedules(
        self, *, group: GroupName | None = None, after: str | None = None, limit: int | None = None
    ) -> _Schedules:
        """The schedules by name: all of them, or up to `limit` whose names come `after` this."""

        def read_page(cursor: str | None, size: int) -> Awaitable[SchedulePage]:
            return self._transport.call(
                operations.SCHEDULES, group=group, cursor=cursor, limit=size
            )

        return await collect_schedules(read_page, after, limit)

    async def pause_schedule(self, name: str) -> ScheduleStatus:
        """Stop a schedule's ticks on every node, until it is resumed. Raises `ScheduleNotFound`."""
        return await self._transport.call(operations.PAUSE_SCHEDULE, name=name)

    async def resume_schedule(self, name: str) -> ScheduleStatus:
        """Let a paused schedule tick again, from now on. Raises `ScheduleNotFound`."""
        return await self._transport.call(operations.RESUME_SCHEDULE, name=name)

    async def run_schedule(self, name: str, *, id: TaskId | None = None) -> Submission:
        """Submit a schedule's task now, even if it is paused. The same `id` again is harmless.

        If its last run is unfinished, that is returned, with `accepted` false. Raises
        `ScheduleNotFound`, `TaskConflict`, `QueueFull`, or `OutcomeUnknown` with the id in `ids`.
        """
        task_id = new_id() if id is None else clean_id(id)
        prepared = prepare(operations.RUN_SCHEDULE, {"name": name, "id": task_id})
        return await self._submit(prepared, task_id, id is None)

    async def pause(
        self, *, kind: str | None = None, group: GroupName | None = None, quota: str | None = None
    ) -> Limits:
        """Let no task of a kind or a group, or step of a quota, start anywhere until `resume`."""
        return await self._transport.call(operations.PAUSE, kind=kind, group=group, quota=quota)

    async def resume(
        self, *, kind: str | None = None, group: GroupName | None = None, quota: str | None = None
    ) -> Limits:
        """End a pause."""
        return await self._transport.call(operations.RESUME, kind=kind, group=group, quota=quota)

    async def set_limits(
        self,
        *,
        kind: str | None = None,
        group: GroupName | None = None,
        quota: str | None = None,
        **limits: Unpack[LimitOptions],
    ) -> Limits:
        """Store a `limit` or `rate` for a kind, a group or a quota, or a group's `capacity`.

        What is left out stays as it is. `None` restores what the code says.
        """
        return await self._transport.call(
            operations.SET_LIMITS, kind=kind, group=group, quota=quota, **limits
        )

    async def status(self) -> Status:
        """What needs an operator's attention, worst first."""
        return await self._transport.call(operations.STATUS, fresh=True)

    async def limits(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> LimitsPage:
        """A page of the pauses and limits that are stored: those of quotas, kinds and groups."""
        return await self._transport.call(operations.LIMITS, cursor=cursor, limit=limit)

    async def quotas(self) -> Sequence[Quota]:
        """How each quota stands, by name."""
        return (await self._transport.call(operations.QUOTAS)).quotas

    async def groups(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> GroupPage:
        """A page of the groups that have unfinished tasks, by name."""
        return await self._transport.call(operations.GROUPS, cursor=cursor, limit=limit)

    async def grant(self, access: Access, *, expires: Duration | None = None) -> str:
        """A token that gives this much of the client's own access, by default for an hour.

        Raises `AccessDenied` if it would be wider than that access or outlast it, and
        `TaskNotFound` for a `task` that a scoped client cannot see.
        """
        issued = await self._transport.call(operations.GRANT, **bounds_of(access), expires=expires)
        return issued.token

    async def _submit(self, prepared: Prepared, task_id: TaskId, made_id: bool) -> Submission:
        with _reporting_ids(task_id):
            response = await self._transport.send(prepared)
        task = decode(response.content, Task)
        return _submission(response.status_code == 202, task, task_id if made_id else None)

    async def _send_batch(
        self, operation: Operation[BatchOutcomes], tasks: Sequence[object]
    ) -> _Answers:
        retries = self._transport.retries(operation.effect)
        prepared = prepare(operation, {}, encode_body({"tasks": tasks}))
        response = await self._transport.send(prepared, retries)
        answers: _Answers = []
        for outcome in decode(response.content, operation.response).outcomes:
            if outcome.task:
                answers.append(Submission(outcome.accepted, outcome.task))
            elif outcome.problem:
                answers.append(retries.final_error(problems.error_in(outcome.problem)))
        return answers

    async def _bulk(self, operation: Operation[BulkOutcome], options: BulkOptions) -> int:
        filters, ids, how = split_options(options)
        fields = as_text(filters) | {"ids": ids}

        async def part(dry_run: bool, cursor: str | None) -> BulkOutcome:
            prepared = prepare(operation, fields | {"dry_run": dry_run, "cursor": cursor})
            retries = self._transport.retries(Effect.NONE if dry_run else operation.effect)
            response = await self._transport.send(prepared, retries)
            return decode(response.content, operation.response)

        return await run_in_parts(part, *how)

    async def _until_done(self, task: Task, prepared: Prepared, deadline: float) -> Task:
        while not task.done and (left := deadline - time.monotonic()) > 0:
            await self._transport.sleep(min(left, RECONNECT_PAUSE))
            task = await self._poll(prepared, deadline)
        return task

    async def _poll(self, prepared: Prepared, deadline: float) -> Task:
        effect = prepared.operation.effect
        # A read gives up at the deadline. A cancel must be delivered even if it is not waited for.
        retries = self._transport.retries(effect, deadline if effect is Effect.NONE else math.inf)
        response = await self._transport.send(prepared, retries, poll_until=deadline)
        return decode(response.content, Task)


def _id_for(request: TaskRequest) -> TaskId:
    given = request.id
    return new_id() if given is None else str(given) if isinstance(given, UUID) else given


def _encoded(request: TaskRequest) -> tuple[Raw, int]:
    body = encode_body(submission_fields(request, _id_for(request)))
    return Raw(body), len(body)


def _submission(accepted: bool, task: Task, made_id: TaskId | None) -> Submission:
    # Under an id made for this call, a task that was "already there" came from an earlier try.
    # A task with another id is the one that `unique` found, or a schedule's unfinished run.
    # For a caller that is scoped to a group, the stored id is `namespace~id`.
    return Submission(accepted or task.id.rpartition("~")[2] == made_id, task)


@contextmanager
def _reporting_ids(*ids: TaskId) -> Iterator[None]:
    """Puts the ids in an `OutcomeUnknown`, so that the caller can send the same ones again."""
    try:
        yield
    except OutcomeUnknown as error:
        error.ids = ids
        raise


def _deadline(name: str, duration: Duration | None) -> float:
    return math.inf if duration is None else time.monotonic() + check_seconds(name, duration)


class _NeverSuspending(AsyncClient):
    _transport_type = BlockingTransport


def _blocking(
    call: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(call(self._client, *args, **kwargs))

    return method


def _iterate(items: AsyncGenerator[T]) -> Generator[T]:
    try:
        while (item := run_blocking(anext(items, None))) is not None:
            yield item
    finally:
        run_blocking(items.aclose())


class Client:
    """A blocking client, which threads may share. Use it in `with`, or call `close`."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: Duration = 10,
        patience: Duration = 30,
        http: httpx2.Client | None = None,
    ) -> None:
        """Connects to nothing until it is used. A duration is seconds or a `timedelta`.

        Args:
            url: Where the service is, with the prefix that it is mounted under.
            token: The service's bearer token, or a grant.
            timeout: The unexpected silence after which a try has failed.
            patience: How long to keep trying after a first failure. 0 makes one try.
            http: Your own HTTP client, for a host's authentication or TLS. It is left open.
        """
        self._client = _NeverSuspending(
            url, token=token, timeout=timeout, patience=patience, http=cast(Any, http)
        )

    submit = _blocking(AsyncClient.submit)
    submit_many = _blocking(AsyncClient.submit_many)
    get = _blocking(AsyncClient.get)
    wait = _blocking(AsyncClient.wait)
    result = _blocking(AsyncClient.result)
    cancel = _blocking(AsyncClient.cancel)
    retry = _blocking(AsyncClient.retry)
    attempts = _blocking(AsyncClient.attempts)
    signal = _blocking(AsyncClient.signal)
    ask = _blocking(AsyncClient.ask)
    steps = _blocking(AsyncClient.steps)
    list = _blocking(AsyncClient.list)
    set_schedule = _blocking(AsyncClient.set_schedule)
    remove_schedule = _blocking(AsyncClient.remove_schedule)
    schedules = _blocking(AsyncClient.schedules)
    pause_schedule = _blocking(AsyncClient.pause_schedule)
    resume_schedule = _blocking(AsyncClient.resume_schedule)
    run_schedule = _blocking(AsyncClient.run_schedule)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    set_limits = _blocking(AsyncClient.set_limits)
    status = _blocking(AsyncClient.status)
    limits = _blocking(AsyncClient.limits)
    quotas = _blocking(AsyncClient.quotas)
    groups = _blocking(AsyncClient.groups)
    grant = _blocking(AsyncClient.grant)
    count = _blocking(AsyncClient.count)
    retry_many = _blocking(AsyncClient.retry_many)
    cancel_many = _blocking(AsyncClient.cancel_many)
    delete_many = _blocking(AsyncClient.delete_many)

    def submit_all(self, requests: Iterable[TaskRequest], *, progress: Progress = None) -> int:
        """Store any number of tasks, waiting for room, and return how many were new."""
        return run_blocking(self._client.submit_all(without_await(requests), progress=progress))

    def watch(self, id: TaskId) -> Generator[Task]:
        """The task as it is now, then as it changes, until it is done. Reconnects as needed."""
        return _iterate(self._client.watch(id))

    def output(self, id: TaskId, after: int = 0) -> Generator[Chunk]:
        """What the task has emitted after that chunk, and then what it emits, until it is done."""
        return _iterate(self._client.output(id, after))

    def close(self) -> None:
        run_blocking(self._client.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
