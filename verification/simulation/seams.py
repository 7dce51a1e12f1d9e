"""Everything that a node would ask of its machine, answered by the world instead.

All of it is patched in from here, so the product has no seam for the simulation's sake.
"""

import asyncio
import gc
import logging
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

from sluicegate import service
from sluicegate.durable import calls as durable
from sluicegate.execution import stalls
from sluicegate.handlers import handler
from sluicegate.models import names
from sluicegate.ownership import bulk, journal, lease, node, operations, watchers
from sluicegate.store import search
from sluicegate.store.sqlite import driver

from . import loop, store

_MAKERS_OF_IDS = [
    module
    for name, module in list(sys.modules.items())
    if name.startswith("sluicegate.") and vars(module).get("new_id") is names.new_id
]


@contextmanager
def installed(world):
    numbers = count(1)
    time = SimpleNamespace(monotonic=lambda: world.timeline.now / loop.SECOND)
    patches = [
        *((module, "time", time) for module in (bulk, driver, durable, operations, search)),
        *((module, "new_id", lambda: f"c{next(numbers)}") for module in _MAKERS_OF_IDS),
        (handler, "random", world.random),
        (lease, "time", time),
        (lease, "os", SimpleNamespace(getpid=lambda: 1)),
        (lease, "socket", SimpleNamespace(gethostname=lambda: "simulated")),
        (asyncio, "Task", loop.Task),
        (journal.StoredJournal, "__hash__", loop.serial_hash),
        (watchers, "_Watch", _Watch),
        (node, "create_store", lambda _, __, hint, *___: store.SimulatedStore(world.current, hint)),
        # A world has no forks, signals or threads.
        (node, "withhold_from_forks", lambda _: nullcontext()),
        (service, "following_host", lambda *_: nullcontext()),
        (stalls.StallWatch, "start", lambda _: None),
        # A node that says that a part of it has failed breaks a promise. The rest is not logged.
        (node.log, "isEnabledFor", lambda level: level >= logging.CRITICAL),
        (node.log, "handle", lambda record: world.fail(record.msg, record.exc_info[1])),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                assert hasattr(owner, name), f"{owner} no longer has {name}"
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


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


class _Watch(watchers._Watch):
    __hash__ = loop.serial_hash
