"""The handlers that a service knows, and the one place where a request is checked against them."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import msgspec

from sluicegate.common.ids import new_id
from sluicegate.common.settings import MAX_COUNT, check_seconds
from sluicegate.common.time import to_micros, to_timestamp
from sluicegate.errors import InvalidRequest, TooLarge
from sluicegate.handlers import payloads
from sluicegate.handlers.handler import Handler
from sluicegate.store.commands import NewTask
from sluicegate.tasks import TaskDraft, TaskId, TaskRequest

MAX_NAME = 200
MAX_NOTE = 2000
MAX_BATCH = 1000

# Unicode's spaces, and the zero-width ones that come along with pasted text.
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def invalid(field: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{field}: {cause}", field)


def trimmed(field: str, text: object) -> str:
    if not isinstance(text, str):
        raise invalid(field, f"must be a string, not {type(text).__name__}")
    if not (text := text.strip(_BLANKS)):
        raise invalid(field, "must not be blank")
    return text


def clean_name(field: str, text: object) -> str:
    text = trimmed(field, text)
    if len(text) > MAX_NAME:
        raise invalid(field, f"has {len(text):,} characters, over the limit of {MAX_NAME}")
    if found := _UNPRINTABLE.search(text):
        raise invalid(field, f"must not contain the control character U+{ord(found[0]):04X}")
    return text


def clean_id(text: object) -> TaskId:
    text = clean_name("id", str(text) if isinstance(text, UUID) else text)
    if "/" in text:
        raise invalid("id", "must not contain '/'")
    if text in (".", ".."):
        raise invalid("id", "must not be '.' or '..'")
    return text


def check_requests(requests: Sequence[TaskRequest]) -> None:
    check_batch_size(len(requests))
    if not all(isinstance(request, TaskRequest) for request in requests):
        raise TypeError("submit_many takes a list of TaskRequest(kind, input, ...)")


def check_batch_size(size: int) -> None:
    if size > MAX_BATCH:
        raise invalid("tasks", f"has {size:,} tasks, over the limit of {MAX_BATCH:,}")


class Catalog:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self.default: Handler | None = None

    def add(self, handler: Handler) -> None:
        if handler.kind in self.handlers:
            raise ValueError(f"there is already a handler named {handler.kind!r}; see name=")
        if handler.default:
            if self.default is not None:
                raise ValueError(f"{self.default.kind!r} is already the default handler")
            self.default = handler
        self.handlers[handler.kind] = handler

    def find(self, kind: str | Callable[..., Any] | None) -> Handler:
        if kind is None:
            if self.default is None:
                raise invalid("kind", f"is required, as no handler is the default; {self._kinds()}")
            return self.default
        if callable(kind):
            matches = [each for each in self.handlers.values() if each.signature.function == kind]
            if len(matches) != 1:
                cause = "has several names here" if matches else "is not a handler of this service"
                raise invalid("kind", f"{kind!r} {cause}; {self._kinds()}")
            return matches[0]
        handler = self.handlers.get(kind) or self.handlers.get(clean_name("kind", kind))
        if handler is None:
            raise invalid("kind", f"{kind!r} is unknown; {self._kinds()}")
        return handler

    def check(self, request: TaskRequest, *, input_is_plain: bool = False) -> NewTask:
        """What to store for a request, or `InvalidRequest` naming the field at fault."""
        task_id = new_id() if request.id is None else clean_id(request.id)
        draft = _draft(self.find(request.kind), request.input, input_is_plain)
        if type(request.priority) is not int or abs(request.priority) > MAX_COUNT:
            raise invalid("priority", f"must be a whole number within ±{MAX_COUNT:,}")
        if request.delay is not None and request.run_at is not None:
            raise invalid("run_at", "give either delay or run_at, not both")
        return NewTask(
            task_id,
            draft,
            None if request.note is None else _note(request.note),
            request.priority,
            None if request.key is None else clean_name("key", request.key),
            0 if request.delay is None else delay_in_micros(request.delay),
            None if request.run_at is None else _run_at(request.run_at),
        )

    def same_work(self, new: NewTask, stored: TaskDraft) -> bool:
        """Whether a submission repeats the task that is stored under its id."""
        return new.draft == stored

    def _kinds(self) -> str:
        return f"the kinds are: {', '.join(self.handlers) or '(none)'}"


def _draft(handler: Handler, value: Any, is_plain: bool) -> TaskDraft:
    signature = handler.signature
    if value is msgspec.UNSET:
        value, is_plain = signature.default_input, False
        if value is msgspec.UNSET:
            raise invalid("input", f"is required by {handler.kind!r}")
    elif value is not None and not signature.takes_input:
        raise invalid("input", f"{handler.kind!r} takes none")
    try:
        text = payloads.canonical(value if is_plain else payloads.plain(value))
    except payloads.Oversized as error:
        raise TooLarge(f"input: {error}", "input") from None
    except payloads.Unencodable as error:
        raise invalid("input", str(error)) from None
    signature.read_input(text)
    return TaskDraft(handler.kind, text)


def _note(note: object) -> str:
    if not isinstance(note, str) or len(note) > MAX_NOTE:
        raise invalid("note", f"must be a string of at most {MAX_NOTE:,} characters")
    try:
        return payloads.encode(note)
    except payloads.Unencodable as error:
        raise invalid("note", str(error)) from None


def delay_in_micros(seconds: float) -> int:
    try:
        check_seconds("delay:", seconds)
    except ValueError as error:
        raise InvalidRequest(str(error), "delay") from None
    return to_micros(seconds)


def _run_at(moment: object) -> int:
    if not isinstance(moment, datetime):
        raise invalid("run_at", f"must be a datetime, not {type(moment).__name__}")
    if moment.utcoffset() is None:
        raise invalid("run_at", "has no UTC offset; end it with Z or an offset such as +02:00")
    if not _EARLIEST <= moment < _LATEST:
        raise invalid("run_at", "must be in the years 1970 to 9998")
    return to_timestamp(moment)
