"""The two kinds of whole answer: a JSON value, and a problem."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from sluicegate.api import problems
from sluicegate.errors import SluicegateError
from sluicegate.models.protocol import Problem

_PROBLEM_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1", "connection": "close"},  # The node may be short of sockets.
}


class JsonResponse(Response):
    """Takes encoded JSON, and builds its few headers directly, which makes a submit faster."""

    def __init__(self, body: bytes, status: int = 200, location: str | None = None) -> None:
        self.body, self.status_code, self.background = body, status, None
        self.raw_headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),  # A cookie does not stop a CDN from sharing an answer.
        ]
        if location:
            self.raw_headers.append((b"location", location.encode()))


def problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _PROBLEM_HEADERS.get(problem.status)
    return Response(msgspec.json.encode(problem), problem.status, headers, problems.MEDIA_TYPE)


def error_response(
    error: SluicegateError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return problem_response(problems.describe(error, status), headers)
