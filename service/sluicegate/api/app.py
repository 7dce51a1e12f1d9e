"""Puts the routes together as a Starlette app."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial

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
from sluicegate.errors import OutcomeUnknown, SluicegateError, Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.settings import Settings
from sluicegate.ownership.frontend import Frontend

Endpoint = Callable[[Request], Awaitable[Response]]
Operation = tuple[access.Need, Endpoint]
Table = dict[str, dict[str, Operation]]  # by path, then by method
Lifespan = Callable[[Starlette], AbstractAsyncContextManager[None]]


class _Resource:
    """One path: checks access, calls the method's endpoint, and turns errors into problems."""

    def __init__(self, operations: dict[str, Operation], settings: Callable[[], Settings]) -> None:
        self._operations = operations | ({"HEAD": operations["GET"]} if "GET" in operations else {})
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        need, endpoint = self._operations[scope["method"]]
        admitted = await access.admit(scope, receive, self._settings(), need)
        try:
            if isinstance(admitted, Request):
                response = await endpoint(admitted)
            elif admitted.status_code >= 500 or admitted.status_code == 429:
                # The sign-in often shares the store's database, and so its outages.
                response = reconnect(scope, Unavailable("the app's sign-in failed")) or admitted
            else:
                response = admitted
        except SluicegateError as error:
            response = reconnect(scope, error) or problems.respond(problems.describe(error))
            error.__traceback__ = None  # a cycle, if it came through a task or a channel
        except asyncio.CancelledError:  # A server that stops gives up on slow requests, with a 500.
            unknown = OutcomeUnknown("the server stopped before it had the answer")
            response = reconnect(scope, unknown) or problems.respond(problems.describe(unknown))
            await response(scope, receive, send)
            raise
        await response(scope, receive, send)


class _App(Starlette):
    """Reads the settings for each request, so that `configure` reaches an app that is mounted."""

    def __init__(self, table: Table, settings: Callable[[], Settings], lifespan: Lifespan) -> None:
        resources = {path: _Resource(operations, settings) for path, operations in table.items()}
        routes = [Route(path, each, methods=[*table[path]]) for path, each in resources.items()]
        super().__init__(
            routes=[*routes, *dashboard_routes()],
            exception_handlers={HTTPException: _on_routing_error},
            lifespan=lifespan,
        )
        self._settings = settings
        self._submissions = resources["/tasks"]
        self._with_cors = lru_cache(maxsize=1)(partial(access.cross_origin, super().__call__))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[access.HOST_APP] = scope.get("app", self)  # Starlette is about to replace it.
        if origins := self._settings().origins:
            await self._with_cors(origins)(scope, receive, send)
        elif (
            scope.get("method") == "POST"
            and scope["path"] == scope.get("root_path", "") + "/tasks"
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
    def need_of(path: str, method: str) -> access.Need:
        declared = path.replace("signals/{name}", "signals/{name:path}")
        return table[declared][method.upper()][0]

    routes = Routes(catalog, node)
    views = OverviewRoutes(catalog, node)
    schedules = ScheduleRoutes(catalog, node)
    steering = SteeringRoutes(node)
    table: Table = {
        "/tasks": {"POST": ("submit", routes.submit), "GET": ("read", routes.page)},
        "/tasks/{id}": {"GET": ("read", routes.get)},
        "/tasks/{id}/cancel": {"POST": ("cancel", routes.cancel)},
        "/tasks/{id}/retry": {"POST": ("steer", routes.retry)},
        "/tasks/{id}/attempts": {"GET": ("read", routes.attempts)},
        "/tasks/{id}/events": {"GET": ("read", routes.events)},
        "/tasks/{id}/signals/{name:path}": {"POST": ("signal", routes.signal)},
        "/tasks/{id}/output": {"GET": ("read", routes.output)},
        "/tasks/{id}/steps": {"GET": ("read", routes.steps)},
        "/count": {"GET": ("read", routes.count)},
        "/bulk/retry": {"POST": ("steer", partial(routes.bulk, "retry"))},
        "/bulk/cancel": {"POST": ("steer", partial(routes.bulk, "cancel"))},
        "/bulk/delete": {"POST": ("steer", partial(routes.bulk, "delete"))},
        "/batches": {"POST": ("submit", routes.submit_batch)},
        "/schedules": {"GET": ("steer", schedules.page)},
        "/schedules/{name}": {
            "PUT": ("steer", schedules.set),
            "DELETE": ("steer", schedules.remove),
        },
        "/schedules/{name}/pause": {"POST": ("steer", schedules.pause)},
        "/schedules/{name}/resume": {"POST": ("steer", schedules.resume)},
        "/schedules/{name}/run": {"POST": ("steer", schedules.run)},
        "/pause": {"POST": ("steer", steering.pause)},
        "/resume": {"POST": ("steer", steering.resume)},
        "/limits": {"GET": ("steer", steering.limits), "PATCH": ("steer", steering.set_limits)},
        "/groups": {"GET": ("steer", steering.groups)},
        "/overview": {"GET": ("steer", routes.overview)},
        "/overview/history": {"GET": ("steer", views.history)},
        "/overview/failures": {"GET": ("steer", views.failures)},
        "/overview/holdups": {"GET": ("steer", views.holdups)},
        "/overview/steps": {"GET": ("read", views.steps)},
        "/overview/form": {"GET": ("submit", views.form)},
        "/metrics": {"GET": ("steer", routes.metrics)},
        "/openapi.json": {"GET": ("any", openapi_endpoint(catalog, settings, need_of))},
        "/healthz": {"GET": ("nothing", routes.alive)},
        "/readyz": {"GET": ("nothing", routes.ready)},
    }
    return _App(table, settings, lifespan)


async def _on_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return problems.respond(problems.describe_routing(error), error.headers)
