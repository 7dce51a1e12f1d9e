"""Calls a function of the store through a connection that the application owns.

The drivers are told apart by their packages, so that none has to be installed.
"""

import inspect
import sys
from typing import Any

NO_SUCH_SCHEMA_OR_FUNCTION = ("3F000", "42883")
_SUPPORTED = "a connection of asyncpg, psycopg, psycopg2, Django or SQLAlchemy, or a session"


def driver_of(connection: Any) -> str:
    """The name of a connection's package. Raises `TypeError` if we cannot use the connection."""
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


def is_async(connection: Any) -> bool:
    """Raises `TypeError` as `driver_of` does."""
    driver_of(connection)
    # The connections of an asyncpg pool wrap its methods in plain functions.
    execute = getattr(connection, "execute", None)
    return execute is not None and inspect.iscoroutinefunction(inspect.unwrap(execute))


async def call(connection: Any, function: str, body: str) -> Any:
    """Returns the value of `SELECT function(body)`."""
    driver = driver_of(connection)
    if driver == "asyncpg":
        return await connection.fetchval(f"SELECT {function}($1)", body)
    if driver == "sqlalchemy":
        return await connection.scalar(_sqlalchemy_statement(function, body))
    async with _cursor(driver, connection) as cursor:
        await cursor.execute(f"SELECT {function}(%s)", [body])
        return (await cursor.fetchone())[0]


def call_blocking(connection: Any, function: str, body: str) -> Any:
    driver = driver_of(connection)
    if driver == "sqlalchemy":
        return connection.scalar(_sqlalchemy_statement(function, body))
    with _cursor(driver, connection) as cursor:
        cursor.execute(f"SELECT {function}(%s)", [body])
        return cursor.fetchone()[0]


def cause_of(error: BaseException) -> tuple[str | None, BaseException]:
    """The SQLSTATE, and the driver's own error, which SQLAlchemy and Django wrap."""
    for each in (error, getattr(error, "orig", None) or error.__cause__ or error):
        if code := getattr(each, "sqlstate", None) or getattr(each, "pgcode", None):
            return code, each
    return None, error


def _cursor(driver: str, connection: Any) -> Any:
    """A cursor that takes `%s` and gives tuples, whichever factories the connection has."""
    if driver == "django":
        return connection.cursor()
    if driver == "psycopg2":
        return connection.cursor(cursor_factory=sys.modules["psycopg2"].extensions.cursor)
    psycopg = sys.modules["psycopg"]
    cursor = psycopg.AsyncCursor if is_async(connection) else psycopg.Cursor
    # A cursor stands for its connection.
    return cursor(connection.connection, row_factory=psycopg.rows.tuple_row)


def _sqlalchemy_statement(function: str, body: str) -> Any:
    from sqlalchemy import text

    return text(f"SELECT {function}(:body)").bindparams(body=body)
