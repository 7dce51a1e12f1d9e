"""Copies a store while nodes use it."""

import os
import sqlite3
from pathlib import Path

from sluicegate.errors import StoreError
from sluicegate.models.names import new_id
from sluicegate.store.formats import MustWait
from sluicegate.store.sqlite import disk
from sluicegate.store.sqlite.file import SqliteFile
from sluicegate.store.sqlite.upgrade import read_format


def back_up(address: str, destination: Path) -> str:
    """Writes one moment of the store to a new file, and returns the store's path.

    It holds up no writer and upgrades nothing. The file gets its name once it is whole and synced.
    """
    source = SqliteFile(address, "backup")
    destination = destination.expanduser().resolve()
    partial = destination.with_name(f"{new_id()}.partial") if destination.name else destination
    try:
        _check(source, destination)
        try:
            disk.create_private(partial)
            with source.reading() as connection:
                if not read_format(connection, source.name):
                    raise OSError("it is empty")
                # SQLite's backup API would start again after each commit of another process.
                connection.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(partial)])
            _sync(partial)
            _check(source, destination)
            partial.rename(destination)
            _sync(destination.parent)
        except sqlite3.Error as error:
            raise OSError(disk.explain(error, destination.parent)) from None
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, MustWait) as error:
        raise StoreError(f"cannot back up {source.name}: {error}") from None
    return source.name


def _check(source: SqliteFile, destination: Path) -> None:
    if not source.is_shared or not os.path.isfile(source.name):
        raise OSError("there is no such file; name the app's module, or give --store")
    own = {Path(source.name + part) for part in ("", "-wal", "-shm", "-journal", "-locks", "-app")}
    if own & {destination, destination.parent}:
        raise OSError(f"{destination} is a part of the store itself")
    if destination.exists():
        raise OSError(f"{destination} exists; give the name of a new file")
    if not destination.parent.is_dir():
        raise OSError(f"the folder {destination.parent} does not exist")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
