"""Handlers of each kind that obey a `Switchboard`, for services in this process or another.

Each says "ATTEMPT PID", does as it is told, then says "cleaning" and waits to be let go.
"""

import asyncio
import ctypes
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

from sluicegate import Context, Service

KINDS = ["coroutine", "thread", "process"]


def _obey(word, connection):
    match word:
        case b"raise":
            raise ValueError("as told")
        case b"exit":
            sys.exit(3)
        case b"segfault":
            ctypes.string_at(0)
        case b"spawn":  # the child holds the line open, so the test hears when it dies
            subprocess.Popen(["sleep", "600"], stdout=connection)
            connection.sendall(b"spawned\n")
    return word in (b"return", b"")


async def coroutine(port: int, ctx: Context) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{ctx.attempt} {os.getpid()}\n".encode())
        ctx.progress(0.5, "held")
        while not _obey((await reader.readline()).strip(), None):
            pass
        return "done"
    finally:
        with suppress(ConnectionError):
            writer.write(b"cleaning\n")
            word = await reader.readline()
            writer.close()
            _obey(word.strip(), None)


def _blocking(port, ctx, wait):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        try:
            connection.sendall(f"{ctx.attempt} {os.getpid()}\n".encode())
            ctx.progress(0.5, "held")
            while wait(connection) or not _obey(connection.recv(100).strip(), connection):
                pass
            return "done"
        finally:
            with suppress(ConnectionError):
                connection.sendall(b"cleaning\n")
                _obey(connection.recv(100).strip(), connection)


def thread(port: int, ctx: Context) -> str:
    def wait(connection):
        ctx.raise_if_cancelled()
        return not select.select([connection], [], [], 0.01)[0]

    return _blocking(port, ctx, wait)


def process(port: int, ctx: Context) -> str:
    return _blocking(port, ctx, lambda _: False)


def deaf(port: int, ctx: Context) -> str:
    """A thread that never looks for a cancel."""
    return _blocking(port, ctx, lambda _: False)


async def echo(text: str) -> str:
    return text


def create_service(store=":memory:", handler_options=None, **settings):
    service = Service(store, **settings)
    options = handler_options or {}
    for handler in (coroutine, thread, deaf):
        service.task(**options)(handler)
    service.task(process=True, **options)(process)
    service.task(name="once", rerun=False)(coroutine)
    service.task(default=True)(echo)
    return service


service = create_service(
    kill_after=float(os.environ.get("KILL_AFTER", 60)),
    node_timeout=float(os.environ.get("NODE_TIMEOUT", 12)),
)
if "HANG_TIMEOUT" in os.environ:  # Earlier releases import this module, and lack the setting.
    service.configure(hang_timeout=float(os.environ["HANG_TIMEOUT"]))
