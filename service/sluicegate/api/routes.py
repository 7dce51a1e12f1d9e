"""One method for each route. They ask the node; none starts or cancels a handler."""

import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import fields, replace
from functools import partial
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import access, metrics, problems, requests
from sluicegate.api.events import EventStream, event_id, output_events, snapshot_events
from sluicegate.api.overview import read_overview
from sluicegate.api.waits import Waits
from sluicegate.errors import SluicegateError, Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.filters import BulkAction
from sluicegate.models.names import invalid
from sluicegate.models.protocol import CANCEL_WAIT, PAGE_SIZE, BatchOutcome, SignalOutcome
from sluicegate.models.tasks import Submission, Task, TaskId
from sluicegate.ownership.bulk import SECONDS_PER_PART
from sluicegate.ownership.frontend import Frontend

_NEEDS_NO_QUOTING = re.compile(r"[\w/.-]*", re.ASCII).fullmatch
_encode = msgspec.json.Encoder().encode
_STATUS_FIELDS = [
    each.name for each in fields(Task) if each.name not in ("input", "note", "result")
]


class Routes:
    def __init__(self, catalog: Catalog, node: Callable[[], Frontend]) -> None:
        self._catalog = catalog
        self._node = node
        self._waits = Waits()

    async def submit(self, request: Request) -> Response:
        try:
            operations = self._node().operations
            if (wait := requests.read_wait(request)) and not access.can(request, "read"):
                return access.lacking("read", "waiting for a task")
            body = await requests.read_body(request)
            with self._catalog.hooks.submits() as submits:
                new = requests.read_submission(body, self._catalog, request, submits)
                submission = await operations.submit(new)
        except SluicegateError as error:
            metrics.count_refusal(self._node, error)
            raise
        task = submission.task
        if wait and not task.done:
            with suppress(SluicegateError):  # the task is stored, and the answer must say so
                task = await self._wait(request, task.id, wait) or task
        return submission_response(request, task, submission.accepted)

    async def submit_batch(self, request: Request) -> Response:
        try:
            operations = self._node().operations
            body = await requests.read_body(request)
            with self._catalog.hooks.submits() as submits:
                batch = requests.read_batch(body, self._catalog, request, submits)
                submits.end(batch, answers := await operations.submit_many(batch))
        except SluicegateError as error:
            metrics.count_refusal(self._node, error)
            raise
        return json_response({"outcomes": [self._batch_outcome(request, each) for each in answers]})

    async def get(self, request: Request) -> Response:
        operations, task_id = self._node().operations, request.path_params["id"]
        if wait := requests.read_wait(request):
            task = await self._wait(request, task_id, wait)
            return json_response(task)  # null only when nobody is left to read it
        return json_response(await operations.get(task_id))

    async def cancel(self, request: Request) -> Response:
        wait = requests.read_wait(request, CANCEL_WAIT)
        wait = 0 if self._waits.is_full() else wait  # The cancel itself is never refused.
        with self._waits.counted():
            task = await self._node().operations.cancel(request.path_params["id"], wait)
        return json_response(access.visible(request, task), 200 if task.done else 202)

    async def retry(self, request: Request) -> Response:
        task = await self._node().operations.retry(request.path_params["id"])
        return json_response(access.visible(request, task), 202, _location(request, task))

    async def attempts(self, request: Request) -> Response:
        attempts = await self._node().operations.attempts(request.path_params["id"])
        if not access.can(request, "steer"):
            attempts = [replace(each, traceback=None) for each in attempts]
        return json_response({"attempts": attempts})

    async def events(self, request: Request) -> Response:
        operations = self._node().operations
        task = await operations.get(request.path_params["id"])
        if not task.done:
            self._waits.check_room()
        if task.done and request.headers.get("last-event-id") == event_id(task):
            return Response(status_code=204)
        return EventStream(snapshot_events(operations, task), self._waits)

    async def signal(self, request: Request) -> Response:
        operations, path = self._node().operations, request.path_params
        requests.allow_only(request, "signal_id")
        value = requests.read_signal(await requests.read_body(request))
        signal_id = request.query_params.get("signal_id")
        accepted = await operations.signal(path["id"], path["name"], value, signal_id)
        return json_response(SignalOutcome(accepted), 202 if accepted else 200)

    async def output(self, request: Request) -> Response:
        operations = self._node().operations
        after, has_seen_the_end = requests.read_place(request)
        task = await operations.get(request.path_params["id"])
        if not task.done:
            self._waits.check_room()
        elif has_seen_the_end:
            async with aclosing(operations.output(task.id, after)) as parts:
                if await anext(parts, None) is None:
                    return Response(status_code=204)
        return EventStream(output_events(operations, task.id, after), self._waits)

    async def steps(self, request: Request) -> Response:
        steps = await self._node().operations.steps(request.path_params["id"])
        return json_response({"steps": steps})

    async def page(self, request: Request) -> Response:
        filter, cursor = requests.read_filter(request, "limit", "payloads")
        limit = requests.read_option(request, "limit", PAGE_SIZE)
        payloads = requests.read_option(request, "payloads", True)
        page = await self._node().operations.list(
            filter, cursor, limit, payloads=payloads, seconds=SECONDS_PER_PART
        )
        if payloads:
            return json_response(page)
        # Left out, not null: null is a possible input and a possible result.
        tasks = [{name: getattr(task, name) for name in _STATUS_FIELDS} for task in page.tasks]
        return json_response({"tasks": tasks, "next_cursor": page.next_cursor})

    async def count(self, request: Request) -> Response:
        operations = self._node().operations
        return json_response(
            await operations.count(*requests.read_filter(request), SECONDS_PER_PART)
        )

    async def bulk(self, action: BulkAction, request: Request) -> Response:
        operations = self._node().operations
        if request.query_params:  # Passing over `?dry_run=true` would do what it was to prevent.
            raise invalid(next(iter(request.query_params))[:200], "belongs in the JSON body")
        asked = requests.read_bulk(await requests.read_body(request))
        return json_response(await operations.bulk(action, *asked))

    async def overview(self, request: Request) -> Response:
        return json_response(await read_overview(self._node(), self._catalog))

    async def metrics(self, request: Request) -> Response:
        body = await metrics.render(self._node(), self._catalog.handlers)
        return Response(body, media_type=metrics.MEDIA_TYPE)

    async def alive(self, request: Request) -> Response:
        return _Json(b'{"status":"alive"}')

    async def ready(self, request: Request) -> Response:
        node = self._node()
        if not (cause := node.not_ready_because):
            return _Json(b'{"status":"ready"}')
        if access.can(request, "steer"):
            raise Unavailable(cause)
        # Anyone may probe, and the cause can name the store's path, host and user.
        state = "needs a restart" if node.has_failed else "cannot accept tasks now"
        raise Unavailable(f"the service {state}; see its log")

    async def _wait(self, request: Request, task_id: TaskId, seconds: float) -> Task | None:
        self._waits.check_room()
        wait = partial(self._node().operations.wait, task_id, seconds)
        return await self._waits.unless_client_leaves(request.receive, wait)

    def _batch_outcome(
        self, request: Request, answer: Submission | SluicegateError
    ) -> BatchOutcome:
        if isinstance(answer, Submission):
            task = access.visible(request, answer.task)
            return BatchOutcome(_status_of(answer), answer.accepted, task=task)
        metrics.count_refusal(self._node, answer)
        problem = problems.describe(answer)
        return BatchOutcome(problem.status, False, problem=problem)


def json_response(answer: object, status: int = 200, location: str | None = None) -> Response:
    return _Json(_encode(answer), status, location)


def submission_response(request: Request, task: Task, accepted: bool) -> Response:
    task = access.visible(request, task)
    body = _encode(task)[:-1] + (b',"accepted":true}' if accepted else b',"accepted":false}')
    return _Json(body, 202 if accepted else 200, _location(request, task))


def _status_of(submission: Submission) -> int:
    return 202 if submission.accepted else 200


def _location(request: Request, task: Task) -> str:
    path = f"{request.scope.get('root_path', '')}/tasks/{task.id}"
    return path if _NEEDS_NO_QUOTING(path) else quote(path)


class _Json(Response):
    """Builds its few headers directly, as every submission pays for this."""

    def __init__(self, body: bytes, status: int = 200, location: str | None = None) -> None:
        self.body, self.status_code, self.background = body, status, None
        self.raw_headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),  # A cookie does not stop a CDN from sharing an answer.
        ]
        if location:
            self.raw_headers.append((b"location", location.encode()))
