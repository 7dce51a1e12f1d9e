"""Values into requests, and answers into values or typed errors."""

from collections.abc import Mapping
from datetime import timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from sluicegate.api.problem_types import PROBLEM_TYPES
from sluicegate.errors import (
    AccessDenied,
    InvalidRequest,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    TooLarge,
    Unavailable,
    not_found,
)
from sluicegate.models.names import clean_group, clean_id, clean_name, invalid
from sluicegate.models.protocol import Problem
from sluicegate.models.submits import TaskRequest, new_task
from sluicegate.models.tasks import Call, TaskDraft, TaskId
from sluicegate.schedules.cron import read_zone
from sluicegate.schedules.schedule import schedule_name, zone_name
from sluicegate.values import payloads

T = TypeVar("T")

_DEFAULTS = TaskRequest(None)
_ANY_DRAFT = TaskDraft("", "null")
_ERRORS = {problem.uri: error for error, problem in PROBLEM_TYPES.items()}
# What a status means when a proxy or the host app gave it, not the service.
_FOREIGN_ERRORS: dict[int, type[SluicegateError]] = {
    401: AccessDenied,
    403: AccessDenied,
    413: TooLarge,
    429: Unavailable,
}
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)


def task_path(task_id: TaskId) -> str:
    try:
        return f"tasks/{quote(clean_id(task_id), safe='')}"
    except InvalidRequest:  # sent as it is, "a/attempts" or ".." would reach another route
        raise not_found(task_id) from None


def signal_path(task_id: TaskId, name: str) -> str:
    # Left as they are, the names "." and ".." would be read as steps in the path.
    segment = quote(clean_name("name", name), safe="").replace(".", "%2E")
    return f"{task_path(task_id)}/signals/{segment}"


def submission_fields(request: TaskRequest, task_id: TaskId) -> dict[str, Any]:
    """An option at its default is left out, so that a service which lacks it takes the rest."""
    _check_is_name(request.kind)
    request = msgspec.structs.replace(request, id=task_id)
    new_task(request, _ANY_DRAFT)  # JSON would hide a wrong type, such as bytes for a key.
    return {
        name: _field(name, value)
        for name, value in msgspec.structs.asdict(request).items()
        if value is not getattr(_DEFAULTS, name)
    }


def schedule_path(name: str) -> str:
    return f"schedules/{quote(schedule_name(name), safe='')}"


def schedule_fields(kind: str | None, input: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    _check_is_name(kind)
    fields = {"kind": kind, "input": input, **options}
    if isinstance(zone := fields.get("timezone"), tzinfo):
        fields["timezone"] = zone_name(read_zone(zone))
    return {
        name: _field(name, value) for name, value in fields.items() if value is not msgspec.UNSET
    }


def steering_fields(kind: str | None, group: object, limits: Mapping[str, Any]) -> dict[str, Any]:
    _check_is_name(kind)
    fields = {"kind": kind, "group": None if group is None else clean_group(group), **limits}
    if isinstance(rate := fields.get("rate"), tuple | list):
        fields["rate"] = [*map(_option, rate)]
    return {name: _field(name, value) for name, value in fields.items()}


def _check_is_name(kind: object) -> None:
    if callable(kind) or isinstance(kind, Call):
        raise invalid(
            "kind",
            "must be a name, with several inputs as a dict: only the service knows what a handler"
            " and its parameters are called",
        )


def _field(name: str, value: Any) -> Any:
    try:
        return payloads.as_input(value if name == "input" else _option(value))
    except payloads.Unencodable as error:
        kind = TooLarge if isinstance(error, payloads.Oversized) else InvalidRequest
        raise kind(f"{name}: {error}", name) from None


def _option(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | Fraction):
        return float(value)
    return dict(value) if isinstance(value, Mapping) else value


def encode_body(fields: dict[str, Any]) -> bytes:
    body = msgspec.json.encode(fields)
    # The server may hang up on such a body midway, which would look like a lost answer.
    if len(body) > payloads.MAX_BYTES:
        raise TooLarge(f"body: is over the limit of {payloads.MAX_BYTES:,} bytes", "body")
    return body


def decode(data: str | bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except ValueError as error:
        raise SluicegateError(f"the answer is not a service's; check the URL ({error})") from None


def decode_list(data: bytes, field: str, item: type[T]) -> list[T]:
    """One field of an answer. A later release may send others beside it."""
    answer = decode(data, dict[str, msgspec.Raw])
    return decode(bytes(answer.get(field, b"")), list[item])  # type: ignore[valid-type]


def error_in_problem(problem: Problem) -> SluicegateError:
    kind = _ERRORS.get(problem.type, SluicegateError)
    if issubclass(kind, InvalidRequest):
        return kind(problem.detail, problem.field)
    error = kind(problem.detail)
    if isinstance(error, QueueFull):
        error.group = problem.group
    return error


def error_in_answer(response: httpx2.Response) -> SluicegateError:
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
        if problem.type in _ERRORS:
            return error_in_problem(problem)
    except ValueError:
        pass
    status = response.status_code
    message = f"{_place(response.request)} answered {status} {response.reason_phrase}"
    if status >= 500:  # a proxy may say so after it has passed the request on
        return OutcomeUnknown(message)
    if status in _FOREIGN_ERRORS:
        return _FOREIGN_ERRORS[status](message)
    return SluicegateError(f"{message}, as no service would; check the URL and its prefix")


def error_in_transit(error: httpx2.RequestError, request: httpx2.Request) -> Unavailable:
    cause = str(error) or type(error).__name__
    if isinstance(error, _NEVER_SENT):
        return Unavailable(f"cannot reach {_place(request)}: {cause}")
    return OutcomeUnknown(f"no answer from {_place(request)}: {cause}")


def _place(request: httpx2.Request) -> httpx2.URL:
    return request.url.copy_with(userinfo=b"", query=None)
