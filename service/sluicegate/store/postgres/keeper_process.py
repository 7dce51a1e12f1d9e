"""A small process that keeps a busy node's lease.

A handler that holds the GIL stops every thread of its node, so only another process can speak for
the node meanwhile. An open session could not do that: a pooler or a proxy keeps a session open
after the node's machine has gone.

The node sends a byte after each heartbeat, and the kernel closes that socket when the node dies.
While the socket is open and silent, the keeper extends the lease, and tells the node when it did.
Until then it has imported next to nothing, and has no connection to the database.
"""

import json
import math
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress

TIME = struct.Struct("d")
TRIES_PER_TIMEOUT = 6


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A draining node still needs it.
        signal.signal(number, signal.SIG_IGN)
    node = socket.socket(fileno=0)
    with node.makefile("rb", buffering=0) as lines:
        if not (line := lines.readline()).endswith(b"\n"):
            return
    given = json.loads(line)
    sys.path[:] = given["path"]
    while True:
        if select.select([node], [], [], given["timeout"] / TRIES_PER_TIMEOUT)[0]:
            with suppress(ConnectionError):
                if node.recv(4096):
                    continue
            return
        asked_at = time.monotonic()
        if _vouch(given["conninfo"], given["statement"], given["node"], given["timeout"]):
            with suppress(OSError):  # A node that is stuck reads none of these.
                node.send(TIME.pack(asked_at), socket.MSG_DONTWAIT)


def _vouch(conninfo: str, statement: str, node: str, timeout: float) -> bool:
    import psycopg

    patience = math.ceil(timeout / 3)
    with (
        suppress(psycopg.Error),
        psycopg.connect(
            conninfo,
            autocommit=True,
            prepare_threshold=None,
            connect_timeout=patience,
            tcp_user_timeout=1000 * patience,
        ) as connection,
    ):
        return connection.execute(statement, [node]).fetchone() == (True,)
    return False


if __name__ == "__main__":
    main()
