"""The disk under a SQLite store: who may use its files, and room to recover when it is full.

The files are never open to all users, unless the store's own mode says so.

Deleting a task needs room too: the change goes to the log first, and the log can be reused only
after it has been folded into the file. So each node holds a reserve, and gives it up when the disk
fills. Until it has the reserve back, new tasks may use only the pages that pruning has freed.

A node that starts on a full disk uses the reserve of one that crashed, or else says that the disk
is full.
"""

import os
import resource
import sqlite3
import stat
from contextlib import suppress
from pathlib import Path

RESERVE = 16 * 2**20  # Enough for a full log and the largest commit.
_NO_LIMIT = 2**32 - 2


def explain(error: Exception, folder: Path) -> str:
    """SQLite reports a full disk as an I/O error, unless it meets it in the middle of a write."""
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN")):
        with suppress(OSError):
            disk = os.statvfs(folder)
            if disk.f_bavail * disk.f_frsize < 2**20 or (disk.f_files and not disk.f_favail):
                return f"the disk is full ({error})"
    return str(error)


class Space:
    def __init__(self, connection: sqlite3.Connection, reserve_file: int) -> None:
        self._connection = connection
        self._reserve_file = reserve_file
        self._page_size = self._pragma("page_size")
        self._reserve = min(RESERVE, self._free_bytes() // 2)
        self._pages_while_full: int | None = None
        self._page_limit = _NO_LIMIT
        self._take_reserve()

    def limit_growth(self, *, adds_tasks: bool) -> None:
        """Stops the next commit from making pages that could never be folded into the file."""
        if self._pages_while_full and self._free_bytes() > 1.25 * self._reserve:
            self._take_reserve()
        size_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        pages = _NO_LIMIT if size_limit < 0 else size_limit // self._page_size
        if self._pages_while_full:
            pages = min(pages, 0 if adds_tasks else self._pages_while_full)
        if pages != self._page_limit:
            self._pragma(f"max_page_count = {max(pages, 1)}")  # SQLite raises it to the size.
            self._page_limit = pages

    def make_room(self) -> None:
        """Gives up the reserve and folds the log in, after a write that did not fit."""
        with suppress(sqlite3.Error, OSError):
            os.ftruncate(self._reserve_file, 0)
            self._pragma("wal_checkpoint(FULL)")  # FULL keeps out a writer with no turn.
            if not self._pages_while_full:
                spare_pages = self._free_bytes() // 2 // self._page_size
                self._pages_while_full = self._pragma("page_count") + spare_pages

    def _take_reserve(self) -> None:
        self._pages_while_full = None
        with suppress(OSError, AttributeError):  # macOS cannot allocate ahead, and goes without.
            os.posix_fallocate(self._reserve_file, 0, self._reserve)

    def _free_bytes(self) -> int:
        disk = os.fstatvfs(self._reserve_file)
        return disk.f_bavail * disk.f_frsize

    def _pragma(self, text: str) -> int:
        return int(self._connection.execute(f"PRAGMA {text}").fetchall()[0][0])


def create_private(path: Path) -> None:
    """Makes an empty file, unless there is one. Its group may use it only if the umask lets the
    group write, as a group that may only read is often every user of the machine.
    """
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o660)
        with suppress(OSError):  # Some file systems have no modes.
            if not os.fstat(descriptor).st_mode & stat.S_IWGRP:
                os.fchmod(descriptor, 0o600)
        os.close(descriptor)


def open_beside(store: str, path: Path) -> int:
    """Opens or makes a side file, which gets the store's access, as SQLite's own side files do."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, _mode(store))
    _copy_access(store, descriptor, _mode(store))
    return descriptor


def make_folder_beside(store: str, path: Path) -> None:
    mode = _mode(store)
    mode |= (mode & 0o444) >> 2  # Whoever may read the store may enter the folder.
    path.mkdir(mode, exist_ok=True)
    if not path.is_symlink():
        _copy_access(store, path, mode | path.stat().st_mode & stat.S_ISGID)


def _mode(store: str) -> int:
    return os.stat(store).st_mode & 0o666


def _copy_access(store: str, file: int | Path, mode: int) -> None:
    status = os.stat(store)
    with suppress(OSError):  # Only the file's owner may, and only root may give it away.
        os.chmod(file, mode)
        os.chown(file, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
