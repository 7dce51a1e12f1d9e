"""Notices when a wait would roll back the writes of a step that is recorded.

A replay skips such a step, so its writes would be lost. Its connection may be anywhere, and its
transaction may have begun by itself. So when a step returns, the connections that its function can
reach are noted if they are in a transaction. Only one that has written refuses a wait, since a
transaction that has only read loses nothing.

A step's backoff counts as a wait. This module knows the connections of the `_DRIVERS`. It also
finds an explicit block around a call, such as Django's `atomic`, in which even a step is refused.
"""

import asyncio
import sqlite3
import sys
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from sluicegate.context import Context
from sluicegate.runtime import interpreter
from sluicegate.runtime.reach import reachable

_DRIVERS = ("sqlalchemy", "asyncpg", "psycopg", "psycopg2", "sqlite3")
_IN_TRANSACTION = (2, 3)  # libpq's INTRANS and INERROR.
_HAS_WRITTEN = "SELECT true WHERE pg_current_xact_id_if_assigned() IS NOT NULL"


class LeftOpen(NamedTuple):
    connection: Any
    transaction: Any  # Only SQLAlchemy has an object for it.
    step: str
    task: "weakref.ref[asyncio.Task[Any]] | None"


# What this branch and its ancestors left open. A sibling that still runs may yet commit its own.
_own: ContextVar[tuple[LeftOpen, ...]] = ContextVar("sluicegate_left_open", default=())


def open_block(blocks: bool) -> str | None:
    """Names a transaction block that the caller is in, which may yet be rolled back."""
    db = sys.modules.get("django.db")
    if blocks and db and sys.modules["django.conf"].settings.configured:
        connections = db.connections.all(initialized_only=True)
        if any(each.in_atomic_block for each in connections):
            return "transaction.atomic()"
    for name, value in _local_variables():
        if (driver := _driver_of(type(value))) and _is_in_block(driver, value):
            return f"the transaction on {name!r}"
    return None


def open_connections(function: Any) -> list[Any]:
    """Those of a step's function, or of the handler's variables, that are in a transaction."""
    with suppress(Exception):  # A strange object, or one that a thread changes, fails no step.
        variables = [value for _, value in _local_variables()]
        found = reachable(function, variables, _driver_of, _is_wrapper)
        found += [each for each in variables if _driver_of(type(each))]
        return found and [*filter(_is_open, dict.fromkeys(map(_connection_of, found)))]
    return []


async def note(context: Context, step: str, connections: list[Any], *, blocks: bool) -> None:
    """Notes the transactions that a step has left open."""
    for connection in filter(_is_open, connections):
        transaction = None
        # SQLAlchemy is asked now, as it cannot serve two branches that wait at once.
        if _driver_of(type(connection)) == "sqlalchemy":
            transaction = connection.get_transaction()
            is_noted = any(each.transaction is transaction for each in _own.get())
            if is_noted or not await _has_written(connection, blocks):
                continue
        task = None if blocks else asyncio.current_task()
        new = LeftOpen(connection, transaction, step, weakref.ref(task) if task else None)
        _own.set((*_others(_own.get(), connection), new))
        context._left_open = (*_others(context._left_open, connection), new)


async def step_at_risk(context: Context, *, blocks: bool) -> str | None:
    """Names a step whose transaction is still open and has written."""
    if not context._left_open:
        return None
    noted: list[LeftOpen] = [*_own.get(), *filter(_is_orphaned, context._left_open)]
    for connection, transaction, step, _ in noted:
        if transaction is not None:
            if connection.get_transaction() is transaction:
                return step
        elif _is_open(connection) and await _has_written(connection, blocks):
            return step
    return None


def _local_variables() -> list[tuple[str, Any]]:
    """The handler's. A value whose class cannot be hashed is no connection, and is left out."""
    return [each for each in interpreter.variables() if type(type(each[1])).__hash__ is not None]


def _others(noted: tuple[LeftOpen, ...], connection: Any) -> list[LeftOpen]:
    return [each for each in noted if each.connection is not connection and _is_open(each[0])]


def _is_orphaned(noted: LeftOpen) -> bool:
    return noted.task is not None and ((task := noted.task()) is None or task.done())


def _find_driver(cls: type) -> str | None:
    """The package of a connection, a session or a cursor."""
    if not _has_any(cls, "execute", "cursor"):
        return None
    packages = {str(each.__module__).partition(".")[0] for each in cls.__mro__}
    return next((each for each in _DRIVERS if each in packages), None)


_driver_of: Callable[[type], str | None] = lru_cache(maxsize=1024)(_find_driver)


