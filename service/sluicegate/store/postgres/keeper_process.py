"""A small process that keeps a busy node's lease.

A handler that holds the GIL stops every thread of its node, so only another process can speak for
the node meanwhile. An open session could not do that: a pooler or a proxy keeps a session open
after the node's machine has gone.

The node sends a byte after each heartbeat, and the kernel closes that socket when the node dies.
While the socket is open and silent, the keeper extends the lease, and tells the node when it did.
Only then does it connect to the database.
"""

import json
import math
import os
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import closing, suppress
from importlib import import_module

TIME = struct.Struct("d")
TRIES_PER_TIMEOUT = 6
DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A draining node still needs it.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, _time_out)
    # A server makes its listening sockets inheritable, and its port must close when it says so.
    for descriptor in map(int, os.listdir(DESCRIPTORS)):
        if descriptor > 2:
            with suppress(OSError):
                os.close(descriptor)
    node = socket.socket(fileno=0)
    with node.makefile("rb", buffering=0) as lines:
        if not (line := lines.readline()).endswith(b"\n"):
            return
    given = json.loads(line)
    sys.path[:] = given["path"]
    heard = threading.Event()
    threading.Thread(target=_listen, args=(node, heard), daemon=True).start()
    # The driver must be loaded before it is needed, but a node that soon stops need not pay for it.
    time.sleep(given["timeout"] / TRIES_PER_TIMEOUT / 2)
    import_module("psycopg")
    while True:
        if heard.wait(given["timeout"] / TRIES_PER_TIMEOUT):
            heard.clear()
            continue
        asked_at = time.monotonic()
        if _vouch(given["conninfo"], given["statement"], given["node"], given["timeout"]):
            with suppress(OSError):  # A node that is stuck reads none of these.
                node.send(TIME.pack(asked_at), socket.MSG_DONTWAIT)


def _listen(node: socket.socket, heard: threading.Event) -> None:
    """Ends the process with its node, even during a wait for the database."""
    with suppress(OSError):
        while node.recv(4096):
            heard.set()
    os._exit(0)


def _vouch(conninfo: str, statement: str, node: str, timeout: float) -> bool:
    import psycopg

    # libpq has no timeout for an answer, and a pooler or a proxy may never send one.
    with suppress(psycopg.Error, TimeoutError):
        signal.alarm(math.ceil(timeout / 2))
        try:
            with closing(psycopg.connect(conninfo, autocommit=True)) as connection:
                return connection.execute(statement, [node], prepare=False).fetchone() == (True,)
        finally:
            signal.alarm(0)
    return False


def _time_out(*_: object) -> None:
    raise TimeoutError


if __name__ == "__main__":
    main()
