"""Puts the routes together as a Starlette app."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sluicegate.api import access, problems
from sluicegate.api.dashboard import dashboard_routes
from sluicegate.api.events import reconnect
from sluicegate.api.openapi import openapi_endpoint
from sluicegate.api.overview_routes import OverviewRoutes
from sluicegate.api.routes import Routes
from sluicegate.api.schedule_routes import ScheduleRoutes
from sluicegate.api.steering_routes import SteeringRoutes
from sluicegate.common.settings import Settings
from sluicegate.errors import SluicegateError
from sluicegate.handlers.catalog import Catalog
from sluicegate.ownership.node import Node

Endpoint = Callable[[Request], Awaitable[Response]]


class _Resource:
    """One path: checks access, calls the method's endpoint, and turns errors into problems."""

    def __init__(self, endpoints: dict[str, Endpoint], guard: Settings | None) -> None:
        self._endpoints = endpoints | ({"HEAD": endpoints["GET"]} if "GET" in endpoints else {})
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = access.refusal(scope, self._guard) if self._guard else None
        if response is None:
            try:
                response = await self._endpoints[scope["method"]](Request(scope, receive))
            except SluicegateError as error:
                response = reconnect(scope, error) or problems.respond(problems.describe(error))
                error.__traceback__ = None  # a cycle, if it came through a task or a channel
        await response(scope, receive, send)


class _App(Starlette):
    """Takes the busiest path straight to its resource, which handles its own errors."""

    submissions: _Resource

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_submission = (
            scope.get("method") == "POST"
            and scope["path"] == scope.get("root_path", "") + "/tasks"
            and not self.user_middleware
        )
        await (self.submissions if is_submission else super().__call__)(scope, receive, send)


def create_app(
    catalog: Catalog,
    settings: Settings,
    node: Callable[[], Node],
    lifespan: Callable[[Starlette], AbstractAsyncContextManager[None]],
) -> Starlette:
    def route(path: str, *, guarded: bool = True, **endpoints: Endpoint) -> Route:
        resource = _Resource(endpoints, settings if guarded else None)
        return Route(path, resource, methods=list(endpoints))

    routes = Routes(catalog, node)
    views = OverviewRoutes(catalog, node)
    schedules = ScheduleRoutes(catalog, node)
    steering = SteeringRoutes(node)
    app = _App(
        routes=[
            route("/tasks", POST=routes.submit, GET=routes.page),
            route("/tasks/{id}", GET=routes.get),
            route("/tasks/{id}/cancel", POST=routes.cancel),
            route("/tasks/{id}/retry", POST=routes.retry),
            route("/tasks/{id}/attempts", GET=routes.attempts),
            route("/tasks/{id}/events", GET=routes.events),
            route("/tasks/{id}/signals/{name:path}", POST=routes.signal),
            route("/tasks/{id}/output", GET=routes.output),
            route("/tasks/{id}/steps", GET=routes.steps),
            route("/count", GET=routes.count),
            route("/bulk/retry", POST=partial(routes.bulk, "retry")),
            route("/bulk/cancel", POST=partial(routes.bulk, "cancel")),
            route("/bulk/delete", POST=partial(routes.bulk, "delete")),
            route("/batches", POST=routes.submit_batch),
            route("/schedules", GET=schedules.page),
            route("/schedules/{name}", PUT=schedules.set, DELETE=schedules.remove),
            route("/schedules/{name}/pause", POST=schedules.pause),
            route("/schedules/{name}/resume", POST=schedules.resume),
            route("/schedules/{name}/run", POST=schedules.run),
            route("/pause", POST=steering.pause),
            route("/resume", POST=steering.resume),
            route("/limits", GET=steering.limits, PATCH=steering.set_limits),
            route("/groups", GET=steering.groups),
            route("/overview", GET=routes.overview),
            route("/overview/history", GET=views.history),
            route("/overview/failures", GET=views.failures),
            route("/overview/holdups", GET=views.holdups),
            route("/overview/steps", GET=views.steps),
            route("/overview/form", GET=views.form),
            route("/metrics", GET=routes.metrics),
            route("/openapi.json", GET=openapi_endpoint(catalog, settings)),
            route("/healthz", GET=routes.alive, guarded=False),
            route("/readyz", GET=routes.ready, guarded=False),
            *dashboard_routes(),
        ],
        exception_handlers={HTTPException: _on_routing_error},
        middleware=access.cross_origin(settings),
        lifespan=lifespan,
    )
    app.submissions = _Resource({"POST": routes.submit}, settings)
    return app


async def _on_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return problems.respond(problems.describe_routing(error), error.headers)
