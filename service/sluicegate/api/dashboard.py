"""Serves the dashboard's static files. They hold no data, so anyone may have them."""

import base64
import hashlib
import re
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.staticfiles import StaticFiles

_FOLDER = Path(__file__).parents[1] / "dashboard"
_PAGE = "index.html"


def dashboard_routes() -> list[BaseRoute]:
    files = StaticFiles(directory=_FOLDER, follow_symlink=True)
    headers = {
        "content-security-policy": _policy((_FOLDER / _PAGE).read_text("utf-8")),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",  # An upgrade must never mix old and new modules.
    }

    async def serve(request: Request) -> Response:
        name = request.path_params.get("name")
        if name == _PAGE:  # The page's relative links work only from the root.
            raise HTTPException(404)
        response = await files.get_response(name or _PAGE, request.scope)
        response.headers.update(headers)
        return response

    return [Route(path, serve, include_in_schema=False) for path in ("/", "/dashboard/{name:path}")]


def _policy(page: str) -> str:
    """Allows our own files and the page's one inline script. No string may become markup."""
    [script] = re.findall("<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self';"
        " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
