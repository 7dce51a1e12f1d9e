"""The routes under `/schedules`."""

from collections.abc import Callable

import msgspec
from msgspec import UNSET, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response

from sluicegate.api import requests
from sluicegate.api.routes import json_response, submission_response
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.names import invalid
from sluicegate.models.protocol import PAGE_SIZE, ScheduleRemoval
from sluicegate.ownership.frontend import Frontend
from sluicegate.schedules.schedule import Schedule


class ScheduleBody(Struct, forbid_unknown_fields=True):
    """Give either `cron` or `every`. Durations are seconds."""

    kind: str | None = None
    input: Raw = UNSET  # type: ignore[assignment]
    cron: str | None = None
    timezone: str = "UTC"
    every: float | None = None
    catch_up: float | None = None
    group: str | int | None = None


class RunBody(Struct, forbid_unknown_fields=True):
    """With an `id` for the task, a resend is harmless."""

    id: str | None = None


_schedule_decoder = msgspec.json.Decoder(ScheduleBody)
_run_decoder = msgspec.json.Decoder(RunBody)


class ScheduleRoutes:
    def __init__(self, catalog: Catalog, node: Callable[[], Frontend]) -> None:
        self._catalog = catalog
        self._node = node

    async def page(self, request: Request) -> Response:
        requests.allow_only(request, "group", "cursor", "limit")
        group, cursor = (request.query_params.get(name) or None for name in ("group", "cursor"))
        limit = requests.read_option(request, "limit", PAGE_SIZE)
        return json_response(await self._node().operations.schedules(group, cursor, limit))

    async def set(self, request: Request) -> Response:
        body = requests.decode(_schedule_decoder, await requests.read_body(request))
        options = msgspec.structs.asdict(body)
        try:
            draft = self._catalog.draft(options.pop("kind"), options.pop("input"))
        except UnicodeDecodeError:
            raise invalid("body", "is not valid UTF-8") from None
        draft = self._catalog.for_schedule(draft)
        schedule = Schedule.checked(request.path_params["name"], draft, **options)
        return json_response(await self._node().operations.set_schedule(schedule))

    async def remove(self, request: Request) -> Response:
        removed = await self._node().operations.remove_schedule(request.path_params["name"])
        return json_response(ScheduleRemoval(removed))

    async def pause(self, request: Request) -> Response:
        return json_response(
            await self._node().operations.pause_schedule(request.path_params["name"])
        )

    async def resume(self, request: Request) -> Response:
        return json_response(
            await self._node().operations.resume_schedule(request.path_params["name"])
        )

    async def run(self, request: Request) -> Response:
        body = requests.decode(_run_decoder, (await requests.read_body(request)).strip() or b"{}")
        submission = await self._node().operations.run_schedule(
            request.path_params["name"], body.id
        )
        return submission_response(request, submission.task, submission.accepted)
