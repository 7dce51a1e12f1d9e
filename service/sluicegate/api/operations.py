"""The table of the HTTP API: each operation, declared once.

Routing, the reading of requests, the access check, the OpenAPI document and the clients' requests
and retries all come from this table. The clients import it, so it loads no server code.

A plain operation calls the node's method in `call`, and needs nothing else in this package. One
that waits, streams or shapes its answer has a function in `routes.py`.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import NODEFAULT, UNSET, Raw

from sluicegate.errors import (
    InvalidRequest,
    MailboxFull,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    Rejected,
    ScheduleNotFound,
    ScheduleRefused,
    SluicegateError,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    TooLarge,
    Unavailable,
    not_found,
)
from sluicegate.models import protocol
from sluicegate.models.access import ACCESS_OPTIONS, EXPIRES, Permission
from sluicegate.models.filters import FILTERS, MAX_IDS
from sluicegate.models.limits import LIMIT_OPTIONS, GroupPage, Limits, LimitsPage
from sluicegate.models.names import clean_id, clean_name, invalid
from sluicegate.models.options import FLAG, ID, LABEL, NAME, Constraint, Option, one_of
from sluicegate.models.overview import (
    SPANS,
    Failures,
    Form,
    FoundGroups,
    History,
    Holdups,
    Overview,
    SignalForms,
    Viewer,
)
from sluicegate.models.protocol import (
    ASK_WAIT,
    CANCEL_WAIT,
    MAX_CHUNK,
    MAX_PAGE_SIZE,
    MAX_WAIT,
    PAGE_SIZE,
)
from sluicegate.models.quotas import Quotas
from sluicegate.models.schedules import SCHEDULE_OPTIONS, SchedulePage, ScheduleStatus
from sluicegate.models.status import Status
from sluicegate.models.tasks import Chunk, Submission, Task, TaskId, TaskPage
from sluicegate.schedules.schedule import MAX_SCHEDULE_NAME, schedule_name

if TYPE_CHECKING:
    from sluicegate.ownership.operations import Operations

R = TypeVar("R", covariant=True)

Need: TypeAlias = Permission | Literal["any", "nothing"]
"""What an operation asks of its caller: one permission, any `Access` at all, or nothing."""

JSON, EVENTS = "application/json", "text/event-stream"
REQUIRED = NODEFAULT
"""The default of a query parameter that must be given."""


class Effect(Enum):
    """What an operation changes, and so whether a client may repeat it after a lost answer."""

    NONE = auto()
    IDEMPOTENT = auto()
    EACH_TIME = auto()


@dataclass(frozen=True, eq=False)
class Body:
    """A JSON object of options. `name` and `description` are those of its schema."""

    name: str
    description: str
    fields: Mapping[str, Option]


class Arguments:
    """A request's parameters and the fields of its body, as attributes, with their defaults."""

    def __init__(self, given: Mapping[str, Any], options: Mapping[str, Option]) -> None:
        self._given, self._options = given, options

    def __getattr__(self, name: str) -> Any:
        return self._given[name] if name in self._given else self._options[name].default

    def changed(self, **given: Any) -> "Arguments":
        return Arguments({**self._given, **given}, self._options)

    def among(self, names: Iterable[str]) -> Any:
        """A dict of those of the named arguments that the request gave."""
        return {name: self._given[name] for name in names if name in self._given}


