"""Who may call the API, and what each caller may see.

A grant gives what it says, and the right token gives everything. Any other caller gets what
`authorize` gives it. If the service has no token and no `authorize`, a caller on this machine may
do everything. A browser sends cookies, and reaches localhost, for any page that asks, so another
site's page is refused unless it has a grant or the token.
"""

import hmac
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope

from sluicegate.api import grants
from sluicegate.api.local import why_not_local
from sluicegate.api.operations import Operation
from sluicegate.api.requests import read_body
from sluicegate.api.responses import error_response, problem_response
from sluicegate.errors import AccessDenied, InvalidRequest, TooLarge, Unavailable
from sluicegate.handlers import annotations, markers
from sluicegate.models.access import EVERYTHING, GRANT_LIFETIME, Access, Permission
from sluicegate.models.protocol import Problem
from sluicegate.models.settings import Settings
from sluicegate.models.tasks import Task
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.grants import Grant
from sluicegate.ownership.scopes import TaskScope
from sluicegate.values.payloads import MAX_BYTES

log = logging.getLogger("sluicegate")

HOST_APP = "sluicegate.host_app"
_ACCESS = "sluicegate.access"
_SCOPE = "sluicegate.scope"
_GRANT = "sluicegate.grant"
_IS_SIGNED_IN = "sluicegate.is_signed_in"
_NOTHING = Access(can=())
_LOCAL_ONLY = (
    "this service answers only callers on its own machine, and this request {}. To let others in,"
    " set Service(token=...) or SLUICEGATE_TOKEN, or Service(authorize=...). `sluicegate serve`"
    " also takes --allow-host and --allow-open"
)


def check_authorize(authorize: object) -> None:
    """Refuses a function that is written as a FastAPI dependency.

    Nothing would run its `Depends(current_user)`, so every caller would count as signed in.
    """
    if not callable(authorize):
        return
    for name, parameter in inspect.signature(authorize).parameters.items():
        marker = parameter.default if markers.is_marker(parameter.default) else None
        with suppress(NameError):  # The name is imported only for a type checker.
            annotation = annotations.resolve(parameter.annotation, authorize)
            marker = marker or markers.in_annotation(annotation)
        if marker:
            raise TypeError(
                f"authorize's parameter {name!r} uses {type(marker).__name__}(), which nothing"
                " fills in. authorize gets only the request: find the caller from the request"
            )


async def admit(
    scope: Scope,
    receive: Receive,
    operation: Operation[Any],
    settings: Settings,
    node: Callable[[], Frontend],
) -> Request | Response:
    """The request to give to the endpoint, or the answer that refuses it."""
    headers, access, grant, need = dict(scope["headers"]), EVERYTHING, None, operation.needs
    fault = settings.token and _fault_in_token(headers, settings.token)
    if need == "nothing":  # A probe never waits for `authorize`, whose database may be away.
        if fault or (not settings.token and (settings.authorize or why_not_local(scope, headers))):
            access = _NOTHING
    elif token := grants.carried_by(scope, headers):
        grant = scope[_GRANT] = await node().grants.read(token)
        access = Access(**grant.bounds)
    elif fault or settings.token is None:
        if settings.authorize is None:
            if fault:
                return _deny(401, fault)
            if reason := why_not_local(scope, headers):
                return _deny(403, _LOCAL_ONLY.format(reason))
        if _is_cross_site(scope["method"], headers, settings.origins):
            return _deny(403, "a page from another site may not call here; see Service(origins=)")
        if settings.authorize is not None:
            body = _SharedBody(receive)
            asked = Request({**scope, "app": scope[HOST_APP]}, body.record)
            if isinstance(answer := await _ask(settings.authorize, asked), Response):
                return answer
            access, receive, scope[_IS_SIGNED_IN] = answer, body.replay, True
    scope[_ACCESS] = access
    if access is EVERYTHING or need == "nothing":
        return Request(scope, receive)
    if need != "any" and need not in access.can:
        return lacking(need, "this request")
    if access.is_scoped and not operation.scoped:
        return _deny(403, "this request is about the whole service, and the caller is scoped")
    if grant or access.is_scoped:
        # A caller that held its body back could otherwise act long after the checks below.
        body = _SharedBody(receive)
        await read_body(Request(scope, body.record))
        receive = body.replay
    if grant:
        scope[grants.DEADLINE] = time.monotonic() + node().grants.seconds_left(grant)
    if access.is_scoped:
        tree = grant.tree if grant else None
        scope[_SCOPE] = await TaskScope.of(node().store, node().grants, access, tree)
    return Request(scope, receive)


