"""Where tasks are kept. Private: nothing here is part of the public API."""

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
