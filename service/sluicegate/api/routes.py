"""Serves the operations. A route asks the node, and never starts or cancels a handler itself.

An operation with a `call` in the table is served from that alone. Each of the others has a function
here, which returns the operation's answer or a whole `Response`.
"""

import re
from collections.abc import Awaitable, Callable, Hashable
from contextlib import aclosing, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import (
    access,
    grants,
    metrics,
    openapi,
    operations,
    overview,
    problems,
    requests,
    scoping,
)
from sluicegate.api.form import make_form, make_signal_forms
from sluicegate.api.operations import Arguments, Operation
from sluicegate.api.responses import JsonResponse
from sluicegate.api.streams import (
    EventStream,
    OpenRequests,
    event_id,
    output_events,
    snapshot_events,
)
from sluicegate.errors import QueueFull, SluicegateError, Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models import protocol
from sluicegate.models.filters import FILTERS, BulkAction, Filter, check_filters
from sluicegate.models.names import invalid
from sluicegate.models.schedules import SCHEDULE_OPTIONS
from sluicegate.models.settings import Settings
from sluicegate.models.status import Status
from sluicegate.models.tasks import Submission, Task, TaskId
from sluicegate.models.text import shown
from sluicegate.models.time import to_timestamp
from sluicegate.ownership.admission import unless_refused
from sluicegate.ownership.bulk import SECONDS_PER_PART, check_bulk_filter
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.operations import Operations
from sluicegate.schedules.schedule import Schedule

_NEEDS_NO_QUOTING = re.compile(r"[\w/.-]*", re.ASCII).fullmatch
_encode = msgspec.json.Encoder().encode
_STATUS_FIELDS = [
    each.name for each in fields(Task) if each.name not in ("input", "note", "result")
]


class Api:
    """What the routes of one app share. `node()` raises `Unavailable` unless the service runs."""

    def __init__(
        self, catalog: Catalog, settings: Callable[[], Settings], node: Callable[[], Frontend]
    ) -> None:
        self.catalog = catalog
        self.settings = settings
        self.node = node
        self.open_requests = OpenRequests()
        self.shared_reads = overview.SharedReads()
        self.documents: dict[Hashable, dict[str, Any]] = {}


Endpoint: TypeAlias = Callable[[Api, Request], Awaitable[Response]]
_Route: TypeAlias = Callable[[Api, Request, Arguments], Awaitable[object]]
_R = TypeVar("_R", bound=_Route)

_ROUTES: dict[Operation[Any], _Route] = {}


def endpoint_for(operation: Operation[Any]) -> Endpoint:
    # A submit decodes its own request, so that its hooks and metrics see every refusal.
    if operation is operations.SUBMIT:
        return _submit
    if operation in (operations.SUBMIT_MANY, operations.SUBMIT_ALL):
        return partial(_submit_many, is_backfill=operation is operations.SUBMIT_ALL)
    route = partial(_call_node, operation.call) if operation.call else _ROUTES[operation]
    status = next(iter(operation.statuses))

    async def endpoint(api: Api, request: Request) -> Response:
        given = await requests.read_arguments(operation, request)
        if scope := access.scope_of(request):
            answer = await route(api, request, await scoping.confined(scope, operation, given))
            answer = await scoping.shown(scope, answer)
        else:
            answer = await route(api, request, given)
        if isinstance(answer, Response):
            return answer
        if isinstance(answer, Submission):
            return _submission_response(request, answer.task, answer.accepted)
        if isinstance(answer, Task):
            location = _location(request, answer) if operation.sets_location else None
            return JsonResponse(_encode(access.visible(request, answer)), status, location)
        return JsonResponse(_encode(answer), status)

    return endpoint


def _call_node(
    call: Callable[[Operations, Arguments], Awaitable[object]],
    api: Api,
    _: Request,
    given: Arguments,
) -> Awaitable[object]:
    return call(api.node().operations, given)


def _serves(operation: Operation[Any]) -> Callable[[_R], _R]:
    def register(route: _R) -> _R:
        _ROUTES[operation] = route
        return route

    return register


# Tasks.