def access_of(request: Request) -> Access:
    access: Access = request.scope[_ACCESS]
    return access


def scope_of(request: Request) -> TaskScope | None:
    return request.scope.get(_SCOPE)


def grant_of(request: Request) -> Grant | None:
    return request.scope.get(_GRANT)


def longest_grant(request: Request) -> float:
    """The most seconds that a grant from this caller may last.

    A caller that `authorize` let in gets an hour, since only the app knows when its sign-in ends.
    """
    return GRANT_LIFETIME if _IS_SIGNED_IN in request.scope else grants.seconds_left(request.scope)


def can(request: Request, permission: Permission) -> bool:
    return permission in request.scope[_ACCESS].can


def lacking(permission: Permission, subject: str) -> Response:
    return _deny(403, f"{subject} needs the {permission!r} permission, which the caller lacks")


def visible(request: Request, task: Task) -> Task:
    """The task in the answer to a write. Without `read`, it says only what became of the write."""
    if "read" in request.scope[_ACCESS].can:
        return task
    return Task(
        id=task.id,
        kind=task.kind,
        state=task.state,
        done=task.done,
        cleanup=task.cleanup,
        undo=task.undo,
        accepted_at=task.accepted_at,
        run_at=task.run_at,
    )


def cross_origin(app: ASGIApp, origins: frozenset[str]) -> ASGIApp:
    """Lets pages of the trusted origins use the API. A preflight needs no credentials."""
    return CORSMiddleware(
        app,
        allow_origins=sorted(origins - {"*"}),  # The middleware would take "*" for every site.
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["Location", "Retry-After"],
    )


def _fault_in_token(headers: dict[bytes, bytes], token: str) -> str | None:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer":
        return "send the token as `Authorization: Bearer TOKEN`"
    return None if hmac.compare_digest(given.strip(), token.encode()) else "the token is wrong"


def _is_cross_site(method: str, headers: dict[bytes, bytes], trusted: Collection[str]) -> bool:
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if origin is None:
        # A link from another site may be followed. A script that could read the answer, as it can
        # if the host app allows every origin, always sends Origin.
        return site not in (None, b"same-origin", b"none") and method not in ("GET", "HEAD")
    if origin.decode("latin-1").lower() in trusted:
        return False
    if site is not None:
        return site not in (b"same-origin", b"none")
    # Browsers send Sec-Fetch-Site only over HTTPS and to localhost.
    return origin.partition(b"://")[2] != headers.get(b"host")


async def _ask(authorize: Callable[[Request], Any], request: Request) -> Access | Response:
    """Calls `authorize`. Anything but an `Access`, returned or raised, becomes a refusal."""
    try:
        is_async = inspect.iscoroutinefunction(authorize)
        answer = authorize(request) if is_async else await run_in_threadpool(authorize, request)
        if inspect.isawaitable(answer):  # A lambda or an object's `__call__` may return one too.
            answer = await answer
        if isinstance(answer, Access):
            return answer
        if answer is not None:
            raise TypeError(f"authorize must return an Access or None, not {type(answer).__name__}")
        # The realm tells the dashboard that a token may not be what is missing.
        detail = "sign in to the app, or send credentials that it accepts"
        return _deny(401, detail, {"www-authenticate": 'Bearer realm="app"'})
    except AccessDenied as error:
        return _deny(403, str(error))
    except TooLarge as error:
        return error_response(error)
    except ClientDisconnect:
        hung_up = InvalidRequest("body: the client hung up before its end", "body")
        return error_response(hung_up)
    except Exception as error:
        if isinstance(error, HTTPException) and error.status_code >= 300:  # never a success
            return _answer_for(error)
        log.exception("authorize failed for %s %r", request.method, request.scope["path"])
        failure = Unavailable("the app's authorize function failed; see the server's log")
        return error_response(failure, 500)


def _answer_for(error: HTTPException) -> Response:
    status, detail = error.status_code, str(error.detail)
    if status in (401, 403):
        return _deny(status, detail, dict(error.headers or {}))
    problem = Problem("about:blank", "The app refused the request", status, detail)
    return problem_response(problem, error.headers)


class _SharedBody:
    """Lets `authorize` read the body, as it must to check a signature, before the endpoint does."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._size = 0

    async def record(self) -> Message:
        self._messages.append(message := await self._receive())
        self._size += len(message.get("body", b""))
        if self._size > MAX_BYTES:
            raise TooLarge(f"body: is over the limit of {MAX_BYTES:,} bytes", "body")
        return message

    async def replay(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()


def _deny(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return error_response(AccessDenied(detail), status, headers)
