"""A SQLite file that several processes share: whose turn it is to write, and who is alive."""

import fcntl
import logging
import os
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sluicegate.errors import OutcomeUnknown, StoreError
from sluicegate.runtime import forks
from sluicegate.store import constants, formats
from sluicegate.store.formats import MustWait
from sluicegate.store.sqlite import disk, inherited, locks
from sluicegate.store.sqlite.upgrade import FORMAT_GUARD, is_backup, read_format, upgrade

log = logging.getLogger("sluicegate")

MEMORY = ":memory:"
LOCK_TIMEOUT = 5.0
TURN_PATIENCE = 0.5  # A holder of the turn that gives no sign of life for this long is stuck.
CHECKPOINT_PAGES = 1000

# The folder of locks has a file for each process that has the store open, and these two.
_WRITE_LOCK = "write"  # Held by whoever has the turn. Records the store's inode.
_LOG_LOCK = "log"  # Every user of the log shares this lock. Records the inodes of -wal and -shm.
_REPLACED = "it or its log was deleted or replaced under running processes; stop those first"
# In the -shm file: how many of the log's pages have been copied to the store, and how many the last
# checkpoint set out to copy. See nBackfill in https://sqlite.org/walformat.html.
_COPIED, _COPIED_AT = struct.Struct("I28xI"), 96
_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- On macOS, fsync alone is not durable.
    PRAGMA cache_size = -8000;  -- In KiB. A commit of many kinds touches a few pages for each.
    PRAGMA journal_size_limit = 67108864;
    PRAGMA secure_delete = FAST;  -- Some builds would write every pruned page to the log.
