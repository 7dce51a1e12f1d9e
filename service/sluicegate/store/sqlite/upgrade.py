"""Brings a SQLite file to this code's format, in one transaction, so that a kill loses nothing."""

import os
import sqlite3
from functools import partial

from sluicegate.errors import StoreError
from sluicegate.store import constants, formats
from sluicegate.store.sqlite import locks

# A trigger in the store calls this function, so a connection that lacks it can compile no commit.
# SQLite's error gives the name, which is all that an earlier release can be made to say.
FORMAT_GUARD = "upgrade_sluicegate_to_use_format_3"

_APPLICATION_ID = int.from_bytes(b"SLGT")


def is_backup(path: str) -> bool:
    """Whether the file is a store that has never had a log, which is true only of a backup."""
    with locks.borrowed(path) as descriptor:
        header = os.pread(descriptor, 100, 0)  # See https://sqlite.org/fileformat2.html.
    return header[18:20] == b"\1\1" and int.from_bytes(header[68:72]) == _APPLICATION_ID


def read_format(connection: sqlite3.Connection, name: str) -> int:
    """The file's format, which is 0 if it is empty. Refuses a file that this code may not use."""
    owner, format, objects = connection.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    ).fetchone()
    if owner != _APPLICATION_ID and (owner or format or objects):
        raise StoreError(f"{name} is another program's database; it was left untouched")
    formats.refuse_later_format(name, format)
    return int(format)


def upgrade(connection: sqlite3.Connection, name: str, format: int) -> None:
    if format:
        steps = formats.migration("sqlite", format)
        connection.create_function("begin_step", 1, partial(formats.show_progress, name, steps))
        script = "".join(f"SELECT begin_step({n});{step.sql}" for n, step in enumerate(steps))
    else:
        script = formats.schema("sqlite")
    connection.executescript(
        f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {constants.FORMAT};"
        f" PRAGMA application_id = {_APPLICATION_ID}; COMMIT"
    )
