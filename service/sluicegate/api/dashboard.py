"""Serves the dashboard's static files. They hold no data, so they need no token."""

import base64
import hashlib
import re
from importlib import resources
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def dashboard_routes() -> list[BaseRoute]:
    folder = resources.files("sluicegate") / "dashboard"
    page = (folder / "index.html").read_text("utf-8")
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in folder.iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
    headers = {
        "content-security-policy": _policy(page),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",  # so that an upgrade never mixes old and new modules
    }

    async def index(request: Request) -> Response:
        return Response(page, headers=headers, media_type="text/html")

    async def asset(request: Request) -> Response:
        if (found := assets.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        content, media_type = found
        return Response(content, headers=headers, media_type=media_type)

    return [
        Route("/", index, include_in_schema=False),
        Route("/dashboard/{name}", asset, include_in_schema=False),
    ]


def _policy(page: str) -> str:
    """Allows our own files and the page's one inline script. No string may become markup."""
    [script] = re.findall("<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self';"
        " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
