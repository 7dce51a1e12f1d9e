"""Names the handler that is blocking the event loop, while it still is."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType

from sluicegate.handlers import callables
from sluicegate.handlers.handler import Handler

log = logging.getLogger("sluicegate")

CHECK_INTERVAL = 0.25
PATIENCE = 0.1
REPEAT_INTERVAL = 60.0


class StallWatch:
    def __init__(self, handlers: Mapping[str, Handler], is_idle: Callable[[], bool]) -> None:
        self._is_idle = is_idle
        self._kinds = {
            getattr(layers[-1], "__code__", None): kind
            for kind, handler in handlers.items()
            if any(
                map(callables.is_async, layers := [*callables.layers(handler.signature.function)])
            )
        }
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._quiet_until: dict[str, float] = {}

    def start(self) -> None:
        if self._kinds:
            threading.Thread(target=self._watch, name="sluicegate-stalls", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._stopped.wait(CHECK_INTERVAL):
                if self._is_idle():
                    continue
                answered = threading.Event()
                self._loop.call_soon_threadsafe(answered.set)
                culprit: FrameType | None = None
                while not answered.wait(PATIENCE) and not self._stopped.is_set():
                    # Only a call that is seen twice is blamed, as the loop may merely be busy.
                    earlier = culprit
                    culprit = self._handler_on_the_loop()
                    if culprit is not None and culprit is earlier:
                        self._report(culprit)

    def _handler_on_the_loop(self) -> FrameType | None:
        frame = sys._current_frames().get(self._loop_thread)
        while frame is not None and frame.f_code not in self._kinds:
            frame = frame.f_back
        return frame

    def _report(self, frame: FrameType) -> None:
        kind, now = self._kinds[frame.f_code], time.monotonic()
        if now >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = now + REPEAT_INTERVAL
            log.warning(
                "handler %r is blocking the event loop at %s:%d; make it a plain def, or await",
                kind,
                frame.f_code.co_filename,
                frame.f_lineno,
            )
