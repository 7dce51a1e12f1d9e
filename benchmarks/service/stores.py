"""Empty, durable databases, and the harness's own connection to each."""

import sqlite3
import tempfile
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psycopg

from tests.support.postgres import fresh_database

from .checks import check, check_synchronous_commit, check_synchronous_is_full

SQLITE = "SQLite"
POSTGRES = "PostgreSQL"

# The same for every contender. Room for the log keeps a checkpoint out of any one's turn.
POSTGRES_SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
    "checkpoint_timeout": "1h",
}


class Store:
    def __init__(self, engine, address, connection):
        self.engine = engine
        self.address = address
        self.execute = connection.execute

    def column(self, sql):
        return [row[0] for row in self.execute(sql).fetchall()]

    def value(self, sql):
        (value,) = self.column(sql)
        return value

    def settle(self):
        """Does now the housekeeping that a bulk write would leave for the measurement."""
        self.execute(
            "PRAGMA wal_checkpoint(TRUNCATE)" if self.engine == SQLITE else "VACUUM ANALYZE"
        )

    def backends(self):
        """The database server's processes that serve this store's other clients."""
        if self.engine == SQLITE:
            return []
        return self.column(
            """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        )


NO_STORE = SimpleNamespace(address="")  # the bare route's


@contextmanager
def sqlite_store():
    with tempfile.TemporaryDirectory(prefix="sluicegate-benchmark-") as folder:
        path = f"{folder}/tasks.db"
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA cache_size = -500000")  # for seeding
            yield Store(SQLITE, path, connection)
            check_synchronous_is_full(connection)


@contextmanager
def postgres_store(server):
    with (
        fresh_database(server.address) as address,
        psycopg.connect(address, autocommit=True) as connection,
    ):
        store = Store(POSTGRES, address, connection)
        store.execute("SET search_path = public, sluicegate")
        yield store
        check(store.value("SHOW fsync") == "on", "fsync is off")
        check_synchronous_commit(store.value("SHOW synchronous_commit"))
        unlogged = store.column("SELECT relname FROM pg_class WHERE relpersistence = 'u'")
        unlogged = [name for name in unlogged if name != "open_steps"]  # It never keeps a row.
        check(not unlogged, f"these would not survive a crash: {unlogged}")
