"""Checks what a request gives beside its work: the id, the note and the other options."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from sluicegate.errors import InvalidRequest, TooLarge
from sluicegate.models.ids import new_id
from sluicegate.models.names import clean_group, clean_id, clean_label, invalid
from sluicegate.models.settings import MAX_COUNT, check_seconds, whole_number
from sluicegate.models.tasks import SubmitOptions, TaskDraft, TaskRequest, Work
from sluicegate.models.time import to_micros, to_timestamp
from sluicegate.store.commands import NewTask
from sluicegate.values import payloads

MAX_NOTE = 2000
MAX_META = 4096
MAX_BATCH = 1000

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def make_request(kind: Work | None, input: object, options: SubmitOptions) -> TaskRequest:
    try:
        return TaskRequest(kind, input, **options)
    except TypeError:
        name = next(each for each in options if each not in TaskRequest.__struct_fields__)
        raise TypeError(
            f"submit() got an unexpected keyword argument {name!r}. A handler's input comes second:"
            f" submit(kind, value), or submit(kind, {{{name!r}: value, ...}}) if it takes several."
            f" The options are: {', '.join(sorted(SubmitOptions.__annotations__))}"
        ) from None


def check_requests(requests: Sequence[TaskRequest]) -> None:
    check_batch_size(len(requests))
    if not all(isinstance(request, TaskRequest) for request in requests):
        raise TypeError("submit_many takes a list of TaskRequest(kind, input, ...)")


def check_batch_size(size: int) -> None:
    if size > MAX_BATCH:
        raise invalid("tasks", f"has {size:,} tasks, over the limit of {MAX_BATCH:,}")


def new_task(request: TaskRequest, draft: TaskDraft) -> NewTask:
    if request.delay is not None and request.run_at is not None:
        raise invalid("run_at", "give either delay or run_at, not both")
    if request.debounce is not None or request.unique is not False:
        _check_repeats(request)
    return NewTask(
        new_id() if request.id is None else clean_id(request.id),
        draft,
        None if request.note is None else _note(request.note),
        _priority(request.priority),
        None if request.key is None else clean_label("key", request.key),
        0 if request.delay is None else to_micros(seconds("delay", request.delay)),
        None if request.run_at is None else _run_at(request.run_at),
        None if request.meta is None else meta_text(request.meta),
        None if request.group is None else clean_group(request.group),
        None if request.expires is None else _span("expires", request.expires),
        None if request.debounce is None else _span("debounce", request.debounce),
        request.unique,
    )


def _check_repeats(request: TaskRequest) -> None:
    if type(request.unique) is not bool:
        raise invalid("unique", f"must be true or false, not {type(request.unique).__name__}")
    field = "unique" if request.unique else "debounce"
    if request.key is None:
        raise invalid(field, "needs a key, which says what counts as the same work")
    if request.debounce is not None:
        for other in ("unique", "delay", "run_at"):
            if (given := getattr(request, other)) is not None and given is not False:
                raise invalid("debounce", f"give either debounce or {other}, not both")


def _span(field: str, duration: object) -> int:
    return to_micros(seconds(field, duration, 0.001))


def signal_value(value: object) -> str:
    try:
        return str(payloads.as_input(value), "utf-8")
    except payloads.Unencodable as error:
        kind = TooLarge if isinstance(error, payloads.Oversized) else InvalidRequest
        raise kind(f"value: {error}", "value") from None


def _priority(given: object) -> int:
    priority = given if type(given) is int else whole_number(given)
    if priority is None or abs(priority) > MAX_COUNT:
        raise invalid("priority", f"must be a whole number within ±{MAX_COUNT:,}")
    return priority


def meta_text(meta: object) -> str | None:
    if not isinstance(meta, Mapping):
        raise invalid("meta", f"must be a mapping of strings, not {type(meta).__name__}")
    for name, value in meta.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise invalid("meta", f"must have only strings, and the entry {name!r:.100} does not")
    try:
        text = payloads.encode(dict(meta))
    except payloads.Unencodable as error:
        raise invalid("meta", str(error)) from None
    if (size := len(text.encode())) > MAX_META:
        raise invalid("meta", f"has {size:,} bytes as JSON, over the limit of {MAX_META:,}")
    return text if meta else None


def _note(note: object) -> str:
    if not isinstance(note, str) or len(note) > MAX_NOTE:
        raise invalid("note", f"must be a string of at most {MAX_NOTE:,} characters")
    try:
        return payloads.encode(note)
    except payloads.Unencodable as error:
        raise invalid("note", str(error)) from None


def seconds(field: str, duration: object, least: float = 0) -> float:
    try:
        return check_seconds(f"{field}:", duration, least)
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None


def _run_at(moment: object) -> int:
    if not isinstance(moment, datetime):
        raise invalid("run_at", f"must be a datetime, not {type(moment).__name__}")
    if moment.utcoffset() is None:
        raise invalid("run_at", "has no UTC offset; end it with Z or an offset such as +02:00")
    if not _EARLIEST <= moment < _LATEST:
        raise invalid("run_at", "must be in the years 1970 to 9998")
    return to_timestamp(moment)
