"""The routes that pause kinds and groups, set their limits, and list both."""

from collections.abc import Callable
from typing import cast

import msgspec
from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import requests
from sluicegate.api.routes import json_response
from sluicegate.models.limits import LimitOptions
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.ownership.frontend import Frontend


class PauseBody(Struct, forbid_unknown_fields=True):
    """Give either `kind` or `group`."""

    kind: str | None = None
    group: str | int | None = None


class LimitsBody(PauseBody, forbid_unknown_fields=True):
    """Give either `kind` or `group`. A limit that is left out stays, and null is the code's."""

    limit: int | UnsetType | None = UNSET
    rate: tuple[int, float] | UnsetType | None = UNSET
    capacity: int | UnsetType | None = UNSET


_pause_decoder = msgspec.json.Decoder(PauseBody)
_limits_decoder = msgspec.json.Decoder(LimitsBody)


class SteeringRoutes:
    def __init__(self, node: Callable[[], Frontend]) -> None:
        self._node = node

    async def pause(self, request: Request) -> Response:
        return await self._set_paused(request, True)

    async def resume(self, request: Request) -> Response:
        return await self._set_paused(request, False)

    async def set_limits(self, request: Request) -> Response:
        given = msgspec.to_builtins(
            requests.decode(_limits_decoder, await requests.read_body(request))
        )
        kind, group = given.pop("kind"), given.pop("group")
        return json_response(
            await self._node().operations.set_limits(kind, group, cast(LimitOptions, given))
        )

    async def limits(self, request: Request) -> Response:
        return json_response(await self._node().operations.limits(*_read_page(request)))

    async def groups(self, request: Request) -> Response:
        return json_response(await self._node().operations.groups(*_read_page(request)))

    async def _set_paused(self, request: Request, paused: bool) -> Response:
        body = requests.decode(_pause_decoder, await requests.read_body(request))
        operations = self._node().operations
        change = operations.pause if paused else operations.resume
        return json_response(await change(body.kind, body.group))


def _read_page(request: Request) -> tuple[str | None, int]:
    requests.allow_only(request, "cursor", "limit")
    cursor = request.query_params.get("cursor") or None
    return cursor, requests.read_option(request, "limit", MAX_PAGE_SIZE)
