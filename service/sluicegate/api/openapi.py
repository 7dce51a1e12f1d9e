"""The OpenAPI document: what each route takes and answers. `schemas` describes the bodies."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import problems
from sluicegate.api.access import Need
from sluicegate.api.history import SPANS
from sluicegate.api.requests import MAX_WAIT, OUTPUT_EVENT_ID
from sluicegate.api.schemas import (
    ID,
    NAME,
    Json,
    describe_bodies,
    describe_filters,
    escaped,
    ref,
    signal_schema,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.filters import FILTERS
from sluicegate.models.protocol import CANCEL_WAIT, MAX_CHUNK, MAX_PAGE_SIZE, PAGE_SIZE
from sluicegate.models.settings import Settings
from sluicegate.ownership.bulk import PAGE_CURSOR
from sluicegate.schedules.schedule import MAX_SCHEDULE_NAME

_REFUSALS = {
    400: "The request is not valid. `field` says where.",
    401: "The token is missing or wrong, or the caller has not signed in.",
    403: "The caller lacks the permission in `x-permission`, or is another site's page, or is not"
    " on the machine of a service that has no token and no `authorize`.",
    404: "No task has this id.",
    413: "The request is over 1 MiB.",
    429: "The queue is full, or the group that `group` names is, and nothing was stored.",
    503: "The service is stopping, or cannot use its store. With the type `outcome-unknown`, a"
    " write may have happened.",
}
_SIGNAL = "/tasks/{id}/signals/{name}"
_LOCATION = {"Location": {"required": True, "schema": {"type": "string"}}}
_RETRY_AFTER = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}


def openapi_endpoint(
    catalog: Catalog, settings: Callable[[], Settings], need_of: Callable[[str, str], Need]
) -> Callable[[Request], Awaitable[Response]]:
    @functools.lru_cache(maxsize=1)  # Kinds and settings may change after the app is made.
    def document(kinds: tuple[str, ...], has_token: bool, has_authorize: bool) -> Json:
        described = _with_access(_document(catalog), need_of, has_token, has_authorize)
        described["paths"] |= _signal_paths(catalog, described["paths"][_SIGNAL]["post"])
        return described

    async def openapi(request: Request) -> Response:
        now = settings()
        described = document((*catalog.handlers,), now.token is not None, now.authorize is not None)
        servers = [{"url": quote(request.scope.get("root_path") or "/")}]
        body = msgspec.json.encode(described | {"servers": servers})
        return Response(body, media_type="application/json")

    return openapi


def _document(catalog: Catalog) -> Json:
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sluicegate", "version": version("sluicegate")},
        "paths": _paths() | _overview_paths([*catalog.handlers]),
        "components": {"schemas": describe_bodies(catalog)},
    }


def _with_access(
    document: Json, need_of: Callable[[str, str], Need], has_token: bool, has_authorize: bool
) -> Json:
    statuses = [403] if has_authorize or not has_token else []
    if has_token or has_authorize:
        statuses.append(401)
        # The empty requirement stands for whatever else `authorize` takes, such as a cookie.
        document["security"] = [{"token": []}, {}] if has_authorize else [{"token": []}]
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if (need := need_of(path, method)) == "nothing":
                operation["security"] = []
                continue
            operation["responses"] |= {str(status): _refusal(status) for status in statuses}
            if need != "any":
                operation["x-permission"] = need
    return document


def _paths() -> Json:
    task, submission = ref("TaskWithResult"), ref("Submission")
    task_id = _parameter("id", "path", ID, "The task's id.") | {"required": True}
    probe = {"type": "object", "properties": {"status": {"type": "string"}}}
    return {
        "/tasks": {
            "post": _operation(
                "submit",
                "Submit a task. The same id, kind and input again is harmless.",
                {
                    202: _answer("The task is stored.", submission, _LOCATION),
                    200: _answer(
                        "It was there, or `unique` found this task.", submission, _LOCATION
                    ),
                    409: _refusal(409, "The id belongs to a task with another kind or input."),
                },
                (400, 413, 429, 503),
                parameters=_wait(0),
                requestBody=_body(ref("TaskRequest")),
            ),
            "get": _operation(
                "list",
                "List tasks, newest first.",
                {200: _answer("A page of tasks.", ref("TaskPage"))},
                (400, 503),
                parameters=[*_filters(), *_paging()],
            ),
        },
        "/batches": {
            "post": _operation(
                "submitMany",
                "Submit tasks in one commit.",
                {200: _answer("An outcome for each, in order.", ref("BatchOutcomes"))},
                (400, 413, 503),
                requestBody=_body(ref("BatchRequest")),
            )
        },
        "/tasks/{id}": {
            "get": _operation(
                "get",
                "Read a task.",
                {200: _answer("The task, in whatever state.", task)},
                (400, 404, 503),
                parameters=[task_id, *_wait(0)],
            )
        },
        "/tasks/{id}/cancel": {
            "post": _operation(
                "cancel",
                "Cancel a task and its tree, and wait for their cleanup. An undo gets 400.",
                {
                    200: _answer("It has ended and its cleanup has run. Read its state.", task),
                    202: _answer("The cancel is stored, and the task is still Cancelling.", task),
                },
                (400, 404, 503),
                parameters=[task_id, *_wait(CANCEL_WAIT)],
            )
        },
        "/tasks/{id}/retry": {
            "post": _operation(
                "retry",
                "Run a failed or cancelled task again. This is not safe to repeat.",
                {
                    202: _answer("The task was queued again.", task, _LOCATION),
                    409: _refusal(
                        409, "The task is not Failed or Cancelled, or its tree forbids it."
                    ),
                },
                (404, 503),
                parameters=[task_id],
            )
        },
        "/tasks/{id}/attempts": {
            "get": _operation(
                "attempts",
                "Read a task's latest attempts.",
                {200: _answer("The attempts, oldest first.", ref("Attempts"))},
                (404, 503),
                parameters=[task_id],
            )
        },
        "/tasks/{id}/events": {
            "get": _operation(
                "watch",
                "Follow a task as Server-Sent Events.",
                {
                    200: _text(
                        "Each `data` is a task: as it is now first, and as it ended last.",
                        "text/event-stream",
                    ),
                    204: {"description": "`Last-Event-ID` names the final event."},
                },
                (404, 503),
                parameters=[
                    task_id,
                    _parameter("Last-Event-ID", "header", {"type": "string"}, "On a reconnect."),
                ],
            )
        },
        **_tree_paths(task_id),
        **_schedule_paths(),
        **_steering_paths(),
        **_bulk_paths(),
        "/overview": {
            "get": _operation(
                "overview",
                "Read the counts, kinds, nodes and schedules.",
                {200: _answer("The whole service.", ref("Overview"))},
                (503,),
            )
        },
        "/metrics": {
            "get": _operation(
                "metrics",
                "Read the metrics.",
                {200: _text("Prometheus's text format.", "text/plain")},
                (503,),
            )
        },
        "/openapi.json": {
            "get": _operation(
                "openapi", "Read this document.", {200: _answer("OpenAPI 3.1.", {"type": "object"})}
            )
        },
        "/healthz": {
            "get": _operation("alive", "Probe the process.", {200: _answer("It is alive.", probe)})
        },
        "/readyz": {
            "get": _operation(
                "ready",
                "Probe the service.",
                {200: _answer("It can accept tasks.", probe)},
                (503,),
            )
        },
    }


def _overview_paths(kinds: list[str]) -> Json:
    kind = _parameter("kind", "query", NAME, "Only this kind.")
    declared = _parameter("kind", "query", NAME | {"enum": kinds}, "A kind that this node has.")
    span = {"type": "string", "enum": [*SPANS], "default": "hour"}
    since = {"type": "string", "format": "date-time"}
    fresh = _parameter(
        "fresh",
        "query",
        {"type": "boolean", "default": False},
        "Without it, an answer that was slow to read may be up to 30 seconds old.",
    )
    task_id = _parameter("id", "query", ID, "The task's id.") | {"required": True}
    return {
        "/overview/history": {
            "get": _operation(
                "overviewHistory",
                "Read the counts and times of the last hour or day.",
                {200: _answer("Points for a chart.", ref("History"))},
                (400, 503),
                parameters=[_parameter("span", "query", span, "How far back it goes."), kind],
            )
        },
        "/overview/failures": {
            "get": _operation(
                "overviewFailures",
                "Read the Failed tasks, grouped by kind and error type.",
                {200: _answer("The groups.", ref("Failures"))},
                (400, 503),
                parameters=[kind, _parameter("since", "query", since, "None earlier."), fresh],
            )
        },
        "/overview/holdups": {
            "get": _operation(
                "overviewHoldups",
                "Read the schedules that are not on time, and the paused groups.",
                {200: _answer("Those that need attention.", ref("Holdups"))},
                (400, 503),
                parameters=[fresh],
            )
        },
        "/overview/steps": {
            "get": _operation(
                "overviewSteps",
                "Read a task's durable calls, sharing the read with other viewers.",
                {200: _answer("The calls, oldest first.", ref("Steps"))},
                (400, 404, 503),
                parameters=[task_id, fresh],
            )
        },
        "/overview/form": {
            "get": _operation(
                "overviewForm",
                "Read an example of a kind's input, with its limits and defaults.",
                {200: _answer("What a form starts from.", ref("Form"))},
                (400,),
                parameters=[declared | {"required": True}],
            )
        },
    }


def _schedule_paths() -> Json:
    name = _parameter("name", "path", ID | {"maxLength": MAX_SCHEDULE_NAME}, "The schedule's name.")
    name["required"] = True
    schedule = {200: _answer("The schedule as it now is.", ref("ScheduleStatus"))}
    unknown = {404: _refusal(404, "No schedule has this name.")}
    return {
        "/schedules": {
            "get": _operation(
                "schedules",
                "List schedules by name.",
                {200: _answer("A page of schedules.", ref("SchedulePage"))},
                (400, 503),
                parameters=[
                    _parameter("group", "query", NAME, "Only this group's schedules."),
                    _parameter("cursor", "query", NAME, "The `next_cursor` of the page before."),
                    _page_size(PAGE_SIZE),
                ],
            )
        },
        "/schedules/{name}": {
            "put": _operation(
                "setSchedule",
                "Store a schedule, in place of any with this name. The same again is harmless.",
                schedule | {409: _refusal(409, "A live node declares it, or there are too many.")},
                (400, 413, 503),
                parameters=[name],
                requestBody=_body(ref("ScheduleBody")),
            ),
            "delete": _operation(
                "removeSchedule",
                "Delete a schedule, but not its tasks.",
                {
                    200: _answer("There is no such schedule now.", ref("ScheduleRemoval")),
                    409: _refusal(409, "A live node declares it."),
                },
                (400, 503),
                parameters=[name],
            ),
        },
        **{
            f"/schedules/{{name}}/{action}": {
                "post": _operation(
                    f"{action}Schedule", summary, schedule | unknown, (400, 503), parameters=[name]
                )
            }
            for action, summary in (
                ("pause", "Stop a schedule's ticks on every node."),
                ("resume", "Let a paused schedule tick again, from now on."),
            )
        },
        "/schedules/{name}/run": {
            "post": _operation(
                "runSchedule",
                "Submit a schedule's task now, unless its last run is unfinished.",
                {
                    202: _answer("The task is stored.", ref("Submission"), _LOCATION),
                    200: _answer("The unfinished run, or this id's.", ref("Submission"), _LOCATION),
                    409: _refusal(409, "The id belongs to a task that is no run of this schedule."),
                    **unknown,
                },
                (400, 413, 429, 503),
                parameters=[name],
                requestBody=_body(ref("RunBody")) | {"required": False},
            )
        },
    }


def _steering_paths() -> Json:
    changed = {200: _answer("What is now stored for it.", ref("Limits"))}

    def change(name: str, summary: str, body: str) -> Json:
        return _operation(name, summary, changed, (400, 413, 503), requestBody=_body(ref(body)))

    def listing(name: str, summary: str, page: str, cursor: Json) -> Json:
        parameters = [
            _parameter("cursor", "query", cursor, "The `next_cursor` of the page before."),
            _page_size(MAX_PAGE_SIZE),
        ]
        answers = {200: _answer("One page.", ref(page))}
        return _operation(name, summary, answers, (400, 503), parameters=parameters)

    return {
        "/pause": {
            "post": change("pause", "Let no task of a kind or group start, anywhere.", "PauseBody")
        },
        "/resume": {"post": change("resume", "End the pause of a kind or group.", "PauseBody")},
        "/limits": {
            "get": listing(
                "limits",
                "List the stored pauses and limits: those of kinds, then of groups.",
                "LimitsPage",
                {"type": "string", "pattern": "^(kind|group):"},
            ),
            "patch": change("setLimits", "Store limits for a kind or group.", "LimitsBody"),
        },
        "/groups": {
            "get": listing("groups", "List groups that have unfinished tasks.", "GroupPage", NAME)
        },
    }


def _tree_paths(task_id: Json) -> Json:
    name = _parameter("name", "path", NAME, "The name that the handler receives it by.")
    after = {"type": "integer", "minimum": 0, "maximum": MAX_CHUNK, "default": 0}
    last = {"type": "string", "pattern": OUTPUT_EVENT_ID}
    return {
        _SIGNAL: {
            "post": _operation(
                "signal",
                "Send a task a value. An empty body is null.",
                {
                    202: _answer("The signal is stored.", ref("SignalOutcome")),
                    200: _answer("One with this `signal_id` was there.", ref("SignalOutcome")),
                    409: _refusal(409, "The task has ended, and nothing was stored."),
                    429: _refusal(429, "The task's mailbox is full, and nothing was stored."),
                },
                (400, 404, 413, 503),
                parameters=[
                    task_id,
                    name | {"required": True},
                    _parameter("signal_id", "query", NAME, "With it, a resend is harmless."),
                ],
                requestBody=_body({}) | {"required": False},
            )
        },
        "/tasks/{id}/output": {
            "get": _operation(
                "output",
                "Follow a task's output as Server-Sent Events.",
                {
                    200: _text(
                        "Each `data` is a `Chunk`, and its `id` is the chunk's number. Once the"
                        " task is done, a last event is named `end`.",
                        "text/event-stream",
                    ),
                    204: {"description": "`Last-Event-ID` names the `end` event."},
                },
                (400, 404, 503),
                parameters=[
                    task_id,
                    _parameter("after", "query", after, "Only chunks with higher numbers."),
                    _parameter("Last-Event-ID", "header", last, "It overrules `after`."),
                ],
            )
        },
        "/tasks/{id}/steps": {
            "get": _operation(
                "steps",
                "Read a task's durable calls.",
                {200: _answer("The calls, oldest first.", ref("Steps"))},
                (404, 503),
                parameters=[task_id],
            )
        },
    }


def _signal_paths(catalog: Catalog, general: Json) -> Json:
    """The general operation again for each declared signal, with the type of its value."""
    kinds_by_name: dict[str, list[str]] = {}
    for handler in catalog.handlers.values():
        for name in handler.signals or ():
            kinds_by_name.setdefault(name, []).append(handler.kind)
    paths = {}
    for name, kinds in kinds_by_name.items():
        values = [ref(signal_schema(kind, name)) for kind in kinds]
        operation = general | {
            "operationId": f"signal_{escaped(name)}",
            "summary": f"Send the signal `{name}` to a task of: {', '.join(kinds)}.",
            "parameters": [each for each in general["parameters"] if each["name"] != "name"],
            "requestBody": _body({"anyOf": values} if values[1:] else values[0]),
        }
        paths[_SIGNAL.replace("{name}", quote(name, safe=""))] = {"post": operation}
    return paths


def _bulk_paths() -> Json:
    summaries = {
        "retry": "Queue the Failed and Cancelled roots that match again, but for superseded ones.",
        "cancel": "Store a cancel for the Queued and Running roots that match. It does not wait.",
        "delete": "Delete the ended roots that match, each with its tree.",
    }
    outcome = _answer("About a second's work is done.", ref("BulkOutcome"))
    count = _answer("The count, or about a second's worth of it.", ref("Count"))
    return {
        "/count": {
            "get": _operation(
                "count", "Count tasks.", {200: count}, (400, 503), parameters=_filters()
            )
        }
    } | {
        f"/bulk/{action}": {
            "post": _operation(
                f"{action}Many",
                summary,
                {200: outcome},
                (400, 413, 503),
                requestBody=_body(ref("BulkRequest")),
            )
        }
        for action, summary in summaries.items()
    }


def _filters() -> list[Json]:
    cursor = {"type": "string", "pattern": PAGE_CURSOR}
    filters = describe_filters().items()
    return [
        *(_parameter(name, "query", schema, FILTERS[name].help) for name, schema in filters),
        _parameter("roots", "query", {"type": "boolean"}, "True leaves out children and undos."),
        _parameter("cursor", "query", cursor, "The `next_cursor` of the answer before."),
    ]


def _paging() -> list[Json]:
    payloads = {"type": "boolean", "default": True}
    return [
        _page_size(PAGE_SIZE),
        _parameter("payloads", "query", payloads, "False leaves out `input`, `note` and `result`."),
    ]


def _page_size(default: int) -> Json:
    size = {"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE, "default": default}
    return _parameter("limit", "query", size, "The size of a page.")


def _wait(default: float) -> list[Json]:
    seconds = {"type": "number", "minimum": 0, "default": default}
    meaning = f"Seconds to hold the answer until the task is done; {MAX_WAIT:g} at most are used."
    return [
        _parameter("wait", "query", seconds, meaning),
        _parameter("Prefer", "header", {"type": "string"}, "`wait=SECONDS`, in place of `wait`."),
    ]


def _operation(
    name: str,
    summary: str,
    answers: dict[int, Json],
    refusals: tuple[int, ...] = (),
    **rest: object,
) -> Json:
    answers = answers | {status: _refusal(status) for status in refusals}
    responses = {str(status): answers[status] for status in sorted(answers)}
    return {"operationId": name, "summary": summary, **rest, "responses": responses}


def _parameter(name: str, place: str, schema: Json, description: str) -> Json:
    return {"name": name, "in": place, "description": description, "schema": schema}


def _body(schema: Json) -> Json:
    return {"required": True, "content": {"application/json": {"schema": schema}}}


def _answer(description: str, schema: Json, headers: Json | None = None) -> Json:
    answer = {"description": description, "content": {"application/json": {"schema": schema}}}
    return answer | ({"headers": headers} if headers else {})


def _text(description: str, media_type: str) -> Json:
    return {"description": description, "content": {media_type: {}}}


def _refusal(status: int, description: str | None = None) -> Json:
    return {
        "description": description or _REFUSALS[status],
        "content": {problems.MEDIA_TYPE: {"schema": ref("Problem")}},
    } | ({"headers": _RETRY_AFTER} if status in (429, 503) else {})