async def _submit(api: Api, request: Request) -> Response:
    try:
        node, scope = api.node(), access.scope_of(request)
        if (wait := requests.read_wait(request)) and not access.can(request, "read"):
            return access.lacking("read", "waiting for a task")
        body = await requests.read_body(request)
        with api.catalog.hooks.submits() as submits:
            if scope:
                batch = await requests.read_in_scope([body], api.catalog, request, submits, scope)
                submission = unless_refused((await scoping.submit(scope, node, batch))[0])
            else:
                new = requests.read_submission(body, api.catalog, request, submits)
                submission = await node.operations.submit(new)
    except SluicegateError as error:
        metrics.count_refusal(api.node, error)
        raise
    task = submission.task
    if wait and not task.done:
        with suppress(SluicegateError):  # The task is stored, and the answer must say so.
            seconds = min(wait, grants.seconds_left(request.scope))
            if latest := await _wait(api, request, task.id, seconds):
                task = await scoping.shown(scope, latest)
    return _submission_response(request, task, submission.accepted)


async def _submit_many(api: Api, request: Request, *, is_backfill: bool) -> Response:
    try:
        node = api.node()
        body = await requests.read_body(request)
        with api.catalog.hooks.submits() as submits:
            if scope := access.scope_of(request):
                items = requests.split_batch(body)
                batch = await requests.read_in_scope(items, api.catalog, request, submits, scope)
                answers = await scoping.submit(scope, node, batch, is_backfill=is_backfill)
            else:
                batch = requests.read_batch(body, api.catalog, request, submits)
                answers = await node.operations.submit_many(batch, is_backfill=is_backfill)
            submits.end(batch, answers)
    except SluicegateError as error:
        metrics.count_refusal(api.node, error)
        raise
    for answer in answers:
        is_a_wait = is_backfill and isinstance(answer, QueueFull)
        if isinstance(answer, SluicegateError) and not is_a_wait:
            metrics.count_refusal(api.node, answer)
    outcomes = [_batch_outcome(request, each) for each in answers]
    return JsonResponse(_encode(protocol.BatchOutcomes(outcomes)))


def _batch_outcome(request: Request, answer: Submission | SluicegateError) -> protocol.BatchOutcome:
    if isinstance(answer, Submission):
        task = access.visible(request, answer.task)
        return protocol.BatchOutcome(202 if answer.accepted else 200, answer.accepted, task=task)
    problem = problems.describe(answer)
    return protocol.BatchOutcome(problem.status, False, problem=problem)


def _submission_response(request: Request, task: Task, accepted: bool) -> Response:
    task = access.visible(request, task)
    body = _encode(task)[:-1] + (b',"accepted":true}' if accepted else b',"accepted":false}')
    return JsonResponse(body, 202 if accepted else 200, _location(request, task))


def _location(request: Request, task: Task) -> str:
    path = f"{request.scope.get('root_path', '')}/tasks/{task.id}"
    return path if _NEEDS_NO_QUOTING(path) else quote(path)


async def _wait(api: Api, request: Request, task_id: TaskId, seconds: float) -> Task | None:
    """The task once it is done or the time is up, or None if the client has hung up."""
    api.open_requests.check_room()
    wait = partial(api.node().operations.wait, task_id, seconds)
    return await api.open_requests.unless_client_leaves(request.receive, wait)


@_serves(operations.GET)
async def _get(api: Api, request: Request, given: Arguments) -> object:
    if given.wait:
        return await _wait(api, request, given.id, given.wait)
    return await api.node().operations.get(given.id)


@_serves(operations.CANCEL)
async def _cancel(api: Api, request: Request, given: Arguments) -> object:
    wait = 0 if api.open_requests.is_full() else given.wait  # The cancel itself is never refused.
    with api.open_requests.counted():
        task = await api.node().operations.cancel(given.id, wait)
    task = await scoping.shown(access.scope_of(request), task)
    return JsonResponse(_encode(access.visible(request, task)), 200 if task.done else 202)


@_serves(operations.ATTEMPTS)
async def _attempts(api: Api, request: Request, given: Arguments) -> object:
    attempts = await api.node().operations.attempts(given.id)
    if not access.can(request, "steer"):
        attempts = [replace(each, traceback=None, logs=[], node=None) for each in attempts]
    return protocol.Attempts(attempts)


@_serves(operations.WATCH)
async def _watch(api: Api, request: Request, given: Arguments) -> object:
    tasks, scope = api.node().operations, access.scope_of(request)
    task = await scoping.shown(scope, await tasks.get(given.id))
    if not task.done:
        api.open_requests.check_room()
    elif request.headers.get("last-event-id") == event_id(task):
        return Response(status_code=204)
    return EventStream(snapshot_events(tasks, task, scope), api.open_requests)


