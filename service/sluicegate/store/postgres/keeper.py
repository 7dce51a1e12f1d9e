"""Starts the process that keeps a busy node's lease, and hears from it. See `keeper_process.py`."""

import json
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psycopg

from sluicegate.runtime import forks
from sluicegate.store.postgres import keeper_process
from sluicegate.store.postgres.keeper_process import TIME

log = logging.getLogger("sluicegate")


class Keeper:
    _pid: int
    _release: Callable[[], object]

    def __init__(self, conninfo: str, statement: str, node: str) -> None:
        self._orders = {"conninfo": conninfo, "statement": statement, "node": node}
        self._socket: socket.socket | None = None
        self._vouched_at = -math.inf
        self._has_warned = False

    def note_heartbeat(self, timeout: float) -> None:
        """Starts the process the first time, and again if it has died."""
        try:
            if self._socket is None:
                self._start(timeout)
            else:
                self.vouched_at()  # Unread times would fill the socket, and keep newer ones out.
                self._socket.send(b".")
        except BlockingIOError:
            pass
        except OSError as error:
            self.stop()
            if not self._has_warned:
                log.warning("the process that keeps a busy node's lease has failed: %s", error)
            self._has_warned = True

    def vouched_at(self) -> float:
        with suppress(OSError):
            while self._socket and (times := self._socket.recv(100 * TIME.size)):
                (self._vouched_at,) = TIME.unpack(times[-TIME.size :])
        return self._vouched_at

    def stop(self) -> None:
        if self._socket:
            self._release()
            self._socket.close()
            self._socket = None
            with suppress(ChildProcessError):  # The host may reap every child itself.
                if not os.waitpid(self._pid, os.WNOHANG)[0]:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)

    def leave_running(self) -> None:
        """Lets go of the keeper without stopping it, so that it ends with this process."""
        if self._socket:
            self._socket.detach()
            self._socket = None

    def _start(self, timeout: float) -> None:
        with forks.postponed():
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    self._pid = os.posix_spawn(
                        sys.executable,
                        [sys.executable, "-S", "-P", keeper_process.__file__],
                        os.environ,
                        file_actions=[
                            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                            (os.POSIX_SPAWN_DUP2, 1, 2),
                        ],
                        setpgroup=0,  # A signal to the node's group is not meant for it.
                    )
                except OSError:
                    ours.close()
                    raise
            self._socket, self._release = ours, forks.withhold(ours.fileno())
        # A relative entry of sys.path may have led to psycopg from another folder.
        path = [*map(str, sys.path), str(Path(psycopg.__file__).parents[1])]
        # The address may hold a password, so it must not be on the command line.
        orders = self._orders | {"timeout": timeout, "path": path}
        ours.sendall(json.dumps(orders).encode() + b"\n")
        ours.setblocking(False)