@lru_cache(maxsize=1024)
def _is_wrapper(cls: type) -> bool:
    """Whether a library's class may hold a connection, as those of aiosqlite and peewee do."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_installed = isinstance(file, str) and interpreter.is_installed(file)
    return is_installed and _has_any(cls, "execute", "cursor")


def _has_any(cls: type, *names: str) -> bool:
    """`hasattr` would run a metaclass's code."""
    return any(name in vars(base) for base in cls.__mro__ for name in names)


def _is_in_block(driver: str, value: Any) -> bool:
    """Whether the value is a connection or session inside an explicit transaction block.

    A transaction that a query began by itself does not count, as it may only have read.
    """
    if driver == "asyncpg":
        connection = getattr(value, "_con", value)  # A pool's proxy has none once it is released.
        return getattr(connection, "_top_xact", None) is not None
    if driver == "psycopg":
        return bool(getattr(value, "_num_transactions", 0))
    if driver == "sqlalchemy" and hasattr(type(value), "in_transaction"):
        begun = getattr(value, "sync_session", None) or getattr(value, "sync_connection", value)
        transaction = begun and begun.get_transaction()
        origin = getattr(transaction, "origin", None)  # Only a session's transaction has one.
        if origin:
            return bool(origin.name != "AUTOBEGIN")
        return transaction is not None and transaction is begun._trans_context_manager
    return False


def _connection_of(value: Any) -> Any:
    """What holds the transaction. For SQLAlchemy, that is a blocking session or connection."""
    kind = type(value)
    if _driver_of(kind) != "sqlalchemy":
        return value.connection if hasattr(kind, "fetchone") else value
    if hasattr(kind, "remove"):  # A scoped session.
        with suppress(RuntimeError):  # Its scope may be a request, or an asyncio task.
            value = value.registry() if value.registry.has() else None
    return getattr(value, "sync_session", None) or getattr(value, "sync_connection", value)


def _is_open(connection: Any) -> bool:
    with suppress(Exception):  # It is closed, or is a pool or a statement.
        match _driver_of(type(connection)):
            case "sqlalchemy":
                return bool(connection.in_transaction())
            case "asyncpg":
                return connection.is_in_transaction() and not connection.is_closed()
            case "sqlite3":
                return bool(connection.in_transaction and connection.total_changes)
            case "psycopg" | "psycopg2":
                return connection.info.transaction_status in _IN_TRANSACTION
    return False


async def _has_written(connection: Any, blocks: bool) -> bool:
    """Whether an open transaction has written. True where the database cannot be asked.

    asyncpg is not asked, since it begins no transaction for a read.
    """
    with suppress(Exception):  # The transaction has failed, and can only be rolled back.
        match _driver_of(type(connection)):
            case "sqlalchemy":
                return await _alchemy_has_written(connection, blocks)
            case "sqlite3":
                return _sqlite_has_written(connection)
            case "psycopg" | "psycopg2" if not hasattr(connection, "__aexit__"):
                with connection.cursor() as cursor:
                    cursor.execute(_HAS_WRITTEN)
                    return bool(cursor.rowcount)
            case "psycopg" if not blocks:
                return bool((await connection.execute(_HAS_WRITTEN)).rowcount)
    return True


def _sqlite_has_written(connection: sqlite3.Connection) -> bool:
    """Python cannot ask for that, but SQLite copies no page of a database that is being written."""
    statuses = []

    def stop(status: int, *_: int) -> None:
        statuses.append(status)
        raise InterruptedError

    with closing(sqlite3.connect(":memory:")) as copy, suppress(InterruptedError, sqlite3.Error):
        connection.backup(copy, pages=1, progress=stop)
    if not statuses:  # The connection is another thread's. One with this setting is always open.
        return getattr(connection, "autocommit", None) is not False
    return statuses[0] in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


async def _alchemy_has_written(begun: Any, blocks: bool) -> bool:
    connections = {begun}
    if hasattr(begun, "dirty"):  # A session, which writes its objects only when it flushes.
        if begun.new or begun.deleted or any(map(begun.is_modified, begun.dirty)):
            return True
        connections = {each[0] for each in begun.get_transaction()._connections.values()}
    for each in connections:
        if each.dialect.name == "sqlite":
            has_written = each.connection.driver_connection.in_transaction
        elif each.dialect.name != "postgresql" or (each.dialect.is_async and blocks):
            has_written = not each._is_autocommit_isolation()
        elif each.dialect.is_async:
            spawn = sys.modules["sqlalchemy.util"].greenlet_spawn
            has_written = (await spawn(each.exec_driver_sql, _HAS_WRITTEN)).scalar()
        else:
            has_written = each.exec_driver_sql(_HAS_WRITTEN).scalar()
        if has_written:
            return True
    return False
