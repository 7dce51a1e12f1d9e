"""Serves the dashboard's static files."""

from starlette.routing import BaseRoute


def dashboard_routes() -> list[BaseRoute]:
    return []
