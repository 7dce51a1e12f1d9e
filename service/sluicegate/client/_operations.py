"""What a client can do, written once for both."""

import math
import re
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Unpack
from uuid import UUID

import httpx2
from msgspec import UNSET

from sluicegate.client import _messages as messages
from sluicegate.client._tries import Effect, Tries
from sluicegate.client._wires import AsyncWire, BlockingWire, is_event_stream
from sluicegate.errors import (
    InvalidRequest,
    OutcomeUnknown,
    SluicegateError,
    Unavailable,
    no_result,
)
from sluicegate.models.bulk import run_in_parts
from sluicegate.models.filters import BulkOptions, Filters, as_text, split_options
from sluicegate.models.limits import GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.names import clean_group, clean_id, clean_name, new_id
from sluicegate.models.numbers import check_seconds
from sluicegate.models.protocol import (
    CANCEL_WAIT,
    END,
    KEEP_ALIVE_INTERVAL,
    MAX_PAGE_SIZE,
    PAGE_SIZE,
    BatchOutcome,
    BulkOutcome,
    Count,
    ScheduleRemoval,
    SignalOutcome,
)
from sluicegate.models.schedule_pages import collect_schedules
from sluicegate.models.schedules import ScheduleOptions, SchedulePage, ScheduleStatus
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
from sluicegate.values.payloads import signal_value

_Answers = list[Submission | SluicegateError]
_Attempts = list[Attempt]
_Steps = list[Step]
_Schedules = list[ScheduleStatus]

LONGEST_HOLD = 25.0  # proxies commonly give up on a silent request after 30 s or 60 s
RELEASED_PAUSE = 0.25  # a stopping service answers every wait at once


