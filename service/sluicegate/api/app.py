"""Makes a Starlette app from the table of operations."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sluicegate.api import access, grants, reconnects
from sluicegate.api.dashboard import dashboard_routes
from sluicegate.api.operations import OPERATIONS, SUBMIT, Operation
from sluicegate.api.responses import error_response, problem_response
from sluicegate.api.routes import Api, endpoint_for
from sluicegate.errors import OutcomeUnknown, SluicegateError, Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.protocol import Problem
from sluicegate.models.settings import Settings
from sluicegate.ownership.frontend import Frontend

Lifespan = Callable[[Starlette], AbstractAsyncContextManager[None]]


class _Resource:
    """One path: checks access, calls the method's endpoint, and turns errors into problems."""

    def __init__(self, api: Api, operations: list[Operation[Any]]) -> None:
        self._api = api
        self.methods = {each.method: (each, endpoint_for(each)) for each in operations}
        if "GET" in self.methods:
            self.methods["HEAD"] = self.methods["GET"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, (operation, endpoint) = self._api, self.methods[scope["method"]]
        try:
            admitted = await access.admit(scope, receive, operation, api.settings(), api.node)
            if isinstance(admitted, Request):
                response = await endpoint(api, admitted)
            elif admitted.status_code >= 500 or admitted.status_code == 429:
                # The sign-in often shares the store's database, and so its outages.
                response = _reconnect(scope, Unavailable("the app's sign-in failed")) or admitted
            else:
                response = admitted
        except SluicegateError as error:
            response = _reconnect(scope, error) or error_response(error)
            error.__traceback__ = None  # Breaks the cycle of an error from a task or a channel.
        except asyncio.CancelledError:  # The server is stopping, and would answer with a 500.
            unknown = OutcomeUnknown("the server stopped before it had the answer")
            response = _reconnect(scope, unknown) or error_response(unknown)
            await response(scope, receive, send)
            raise
        await response(scope, receive, send)


class _App(Starlette):
    """Reads the settings for each request, so that `configure` reaches an app that is mounted."""

    def __init__(self, api: Api, lifespan: Lifespan) -> None:
        by_path: dict[str, list[Operation[Any]]] = {}
        for operation in OPERATIONS:
            by_path.setdefault(operation.path, []).append(operation)
        resources = {path: _Resource(api, operations) for path, operations in by_path.items()}
        routes = [Route(path, each, methods=[*each.methods]) for path, each in resources.items()]
        super().__init__(
            routes=[*routes, *dashboard_routes()],
            exception_handlers={HTTPException: _on_routing_error},
            lifespan=lifespan,
        )
        self._settings = api.settings
        self._submissions = resources[SUBMIT.path]
        self._with_cors = lru_cache(maxsize=1)(partial(access.cross_origin, super().__call__))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[access.HOST_APP] = scope.get("app", self)  # Starlette is about to replace it.
        if scope.get("query_string"):
            grants.take_from_url(scope)
        if origins := self._settings().origins:
            await self._with_cors(origins)(scope, receive, send)
        elif (
            scope.get("method") == "POST"
            and scope["path"] == scope.get("root_path", "") + SUBMIT.path
            and not self.user_middleware
        ):  # The busiest path goes straight to its resource, which handles its own errors.
            await self._submissions(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


def create_app(
    catalog: Catalog,
    settings: Callable[[], Settings],
    node: Callable[[], Frontend],
    lifespan: Lifespan,
) -> Starlette:
    grants.keep_out_of_logs()
    return _App(Api(catalog, settings, node), lifespan)


def _reconnect(scope: Scope, error: SluicegateError) -> Response | None:
    """The answer that keeps an `EventSource` trying, if one has asked and the error may pass."""
    if isinstance(error, Unavailable) and reconnects.is_event_source(
        scope["method"], scope["path"], Headers(scope=scope).get("accept", "")
    ):
        # As with a 503, the connection is closed because the node may be short of sockets.
        headers = reconnects.HEADERS | {"connection": "close"}
        return Response(reconnects.try_again(error), headers=headers)
    return None


async def _on_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    allowed = (error.headers or {}).get("Allow")
    detail = f"this path takes {allowed}" if allowed else "no such route; see openapi.json"
    problem = Problem("about:blank", error.detail, error.status_code, detail)
    return problem_response(problem, error.headers)
