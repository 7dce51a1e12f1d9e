"""What a submit takes beside its work: each option, and its check."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, TypedDict
from uuid import UUID

import msgspec
from msgspec import UNSET, Struct

from sluicegate.models.names import clean_id, invalid, new_id
from sluicegate.models.numbers import MAX_COUNT, whole_number
from sluicegate.models.options import (
    FLAG,
    ID,
    LABEL,
    Constraint,
    Option,
    check_offset,
    declared,
    micros,
)
from sluicegate.models.tasks import Duration, GroupName, TaskDraft, TaskId, Work
from sluicegate.models.time import to_timestamp

MAX_NOTE = 2000
MAX_META = 4096
MAX_BATCH = 1000
COMPARED_PER_COMMIT = 25  # The store takes tasks with `debounce` or `unique` one at a time.

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode  # The hook takes subclasses of `str`.


def _check_note(name: str, note: object) -> str:
    if not isinstance(note, str) or len(note) > MAX_NOTE:
        raise invalid(name, f"must be a string of at most {MAX_NOTE:,} characters")
    return _as_json(name, note).decode()


def _check_priority(name: str, given: object) -> int:
    priority = given if type(given) is int else whole_number(given)
    if priority is None or abs(priority) > MAX_COUNT:
        raise invalid(name, f"must be a whole number within ±{MAX_COUNT:,}")
    return priority


def _check_time(name: str, moment: object) -> int:
    if not isinstance(moment, datetime):
        raise invalid(name, f"must be a datetime, not {type(moment).__name__}")
    if not _EARLIEST <= check_offset(name, moment) < _LATEST:
        raise invalid(name, "must be in the years 1970 to 9998")
    return to_timestamp(moment)


def meta_text(meta: object) -> str | None:
    if not isinstance(meta, Mapping):
        raise invalid("meta", f"must be a mapping of strings, not {type(meta).__name__}")
    for name, value in meta.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise invalid("meta", f"must have only strings, and the entry {name!r:.100} does not")
    if (size := len(data := _as_json("meta", dict(meta)))) > MAX_META:
        raise invalid("meta", f"has {size:,} bytes as JSON, over the limit of {MAX_META:,}")
    return data.decode() if meta else None


def _as_json(name: str, text: object) -> bytes:
    try:
        return _encode(text)
    except ValueError as error:  # The text has a lone surrogate.
        raise invalid(name, str(error)) from None


_NOTE = Constraint(_check_note, {"type": "string", "maxLength": MAX_NOTE})
_PRIORITY = Constraint(
    _check_priority,
    {"type": "integer", "minimum": -MAX_COUNT, "maximum": MAX_COUNT},
    int | float,
    "integer",
)
_TIME = Constraint(
    _check_time,
    {
        "type": "string",
        "format": "date-time",
        "pattern": "^(19[7-9]|[2-8]|9[0-8]|99[0-8]|999[0-8])",
    },
    datetime,
    "time",
)
_META = Constraint(
    lambda _, meta: meta_text(meta),
    {"type": "object", "additionalProperties": {"type": "string"}},
    dict[str, str],
    "pairs",
)


class _Labels(TypedDict, total=False):
    note: Annotated[str | None, Option(_NOTE, "A remark to keep with the task.")]
    meta: Annotated[
        Mapping[str, str] | None,
        Option(_META, f"Strings for the handler and for tools, up to {MAX_META:,} bytes as JSON."),
    ]


class ChildOptions(_Labels, total=False):
    """What `spawn` and `map` take by keyword."""

    priority: Annotated[int, Option(_PRIORITY, "Higher runs first.", default=0)]
    delay: Annotated[Duration | None, Option(micros(), "Start after this many seconds.")]
    run_at: Annotated[datetime | None, Option(_TIME, "Start at this time, in place of a delay.")]


class RootOptions(_Labels, total=False):
    """What Django's `using` takes. All but the labels are only for a task with no parent."""

    id: Annotated[TaskId | UUID | None, Option(ID, "With the same id, a resend is harmless.")]
    key: Annotated[
        str | int | UUID | None,
        Option(LABEL, "Tasks that share a key run one at a time, in order."),
    ]
    group: Annotated[GroupName | None, Option(LABEL, "Whose work it is. Groups take turns.")]
    expires: Annotated[
        Duration | None,
        Option(micros(0.001), "Fail unless it starts within this many seconds of being due."),
    ]
    debounce: Annotated[
        Duration | None,
        Option(
            micros(0.001),
            "Wait this many seconds, replacing the unstarted task of its kind and key.",
        ),
    ]
    unique: Annotated[
        bool, Option(FLAG, "Keep the unfinished task of its kind and key, if any.", default=False)
    ]


