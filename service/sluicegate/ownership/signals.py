"""Hears the signal that stops the host.

uvicorn waits for open requests before it ends the lifespan, so a service that waited for the
lifespan would keep claiming, and its long waits would hold the host up.
"""

import asyncio
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from sluicegate.common.forks import STOP_SIGNALS


@contextmanager
def also_on_stop_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back on the loop, as well as the host's handler. A signal with none is left alone."""
    loop = asyncio.get_running_loop()
    in_main_thread = threading.current_thread() is threading.main_thread()
    hosts = {
        number: handler
        for number in STOP_SIGNALS
        if in_main_thread and callable(handler := signal.getsignal(number))
    }
    # A supervisor, such as uvicorn's for --workers, follows the signal that its whole process group
    # got with a SIGTERM of its own. That is no second request.
    is_supervised = multiprocessing.parent_process() is not None
    listening, has_heard = True, False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal has_heard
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
