"""The OpenAPI document."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from sluicegate._catalog import Catalog
from sluicegate._settings import Settings


def openapi_endpoint(
    catalog: Catalog, settings: Settings
) -> Callable[[Request], Awaitable[Response]]:
    async def openapi(request: Request) -> Response:
        return JSONResponse({})

    return openapi
