"""Encodes a call's arguments as its operation declares them, and decodes answers."""

from collections.abc import Mapping
from datetime import timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from sluicegate.api.operations import Body, Operation
from sluicegate.errors import (
    InvalidRequest,
    SluicegateError,
    TooLarge,
)
from sluicegate.models.names import clean_group, invalid
from sluicegate.models.submits import TaskRequest, check_options
from sluicegate.models.tasks import Call, TaskId
from sluicegate.schedules.cron import read_zone
from sluicegate.schedules.schedule import zone_name
from sluicegate.values import payloads

T = TypeVar("T")

_DEFAULTS = TaskRequest(None)


class Prepared(NamedTuple):
    """An operation's request, ready to be sent any number of times."""

    operation: Operation[Any]
    path: str
    query: dict[str, str]
    body: bytes | None


def prepare(
    operation: Operation[Any], arguments: Mapping[str, object], body: bytes | None = None
) -> Prepared:
    """Puts each argument in the path, the query or the body. Raises `InvalidRequest`."""
    segments, query, fields = {}, {}, {}
    for name, value in arguments.items():
        if (option := operation.parameters.get(name)) is None:
            if value is not msgspec.UNSET:
                fields[name] = _field(name, value)
        elif name not in operation.query:
            segments[name] = _segment(option.check_field(name, value))
        elif value is not None:
            checked = option.check_field(name, value)
            query[name] = str(checked).lower() if isinstance(checked, bool) else str(checked)
    if isinstance(operation.body, Body):
        body = encode_body(fields)
    return Prepared(operation, operation.template.format_map(segments), query, body)


def _segment(text: str) -> str:
    # Left as they are, the names "." and ".." would be read as moves within the path.
    return quote(text, safe="") if text.strip(".") else text.replace(".", "%2E")


def submission_fields(request: TaskRequest, task_id: TaskId) -> dict[str, Any]:
    """The body of a submit, without the options that are at their defaults."""
    request = msgspec.structs.replace(request, id=task_id)
    check_options(request)  # JSON would hide a wrong type, such as bytes for a key.
    return {
        name: _field(name, value)
        for name, value in msgspec.structs.asdict(request).items()
        if value is not getattr(_DEFAULTS, name)
    }


def _field(name: str, value: Any) -> Any:
    if name == "kind" and (callable(value) or isinstance(value, Call)):
        raise invalid(
            "kind",
            "must be a name, with several inputs as a dict: only the service knows what a handler"
            " and its parameters are called",
        )
    if name == "group" and value is not None:
        value = clean_group(value)
    try:
        return payloads.as_input(value if name == "input" else _option(value))
    except payloads.Unencodable as error:
        kind = TooLarge if isinstance(error, payloads.Oversized) else InvalidRequest
        raise kind(f"{name}: {error}", name) from None


def _option(value: Any) -> Any:
    """An option's value in its JSON form, such as seconds for a `timedelta`."""
    match value:
        case timedelta():
            return value.total_seconds()
        case Decimal() | Fraction():
            return float(value)
        case tzinfo():
            return zone_name(read_zone(value))
        case tuple() | list():
            return [*map(_option, value)]
        case Mapping():
            return dict(value)
    return value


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
