"""Stores tasks through the caller's own PostgreSQL connection, in the caller's transaction.

Until that transaction ends, a submit of the same id through a node is `Unavailable`. After ten such
ids in one commit, so are the tasks that follow them: see `rules/admit.sql`.
"""

import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from sluicegate.errors import StoreError
from sluicegate.models.settings import Settings
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskId
from sluicegate.store import rows
from sluicegate.store.address import in_schema
from sluicegate.store.commands import Admit
from sluicegate.store.constants import FORMAT
from sluicegate.store.postgres import drivers


class Staged(NamedTuple):
    """What became of one task. With no `stored`, it found no room."""

    is_new: bool
    stored: rows.StoredTask | None  # The task with its id.
    group_capacity: int | None  # Given only if its group is full.
    is_left_out: bool  # A duplicate, past the limit on the size of an answer.


async def stage(connection: Any, tasks: Sequence[NewTask], settings: Settings) -> list[Staged]:
    """The tasks have distinct ids, and none has `debounce` or `unique`."""
    if not drivers.is_async(connection):
        raise TypeError("this connection blocks: use service.blocking.submit")
    function, body = _function("stage_tasks", settings.schema), _body(tasks, settings)
    with _naming_a_missing_store():
        return _read(await drivers.call(connection, function, body))


def stage_blocking(connection: Any, tasks: Sequence[NewTask], settings: Settings) -> list[Staged]:
    if drivers.is_async(connection):
        raise TypeError("this connection is asynchronous: use await submit")
    function, body = _function("stage_tasks", settings.schema), _body(tasks, settings)
    with _naming_a_missing_store():
        return _read(drivers.call_blocking(connection, function, body))


class Transaction(NamedTuple):
    """Asks through the caller's connection. If that blocks, neither method ever suspends."""

    connection: Any
    schema: str

    async def follow(self, staged: TaskId, note: Callable[[str], Awaitable[None]]) -> None:
        """Notes the id of the open transaction, which has staged this task."""
        if transaction := await self._call("stage_transaction", staged):
            await note(transaction)

    async def has_committed(self, transaction: str) -> bool:
        return bool(await self._call("stage_is_kept", transaction))

    async def _call(self, name: str, argument: str) -> Any:
        call = self.connection, _function(name, self.schema), argument
        is_async = drivers.is_async(self.connection)
        return await drivers.call(*call) if is_async else drivers.call_blocking(*call)


@contextmanager
def _naming_a_missing_store() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if drivers.cause_of(error)[0] not in drivers.NO_SUCH_SCHEMA_OR_FUNCTION:
            raise
        raise StoreError(
            "this connection's database has no store of this release: run `sluicegate migrate`"
        ) from error


def _body(tasks: Sequence[NewTask], settings: Settings) -> str:
    capacities = settings.capacity, settings.waiting_capacity, settings.group_capacity
    return msgspec.json.encode(Admit([*tasks], *capacities)).decode()


@functools.cache
def _function(name: str, schema: str) -> str:
    return in_schema(f"sluicegate.{name}_{FORMAT}", schema)


def _read(answer: str) -> list[Staged]:
    return [
        Staged(is_new, row and rows.read_task(row), *rest)
        for is_new, row, *rest in msgspec.json.decode(answer)
    ]
