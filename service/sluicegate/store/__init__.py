"""Where tasks are kept. Private: nothing here is part of the public API.

A task is written to `tasks`, with its input. Until it ends it also has a narrow row in `live`,
which claims and retries update. Its ending deletes that row and inserts one in `endings`. So a
change of state rewrites no payload, and claims search only unfinished work.

Limits must hold across nodes, so commits take turns under a file lock or an advisory lock. Since
everyone waits for a commit, its work is bounded: a rule takes a few hundred tasks or a few
megabytes, and leaves the rest for later.

A node may write after it has lost a task, so each write names its claim, and one with an old claim
matches no row. A node can therefore repeat a write whose answer was lost. At each heartbeat it also
gives back any claim that the store lists and that it never heard of. A notification that another
node has written may be lost, so it is only a hint: the next heartbeat finds the same work.

A claim must not walk past tasks that cannot start. A task has a bit for each *blocker*, such as its
time or its key, and only tasks with none are in the index that claims read. Each kind also has a
*lane*: a row with its counts and its *head*, the place of its first ready task. A claim skips the
lanes that are at a limit. A group has a lane for each kind of which it has unfinished tasks. A
pause or a limit takes its lanes out of the index of turns, which writes no task's row.

A `Park` takes a waiting task from its node, and names the records that it waits for. If one is
already done, the task is ready at once, so no wake-up is lost.

A tree is too large for one commit. So a cancel marks one task, and notes that it has yet to reach
the children, which no claim then takes. Each `Advance` carries it a few hundred tasks further down.
A task with no node gets a *verdict*, the state that it will end in. *Reviews* then work upwards: a
task with no child left starts its newest undo, or ends. Any node or connection does both, so
unwinding goes on after a crash.

Charts cost a task nothing, as a heartbeat's `RollUp` adds the latest endings to one row for each
kind and minute.
"""

from collections.abc import Callable

from sluicegate.errors import StoreError
from sluicegate.models.time import system_clock, to_micros
from sluicegate.store.address import DEFAULT_SCHEMA, postgres_url, sqlite_path
from sluicegate.store.address import is_postgres as is_postgres
from sluicegate.store.interface import Store


def create_store(
    address: str,
    node: str,
    on_change: Callable[[], None] | None,
    clock: Callable[[], float] | None = None,
    schema: str = DEFAULT_SCHEMA,
) -> Store:
    """The store at an address, not yet open. `on_change` hints that another node has written.

    Without it, the store listens for nothing and keeps few connections.
    `clock` gives a SQLite store its time, in seconds. PostgreSQL keeps its own.
    """
    if is_postgres(address):
        try:
            from sluicegate.store.postgres.driver import PostgresStore
        except ModuleNotFoundError as error:
            if error.name != "psycopg":
                raise
            raise StoreError(
                "PostgreSQL needs psycopg: install Sluicegate with its [postgres] extra"
            ) from None
        return PostgresStore(postgres_url(address), node, on_change, schema)
    from sluicegate.store.sqlite.driver import SqliteStore

    path = sqlite_path(address)
    if schema != DEFAULT_SCHEMA and path != ":memory:":  # Two apps would share the file unawares.
        raise StoreError(
            f"a SQLite file holds one store, so it has no schema {schema!r}: leave the schema out,"
            " and give each app its own file"
        )
    return SqliteStore(
        path,
        node,
        on_change,
        (lambda: to_micros(clock())) if clock else system_clock,
    )
