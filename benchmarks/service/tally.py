"""When each numbered task started, in a mapped file: no handler or reader makes a system call."""

import mmap
import os
import time
from functools import cache

from .checks import wait_until

VARIABLE = "BENCHMARK_TALLY"
SLOTS = 8_000_000


class Tally:
    def __init__(self, path):
        self.path = str(path)
        with open(path, "a+b") as file:
            file.truncate(8 * SLOTS)
            self.starts = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def wait_for(self, numbers):
        """The start of each of these tasks, once all have run."""
        # From the last, which is usually the last to start: one wait, then a quick scan.
        for number in sorted(numbers, reverse=True):
            if not self.starts[number]:
                wait_until(lambda n=number: self.starts[n], f"task {number} never ran")
        return [self.starts[number] for number in numbers]


def note_start(text):
    """The whole work of every contender's handler. A task's input is its number."""
    _starts()[int(text)] = time.time()


@cache
def _starts():
    return Tally(os.environ[VARIABLE]).starts