class Operations:
    def __init__(
        self,
        wire: type[AsyncWire | BlockingWire],
        url: str,
        token: str | None,
        timeout: Duration,
        patience: Duration,
        http: Any,
    ) -> None:
        self._url = _base_url(url)
        self._headers = _authorization(token)
        self._timeout = check_seconds("timeout", timeout, 0.001)
        self._patience = check_seconds("patience", patience)
        self._wire = wire(http)

    async def submit(
        self, kind: str | None = None, input: Any = UNSET, **options: Unpack[SubmitOptions]
    ) -> Submission:
        """Store a task, and return after the commit. With no kind, it goes to the default handler.

        Raises `OutcomeUnknown`, with the id in `ids`, if it may have been stored. After
        `InvalidRequest`, `TaskConflict`, `QueueFull` or any other `Unavailable`, it was not.
        """
        request = make_request(kind, input, options)
        task_id = _id_for(request)
        body = messages.encode_body(messages.submission_fields(request, task_id))
        with _naming(task_id):
            response = await self._ask("tasks", self._tries(Effect.IDEMPOTENT), body=body)
        task = messages.decode(response.content, Task)
        return _submission(request, task_id, response.status_code == 202, task)

    async def submit_many(self, requests: Sequence[TaskRequest]) -> _Answers:
        """Store up to 1,000 tasks in one commit. Each gets a `Submission`, or its own error."""
        check_requests(requests)
        ids = [_id_for(request) for request in requests]
        answers: dict[int, Submission | SluicegateError] = {}
        sent = {}
        for index, request in enumerate(requests):
            try:
                sent[index] = messages.submission_fields(request, ids[index])
            except InvalidRequest as error:
                answers[index] = error
        tries = self._tries(Effect.IDEMPOTENT)
        body = messages.encode_body({"tasks": [*sent.values()]})
        with _naming(*ids):
            response = await self._ask("batches", tries, body=body)
        outcomes = messages.decode_list(response.content, "outcomes", BatchOutcome)
        for index, outcome in zip(sent, outcomes, strict=True):
            if outcome.task:
                answers[index] = _submission(
                    requests[index], ids[index], outcome.accepted, outcome.task
                )
            elif outcome.problem:
                answer = answers[index] = tries.verdict(messages.error_in_problem(outcome.problem))
                if isinstance(answer, OutcomeUnknown):
                    answer.ids = (ids[index],)
        return [answers[index] for index in range(len(requests))]

    async def get(self, id: TaskId) -> Task:
        """The task as it is now. Raises `TaskNotFound`."""
        response = await self._ask(messages.task_path(id), self._tries())
        return messages.decode(response.content, Task)

    async def wait(self, id: TaskId, timeout: Duration | None = None) -> Task:
        """The task once it is done, whether it succeeded or not.

        Raises `TimeoutError`, or `Unavailable` if the service stays away. The task goes on.
        """
        path, deadline = messages.task_path(id), _deadline("timeout", timeout)
        task = await self._hold(path, Effect.NONE, deadline)
        task = await self._until_done(task, path, Effect.NONE, deadline)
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
        async with aclosing(self._events(f"{messages.task_path(id)}/events")) as events:
            async for event in events:
                if event.event == "message":
                    earlier, latest = latest, messages.decode(event.data, Task)
                    if latest != earlier:
                        yield latest
                    if latest.done:
                        return

    async def cancel(self, id: TaskId, wait: Duration | None = CANCEL_WAIT) -> Task:
        """Cancel a task, and return it once it has ended and its cleanup has run.

        If `wait` passes first, or the service goes away, it is still Cancelling. If its work
        finished anyway, it is Succeeded.
        """
        path, deadline = f"{messages.task_path(id)}/cancel", _deadline("wait", wait)
        task = await self._hold(path, Effect.IDEMPOTENT, deadline)
        with suppress(Unavailable):  # the cancel is stored, and the answer must say so
            task = await self._until_done(task, path, Effect.IDEMPOTENT, deadline)
        return task

    async def retry(self, id: TaskId) -> Task:
        """Queue a Failed or Cancelled task again, keeping its attempts. Raises `NotRetryable`.

        A lost answer raises `OutcomeUnknown` at once: asking again could run the task twice more.
        """
        path = f"{messages.task_path(id)}/retry"
        response = await self._ask(path, self._tries(Effect.EACH_TIME))
        return messages.decode(response.content, Task)

    async def attempts(self, id: TaskId) -> _Attempts:
        """The task's latest attempts, oldest first."""
        response = await self._ask(f"{messages.task_path(id)}/attempts", self._tries())
        return messages.decode_list(response.content, "attempts", Attempt)

    async def signal(
        self, id: TaskId, name: str, value: Any = None, *, signal_id: str | None = None
    ) -> bool:
        """Put a value in a task's mailbox, for `ctx.receive`, and return after the commit.

        The same `signal_id` again is harmless, and returns false. Raises `TaskNotFound`,
        `TaskEnded`, `MailboxFull`, or `OutcomeUnknown` with the signal's id in `ids`.
        """
        path, body = messages.signal_path(id, name), signal_value(value).encode()
        sent_id = new_id() if signal_id is None else clean_name("signal_id", signal_id)
        with _naming(sent_id):
            response = await self._ask(
                path, self._tries(Effect.IDEMPOTENT), body=body, query={"signal_id": sent_id}
            )
        # Under an id made for this call, a signal that was already there came from an earlier try.
        return messages.decode(response.content, SignalOutcome).accepted or signal_id is None

    async def output(self, id: TaskId, after: int = 0) -> AsyncGenerator[Chunk]:
        """What the task has emitted after that chunk, and then what it emits, until it is done.

        It reconnects as needed, and neither repeats nor skips a chunk.
        """
        path = f"{messages.task_path(id)}/output"
        async with aclosing(self._events(path, {"after": str(after)})) as events:
            async for event in events:
                if event.event == END:
                    return
                if event.event == "message":
                    yield messages.decode(event.data, Chunk)

    async def steps(self, id: TaskId) -> _Steps:
        """The task's durable calls, oldest first. A step is listed once it has ended."""
        response = await self._ask(f"{messages.task_path(id)}/steps", self._tries())
        return messages.decode_list(response.content, "steps", Step)

    async def list(
        self,
        *,
        roots: bool = False,
        cursor: str | None = None,
        limit: int = PAGE_SIZE,
        **filters: Unpack[Filters],
    ) -> TaskPage:
        """A page of the tasks that match, newest first. With `roots`, it leaves out children."""
        query = _filter_query(filters, roots) | {"limit": str(limit)}
        while True:
            if cursor is not None:
                query["cursor"] = clean_name("cursor", cursor)
            response = await self._ask("tasks", self._tries(), query=query)
            page = messages.decode(response.content, TaskPage)
            if page.tasks or (cursor := page.next_cursor) is None:
                return page

    async def count(self, *, roots: bool = False, **filters: Unpack[Filters]) -> int:
        """How many tasks `list` would give, over all its pages."""
        total, query = 0, _filter_query(filters, roots)
        while True:
            response = await self._ask("count", self._tries(), query=query)
            part = messages.decode(response.content, Count)
            total += part.count
            if part.next_cursor is None:
                return total
            query["cursor"] = part.next_cursor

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

    async def _bulk(self, action: str, options: BulkOptions) -> int:
        filters, ids, how = split_options(options)
        fields = as_text(filters) | ({} if ids is None else {"ids": ids})

        async def part(dry_run: bool, cursor: str | None) -> BulkOutcome:
            body = messages.encode_body(fields | {"dry_run": dry_run, "cursor": cursor})
            # A part whose answer was lost is not sent again, as the count would come out too low.
            tries = self._tries(Effect.NONE if dry_run else Effect.EACH_TIME)
            response = await self._ask(f"bulk/{action}", tries, method="POST", body=body)
            return messages.decode(response.content, BulkOutcome)

        return await run_in_parts(part, *how)

    async def set_schedule(
        self, name: str, kind: str | None, input: Any = UNSET, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        """Store a schedule, in place of any with this name. The same again is harmless.

        Raises `InvalidRequest` or `ScheduleRefused`.
        """
        path, tries = messages.schedule_path(name), self._tries(Effect.IDEMPOTENT)
        body = messages.encode_body(messages.schedule_fields(kind, input, options))
        response = await self._ask(path, tries, method="PUT", body=body)
        return messages.decode(response.content, ScheduleStatus)

    async def remove_schedule(self, name: str) -> bool:
        """Delete a schedule, but not its tasks. Raises `ScheduleRefused` if a node declares it.

        Returns false if there was none, or if it was a try whose answer was lost that deleted it.
        """
        path, tries = messages.schedule_path(name), self._tries(Effect.IDEMPOTENT)
        response = await self._ask(path, tries, method="DELETE")
        return messages.decode(response.content, ScheduleRemoval).removed

    async def schedules(
        self, *, group: GroupName | None = None, after: str | None = None, limit: int | None = None
    ) -> _Schedules:
        """The schedules by name: all of them, or up to `limit` whose names come `after` this."""

        chosen = None if group is None else clean_group(group)

        async def read_page(cursor: str | None, size: int) -> SchedulePage:
            texts = {"group": chosen, "cursor": cursor, "limit": str(size)}
            query = {key: clean_name(key, text) for key, text in texts.items() if text is not None}
            response = await self._ask("schedules", self._tries(), query=query)
            return messages.decode(response.content, SchedulePage)

        return await collect_schedules(read_page, after, limit)

    async def pause_schedule(self, name: str) -> ScheduleStatus:
        """Stop a schedule's ticks on every node, until it is resumed. Raises `ScheduleNotFound`."""
        path = f"{messages.schedule_path(name)}/pause"
        response = await self._ask(path, self._tries(Effect.IDEMPOTENT))
        return messages.decode(response.content, ScheduleStatus)

    async def resume_schedule(self, name: str) -> ScheduleStatus:
        """Let a paused schedule tick again, from now on. Raises `ScheduleNotFound`."""
        path = f"{messages.schedule_path(name)}/resume"
        response = await self._ask(path, self._tries(Effect.IDEMPOTENT))
        return messages.decode(response.content, ScheduleStatus)

    async def run_schedule(self, name: str, *, id: TaskId | None = None) -> Submission:
        """Submit a schedule's task now, even if it is paused. The same `id` again is harmless.

        If its last run is unfinished, that is returned, with `accepted` false. Raises
        `ScheduleNotFound`, `TaskConflict`, `QueueFull`, or `OutcomeUnknown` with the id in `ids`.
        """
        path, task_id = (
            f"{messages.schedule_path(name)}/run",
            new_id() if id is None else clean_id(id),
        )
        body = messages.encode_body({"id": task_id})
        with _naming(task_id):
            response = await self._ask(path, self._tries(Effect.IDEMPOTENT), body=body)
        task = messages.decode(response.content, Task)
        # Under an id made for this call, a task that was "already there" came from an earlier try.
        return Submission(response.status_code == 202 or (id is None and task.id == task_id), task)

    async def pause(self, *, kind: str | None = None, group: GroupName | None = None) -> Limits:
        """Let no task of a kind, or of a group, start on any node. It lasts until `resume`."""
        return await self._steer("POST", "pause", messages.steering_fields(kind, group, {}))

    async def resume(self, *, kind: str | None = None, group: GroupName | None = None) -> Limits:
        """End a pause."""
        return await self._steer("POST", "resume", messages.steering_fields(kind, group, {}))

    async def set_limits(
        self,
        *,
        kind: str | None = None,
        group: GroupName | None = None,
        **limits: Unpack[LimitOptions],
    ) -> Limits:
        """Store a `limit` or `rate` for a kind or a group, or a group's `capacity`, for all nodes.

        What is left out stays as it is. `None` restores what the code says.
        """
        return await self._steer("PATCH", "limits", messages.steering_fields(kind, group, limits))

    async def limits(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> LimitsPage:
        """A page of the pauses and limits that are stored: those of kinds, then of groups."""
        return messages.decode(await self._read_page("limits", cursor, limit), LimitsPage)

    async def groups(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> GroupPage:
        """A page of the groups that have unfinished tasks, by name."""
        return messages.decode(await self._read_page("groups", cursor, limit), GroupPage)

    async def _steer(self, method: str, path: str, fields: dict[str, Any]) -> Limits:
        tries, body = self._tries(Effect.IDEMPOTENT), messages.encode_body(fields)
        response = await self._ask(path, tries, method=method, body=body)
        return messages.decode(response.content, Limits)

    async def _read_page(self, path: str, cursor: str | None, limit: int) -> bytes:
        query = {"limit": str(limit)} | ({} if cursor is None else {"cursor": cursor})
        return (await self._ask(path, self._tries(), query=query)).content

    async def _events(
        self, path: str, query: dict[str, str] | None = None
    ) -> AsyncGenerator[httpx2.ServerSentEvent]:
        """A stream's events for as long as they are read, resumed as a browser would."""
        tries, last_id = self._tries(), ""
        while True:
            request = self._request("GET", path, query=query, silence=2 * KEEP_ALIVE_INTERVAL)
            if last_id:
                request.headers["last-event-id"] = last_id
            error: SluicegateError = Unavailable("the stream ended before the task did")
            stream, refusal, least_pause = None, None, 0.0
            try:
                async with aclosing(self._wire.stream(request)) as parts:
                    async for part in parts:
                        if isinstance(part, httpx2.ServerSentEvent):
                            last_id = part.id
                            yield part
                        elif is_event_stream(part):
                            stream = part
                        else:
                            refusal, error = part, messages.error_in_answer(part)
            except httpx2.RequestError as fault:
                error = messages.error_in_transit(fault, request)
            if stream and stream.num_bytes_downloaded:  # It worked, so patience starts again.
                tries, least_pause = self._tries(), RELEASED_PAUSE
            await self._wire.sleep(max(least_pause, tries.pause_after(error, refusal)))

    async def _until_done(self, task: Task, path: str, effect: Effect, deadline: float) -> Task:
        while not task.done and (left := deadline - time.monotonic()) > 0:
            await self._wire.sleep(min(left, RELEASED_PAUSE))
            task = await self._hold(path, effect, deadline)
        return task

    async def _hold(self, path: str, effect: Effect, deadline: float) -> Task:
        # A cancel that is not to be waited for must still be delivered.
        tries = Tries(effect, self._patience, deadline if effect is Effect.NONE else math.inf)
        return messages.decode((await self._ask(path, tries, hold_until=deadline)).content, Task)

    async def _ask(
        self,
        path: str,
        tries: Tries,
        *,
        method: str | None = None,
        body: bytes | None = None,
        query: dict[str, str] | None = None,
        hold_until: float | None = None,
    ) -> httpx2.Response:
        method, hold = method or ("GET" if tries.effect is Effect.NONE else "POST"), 0.0
        while True:
            if hold_until is not None:
                hold = min(max(hold_until - time.monotonic(), 0), LONGEST_HOLD)
                query = {"wait": f"{hold:.3f}"}
            request = self._request(method, path, body, query, silence=hold)
            try:
                response = await self._wire.send(request)
            except httpx2.RequestError as fault:
                pause = tries.pause_after(messages.error_in_transit(fault, request), None)
            else:
                if response.is_success:
                    return response
                pause = tries.pause_after(messages.error_in_answer(response), response)
            await self._wire.sleep(pause)

    def _request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: dict[str, str] | None = None,
        *,
        silence: float,
    ) -> httpx2.Request:
        return self._wire.http.build_request(
            method,
            f"{self._url}/{path}",
            content=body,
            params=query,
            headers=self._headers | ({"content-type": "application/json"} if body else {}),
            timeout=httpx2.Timeout(self._timeout, read=self._timeout + silence),
        )

    def _tries(self, effect: Effect = Effect.NONE) -> Tries:
        return Tries(effect, self._patience)


def _filter_query(filters: Filters, roots: bool) -> dict[str, str]:
    return as_text(filters) | ({"roots": "true"} if roots else {})


def _id_for(request: TaskRequest) -> TaskId:
    given = request.id
    return new_id() if given is None else str(given) if isinstance(given, UUID) else given


def _submission(request: TaskRequest, sent_id: TaskId, accepted: bool, task: Task) -> Submission:
    # Under an id made for this call, a task that was "already there" came from an earlier try.
    # One with another id is the one that `unique` found.
    return Submission(accepted or (request.id is None and task.id == sent_id), task)


@contextmanager
def _naming(*ids: TaskId) -> Iterator[None]:
    try:
        yield
    except OutcomeUnknown as error:
        error.ids = ids
        raise


def _deadline(name: str, duration: Duration | None) -> float:
    return math.inf if duration is None else time.monotonic() + check_seconds(name, duration)


def _base_url(text: str) -> str:
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535:
            return str(url.copy_with(query=None, fragment=None)).rstrip("/")
    raise ValueError("url must be like http://127.0.0.1:8000 or https://app.example/prefix")


def _authorization(token: str | None) -> dict[str, str]:
    if not (token := (token or "").strip()):
        return {}
    if not re.fullmatch("[!-~]+", token):
        raise ValueError("token must be ASCII, with no spaces")
    return {"authorization": f"Bearer {token}"}
