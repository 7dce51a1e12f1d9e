"""Django's ASGI app with a worker inside it, for a site that runs in one container."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from django.core import asgi
from django.core.exceptions import ImproperlyConfigured
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from sluicegate.django.backend import backends

__all__ = ["get_asgi_application"]

log = logging.getLogger("sluicegate")

_NO_LIFESPAN = (
    "no task will run here, as the server has not sent ASGI's lifespan events: use uvicorn,"
    " hypercorn or granian with lifespan on, or run `manage.py sluicegate work` beside it"
)


def get_asgi_application(backend: str = "default") -> ASGIApp:
    """Django's function of this name. The app also runs that backend's tasks while it is served.

    Raises `ImproperlyConfigured` if the backend is not Sluicegate's.
    """
    site: Any = asgi.get_asgi_application()
    own = next((each for each in backends() if each.alias == backend), None)
    if own is None:
        raise ImproperlyConfigured(f"TASKS[{backend!r}] is not a sluicegate.django.Backend")
    should_warn = True

    @asynccontextmanager
    async def working(_: object) -> AsyncIterator[None]:
        nonlocal should_warn
        should_warn = False
        # Finding the tasks imports the project, which may use the ORM, as no event loop may.
        async with await asyncio.to_thread(lambda: own.service):
            yield

    worker = Router(lifespan=working)

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal should_warn
        if scope["type"] == "lifespan":
            await worker(scope, receive, send)
            return
        if should_warn:
            should_warn = False
            log.error(_NO_LIFESPAN)
        await site(scope, receive, send)

    return application
