"""The routes under /overview, which answer what a dashboard asks about many tasks at once."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import requests
from sluicegate.api.failures import read_failures
from sluicegate.api.form import make_form
from sluicegate.api.history import SPANS, read_history
from sluicegate.api.holdups import Holdups, read_holdups
from sluicegate.api.routes import json_response
from sluicegate.api.schemas import Json, describe_inputs
from sluicegate.api.sharing import SharedReads
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.names import clean_name, invalid
from sluicegate.models.time import to_timestamp
from sluicegate.ownership.frontend import Frontend


class OverviewRoutes:
    def __init__(self, catalog: Catalog, node: Callable[[], Frontend]) -> None:
        self._catalog = catalog
        self._node = node
        self._shared = SharedReads()

    async def history(self, request: Request) -> Response:
        requests.allow_only(request, "span", "kind")
        if (span := _name(request, "span") or "hour") not in SPANS:
            raise invalid("span", f"must be {' or '.join(SPANS)}")
        return json_response(await read_history(self._node().store, span, _name(request, "kind")))

    async def failures(self, request: Request) -> Response:
        requests.allow_only(request, "kind", "since", "fresh")
        store, kind, since = self._node().store, _name(request, "kind"), _since(request)
        return await self._share(request, (kind, since), lambda: read_failures(store, kind, since))

    async def holdups(self, request: Request) -> Response:
        requests.allow_only(request, "fresh")
        node = self._node()
        return await self._share(request, Holdups, lambda: read_holdups(node))

    async def steps(self, request: Request) -> Response:
        requests.allow_only(request, "id", "fresh")
        operations, task_id = self._node().operations, _required(request, "id")

        async def read() -> object:
            return {"steps": await operations.steps(task_id)}

        return await self._share(request, task_id, read)

    async def form(self, request: Request) -> Response:
        requests.allow_only(request, "kind")
        handler = self._catalog.find(_required(request, "kind"))
        schemas: dict[str, Json] = {}
        schema = describe_inputs(handler.signature, "input", schemas)
        return json_response(make_form(handler, schema, schemas))

    async def _share(
        self, request: Request, key: object, read: Callable[[], Awaitable[object]]
    ) -> Response:
        async def encoded() -> bytes:
            return msgspec.json.encode(await read())

        fresh = requests.read_option(request, "fresh", False)
        return json_response(msgspec.Raw(await self._shared.get(key, encoded, fresh=fresh)))


def _name(request: Request, parameter: str) -> str | None:
    given = request.query_params.get(parameter)
    return clean_name(parameter, given) if given else None


def _required(request: Request, parameter: str) -> str:
    if (name := _name(request, parameter)) is None:
        raise invalid(parameter, "is required")
    return name


def _since(request: Request) -> int:
    if not (given := _name(request, "since")):
        return 0
    try:
        return to_timestamp(msgspec.convert(given, Annotated[datetime, msgspec.Meta(tz=True)]))
    except msgspec.ValidationError:
        raise invalid(
            "since", "must be a time with an offset, such as 2030-01-31T09:00:00Z"
        ) from None
