"""The store of a service that names none: `sluicegate.db`, in whatever folder it was started.

Nobody chose that path, so two mistakes are likely. A process in the wrong folder would make a store
that no worker reads, and a second app in the same folder would run the first one's tasks.
"""

import fcntl
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from sluicegate.errors import StoreError
from sluicegate.store.sqlite import disk


def claim_default(address: str, modules: Iterable[str], *, may_create: bool) -> None:
    """Raises `StoreError` if the store is missing and may not be made, or is another app's.

    An app is known by the modules of its handlers, which a file beside the store lists. One module
    in common is enough, so an app may grow, and its processes may each import a part of it.
    """
    path = Path(address).resolve()
    is_new = not path.exists()
    if is_new and not may_create:
        raise StoreError(
            f"there is no store at {path}, and a process that runs no tasks does not make one."
            " If the worker runs in another folder, give both the same whole path, in"
            " SLUICEGATE_STORE or Service(store). Otherwise start the worker first"
        )
    ours = {name for each in modules if (name := _import_name(each, Path(address).parent))}
    record = Path(f"{path}-app")
    try:
        if is_new:
            # The list of a store that was deleted must go, but not that of one made just now.
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                if not path.exists():
                    record.unlink(missing_ok=True)
                    disk.create_private(path)
            finally:
                fcntl.flock(folder, fcntl.LOCK_UN)
                os.close(folder)
        with open(disk.open_beside(str(path), record), "r+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                theirs = set(file.read().splitlines())
                if ours and theirs and ours.isdisjoint(theirs):
                    raise StoreError(
                        f"{path} belongs to the app whose handlers are in {min(theirs)}, and these"
                        f" are in {min(ours)}. Give this app its own store, as in"
                        f' Service("other.db"). If they are one app, delete {record.name}'
                    )
                file.writelines(f"{name}\n" for name in sorted(ours - theirs))
                file.flush()
            finally:  # A fork may have copied the descriptor, so closing it would not be enough.
                fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        raise StoreError(f"cannot open the store {path}: {error}") from None


def _import_name(module: str, folder: Path) -> str | None:
    """A script has the name under which a worker imports it. Code with no file has none."""
    if module not in ("__main__", "__mp_main__"):
        return module
    main = sys.modules[module]
    if main.__spec__:
        return main.__spec__.name
    if not (file := getattr(main, "__file__", "")).endswith(".py"):
        return None
    return os.path.relpath(os.path.realpath(file), folder).removesuffix(".py").replace(os.sep, ".")
