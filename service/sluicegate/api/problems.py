"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sluicegate.api.problem_types import problem_type_of
from sluicegate.errors import SluicegateError
from sluicegate.models.protocol import Problem

MEDIA_TYPE = "application/problem+json"
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1", "connection": "close"},  # The node may be short of sockets.
}


def describe(error: SluicegateError, status: int | None = None) -> Problem:
    kind = problem_type_of(error)
    field, group = getattr(error, "field", None), getattr(error, "group", None)
    return Problem(kind.uri, kind.title, status or kind.status, str(error), field, group)


def describe_routing(error: HTTPException) -> Problem:
    allowed = (error.headers or {}).get("Allow")
    detail = f"this path takes {allowed}" if allowed else "no such route; see openapi.json"
    return Problem("about:blank", error.detail, error.status_code, detail)


def respond(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _HEADERS.get(problem.status)
    return Response(msgspec.json.encode(problem), problem.status, headers, MEDIA_TYPE)
