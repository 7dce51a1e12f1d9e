"""Stores a task through the caller's own PostgreSQL connection, in the caller's transaction.

The drivers are told apart by their packages, so that none has to be installed.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sluicegate.errors import InvalidRequest, StoreError
from sluicegate.models.settings import Settings
from sluicegate.models.submits import NewTask
from sluicegate.store import rows
from sluicegate.store.address import in_schema
from sluicegate.store.constants import FORMAT

_SUPPORTED = "a connection of asyncpg, psycopg, psycopg2, Django or SQLAlchemy, or a session"

_NO_SUCH_SCHEMA_OR_FUNCTION = ("3F000", "42883")

Staged = tuple[bool, rows.StoredTask | None, int | None]
"""Whether the task is new, the stored task with its id, and its group's capacity if that is full.

There is no task if it found no room.
"""


async def stage(connection: Any, new: NewTask, settings: Settings) -> Staged:
    driver, arguments = _driver(connection), (_submission(new, settings), settings.capacity)
    if not _is_async(connection):
        raise TypeError("this connection blocks: use service.blocking.submit")
    with _naming_a_missing_store():
        if driver == "asyncpg":
            return _read(
                await connection.fetchval(_statement(settings.schema, "$1, $2"), *arguments)
            )
        if driver == "sqlalchemy":
            return _read(await connection.scalar(_sqlalchemy_statement(settings, *arguments)))
        async with _cursor(driver, connection) as cursor:
            await cursor.execute(_statement(settings.schema, "%s, %s"), arguments)
            return _read((await cursor.fetchone())[0])


def stage_blocking(connection: Any, new: NewTask, settings: Settings) -> Staged:
    driver, arguments = _driver(connection), (_submission(new, settings), settings.capacity)
    if _is_async(connection):
        raise TypeError("this connection is asynchronous: use await submit")
    with _naming_a_missing_store():
        if driver == "sqlalchemy":
            return _read(connection.scalar(_sqlalchemy_statement(settings, *arguments)))
        with _cursor(driver, connection) as cursor:
            cursor.execute(_statement(settings.schema, "%s, %s"), arguments)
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


def _submission(new: NewTask, settings: Settings) -> str:
    for option in ("debounce", "unique"):  # Both need the lock that only a node's commit takes.
        if getattr(new, option):
            raise InvalidRequest(f"{option}: does not work with connection=", option)
    fields = msgspec.to_builtins(new) | {
        "waiting_capacity": settings.waiting_capacity,
        "group_capacity": settings.group_capacity,
    }
    return msgspec.json.encode(fields).decode()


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
def _statement(schema: str, placeholders: str) -> str:
    return in_schema(f"SELECT sluicegate.stage_task_{FORMAT}({placeholders})", schema)


def _sqlalchemy_statement(settings: Settings, submission: str, capacity: int) -> Any:
    from sqlalchemy import text

    sql = text(_statement(settings.schema, ":submission, :capacity"))
    return sql.bindparams(submission=submission, capacity=capacity)


def _read(answer: str) -> Staged:
    is_new, row, group_capacity = msgspec.json.decode(answer)
    return is_new, row and rows.read_task(row), group_capacity
