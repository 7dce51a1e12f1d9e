"""Stores tasks through the caller's own PostgreSQL connection, in the caller's transaction.

The drivers are told apart by their packages, so that none has to be installed.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from sluicegate.errors import StoreError
from sluicegate.models.settings import Settings
from sluicegate.models.submits import NewTask
from sluicegate.store import rows
from sluicegate.store.address import in_schema
from sluicegate.store.commands import Admit
from sluicegate.store.constants import FORMAT

_SUPPORTED = "a connection of asyncpg, psycopg, psycopg2, Django or SQLAlchemy, or a session"

_NO_SUCH_SCHEMA_OR_FUNCTION = ("3F000", "42883")


class Staged(NamedTuple):
    """What became of one task. With no `stored`, it found no room."""

    is_new: bool
    stored: rows.StoredTask | None  # The task with its id.
    group_capacity: int | None  # Given only if its group is full.
    is_left_out: bool  # A duplicate, past the limit on the size of an answer.


async def stage(connection: Any, tasks: Sequence[NewTask], settings: Settings) -> list[Staged]:
    """The tasks have distinct ids, and none has `debounce` or `unique`."""
    driver, body = _driver(connection), _body(tasks, settings)
    if not _is_async(connection):
        raise TypeError("this connection blocks: use service.blocking.submit")
    with _naming_a_missing_store():
        if driver == "asyncpg":
            return _read(await connection.fetchval(_statement(settings.schema, "$1"), body))
        if driver == "sqlalchemy":
            return _read(await connection.scalar(_sqlalchemy_statement(settings, body)))
        async with _cursor(driver, connection) as cursor:
            await cursor.execute(_statement(settings.schema, "%s"), [body])
            return _read((await cursor.fetchone())[0])


def stage_blocking(connection: Any, tasks: Sequence[NewTask], settings: Settings) -> list[Staged]:
    driver, body = _driver(connection), _body(tasks, settings)
    if _is_async(connection):
        raise TypeError("this connection is asynchronous: use await submit")
    with _naming_a_missing_store():
        if driver == "sqlalchemy":
            return _read(connection.scalar(_sqlalchemy_statement(settings, body)))
        with _cursor(driver, connection) as cursor:
            cursor.execute(_statement(settings.schema, "%s"), [body])
            return _read(cursor.fetchone()[0])


@contextmanager
def _naming_a_missing_store() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # SQLAlchemy and Django wrap their driver's error.
        cause = getattr(error, "orig", None) or error.__cause__ or error
        code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if code not in _NO_SUCH_SCHEMA_OR_FUNCTION:
            raise
        raise StoreError(
            "this connection's database has no store of this release: run `sluicegate migrate`"
        ) from error


def _body(tasks: Sequence[NewTask], settings: Settings) -> str:
    capacities = settings.capacity, settings.waiting_capacity, settings.group_capacity
    return msgspec.json.encode(Admit([*tasks], *capacities)).decode()


def _driver(connection: Any) -> str:
    # Not a pool or an engine, which would run the statement in a transaction of its own.
    can_execute = hasattr(connection, "execute") or hasattr(connection, "cursor")
    if can_execute and not hasattr(connection, "acquire"):
        for base in type(connection).__mro__:
            package = base.__module__.partition(".")[0]
            if package in ("asyncpg", "psycopg", "sqlalchemy"):
                return package
            if package in ("psycopg2", "django") and hasattr(connection, "commit"):
                if (vendor := getattr(connection, "vendor", "postgresql")) != "postgresql":
                    raise TypeError(f"connection must be to PostgreSQL, not to {vendor}")
                return package
    raise TypeError(f"connection must be {_SUPPORTED}, not {type(connection).__name__}")


def _is_async(connection: Any) -> bool:
    # The connections of an asyncpg pool wrap its methods in plain functions.
    execute = getattr(connection, "execute", None)
    return execute is not None and inspect.iscoroutinefunction(inspect.unwrap(execute))


def _cursor(driver: str, connection: Any) -> Any:
    """One that takes `%s` and gives tuples, whichever factories the connection has."""
    if driver == "django":
        return connection.cursor()
    if driver == "psycopg2":
        return connection.cursor(cursor_factory=sys.modules["psycopg2"].extensions.cursor)
    psycopg = sys.modules["psycopg"]
    cursor = psycopg.AsyncCursor if _is_async(connection) else psycopg.Cursor
    # A cursor stands for its connection.
    return cursor(connection.connection, row_factory=psycopg.rows.tuple_row)


@functools.cache
def _statement(schema: str, placeholder: str) -> str:
    return in_schema(f"SELECT sluicegate.stage_tasks_{FORMAT}({placeholder})", schema)


def _sqlalchemy_statement(settings: Settings, body: str) -> Any:
    from sqlalchemy import text

    return text(_statement(settings.schema, ":body")).bindparams(body=body)


def _read(answer: str) -> list[Staged]:
    return [
        Staged(is_new, row and rows.read_task(row), *rest)
        for is_new, row, *rest in msgspec.json.decode(answer)
    ]
