"""Learns that the server which hosts the service is stopping, before the lifespan ends.

Servers wait for open requests before they end the lifespan. A service that waited for the lifespan
would keep claiming, and its event streams would hold the server up for ever. ASGI has no message
for this, so there are two other signs: a signal, and the closing of the server's port. The second
is the only one when hypercorn stops a worker, and when any server recycles one.
"""

import asyncio
import logging
import multiprocessing
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from sluicegate.runtime import forks
from sluicegate.runtime.server_sockets import handed_down

log = logging.getLogger("sluicegate")

LOOK_INTERVAL = 0.25


@contextmanager
def following_host(begin_stop: Callable[[], None], stopping: asyncio.Event) -> Iterator[None]:
    gunicorn = _gunicorn_worker()
    is_supervised = gunicorn is not None or multiprocessing.parent_process() is not None
    # Only a supervisor's sockets count, so no server that the user's code closes can stop us.
    if gunicorn:
        descriptors = [each.fileno() for each in gunicorn.sockets]
    else:
        descriptors = handed_down() if is_supervised else []
    ports = {each: forks.identity(each) for each in descriptors}

    async def follow() -> None:
        while not stopping.is_set():
            if any(forks.identity(each) != identity for each, identity in ports.items()):
                log.info("the server has closed its port")
                begin_stop()
            await asyncio.sleep(LOOK_INTERVAL)
        # A stopping worker sends no heartbeats of its own, and gunicorn would kill it at --timeout.
        while gunicorn:
            gunicorn.notify()
            await asyncio.sleep(LOOK_INTERVAL)

    following = asyncio.create_task(follow(), name="sluicegate-host") if ports else None
    try:
        with _also_on_stop_signal(begin_stop, is_supervised):
            yield
    finally:
        if following:
            following.cancel()


def _gunicorn_worker() -> Any:
    """gunicorn has no API that gives an app its worker, whose `run` is further up the stack."""
    if module := sys.modules.get("gunicorn.workers.base"):
        for frame, _ in traceback.walk_stack(None):
            is_run = frame.f_code.co_name == "run"
            if is_run and isinstance(worker := frame.f_locals.get("self"), module.Worker):
                return worker
    return None


@contextmanager
def _also_on_stop_signal(callback: Callable[[], None], is_supervised: bool) -> Iterator[None]:
    """Calls back on the loop, as well as the host's handler. A signal with none is left alone."""
    loop = asyncio.get_running_loop()
    in_main_thread = threading.current_thread() is threading.main_thread()
    hosts = {
        number: handler
        for number in forks.STOP_SIGNALS
        if in_main_thread and callable(handler := signal.getsignal(number))
    }
    listening, has_heard = True, False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal has_heard
        # A supervisor follows the signal that its whole process group got with a SIGTERM of its
        # own. That is no second request.
        if listening and not (has_heard and is_supervised and number == signal.SIGTERM):
            has_heard = True
            loop.call_soon_threadsafe(callback)
        hosts[signal.Signals(number)](number, frame)

    for number in hosts:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        listening = False
        for number, handler in hosts.items():
            if signal.getsignal(number) is on_signal:  # Otherwise someone has wrapped ours in turn.
                signal.signal(number, handler)