class SubmitOptions(ChildOptions, RootOptions, total=False):
    """What every way to submit takes by keyword. Each is a field of `TaskRequest` too."""


SUBMIT_OPTIONS = declared(SubmitOptions)
_CHECKS = {name: partial(option.constraint.check, name) for name, option in SUBMIT_OPTIONS.items()}


class TaskRequest(Struct, frozen=True):
    """One task of a batch: the arguments of `submit`, as a value. `None` leaves an option out."""

    kind: Work | None
    input: Any = UNSET
    id: TaskId | UUID | None = None
    note: str | None = None
    priority: int | None = None
    delay: Duration | None = None
    run_at: datetime | None = None
    key: str | int | UUID | None = None
    meta: Mapping[str, str] | None = None
    group: GroupName | None = None
    expires: Duration | None = None
    debounce: Duration | None = None
    unique: bool | None = None


class NewTask(Struct, frozen=True, omit_defaults=True, gc=False):
    """A checked request, as the store takes it. Times are microseconds."""

    id: TaskId
    draft: TaskDraft
    note: str | None = None
    priority: int = 0
    key: str | None = None
    delay: int = 0
    run_at: int | None = None
    meta: str | None = None
    group: str | None = None
    expires: int | None = None  # Counted from when the task is first due.
    debounce: int | None = None
    unique: bool = False


def make_request(kind: Work | None, input: object, options: SubmitOptions) -> TaskRequest:
    try:
        return TaskRequest(kind, input, **options)
    except TypeError:
        name = next(each for each in options if each not in TaskRequest.__struct_fields__)
        raise TypeError(
            f"submit() got an unexpected keyword argument {name!r}. A handler's input comes second:"
            f" submit(kind, value), or submit(kind, {{{name!r}: value, ...}}) if it takes several."
            f" The options are: {', '.join(sorted(SUBMIT_OPTIONS))}"
        ) from None


def check_requests(requests: Sequence[TaskRequest]) -> None:
    check_batch_size(len(requests))
    if not all(isinstance(request, TaskRequest) for request in requests):
        raise TypeError("submit_many takes a list of TaskRequest(kind, input, ...)")


def check_batch_size(size: int) -> None:
    if size > MAX_BATCH:
        raise invalid("tasks", f"has {size:,} tasks, over the limit of {MAX_BATCH:,}")


def new_task(request: TaskRequest, draft: TaskDraft) -> NewTask:
    """What to store for a request. Raises `InvalidRequest`, naming the option at fault."""
    # Every submit comes here, and a loop over the options would make it a quarter slower.
    check = _CHECKS
    new = NewTask(
        new_id() if request.id is None else clean_id(request.id),
        draft,
        None if request.note is None else check["note"](request.note),
        0 if request.priority is None else check["priority"](request.priority),
        None if request.key is None else check["key"](request.key),
        0 if request.delay is None else check["delay"](request.delay),
        None if request.run_at is None else check["run_at"](request.run_at),
        None if request.meta is None else check["meta"](request.meta),
        None if request.group is None else check["group"](request.group),
        None if request.expires is None else check["expires"](request.expires),
        None if request.debounce is None else check["debounce"](request.debounce),
        request.unique is not None and check["unique"](request.unique),
    )
    if request.delay is not None and request.run_at is not None:
        raise invalid("run_at", "give either delay or run_at, not both")
    if new.debounce is not None or new.unique:
        _check_repeats(request)
    return new


def check_options(request: TaskRequest) -> None:
    """The checks of `new_task`, for a client, which cannot check the work itself."""
    new_task(request, TaskDraft("", "null"))


def _check_repeats(request: TaskRequest) -> None:
    if request.key is None:
        field = "unique" if request.unique else "debounce"
        raise invalid(field, "needs a key, which says what counts as the same work")
    if request.debounce is not None:
        for other in ("unique", "delay", "run_at"):
            if (given := getattr(request, other)) is not None and given is not False:
                raise invalid("debounce", f"give either debounce or {other}, not both")
