"""Finds the processes of a worker's group, and waits for those of a killed one to be gone."""

import os
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = 5.0

_PROC = Path("/proc")


def wait_until_empty(group: int) -> bool:
    """False means that one outlasted the wait: it is stuck in the kernel, or is another user's."""
    deadline, pause = time.monotonic() + PATIENCE, 0.001
    while _has_living_member(group):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(pause * 2, 0.1))
    # As a container's first process, the service inherits orphans that nobody else would reap.
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    return True


def living_members(group: int) -> list[int]:
    """The ids of a process group's living members, or none on a system that has no `/proc`."""
    # A dead process stays in its group until it is reaped, which some containers never do.
    pids = (each.name for each in _PROC.glob("[0-9]*"))
    return [int(pid) for pid in pids if _lives_in(group, pid)]


def _has_living_member(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return not (_PROC / "self/stat").exists() or bool(living_members(group))


def _lives_in(group: int, pid: str) -> bool:
    try:
        if os.getpgid(int(pid)) != group:
            return False
        status = (_PROC / pid / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    state, threads = status[0], int(status[17])
    return state not in b"ZX" or threads > 1  # Its first thread may die before the others.
