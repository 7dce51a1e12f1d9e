"""A host app with the gated service mounted in it, for plain uvicorn."""

import os

from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support import gated

service = gated.create_service(
    os.environ["STORE"], grace=float(os.environ.get("GRACE", 60)), kill_after=60
)
app = Starlette(routes=[Mount("/jobs", service.app)], lifespan=service.lifespan)