@_serves(operations.SIGNAL)
async def _signal(api: Api, request: Request, given: Arguments) -> object:
    value = await requests.read_signal(request)
    accepted = await api.node().operations.signal(given.id, given.name, value, given.signal_id)
    return JsonResponse(_encode(protocol.SignalOutcome(accepted)), 202 if accepted else 200)


@_serves(operations.ASK)
async def _ask(api: Api, request: Request, given: Arguments) -> object:
    value = await requests.read_signal(request)
    api.open_requests.check_room()
    ask = partial(
        api.node().operations.ask, given.id, given.name, value, given.signal_id, given.wait
    )
    if not (answer := await api.open_requests.unless_client_leaves(request.receive, ask)):
        return None
    signal_id, reply = answer
    outcome = protocol.AskOutcome(signal_id, reply is not None, reply and msgspec.Raw(shown(reply)))
    return JsonResponse(_encode(outcome), 200 if outcome.answered else 202)


@_serves(operations.OUTPUT)
async def _output(api: Api, request: Request, given: Arguments) -> object:
    tasks = api.node().operations
    after, has_seen_the_end = requests.read_position(request, given.after)
    task = await tasks.get(given.id)
    if not task.done:
        api.open_requests.check_room()
    elif has_seen_the_end:
        async with aclosing(tasks.output(task.id, after)) as parts:
            if await anext(parts, None) is None:
                return Response(status_code=204)
    return EventStream(output_events(tasks, task.id, after), api.open_requests)


@_serves(operations.STEPS)
async def _steps(api: Api, request: Request, given: Arguments) -> object:
    return protocol.Steps(await api.node().operations.steps(given.id))


# Many tasks at once.


@_serves(operations.LIST)
async def _list(api: Api, request: Request, given: Arguments) -> object:
    filter = await _in_scope(request, check_filters(given.among(FILTERS), roots=given.roots))
    page = await api.node().operations.list(
        filter, given.cursor, given.limit, payloads=given.payloads, seconds=SECONDS_PER_PART
    )
    if given.payloads:
        return page
    page = await scoping.shown(access.scope_of(request), page)
    # The payloads are left out, because null is a possible input and a possible result.
    tasks = [{name: getattr(task, name) for name in _STATUS_FIELDS} for task in page.tasks]
    return {"tasks": tasks, "next_cursor": page.next_cursor}


@_serves(operations.COUNT)
async def _count(api: Api, request: Request, given: Arguments) -> object:
    filter = await _in_scope(request, check_filters(given.among(FILTERS), roots=given.roots))
    return await api.node().operations.count(filter, given.cursor, SECONDS_PER_PART)


async def _bulk(action: BulkAction, api: Api, request: Request, given: Arguments) -> object:
    check_bulk_filter(action, filter := check_filters(given.among(FILTERS), ids=given.ids))
    filter = await _in_scope(request, filter)
    return await api.node().operations.bulk(action, filter, given.dry_run, given.cursor)


async def _in_scope(request: Request, filter: Filter) -> Filter:
    return await scope.filter(filter) if (scope := access.scope_of(request)) else filter


_serves(operations.RETRY_MANY)(partial(_bulk, "retry"))
_serves(operations.CANCEL_MANY)(partial(_bulk, "cancel"))
_serves(operations.DELETE_MANY)(partial(_bulk, "delete"))


# Access.


@_serves(operations.GRANT)
async def _grant(api: Api, request: Request, given: Arguments) -> object:
    return await scoping.grant(api.node(), request, given)


# Schedules.


@_serves(operations.SET_SCHEDULE)
async def _set_schedule(api: Api, request: Request, given: Arguments) -> object:
    try:
        draft, priority = api.catalog.for_schedule(given.kind, given.input)
    except UnicodeDecodeError:
        raise invalid("body", "is not valid UTF-8") from None
    schedule = Schedule.checked(given.name, draft, priority, **given.among(SCHEDULE_OPTIONS))
    return await api.node().operations.set_schedule(schedule)


@_serves(operations.REMOVE_SCHEDULE)
async def _remove_schedule(api: Api, request: Request, given: Arguments) -> object:
    return protocol.ScheduleRemoval(await api.node().operations.remove_schedule(given.name))


# The service as a whole.


@_serves(operations.STATUS)
async def _status(api: Api, request: Request, given: Arguments) -> object:
    return await _shared_status(api, given.fresh)


async def _shared_status(api: Api, fresh: bool) -> Status:
    return await api.shared_reads.get("status", api.node().operations.status, fresh=fresh)


