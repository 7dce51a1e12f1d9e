"""Finds the grant that a request carries, and keeps it out of logs and traces."""

import logging
import math
import re
import sys
import time

from starlette.types import Scope

from sluicegate.models.protocol import GRANT_PREFIX

PARAMETER = "access_token"
IN_URL = "sluicegate.grant_in_url"
DEADLINE = "sluicegate.deadline"  # When the request's grant expires, by `time.monotonic`.

_GRANT = re.compile(rf"{GRANT_PREFIX}[\w-]*", re.ASCII)
_IN_QUERY = re.compile(rf"(?:^|[&?]){PARAMETER}=({_GRANT.pattern})".encode())
_IN_HEADER = re.compile(rf"(?i:bearer) +({_GRANT.pattern})".encode())
_HIDDEN = "REDACTED"
# The loggers that write whole URLs. `uvicorn.error` has those of requests for a WebSocket.
_LOGGERS = (
    *("uvicorn.access", "uvicorn.error", "hypercorn.access", "gunicorn.access"),
    *("granian.access", "django.server", "django.channels.server"),
)


def take_from_url(scope: Scope) -> None:
    """Moves a grant out of the query, which servers and error reporters read again later."""
    if found := _IN_QUERY.search(query := scope["query_string"]):
        scope[IN_URL] = found[1].decode()
        scope["query_string"] = _redacted(query.decode("latin-1")).encode("latin-1")
        _redact_span()


def carried_by(scope: Scope, headers: dict[bytes, bytes]) -> str | None:
    """The URL's grant comes first, as a provider may also send credentials of its own."""
    if IN_URL in scope:
        return str(scope[IN_URL])
    found = _IN_HEADER.match(headers.get(b"authorization", b""))
    return found[1].decode() if found else None


def seconds_left(scope: Scope) -> float:
    """How long the request may stay open, which is for ever unless it came with a grant."""
    return max(scope[DEADLINE] - time.monotonic(), 0) if DEADLINE in scope else math.inf


def keep_out_of_logs() -> None:
    """Redacts grants in the servers' own logs.

    `take_from_url` is not enough, since a host app may copy the ASGI scope, or answer by itself.
    """
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple) and record.args:  # uvicorn's formatter needs each argument.
        record.args = tuple(_redacted(x) if isinstance(x, str) else x for x in record.args)
    elif GRANT_PREFIX in (message := record.getMessage()):
        record.msg, record.args = _redacted(message), ()
    return True


def _redact_span() -> None:
    """A host's tracing has put the URL in its span before the request gets here."""
    if trace := sys.modules.get("opentelemetry.trace"):
        span = trace.get_current_span()
        for name, value in [*(getattr(span, "attributes", None) or {}).items()]:
            if isinstance(value, str) and GRANT_PREFIX in value:
                span.set_attribute(name, _redacted(value))


def _redacted(text: str) -> str:
    return _GRANT.sub(_HIDDEN, text)