"""


class SqliteFile:
    def __init__(self, address: str, node: str) -> None:
        self._path = None if address == MEMORY else Path(address).expanduser().resolve()
        self.name = str(self._path or MEMORY)
        self.is_shared = self._path is not None
        self._locks = Path(f"{self.name}-locks")
        self.presence = self._locks / node if self.is_shared else None
        self.lost_because: str | None = None
        self._log, self._index = f"{self.name}-wal", f"{self.name}-shm"
        self._opened = ExitStack()
        self._pins = ExitStack()
        self._write_lock: int | None = None  # Kept open, as reopening costs half a commit.
        self._index_file: int | None = None
        self._turns: list[locks.Turn] = []
        self._presence_lock: int | None = None
        self._space: disk.Space | None = None
        self._inodes: dict[str, int] = {}
        self._is_out_of_turn = False

    def open(self) -> sqlite3.Connection:
        """The connection that writes, to a file that is ours and up to date."""
        if sqlite3.sqlite_version_info < (3, 35):
            raise StoreError(f"SQLite 3.35 or later is needed, not {sqlite3.sqlite_version}")
        if self._path is None:
            return self._connect_writer()
        self._has_living_nodes()  # Frees the reserves of dead nodes, for a disk that is full.
        format = self._inspect(self._path)
        disk.create_private(self._path)
        disk.make_folder_beside(self.name, self._locks)
        self._write_lock = self._open_lock(_WRITE_LOCK, self._opened)
        folder = _keep(os.open(self._locks, os.O_RDONLY), self._opened)
        self._turns = [
            self._opened.enter_context(closing(locks.Turn(lock)))
            for lock in (self._write_lock, folder)
        ]
        is_ready = format >= constants.FORMAT and not is_backup(self.name)
        patience = TURN_PATIENCE if is_ready else LOCK_TIMEOUT
        with self._turns[0].take(patience, LOCK_TIMEOUT) as holder:
            has_turn = holder is locks.Holder.WE
            if not (has_turn or is_ready):
                if format:
                    raise MustWait("another process is writing to it, or upgrading it")
                raise TimeoutError("another process holds it")
            self._check_not_replaced()
            if has_turn:
                self._set_stale_log_aside()
            connection = self._connect_writer()
            self._join(connection)
            return connection

    def connect(self) -> sqlite3.Connection:
        connection = (
            inherited.Connection(self.name, LOCK_TIMEOUT)
            if self.is_shared
            else sqlite3.connect(MEMORY, isolation_level=None)
        )
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.create_function(FORMAT_GUARD, 0, int)
        return connection

    def connect_until_closed(self) -> sqlite3.Connection:
        return self._opened.enter_context(closing(self.connect()))

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A brief connection, which changes nothing in the file or beside it."""
        self._check_not_replaced()
        # On closing, a writable connection folds a log in, and a read-only one leaves one behind.
        options = "mode=rw"
        if os.path.exists(self._log):
            options = "immutable=1" if is_backup(self.name) else "mode=ro"
        uri = f"{Path(self.name).as_uri()}?{options}"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            yield connection

    @contextmanager
    def writing(self, *, adds_tasks: bool) -> Iterator[None]:
        """Surrounds a commit. One that gets through is in the file that has the store's name."""
        if self._space is None:
            yield
            return
        with self._turn() as has_turn:
            if self._is_out_of_turn == has_turn:
                pages = CHECKPOINT_PAGES if has_turn else 0
                self._connection.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchall()
                self._is_out_of_turn = not has_turn
            self._redo_failed_checkpoint()  # Another process may have died before it could.
            if self._is_lost([self.name, self._log]):  # Each look has to wait for the GIL again.
                raise OSError(self.lost_because)
            self._space.limit_growth(adds_tasks=adds_tasks)
            try:
                yield
            except sqlite3.OperationalError as error:
                if has_turn and error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                    self._space.make_room()
                raise
            finally:
                self._redo_failed_checkpoint()  # Another program's checkpoint would hide it.
            if self._is_lost():
                raise OutcomeUnknown(f"the store cannot be written: {self.lost_because}")

    def is_alive(self, node: str) -> bool:
        """The kernel frees a node's lock when its processes die, so this needs no timeout."""
        presence = self._locks / node
        with suppress(OSError), presence.open("a") as file:  # If we cannot look, its lease decides.
            if locks.try_lock(file.fileno()):
                presence.unlink(missing_ok=True)
                return False
        return True

    def look_for_loss(self) -> None:
        """Sets `lost_because` as a commit would."""
        with suppress(OSError):
            if any(_inode(part) != inode for part, inode in self._inodes.items()):
                with self._turn():
                    self._is_lost()

    def close(self, *, handlers_remain: bool = False) -> None:
        """With a handler still running, the node stays alive to others until the process exits."""
        self._redo_failed_checkpoint()
        self._index_file = None
        self.look_for_loss()
        # The last connection to close folds its log in, and deletes whatever has the log's name.
        # Our own pins prevent that, so they stay if the log may no longer be the store's.
        if not self.lost_because:
            self._pins.close()
        self._opened.close()
        self._pins.close()
        locks.close_idle()
        if self.presence and self._presence_lock is not None:
            os.ftruncate(self._presence_lock, 0)
            if not handlers_remain or _inode(self.name) != self._inodes.get(self.name):
                self.presence.unlink(missing_ok=True)
                os.close(self._presence_lock)

    def _connect_writer(self) -> sqlite3.Connection:
        connection = self._connection = self.connect_until_closed()
        (journal,) = connection.execute("PRAGMA journal_mode = WAL").fetchone()
        if self.is_shared and journal != "wal":
            raise StoreError(f"{self.name} cannot have a write-ahead log; put it on a local disk")
        connection.executescript(_SETTINGS)
        format = read_format(connection, self.name)  # The first read makes -wal and -shm.
        if self.is_shared:
            self._pins.enter_context(locks.pinned(self.name, locks.DATABASE_IN_USE))
            index = locks.pinned(self._index, locks.INDEX_IN_USE, os.O_RDWR)
            self._index_file = self._pins.enter_context(index)
            self._sync_log(connection)
        if format < constants.FORMAT:
            # A process that only submits is not in `nodes`. The upgrade makes its commits fail.
            nodes = connection.execute("SELECT id FROM nodes").fetchall() if format > 1 else []
            is_in_use = any(self.is_alive(node) for (node,) in nodes)
            if is_in_use or (format == 1 and self._has_living_nodes()):
                raise MustWait(formats.OLD_NODES_ARE_RUNNING)
            upgrade(connection, self.name, format)
        return connection

    def _join(self, connection: sqlite3.Connection) -> None:
        """Tells other processes that this one is alive, and which files it has open."""
        assert self.presence and self._write_lock is not None
        while self._presence_lock is None:
            lock = disk.open_beside(self.name, self.presence)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_nlink:
                self._presence_lock = lock
            else:  # Another process found the file before it was locked, and took it for dead.
                os.close(lock)
        self._opened.callback(forks.withhold(self._presence_lock))
        parts = (self.name, self._log, self._index, str(self.presence))
        self._inodes = {part: os.stat(part).st_ino for part in parts}
        log_lock = self._open_lock(_LOG_LOCK, self._pins)
        _record(self._write_lock, _inodes_of(self.name))
        _record(log_lock, _inodes_of(self._log, self._index))
        fcntl.flock(log_lock, fcntl.LOCK_SH)
        self._space = disk.Space(connection, self._presence_lock)

    def _open_lock(self, name: str, until: ExitStack) -> int:
        return _keep(disk.open_beside(self.name, self._locks / name), until)

    def _set_stale_log_aside(self) -> None:
        """SQLite would apply the log of the store that a backup has replaced to that backup."""
        if os.path.exists(self._log) and is_backup(self.name):
            if _is_held(self._locks / _LOG_LOCK):
                raise MustWait(_REPLACED)
            Path(self._index).unlink(missing_ok=True)
            os.replace(self._log, stale := f"{self._log}.stale")
            log.warning("%s is a restored backup, so the old log is now %s", self.name, stale)

    def _sync_log(self, connection: sqlite3.Connection) -> None:
        """After a crash, SQLite takes every whole commit in the log for done, synced or not.

        Linux never tries again to write a page whose sync has failed, so the log is written anew.
        Otherwise a power cut could leave a hole in it, and lose every commit after the hole.
        """
        path = Path(self._log)
        if not path.exists() or not path.stat().st_size:
            return
        with path.open("r+b") as file:  # SQLite has no lock on it that closing this could drop.
            if not self._has_living_nodes():
                connection.execute("BEGIN IMMEDIATE")  # Keeps other programs from the log.
                while part := file.read(2**20):
                    file.seek(-len(part), os.SEEK_CUR)
                    file.write(part)
                file.flush()
                connection.execute("ROLLBACK")
            os.fsync(file)

    def _redo_failed_checkpoint(self) -> None:
        """Makes the next checkpoint copy the whole log, as the first after a crash does.

        A checkpoint that a reader cuts short syncs nothing, and leaves its pages to the next. If
        that one's sync fails, Linux drops them, and SQLite would never copy them again.
        """
        if (index := self._index_file) is not None:
            with suppress(OSError, struct.error):  # A fork has lost it, and a commit must stand.
                copied, attempted = _COPIED.unpack(os.pread(index, _COPIED.size, _COPIED_AT))
                if 0 < copied < attempted:
                    os.pwrite(index, bytes(4), _COPIED_AT)

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Waits until this process may write, and says whether it may checkpoint too.

        While the holder of the first turn is stuck, the others share a spare one. Only the first
        allows a checkpoint: before 3.51.3, a checkpoint that follows another process's can corrupt
        the file if a write meets it.
        """
        for turn in self._turns:
            with turn.take(TURN_PATIENCE, LOCK_TIMEOUT) as holder:
                if holder is locks.Holder.SLOW:
                    raise TimeoutError("another process holds it")
                if holder is locks.Holder.WE:
                    yield turn is self._turns[0]
                    return
        yield False

    def _check_not_replaced(self) -> None:
        """Processes that have an earlier store or log open would share the other files with us."""
        with suppress(FileNotFoundError, NotADirectoryError):
            theirs = (self._locks / _WRITE_LOCK).read_text()
            if theirs and theirs != _inodes_of(self.name) and self._has_living_nodes():
                raise MustWait(_REPLACED)
            log_lock = self._locks / _LOG_LOCK
            if _is_held(log_lock) and log_lock.read_text() != _inodes_of(self._log, self._index):
                raise MustWait(_REPLACED)

    def _has_living_nodes(self) -> bool:
        names = os.listdir(self._locks) if self._locks.is_dir() else []
        return sum(map(self.is_alive, set(names) - {_WRITE_LOCK, _LOG_LOCK})) > 0

    def _is_lost(self, parts: Sequence[str] = ()) -> bool:
        """SQLite would go on writing to a file that has been deleted or replaced."""
        unchanged = all(_inode(part) == self._inodes[part] for part in parts or self._inodes)
        if not self.lost_because and not unchanged:
            lost = [part for part, inode in self._inodes.items() if _inode(part) != inode]
            if lost:
                self.lost_because = f"{lost[0]} was deleted or replaced; the node needs a restart"
            # If another program has begun a new log, ours is stale, and would corrupt the file.
            is_stale = self._log in lost and (self.name in lost or _size(self._log) > 0)
            if lost and not is_stale:
                # A checkpoint moves the log's commits into the file that they belong to. Left in
                # the log, they would be lost with it, or corrupt the file that took its place.
                with suppress(sqlite3.Error):
                    self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return self.lost_because is not None

    def _inspect(self, path: Path) -> int:
        """Refuses a file that is not ours before anything is written to it or beside it."""
        if not path.parent.is_dir():
            raise StoreError(f"cannot open the store {path}: the folder does not exist")
        if path.is_dir():
            raise StoreError(f"cannot open the store {path}: it is a folder")
        if not path.exists():
            self._check_not_replaced()
            return 0
        with self.reading() as connection:
            return read_format(connection, self.name)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def _inodes_of(*paths: str) -> str:
    return " ".join(str(_inode(path)) for path in paths)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _record(descriptor: int, text: str) -> None:
    """Writes in place, so that the file needs no new block of a full disk."""
    os.ftruncate(descriptor, os.pwrite(descriptor, text.encode(), 0))


def _is_held(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        return not locks.try_lock(file.fileno())
    return False


def _keep(descriptor: int, until: ExitStack) -> int:
    until.callback(os.close, descriptor)
    until.callback(forks.withhold(descriptor))
    return descriptor
