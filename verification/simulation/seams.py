"""Puts a world behind the product's seams.

The product has two: `machine` for time, chance and ids, and the `store_factory` setting, which
`process` gives to each node.
"""

import asyncio
import gc
import logging
import sys
import warnings
from contextlib import contextmanager
from itertools import count

from sluicegate.models import machine

from . import loop


class SimulatedMachine(machine.Machine):
    is_real = False

    def __init__(self, world):
        self._timeline, self._numbers = world.timeline, count(1)
        self.uniform = world.random.uniform

    def monotonic(self):
        return self._timeline.now / loop.SECOND

    def new_id(self):
        return f"c{next(self._numbers)}"

    def process_name(self):
        return "simulated:1"


@contextmanager
def installed(world):
    with machine.replaced_by(SimulatedMachine(world)), _tasks_in_order(), _failing_by_log(world):
        yield


@contextmanager
def _tasks_in_order():
    """asyncio keeps tasks in sets, so even those that no loop made need a repeatable hash."""
    real, asyncio.Task = asyncio.Task, loop.Task
    try:
        yield
    finally:
        asyncio.Task = real


@contextmanager
def _failing_by_log(world):
    """A node that logs that a part of it has failed breaks a promise. Nothing else is logged."""

    def fail(record):
        world.fail(record.msg, record.exc_info[1])

    log = logging.getLogger("sluicegate")
    level = log.level
    log.setLevel(logging.CRITICAL)
    log.addFilter(fail)
    try:
        yield
    finally:
        log.removeFilter(fail)
        log.setLevel(level)


@contextmanager
def collecting_afterwards():
    """Collecting a dead process runs its `finally` blocks, so that waits until its world is over.

    They then find no loop, and what they raise means nothing.
    """
    was_enabled, hook = gc.isenabled(), sys.unraisablehook
    gc.disable()
    sys.unraisablehook = lambda _: None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            try:
                yield
            finally:
                gc.collect(0)
                gc.collect(1)  # This takes what those blocks made.
    finally:
        sys.unraisablehook = hook
        if was_enabled:
            gc.enable()
