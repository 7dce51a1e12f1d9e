"""A service whose handlers fork and exit, for `serve`, `work` and ASGI hosts."""

import asyncio
import atexit
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from starlette.applications import Starlette
from starlette.routing import Mount

from sluicegate import Service

forking = multiprocessing.get_context("fork")
kill_after = float(os.environ.get("KILL_AFTER", 5))
service = Service(os.environ.get("STORE", ":memory:"), grace=0, kill_after=kill_after)
app = Starlette(routes=[Mount("/jobs", service.app)], lifespan=service.lifespan)

users_listener = socket.create_server(("127.0.0.1", 0))
atexit.register(users_listener.close)


def in_a_pool() -> list[int]:
    with forking.Pool(2) as pool:  # Leaving it sends SIGTERM to its children.
        return pool.map(abs, [-1, -2])


service.task(in_a_pool)
service.task(name="in_a_workers_pool", process=True)(in_a_pool)


@service.task
def terminate_children() -> list[int]:
    codes = []
    for _ in range(20):
        child = forking.Process(target=signal.pause)
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
    return sorted(set(codes))


def _stay(port):
    """Says who it is over a line of its own, and lives until the test hangs up."""
    with socket.create_connection(("127.0.0.1", port)) as line:
        line.sendall(f"0 {os.getpid()}\n".encode())
        while line.recv(100):
            line.sendall(b"here\n")
    os._exit(0)


@service.task(rerun=False)
def leave_a_child(port: int) -> None:
    with ProcessPoolExecutor(1, mp_context=forking) as pool:
        pool.submit(_stay, port).result()


@service.task(process=True)
def worker_pid() -> int:
    return os.getpid()


@service.task
def use_own_sockets_in_a_child() -> str:
    with socket.create_connection(users_listener.getsockname()) as client:

        def talk():
            client.sendall(b"mine")
            accepted, _ = users_listener.accept()
            accepted.sendall(accepted.recv(4).upper())

        child = forking.Process(target=talk)
        child.start()
        child.join()
        return client.recv(4).decode() if child.exitcode == 0 else "failed"


@service.task
async def run_a_command() -> str:
    child = await asyncio.create_subprocess_exec("cat", stdin=-1, stdout=-1)
    return (await child.communicate(b"echoed"))[0].decode()


@service.task
async def exit_in_gather() -> None:
    async def leave():
        sys.exit(0)

    await asyncio.gather(leave(), asyncio.sleep(0))


@service.task
async def exit_in_a_callback() -> None:
    asyncio.get_running_loop().call_soon(sys.exit, 0)
    try:
        await asyncio.Event().wait()
    finally:
        print("cleaned up")


@service.task
async def abandon_a_thread() -> None:
    atexit.register(print, "atexit ran")
    await asyncio.to_thread(lambda: print("in the thread", flush=True) or threading.Event().wait())


@service.task(process=True)
def chatter() -> None:
    print("printed in a process")
    logging.getLogger("mine").info("logged in a %s", "process")
    logging.info("logged on the root")
    logging.debug("below the level")
    with suppress(OSError):
        sys.stdout.write("and no newline")
