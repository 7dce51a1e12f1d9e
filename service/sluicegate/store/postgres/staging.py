"""Stores a task through the caller's own PostgreSQL connection, in the caller's transaction.

The drivers are told apart by their packages, so that none has to be installed.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sluicegate.common.settings import Settings
from sluicegate.errors import StoreError
from sluicegate.store import rows
from sluicegate.store.commands import NewTask

_SUPPORTED = "an asyncpg or psycopg connection, or a SQLAlchemy connection or session"

_NO_SUCH_SCHEMA_OR_FUNCTION = ("3F000", "42883")

Staged = tuple[bool, rows.StoredTask | None]
"""Whether the task is new, and the stored task with its id. There is none if the queue is full."""


async def stage(connection: Any, new: NewTask, settings: Settings) -> Staged:
    driver, submission, capacity = (
        _driver(connection),
        _submission(new, settings),
        settings.capacity,
    )
    if not _is_async(connection):
        raise TypeError("this connection blocks: use submit_blocking")
    with _naming_a_missing_store():
        if driver == "asyncpg":
            sql = "SELECT sluicegate.stage_task($1, $2)"
            return _read(await connection.fetchval(sql, submission, capacity))
        result = await _execute(driver, connection, submission, capacity)
    return _read(_only_value(await result.fetchone()) if driver == "psycopg" else result.scalar())


def stage_blocking(connection: Any, new: NewTask, settings: Settings) -> Staged:
    driver, submission, capacity = (
        _driver(connection),
        _submission(new, settings),
        settings.capacity,
    )
    if _is_async(connection):
        raise TypeError("this connection is asynchronous: use await submit")
    with _naming_a_missing_store():
        result = _execute(driver, connection, submission, capacity)
    return _read(_only_value(result.fetchone()) if driver == "psycopg" else result.scalar())


@contextmanager
def _naming_a_missing_store() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps its driver's error.
        if getattr(cause, "sqlstate", None) not in _NO_SUCH_SCHEMA_OR_FUNCTION:
            raise
        raise StoreError(
            "this connection's database has no store of this release: run `sluicegate migrate`"
        ) from error


def _submission(new: NewTask, settings: Settings) -> str:
    fields = msgspec.to_builtins(new) | {"waiting_capacity": settings.waiting_capacity}
    return msgspec.json.encode(fields).decode()


def _driver(connection: object) -> str:
    # Not a pool or an engine, which would run the statement in a transaction of its own.
    if hasattr(connection, "execute") and not hasattr(connection, "acquire"):
        for base in type(connection).__mro__:
            package = base.__module__.partition(".")[0]
            if package in ("asyncpg", "psycopg", "sqlalchemy"):
                return package
    raise TypeError(f"connection must be {_SUPPORTED}, not {type(connection).__name__}")


def _is_async(connection: Any) -> bool:
    # The connections of an asyncpg pool wrap its methods in plain functions.
    return inspect.iscoroutinefunction(inspect.unwrap(connection.execute))


def _execute(driver: str, connection: Any, submission: str, capacity: int) -> Any:
    if driver == "psycopg":
        return connection.execute("SELECT sluicegate.stage_task(%s, %s)", (submission, capacity))
    from sqlalchemy import text

    sql = text("SELECT sluicegate.stage_task(:submission, :capacity)")
    return connection.execute(sql, {"submission": submission, "capacity": capacity})


def _only_value(row: Any) -> Any:
    """Whichever row factory the caller's connection has."""
    if isinstance(row, str):
        return row
    return row["stage_task"] if isinstance(row, dict) else row[0]


def _read(answer: str) -> Staged:
    is_new, row = msgspec.json.decode(answer)
    return is_new, row and rows.read_task(row)
