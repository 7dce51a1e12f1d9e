"""A SQLite file that several processes share: its format, whose turn it is, and who is alive."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from sluicegate.errors import StoreError
from sluicegate.store import migrations

MEMORY = ":memory:"
LOCK_TIMEOUT = 5.0
_APPLICATION_ID = int.from_bytes(b"SLGT")


class SqliteFile:
    def __init__(self, address: str, node: str) -> None:
        self._path = None if address == MEMORY else Path(address).expanduser().resolve()
        self.name = str(self._path or MEMORY)
        self.is_shared = self._path is not None
        self._locks = Path(f"{self.name}-locks")
        self._write_lock: IO[str] | None = None  # kept open: reopening costs half a commit
        self._presence_lock: int | None = None
        self.presence = self._locks / node if self.is_shared else None

    def open(self) -> sqlite3.Connection:
        """The connection that writes, to a file that is ours and up to date."""
        if sqlite3.sqlite_version_info < (3, 35):
            raise StoreError(f"SQLite 3.35 or later is needed, not {sqlite3.sqlite_version}")
        if self._path is not None:
            self._inspect(self._path)
            self._locks.mkdir(exist_ok=True)
            self._write_lock = (self._locks / "write").open("a")
        with self.turn():
            connection = self.connect()
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("PRAGMA synchronous = FULL")
                connection.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone is not durable
                connection.execute("PRAGMA journal_size_limit = 67108864")
                connection.execute("PRAGMA temp_store = MEMORY")
                for version, script in self._pending_migrations(connection):
                    connection.executescript(
                        f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {version};"
                        f" PRAGMA application_id = {_APPLICATION_ID}; COMMIT"
                    )
                if self.presence:
                    self._presence_lock = os.open(self.presence, os.O_CREAT | os.O_RDONLY, 0o666)
                    fcntl.flock(self._presence_lock, fcntl.LOCK_SH)
            except BaseException:
                connection.close()
                raise
        return connection

    def connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.name, timeout=LOCK_TIMEOUT, isolation_level=None)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Writers take turns: before 3.51.3, a write during a checkpoint can corrupt a WAL file."""
        if self._write_lock is None:
            yield
            return
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not _try_lock(self._write_lock):  # flock itself has no timeout
            if time.monotonic() > deadline:
                raise TimeoutError("another process holds it")
            time.sleep(0.0005)
        try:
            yield
        finally:
            fcntl.flock(self._write_lock, fcntl.LOCK_UN)

    def is_alive(self, node: str) -> bool:
        """The kernel frees a node's lock when its processes die, so this needs no timeout."""
        presence = self._locks / node
        with presence.open("a") as file:
            if not _try_lock(file):
                return True
            presence.unlink()
        return False

    def close(self, *, handlers_remain: bool = False) -> None:
        """With a handler still running, the node stays alive to others until the process exits."""
        if self._write_lock:
            self._write_lock.close()
        if self.presence and self._presence_lock is not None and not handlers_remain:
            self.presence.unlink(missing_ok=True)
            os.close(self._presence_lock)

    def _inspect(self, path: Path) -> None:
        """Refuses a file that is not ours before anything is written to it or beside it."""
        if not path.parent.is_dir():
            raise StoreError(f"cannot open the store {path}: the folder does not exist")
        if path.is_dir():
            raise StoreError(f"cannot open the store {path}: it is a folder")
        if path.exists():
            # On closing, a writable connection folds a log in; a read-only one leaves one behind.
            mode = "ro" if Path(f"{path}-wal").exists() else "rw"
            with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True)) as connection:
                self._pending_migrations(connection)

    def _pending_migrations(self, connection: sqlite3.Connection) -> list[tuple[int, str]]:
        owner, version, objects = connection.execute(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version"""
        ).fetchone()
        if owner != _APPLICATION_ID and (owner or version or objects):
            raise StoreError(f"{self.name} is another program's database; it was left untouched")
        return migrations.pending("sqlite", version, self.name)


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
