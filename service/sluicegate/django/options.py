"""Reads a backend's `OPTIONS`, and finds its store from the project's `DATABASES`."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.tasks.backends.base import BaseTaskBackend
from django.utils.module_loading import import_string

import sluicegate
from sluicegate.django.test_runs import is_testing as is_testing

# Each running task may hold a connection, and PostgreSQL allows 100 in all by default.
CONCURRENCY = 10
CAPACITY = 1_000_000  # Django's callers do not expect a full queue.

_OWN = ("database", "imports", "pooler")  # "pooler" has no effect, but settings may have it.
_PARTS = {"USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port", "NAME": "dbname"}
# Django and psycopg read these entries of a database's OPTIONS. The rest are libpq's.
_NOT_LIBPQS = (
    "assume_role",
    "client_encoding",
    "cursor_factory",
    "isolation_level",
    "pool",
    "prepare_threshold",
    "server_side_binding",
)


def database(backend: BaseTaskBackend) -> str:
    """The alias of the database whose transactions an enqueue follows."""
    alias: str = backend.options.get("database", DEFAULT_DB_ALIAS)
    if alias not in connections.settings:
        raise ImproperlyConfigured(f"database: {alias!r} is not in DATABASES")
    return alias


def imports(backend: BaseTaskBackend) -> list[str]:
    names = backend.options.get("imports", ())
    return [names] if isinstance(names, str) else list(names)


def service_arguments(backend: BaseTaskBackend) -> dict[str, Any]:
    known = inspect.signature(sluicegate.Service).parameters
    arguments = {name: value for name, value in backend.options.items() if name not in _OWN}
    for name in arguments.keys() - known.keys():
        choices = ", ".join(sorted([*known, *_OWN]))
        raise ImproperlyConfigured(f"{name!r} is not an option; the options are {choices}")
    if is_testing():
        # No test may reach a real worker. One task at a time suits an in-memory database.
        store = ":memory:"  # Each test then gets a `TestStore`.
        arguments |= {"store": store, "schema": "sluicegate", "concurrency": 1, "queues": None}
    elif not arguments.get("store"):  # An empty one may come from a variable that is not set.
        arguments["store"] = postgres_address(backend) or _file(backend)
    elif str(arguments["store"]).strip() == ":memory:":
        raise ImproperlyConfigured("store: no worker could reach :memory:; give a file's path")
    arguments.setdefault("concurrency", min(CONCURRENCY, _pool_size(backend)))
    arguments.setdefault("capacity", CAPACITY)
    arguments["hooks"] = [
        import_string(each)() if isinstance(each, str) else each
        for each in arguments.get("hooks", ())
    ]
    return arguments


def postgres_address(backend: BaseTaskBackend) -> str | None:
    """The address of the backend's database, if that is PostgreSQL."""
    connection = connections[database(backend)]
    if connection.vendor != "postgresql":
        return None
    given = connection.settings_dict
    query = {
        name: value
        for name, value in given["OPTIONS"].items()
        if name not in _NOT_LIBPQS and value is not None
    }
    # As in Django, a setting wins over the same entry in OPTIONS.
    user, password, host, port, name = (
        str(given[setting] or "") or str(query.get(entry, "")) for setting, entry in _PARTS.items()
    )
    query = {entry: value for entry, value in query.items() if entry not in _PARTS.values()}
    query |= {entry: value for entry, value in {"host": host, "port": port}.items() if value}
    if role := given["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        query["options"] = f"{query.get('options', '')} -c role={escaped}".strip()
    login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
    place = _place(query)
    path = f"/{quote(name, safe='')}" if name else ""
    return f"postgresql://{login and login + '@'}{place}{path}?{urlencode(query, quote_via=quote)}"


def _place(query: dict[str, Any]) -> str:
    """Moves a single host from the query to its usual place, where messages show it."""
    host = query.get("host", "/")
    if "/" in host or "," in host:
        return ""
    del query["host"]
    port = query.pop("port", None)
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _file(backend: BaseTaskBackend) -> Path:
    """The SQLite store's path. It is absolute, as the site and a worker may not share a folder."""
    connection: Any = connections[database(backend)]
    if connection.vendor == "sqlite" and not connection.is_in_memory_db():
        path = Path(connection.settings_dict["NAME"])
        if path.is_absolute():
            return path.with_name("sluicegate.db")
    if folder := getattr(settings, "BASE_DIR", None):
        return Path(folder).absolute() / "sluicegate.db"
    raise ImproperlyConfigured("store: give a file's path, as there is no BASE_DIR to keep one in")


def _pool_size(backend: BaseTaskBackend) -> int:
    """A task beyond the size of Django's pool would wait for a connection, and might time out."""
    pool = connections[database(backend)].settings_dict["OPTIONS"].get("pool")
    if not pool:
        return CONCURRENCY
    sizes = pool if isinstance(pool, Mapping) else {}
    return int(sizes.get("max_size") or sizes.get("min_size") or 4)  # 4 is psycopg's default.
