"""Who may use a store's files: never all users, unless the store's own mode says so."""

import os
import stat
from contextlib import suppress
from pathlib import Path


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
