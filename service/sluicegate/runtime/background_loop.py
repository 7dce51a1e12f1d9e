"""An event loop for a thread of ours inside a synchronous program."""

import asyncio
import importlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any


class BackgroundLoop(asyncio.SelectorEventLoop):
    """One thread makes it, and starts another to run it."""

    def __init__(self) -> None:
        super().__init__()
        self._maker = threading.get_native_id()

    def run_forever(self) -> None:
        is_greenlet = threading.get_native_id() == self._maker  # Under gevent, threads are.
        with _hidden_from_other_greenlets() if is_greenlet else nullcontext():
            super().run_forever()

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        """asyncio's own needs a thread pool, and those refuse work once the main thread ends."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **options))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=look_up, name="sluicegate-resolver", daemon=True).start()
        return await asyncio.wrap_future(found)


@contextmanager
def _hidden_from_other_greenlets() -> Iterator[None]:
    """asyncio keeps one running loop and, since Python 3.14, one current task for all of them.

    Django refuses a query if it sees the loop, and no other loop can run a task beside this one's.
    """
    greenlet = importlib.import_module("greenlet")
    own, loop, task = greenlet.getcurrent(), None, None

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        nonlocal loop, task
        origin, target = greenlets
        if origin is own:
            loop = asyncio._get_running_loop()
            if loop and (task := asyncio.current_task(loop)):
                asyncio._leave_task(loop, task)
            asyncio._set_running_loop(None)
        if earlier:  # If the origin is another loop of ours, it leaves before this one enters.
            earlier(event, greenlets)
        if target is own:
            asyncio._set_running_loop(loop)
            if loop and task:
                asyncio._enter_task(loop, task)

    earlier = greenlet.settrace(on_switch)
    try:
        yield
    finally:
        own = None
        if greenlet.gettrace() is on_switch:  # Otherwise someone has wrapped ours in turn.
            greenlet.settrace(earlier)