@dataclass(frozen=True, eq=False)
class Operation(Generic[R]):
    """One method on one path. Making an operation adds it to `OPERATIONS`."""

    name: str
    """The `operationId`, after which generated clients name their functions."""
    method: str
    path: str
    summary: str
    _: KW_ONLY
    needs: Need
    scoped: bool = False
    """Whether a scoped caller may use it. The route must confine all but `id` and `cursor`."""
    effect: Effect = Effect.NONE
    parameters: Mapping[str, Option] = field(default_factory=dict)
    """A parameter is in the path if `path` names it, and otherwise in the query."""
    strict: bool = False
    """Refuses any other query parameter, so that a misspelt filter cannot pass for no filter."""
    headers: Mapping[str, Option] = field(default_factory=dict)
    body: Body | dict[str, Any] | None = None
    """A dict is the JSON Schema of a body that the route decodes for itself."""
    body_is_optional: bool = False
    response: type[R]
    """The type of the answer, or of each event of a stream."""
    media_type: str = JSON
    statuses: Mapping[int, str]
    """What each status of success means. The first is the usual one."""
    sets_location: bool = False
    raises: tuple[type[SluicegateError], ...] = ()
    """The operation's own errors. `errors` adds those that follow from the other fields."""
    call: "Callable[[Operations, Arguments], Awaitable[R]] | None" = None
    """Asks the node for the answer."""

    def __post_init__(self) -> None:
        if (self.method == "GET") != (self.effect is Effect.NONE):
            raise TypeError(f"{self.name} must have an effect, unless its method is GET")
        OPERATIONS.append(self)

    @cached_property
    def template(self) -> str:
        """The path without Starlette's converters, as OpenAPI and `str.format` take it."""
        return self.path.replace(":path}", "}")

    @cached_property
    def query(self) -> dict[str, Option]:
        parameters = self.parameters.items()
        return {name: each for name, each in parameters if f"{{{name}}}" not in self.template}

    @property
    def errors(self) -> list[type[SluicegateError]]:
        has_body = self.body is not None
        implied = {
            InvalidRequest: has_body or self.strict or bool(self.parameters.keys() - {"id"}),
            TaskNotFound: "id" in self.parameters,
            TooLarge: has_body,
            Unavailable: self.needs not in ("any", "nothing"),
            OutcomeUnknown: self.effect is not Effect.NONE,
        }
        return [*self.raises, *(error for error, applies in implied.items() if applies)]


OPERATIONS: list[Operation[Any]] = []


def ref(name: str) -> dict[str, Any]:
    """A reference to a schema of the OpenAPI document."""
    return {"$ref": f"#/components/schemas/{name}"}


# Parameters that several operations share.


def _unchecked(schema: dict[str, Any], json_type: Any = str) -> Constraint:
    """The constraint of a value that the node or the route checks."""
    return Constraint(lambda _, value: value, schema, json_type)


def _check_task_id(name: str, task_id: TaskId) -> TaskId:
    try:
        return clean_id(task_id)
    except InvalidRequest:  # In a path, "a/attempts" or ".." would reach another route.
        raise not_found(task_id) from None


def _check_chunk_number(name: str, number: object) -> object:
    if type(number) is not int or not 0 <= number <= MAX_CHUNK:
        raise invalid(name, "must be the number of a chunk, or 0")
    return number


def _wait(default: float, until: str = "the task is done") -> dict[str, Option]:
    help = f"Seconds to hold the answer until {until}; {MAX_WAIT:g} at most are used."
    return {"wait": Option(_unchecked({"type": "number", "minimum": 0}), help, default)}


def _cursor(constraint: Constraint) -> dict[str, Option]:
    return {"cursor": Option(constraint, "The `next_cursor` of the answer before.")}


