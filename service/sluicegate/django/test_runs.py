"""Whether tests are running, and which, so that each has a store and a clock of its own."""

import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import uuid
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any
from unittest import TestCase


def is_testing() -> bool:
    """Whether `setup_test_environment` is in force, as under `manage.py test` or pytest-django.

    Django has no flag for that. A site can have either of its signs alone: an outbox from the
    `locmem` mail backend, or templates that the debug toolbar has instrumented.
    """
    if (utils := sys.modules.get("django.test.utils")) is None:
        return False
    from django.core import mail
    from django.template.base import PartialTemplate

    render = getattr(utils, "instrumented_test_render", None)  # The module may be loading.
    return hasattr(mail, "outbox") and render in vars(PartialTemplate).values() and bool(render)


def current_test() -> str | None:
    """Names the test that is running, from its set-up to its end. Any thread may ask."""
    if "pytest" in sys.modules and (name := os.environ.get("PYTEST_CURRENT_TEST")):
        return name.rpartition(" ")[0]  # The last word is the stage.
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(main):
        if frame.f_code is TestCase.run.__code__:
            return f"{id(test := frame.f_locals['self'])} {test.id()}"
    return None


class TestStore:
    """An empty store for one test, whose clock can jump ahead."""

    def __init__(self, test: str | None) -> None:
        self.test = test
        self.skipped = 0.0
        self._path = _folder(os.getpid()) / f"{uuid.uuid4().hex}.db"

    @property
    def settings(self) -> dict[str, Any]:
        """A task that waits leaves memory at once, so it is replayed as it may be in production."""
        return {
            "store": self._path,
            "clock": lambda: time.time() + self.skipped,
            "retention": 100 * 365 * 86_400,
            "schedules": False,
            "linger": 0,
            "is_under_test": True,
        }


@cache
def _folder(pid: int) -> Path:
    folder = tempfile.mkdtemp(prefix="sluicegate-test-")
    # Unlike `atexit`, this also runs in the processes of `test --parallel`.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return Path(folder)
