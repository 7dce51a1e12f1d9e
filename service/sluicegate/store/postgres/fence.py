"""Puts a step's record in a handler's own transaction; see `rules/transaction.sql`."""

import sys
from typing import Any

import msgspec
from msgspec import Struct

from sluicegate.errors import InvalidCall
from sluicegate.store.commands import NewRecord
from sluicegate.store.constants import ANOTHER_DATABASE, STEP_REFUSED
from sluicegate.store.postgres import drivers

_SERIALIZATION_FAILURE = "40001"


class PostgresFence(Struct, frozen=True):
    """See `models.records.Fence`. A process handler gets it pickled."""

    begin_step: str  # These two are the rules' installed names.
    end_step: str
    node: str
    record: NewRecord

    def connection_of(self, manager: Any, value: Any) -> Any:
        connection = _find_connection(manager, value)
        try:
            driver = drivers.driver_of(connection)
        except TypeError as error:
            raise self._refusal(f"begin's {error}") from None
        bind = getattr(connection, "bind", connection) if driver == "sqlalchemy" else None
        if bind and bind.dialect.name != "postgresql":
            raise self._refusal(ANOTHER_DATABASE)
        return connection

    def begin(self, connection: Any) -> Any:
        return self._call(connection, self.begin_step, node=self.node)

    def end(self, connection: Any, result: str, seconds: float) -> Any:
        return self._call(connection, self.end_step, value=result, seconds_ago=seconds)

    def is_conflict(self, error: Exception) -> bool:
        code, cause = drivers.cause_of(error)
        message = str(cause).partition("\n")[0]
        if code == STEP_REFUSED:
            raise self._refusal(message.rpartition("'>: ")[2]) from None  # SQLAlchemy adds a class.
        schema, _, function = self.begin_step.replace('"', "").rpartition(".")
        if code in drivers.NO_SUCH_SCHEMA_OR_FUNCTION and (
            function in message or f'"{schema}"' in message
        ):
            raise self._refusal(ANOTHER_DATABASE) from None
        return code == _SERIALIZATION_FAILURE

    def _call(self, connection: Any, function: str, **fields: object) -> Any:
        body = msgspec.json.encode(msgspec.structs.asdict(self.record) | fields).decode()
        call = drivers.call if drivers.is_async(connection) else drivers.call_blocking
        return call(connection, function, body)

    def _refusal(self, reason: str) -> InvalidCall:
        return InvalidCall(f"the transaction {self.record.name!r} was refused: {reason}")


def _find_connection(manager: Any, value: Any) -> Any:
    if hasattr(value, "execute") or hasattr(value, "cursor"):
        return value
    if value is not None:  # A transaction of SQLAlchemy or psycopg.
        return getattr(value, "session", None) or getattr(value, "connection", value)
    if type(manager).__module__ == "asyncpg.transaction":
        return manager._connection  # It has no public way to its connection.
    db = sys.modules.get("django.db")
    if db and sys.modules["django.conf"].settings.configured:  # An `atomic`, perhaps wrapped.
        connection = db.connections[getattr(manager, "using", None) or db.DEFAULT_DB_ALIAS]
        return connection if connection.in_atomic_block else None
    return None