@_serves(operations.OVERVIEW)
async def _overview(api: Api, request: Request, given: Arguments) -> object:
    return await overview.read_overview(api.node(), api.catalog)


@_serves(operations.OVERVIEW_VIEWER)
async def _viewer(api: Api, request: Request, given: Arguments) -> object:
    own = access.access_of(request)
    return await overview.read_viewer(api.node().store, _catalog(api, request), own)


@_serves(operations.OVERVIEW_HISTORY)
async def _history(api: Api, request: Request, given: Arguments) -> object:
    return await overview.read_history(api.node().store, given.span, given.kind)


@_serves(operations.OVERVIEW_FAILURES)
async def _failures(api: Api, request: Request, given: Arguments) -> object:
    since = to_timestamp(given.since) if given.since else 0
    read = partial(overview.read_failures, api.node().store, given.kind, since)
    return await _shared(api, ("failures", given.kind, since), read, given.fresh)


@_serves(operations.OVERVIEW_HOLDUPS)
async def _holdups(api: Api, request: Request, given: Arguments) -> object:
    return await overview.read_holdups(api.node(), await _shared_status(api, given.fresh))


@_serves(operations.OVERVIEW_GROUPS)
async def _find_groups(api: Api, request: Request, given: Arguments) -> object:
    read = partial(overview.find_groups, api.node().store, given.search or "")
    return await _shared(api, ("groups", given.search), read, given.fresh)


@_serves(operations.OVERVIEW_SIGNALS)
async def _signal_forms(api: Api, request: Request, given: Arguments) -> object:
    task = await api.node().operations.get(given.id)
    return make_signal_forms(api.catalog.handlers.get(task.kind))


@_serves(operations.OVERVIEW_STEPS)
async def _shared_steps(api: Api, request: Request, given: Arguments) -> object:
    tasks = api.node().operations

    async def read() -> protocol.Steps:
        return protocol.Steps(await tasks.steps(given.id))

    if access.scope_of(request):  # A shared answer may be of a deleted task that had this id.
        return await read()
    return await _shared(api, ("steps", given.id), read, given.fresh)


async def _shared(
    api: Api, key: Hashable, read: Callable[[], Awaitable[object]], fresh: bool
) -> Response:
    async def encoded() -> bytes:
        return _encode(await read())

    return JsonResponse(await api.shared_reads.get(key, encoded, fresh=fresh))


@_serves(operations.OVERVIEW_FORM)
async def _form(api: Api, request: Request, given: Arguments) -> object:
    if scope := access.scope_of(request):
        scope.check_kind(given.kind)
    return make_form(api.catalog.find(given.kind))


def _catalog(api: Api, request: Request) -> Catalog:
    """The handlers that the caller may know of."""
    if (scope := access.scope_of(request)) is None or scope.kinds is None:
        return api.catalog
    catalog = Catalog()
    for kind, handler in api.catalog.handlers.items():
        if kind in scope.kinds:
            catalog.add(handler)
    return catalog


@_serves(operations.METRICS)
async def _metrics(api: Api, request: Request, given: Arguments) -> object:
    status = await _shared_status(api, fresh=False)
    body = await metrics.render(api.node(), api.catalog.handlers, status)
    return Response(body, media_type=metrics.MEDIA_TYPE)


@_serves(operations.OPENAPI)
async def _openapi(api: Api, request: Request, given: Arguments) -> object:
    settings, catalog = api.settings(), _catalog(api, request)
    sign_in = settings.token is not None, settings.authorize is not None
    key = (*catalog.handlers, sign_in)  # Both may change after the app is made.
    if key not in api.documents:
        api.documents = {key: openapi.make_document(catalog, *sign_in)}
    return api.documents[key] | {"servers": [{"url": quote(request.scope.get("root_path") or "/")}]}


@_serves(operations.ALIVE)
async def _alive(api: Api, request: Request, given: Arguments) -> object:
    return protocol.Probe("alive")


@_serves(operations.READY)
async def _ready(api: Api, request: Request, given: Arguments) -> object:
    node = api.node()
    if not (cause := node.not_ready_because):
        return protocol.Probe("ready")
    if access.can(request, "steer"):
        raise Unavailable(cause)
    # Anyone may probe, and the cause can name the store's path, host and user.
    state = "needs a restart" if node.has_failed else "cannot accept tasks now"
    raise Unavailable(f"the service {state}; see its log")