def _page_size(default: int) -> dict[str, Option]:
    size = _unchecked({"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE}, int)
    return {"limit": Option(size, "The size of a page.", default)}


_TEXT = {"type": "string"}
_SEALED = protocol.SEALED_CURSOR
_TASK = {"id": Option(Constraint(_check_task_id, ID.schema), "The task's id.", REQUIRED)}
_PREFER = {"Prefer": Option(_unchecked(_TEXT), "`wait=SECONDS`, in place of `wait`.")}
_SEARCH = {
    **FILTERS,
    "roots": Option(FLAG, "True leaves out children and undos.", False),
    **_cursor(Constraint(clean_name, _TEXT | {"pattern": f"{protocol.PAGE_CURSOR}|{_SEALED}"})),
}

# Tasks.

SUBMIT = Operation(
    "submit",
    "POST",
    "/tasks",
    "Submit a task. The same id, kind and input again is harmless.",
    needs="submit",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    parameters=_wait(0),
    headers=_PREFER,
    body=ref("TaskRequest"),
    response=Submission,
    statuses={202: "The task is stored.", 200: "It was there, or `unique` found this task."},
    sets_location=True,
    raises=(TaskConflict, QueueFull),
)
SUBMIT_MANY = Operation(
    "submitMany",
    "POST",
    "/batches",
    "Submit tasks in one commit.",
    needs="submit",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    body=ref("BatchRequest"),
    response=protocol.BatchOutcomes,
    statuses={200: "An outcome for each, in order."},
)
SUBMIT_ALL = Operation(
    "submitAll",
    "POST",
    "/backfills",
    "Submit the next part of many tasks, leaving half of the capacity to others.",
    needs="submit",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    body=ref("BatchRequest"),
    response=protocol.BatchOutcomes,
    statuses={200: "An outcome for each, in order. Send those that found no room again."},
)
GET = Operation(
    "get",
    "GET",
    "/tasks/{id}",
    "Read a task.",
    needs="read",
    scoped=True,
    parameters=_TASK | _wait(0),
    headers=_PREFER,
    response=Task,
    statuses={200: "The task, in whatever state."},
)
CANCEL = Operation(
    "cancel",
    "POST",
    "/tasks/{id}/cancel",
    "Cancel a task and its tree, and wait for their cleanup. An undo gets 400.",
    needs="cancel",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    parameters=_TASK | _wait(CANCEL_WAIT),
    headers=_PREFER,
    response=Task,
    statuses={
        200: "It has ended and its cleanup has run. Read its state.",
        202: "The cancel is stored, and the task is still Cancelling.",
    },
)
RETRY = Operation(
    "retry",
    "POST",
    "/tasks/{id}/retry",
    "Run a failed, cancelled or held task again. This is not safe to repeat.",
    needs="steer",
    scoped=True,
    effect=Effect.EACH_TIME,
    parameters=_TASK,
    strict=True,
    body=Body(
        "RetryBody",
        "With neither field, the task goes on from its records.",
        {
            "from_step": Option(NAME, "Forget the record of this name, and all later ones."),
            "input": Option(_unchecked({}, Raw), "Replaces the task's input.", UNSET),
        },
    ),
    body_is_optional=True,
    response=Task,
    statuses={202: "The task was queued again."},
    sets_location=True,
    raises=(NotRetryable,),
    call=lambda node, given: node.retry(given.id, given.from_step, given.input),
)
ATTEMPTS = Operation(
    "attempts",
    "GET",
    "/tasks/{id}/attempts",
    "Read a task's latest attempts.",
    needs="read",
    scoped=True,
    parameters=_TASK,
    response=protocol.Attempts,
    statuses={200: "The attempts, oldest first."},
)
WATCH = Operation(
    "watch",
    "GET",
    "/tasks/{id}/events",
    "Follow a task as Server-Sent Events.",
    needs="read",
    scoped=True,
    parameters=_TASK,
    headers={"Last-Event-ID": Option(_unchecked(_TEXT), "On a reconnect.")},
    response=Task,
    media_type=EVENTS,
    statuses={
        200: "Each `data` is a task: as it is now first, and as it ended last.",
        204: "`Last-Event-ID` names the final event.",
    },
)
SIGNAL = Operation(
    "signal",
    "POST",
    "/tasks/{id}/signals/{name:path}",
    "Send a task a value. An empty body is null.",
    needs="signal",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    parameters={
        **_TASK,
        "name": Option(NAME, "The name that the handler receives it by.", REQUIRED),
        "signal_id": Option(NAME, "With it, a resend is harmless."),
    },
    strict=True,
    body={},
    body_is_optional=True,
    response=protocol.SignalOutcome,
    statuses={202: "The signal is stored.", 200: "One with this `signal_id` was there."},
    raises=(TaskEnded, MailboxFull),
)
ASK = Operation(
    "ask",
    "POST",
    "/tasks/{id}/requests/{name:path}",
    "Send a task a value, and wait for its reply. An empty body is null.",
    needs="signal",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    parameters={
        **SIGNAL.parameters,
        "signal_id": Option(NAME, "With it, a resend gets the same reply."),
        **_wait(ASK_WAIT, "the task has replied"),
    },
    strict=True,
    headers=_PREFER,
    body={},
    body_is_optional=True,
    response=protocol.AskOutcome,
    statuses={200: "The task has replied.", 202: "The request is stored, and has no reply yet."},
    raises=(Rejected, TaskEnded, TaskConflict, MailboxFull),
)
_CHUNK_NUMBER = Constraint(
    _check_chunk_number, {"type": "integer", "minimum": 0, "maximum": MAX_CHUNK}, int
)
_OUTPUT_EVENT_ID = _unchecked(_TEXT | {"pattern": protocol.OUTPUT_EVENT_ID})
OUTPUT = Operation(
    "output",
    "GET",
    "/tasks/{id}/output",
    "Follow a task's output as Server-Sent Events.",
    needs="read",
    scoped=True,
    parameters=_TASK | {"after": Option(_CHUNK_NUMBER, "Only chunks with higher numbers.", 0)},
    headers={"Last-Event-ID": Option(_OUTPUT_EVENT_ID, "It overrules `after`.")},
    response=Chunk,
    media_type=EVENTS,
    statuses={
        200: "Each `data` is a `Chunk`, and its `id` is the chunk's number. Once the task is done,"
        " a last event is named `end`.",
        204: "`Last-Event-ID` names the `end` event.",
    },
)
STEPS = Operation(
    "steps",
    "GET",
    "/tasks/{id}/steps",
    "Read a task's durable calls.",
    needs="read",
    scoped=True,
    parameters=_TASK,
    response=protocol.Steps,
    statuses={200: "The calls, oldest first."},
)

# Many tasks at once.

LIST = Operation(
    "list",
    "GET",
    "/tasks",
    "List tasks, newest first.",
    needs="read",
    scoped=True,
    parameters={
        **_SEARCH,
        **_page_size(PAGE_SIZE),
        "payloads": Option(FLAG, "False leaves out `input`, `note` and `result`.", True),
    },
    strict=True,
    response=TaskPage,
    statuses={200: "A page of tasks."},
)
COUNT = Operation(
    "count",
    "GET",
    "/count",
    "Count tasks.",
    needs="read",
    scoped=True,
    parameters=_SEARCH,
    strict=True,
    response=protocol.Count,
    statuses={200: "The count, or about a second's worth of it."},
)
_IDS = _unchecked({"type": "array", "items": NAME.schema, "maxItems": MAX_IDS}, list[str])
_BULK_BODY = Body(
    "BulkRequest",
    "At least one filter, or `ids`, is needed. Only roots are taken.",
    {
        **FILTERS,
        "ids": Option(_IDS, "Only these tasks."),
        "dry_run": Option(FLAG, "Only count.", False),
        **_cursor(_unchecked(_TEXT | {"pattern": f"{protocol.BULK_CURSOR}|{_SEALED}"})),
    },
)


def _bulk(action: str, summary: str) -> Operation[protocol.BulkOutcome]:
    return Operation(
        f"{action}Many",
        "POST",
        f"/bulk/{action}",
        summary,
        needs="steer",
        scoped=True,
        effect=Effect.EACH_TIME,  # A part that was sent again would count too few tasks.
        strict=True,  # Passing over `?dry_run=true` would do what it was meant to prevent.
        body=_BULK_BODY,
        response=protocol.BulkOutcome,
        statuses={200: "About a second's work is done."},
    )


RETRY_MANY = _bulk(
    "retry", "Queue the Failed and Cancelled roots that match again, but for superseded ones."
)
CANCEL_MANY = _bulk(
    "cancel", "Store a cancel for the Queued and Running roots that match. It does not wait."
)
DELETE_MANY = _bulk("delete", "Delete the ended roots that match, each with its tree.")

# Access.

GRANT = Operation(
    "grant",
    "POST",
    "/grants",
    "Make a token that gives some of the caller's own access, for a time.",
    needs="steer",
    scoped=True,
    effect=Effect.IDEMPOTENT,
    strict=True,
    body=Body(
        "GrantBody",
        "A bound that is left out is the caller's own.",
        {**ACCESS_OPTIONS, "expires": EXPIRES},
    ),
    response=protocol.IssuedGrant,
    statuses={200: "The grant, which is stored nowhere."},
    raises=(TaskNotFound,),
)

# Schedules.

_SCHEDULE_NAME = Constraint(
    lambda _, name: schedule_name(name), {**ID.schema, "maxLength": MAX_SCHEDULE_NAME}
)
_SCHEDULE = {"name": Option(_SCHEDULE_NAME, "The schedule's name.", REQUIRED)}
_SCHEDULE_NOW = {200: "The schedule as it now is."}

SCHEDULES = Operation(
    "schedules",
    "GET",
    "/schedules",
    "List schedules by name.",
    needs="steer",
    parameters={
        "group": Option(LABEL, "Only this group's schedules."),
        **_cursor(NAME),
        **_page_size(PAGE_SIZE),
    },
    strict=True,
    response=SchedulePage,
    statuses={200: "A page of schedules."},
    call=lambda node, given: node.schedules(given.group, given.cursor, given.limit),
)
SET_SCHEDULE = Operation(
    "setSchedule",
    "PUT",
    "/schedules/{name}",
    "Store a schedule, in place of any with this name. The same again is harmless.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    parameters=_SCHEDULE,
    body=Body(
        "ScheduleBody",
        "Give either `cron` or `every`. Durations are seconds.",
        {
            "kind": Option(NAME, "The handler. It is optional if one is the default."),
            "input": Option(_unchecked({}, Raw), "The input of every run.", UNSET),
            **SCHEDULE_OPTIONS,
        },
    ),
    response=ScheduleStatus,
    statuses=_SCHEDULE_NOW,
    raises=(ScheduleRefused,),
)
REMOVE_SCHEDULE = Operation(
    "removeSchedule",
    "DELETE",
    "/schedules/{name}",
    "Delete a schedule, but not its tasks.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    parameters=_SCHEDULE,
    response=protocol.ScheduleRemoval,
    statuses={200: "There is no such schedule now."},
    raises=(ScheduleRefused,),
)
PAUSE_SCHEDULE = Operation(
    "pauseSchedule",
    "POST",
    "/schedules/{name}/pause",
    "Stop a schedule's ticks on every node.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    parameters=_SCHEDULE,
    response=ScheduleStatus,
    statuses=_SCHEDULE_NOW,
    raises=(ScheduleNotFound,),
    call=lambda node, given: node.pause_schedule(given.name),
)
RESUME_SCHEDULE = Operation(
    "resumeSchedule",
    "POST",
    "/schedules/{name}/resume",
    "Let a paused schedule tick again, from now on.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    parameters=_SCHEDULE,
    response=ScheduleStatus,
    statuses=_SCHEDULE_NOW,
    raises=(ScheduleNotFound,),
    call=lambda node, given: node.resume_schedule(given.name),
)
RUN_SCHEDULE = Operation(
    "runSchedule",
    "POST",
    "/schedules/{name}/run",
    "Submit a schedule's task now, unless its last run is unfinished.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    parameters=_SCHEDULE,
    body=Body(
        "RunBody",
        "With an `id` for the task, a resend is harmless.",
        {"id": Option(ID, "The id of the task to make.")},
    ),
    body_is_optional=True,
    response=Submission,
    statuses={202: "The task is stored.", 200: "The unfinished run, or this id's."},
    sets_location=True,
    raises=(ScheduleNotFound, TaskConflict, QueueFull),
    call=lambda node, given: node.run_schedule(given.name, given.id),
)

# Pauses and limits.

_SUBJECT = {
    "kind": Option(NAME, "A kind."),
    "group": Option(LABEL, "Or a group."),
    "quota": Option(NAME, "Or a quota."),
}
_PAUSE_BODY = Body("PauseBody", "Give `kind`, `group` or `quota`.", _SUBJECT)
_LIMITS_NOW = {200: "What is now stored for it."}

PAUSE = Operation(
    "pause",
    "POST",
    "/pause",
    "Let no task of a kind or group, or step of a quota, start, anywhere.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    body=_PAUSE_BODY,
    response=Limits,
    statuses=_LIMITS_NOW,
    call=lambda node, given: node.pause(given.kind, given.group, given.quota),
)
RESUME = Operation(
    "resume",
    "POST",
    "/resume",
    "End the pause of a kind, group or quota.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    body=_PAUSE_BODY,
    response=Limits,
    statuses=_LIMITS_NOW,
    call=lambda node, given: node.resume(given.kind, given.group, given.quota),
)
SET_LIMITS = Operation(
    "setLimits",
    "PATCH",
    "/limits",
    "Store limits for a kind, group or quota.",
    needs="steer",
    effect=Effect.IDEMPOTENT,
    body=Body(
        "LimitsBody",
        "Give `kind`, `group` or `quota`. A limit that is left out stays, and null is the code's.",
        _SUBJECT | LIMIT_OPTIONS,
    ),
    response=Limits,
    statuses=_LIMITS_NOW,
    call=lambda node, given: node.set_limits(
        given.kind, given.group, given.quota, given.among(LIMIT_OPTIONS)
    ),
)
LIMITS = Operation(
    "limits",
    "GET",
    "/limits",
    "List the stored pauses and limits: those of quotas, kinds and groups.",
    needs="steer",
    parameters={
        **_cursor(_unchecked(_TEXT | {"pattern": "^(kind|group):"})),
        **_page_size(MAX_PAGE_SIZE),
    },
    strict=True,
    response=LimitsPage,
    statuses={200: "One page."},
    call=lambda node, given: node.limits(given.cursor, given.limit),
)
QUOTAS = Operation(
    "quotas",
    "GET",
    "/quotas",
    "Read how each quota stands.",
    needs="steer",
    response=Quotas,
    statuses={200: "Every quota, by name."},
    call=lambda node, given: node.quotas(),
)
GROUPS = Operation(
    "groups",
    "GET",
    "/groups",
    "List groups that have unfinished tasks.",
    needs="steer",
    parameters=_cursor(NAME) | _page_size(MAX_PAGE_SIZE),
    strict=True,
    response=GroupPage,
    statuses={200: "One page."},
    call=lambda node, given: node.groups(given.cursor, given.limit),
)

# The service as a whole.

_KIND = {"kind": Option(NAME, "Only this kind.")}
_FRESH = {
    "fresh": Option(
        FLAG, "Without it, an answer that was slow to read may be up to 30 seconds old.", False
    )
}

STATUS = Operation(
    "status",
    "GET",
    "/status",
    "Read what needs attention, worst first.",
    needs="steer",
    parameters=_FRESH,
    strict=True,
    response=Status,
    statuses={200: "The status, whatever its level."},
)
OVERVIEW = Operation(
    "overview",
    "GET",
    "/overview",
    "Read the counts, kinds and nodes.",
    needs="steer",
    response=Overview,
    statuses={200: "The whole service."},
)
OVERVIEW_VIEWER = Operation(
    "overviewViewer",
    "GET",
    "/overview/viewer",
    "Read the caller's permissions and kinds.",
    needs="read",
    scoped=True,
    response=Viewer,
    statuses={200: "What a caller who may not read the overview has in its place."},
)
OVERVIEW_HISTORY = Operation(
    "overviewHistory",
    "GET",
    "/overview/history",
    "Read the counts and times of the last hour or day.",
    needs="steer",
    parameters={"span": Option(one_of(SPANS), "How far back it goes.", "hour")} | _KIND,
    strict=True,
    response=History,
    statuses={200: "Points for a chart."},
)
OVERVIEW_FAILURES = Operation(
    "overviewFailures",
    "GET",
    "/overview/failures",
    "Read the Failed tasks, grouped by kind and error type.",
    needs="steer",
    parameters=_KIND | {"since": Option(FILTERS["since"].constraint, "None earlier.")} | _FRESH,
    strict=True,
    response=Failures,
    statuses={200: "The groups."},
)
OVERVIEW_HOLDUPS = Operation(
    "overviewHoldups",
    "GET",
    "/overview/holdups",
    "Read the schedules that are not on time, and the paused groups.",
    needs="steer",
    parameters=_FRESH,
    strict=True,
    response=Holdups,
    statuses={200: "Those that need attention."},
)
OVERVIEW_GROUPS = Operation(
    "overviewGroups",
    "GET",
    "/overview/groups",
    "Find the groups that have the most unfinished tasks.",
    needs="steer",
    parameters={"search": Option(NAME, "Only those whose names hold this text.")} | _FRESH,
    strict=True,
    response=FoundGroups,
    statuses={200: "The largest that match."},
)
OVERVIEW_SIGNALS = Operation(
    "overviewSignals",
    "GET",
    "/overview/signals",
    "Read an example of each signal that a task declares, with its limits and defaults.",
    needs="signal",
    scoped=True,
    parameters=_TASK,
    strict=True,
    response=SignalForms,
    statuses={200: "What their forms start from."},
)
OVERVIEW_STEPS = Operation(
    "overviewSteps",
    "GET",
    "/overview/steps",
    "Read a task's durable calls, sharing the read with other viewers.",
    needs="read",
    scoped=True,
    parameters=_TASK | _FRESH,
    strict=True,
    response=protocol.Steps,
    statuses={200: "The calls, oldest first."},
)
OVERVIEW_FORM = Operation(
    "overviewForm",
    "GET",
    "/overview/form",
    "Read an example of a kind's input, with its limits and defaults.",
    needs="submit",
    scoped=True,
    parameters={"kind": Option(NAME, "A kind that this node has.", REQUIRED)},
    strict=True,
    response=Form,
    statuses={200: "What a form starts from."},
)
METRICS = Operation(
    "metrics",
    "GET",
    "/metrics",
    "Read the metrics.",
    needs="steer",
    response=str,
    media_type="text/plain",
    statuses={200: "Prometheus's text format."},
)
OPENAPI = Operation(
    "openapi",
    "GET",
    "/openapi.json",
    "Read this document.",
    needs="any",
    scoped=True,
    response=dict,
    statuses={200: "OpenAPI 3.1."},
)
ALIVE = Operation(
    "alive",
    "GET",
    "/healthz",
    "Probe the process.",
    needs="nothing",
    response=protocol.Probe,
    statuses={200: "It is alive."},
)
READY = Operation(
    "ready",
    "GET",
    "/readyz",
    "Probe the service.",
    needs="nothing",
    response=protocol.Probe,
    statuses={200: "It can accept tasks."},
    raises=(Unavailable,),
)
