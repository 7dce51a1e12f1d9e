"""A disk with a cache, for the files under `store/` in a folder of the check's own.

A cut leaves each sector of 512 bytes as it was at the last sync, or at any moment since. A sync
that fails behaves as on Linux: its pages can still be read, but no later sync writes them unless
they are changed again. Creating, renaming and deleting a file take effect at once.
"""

import ctypes
import functools
import mmap
import os
import struct
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

PAGE, SECTOR = 4096, 512
ON, STALLED, OFF = range(3)
WRITTEN, SYNCED, SYNC_FAILED = range(3)

_HEAD = struct.Struct("qqq")
_CONTROLS = ("state", "calls_to_stall", "syncs_to_stall", "syncs_to_failure", "failed_syncs")


class Control(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _CONTROLS]


@functools.cache
def _compiled_shim():
    with tempfile.TemporaryDirectory() as folder:
        shim, source = Path(folder, "shim.so"), Path(__file__).with_name("shim.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", shim, source, "-ldl"], check=True)
        return shim.read_bytes()


def prepare(folder):
    """Puts the shim in an empty folder, and returns the environment that preloads it."""
    (shim := folder / "shim.so").write_bytes(_compiled_shim())
    shim.chmod(0o755)
    (folder / "store").mkdir()
    (folder / "cache").mkdir()
    (folder / "control").write_bytes(bytes(Control()))
    return os.environ | {"LD_PRELOAD": str(shim), "POWER_FOLDER": str(folder.resolve())}


class Disk:
    def __init__(self, folder):
        self._cache = folder / "cache"
        with (folder / "control").open("r+b") as file:
            self.control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
        self.counts = Counter()

    def switch_on(self):
        control = self.control
        control.calls_to_stall = control.syncs_to_stall = control.syncs_to_failure = 0
        control.state = ON

    def cut(self, choose):
        """`choose` picks one of some versions, given oldest first. No writer may be alive."""
        for log in self._cache.glob("*.log"):
            with log.with_suffix("").open("r+b", buffering=0) as file:
                self._revert(file.fileno(), log.read_bytes(), choose)
        for each in self._cache.iterdir():
            each.unlink()

    def _revert(self, file, log, choose):
        unsynced, dropped = _read_log(log)
        size = choose([*(write[2] for write in unsynced), os.fstat(file).st_size])
        versions = {place: [page] for place, page in dropped.items()}
        for _, place, _, page in unsynced:
            versions.setdefault(place, []).append(page)
        rewritten = {write[1] for write in unsynced}
        for place, pages in versions.items():
            cached = os.pread(file, PAGE, place).ljust(PAGE, b"\0")
            pages += [cached] if place in rewritten else []
            if all(page == cached for page in pages):
                continue
            left = b"".join(choose(pages)[at : at + SECTOR] for at in range(0, PAGE, SECTOR))
            if left != cached:
                self.counts["pages lost" if left in pages else "pages torn"] += 1
                os.pwrite(file, left, place)
        os.ftruncate(file, size)


def _read_log(log):
    """The writes since the last sync, and what the disk has of the pages that it failed to take.

    A write is its place in the log, and its page's place, the file's size and the page before it.
    """
    unsynced, dropped, at = [], {}, 0
    while at + _HEAD.size <= len(log):
        type, place, size = _HEAD.unpack_from(log, at)
        at += _HEAD.size
        if type == WRITTEN:
            if at + PAGE <= len(log):  # Otherwise the writer was killed before it wrote.
                unsynced.append((at, place, size, log[at : at + PAGE]))
            at += PAGE
            continue
        covered = [write for write in unsynced if write[0] < place]
        del unsynced[: len(covered)]
        for _, page_place, _, page in covered:
            if type == SYNCED:
                dropped.pop(page_place, None)
            else:
                dropped.setdefault(page_place, page)
    return unsynced, dropped
