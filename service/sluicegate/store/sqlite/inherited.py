"""Lets a forked child open a SQLite file that its parent had open.

SQLite keeps one record of each file's locks for the whole process. A fork copies that record, but
not the locks. A new connection in the child would trust it and take none, so the parent could
delete the log from under it. The record goes only once the inherited connections are closed.

Closing one must write nothing. So no fork happens during a statement, and the child swaps the
file's descriptors for read-only ones, on which SQLite cannot get the lock that it needs to fold the
log in. The closing itself waits until the child opens a store, as most children never do.
"""

import os
import sqlite3
from contextlib import suppress

from sluicegate.runtime import forks

_open: dict[sqlite3.Connection, tuple[int, os.stat_result]] = {}  # Each has its process and file.
_inherited: list[sqlite3.Connection] = []


class Connection(sqlite3.Connection):
    """A connection to a file, which a forked child knows of."""

    def __init__(self, path: str, timeout: float) -> None:
        super().__init__(path, timeout=timeout, isolation_level=None, check_same_thread=False)
        _open[self] = os.getpid(), os.stat(path)

    def close(self) -> None:
        _open.pop(self, None)
        super().close()


def close_all() -> None:
    """Closes the connections that this process has inherited. It precedes any new one."""
    with forks.postponed():
        _disarm()  # A server that forks from C may not have run the hook below.
        while _inherited:
            _inherited.pop().close()


def _disarm() -> None:
    process = os.getpid()
    theirs = {each: file for each, (owner, file) in _open.copy().items() if owner != process}
    for descriptor in forks.open_descriptors() if theirs else ():
        with suppress(OSError):
            status = os.fstat(descriptor)
            if any(os.path.samestat(status, file) for file in theirs.values()):
                forks.drop(descriptor, os.O_RDONLY)
    for each in theirs:
        del _open[each]
    _inherited.extend(theirs)


os.register_at_fork(after_in_child=_disarm)
