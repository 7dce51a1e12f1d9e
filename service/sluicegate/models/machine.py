"""What a node takes from the machine that it runs on: elapsed time, chance, ids and a name.

Code whose decisions depend on one of these asks `machine.current`, so that the simulation in
verification/ can give it a virtual clock and seeded chance. The store is the other seam: see
`Settings.store_factory`.
"""

import os
import random
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Machine:
    is_real = True  # A simulated machine has no threads, forks or signals for a node to watch.

    # The event loop's clock will not do: uvloop's stands still during a turn, and misses a freeze.
    monotonic = staticmethod(time.monotonic)
    uniform = staticmethod(random.uniform)

    def uptime(self) -> float:
        """Like `monotonic`, but on Linux it also counts while the machine is suspended."""
        clock = getattr(time, "CLOCK_BOOTTIME", None) if self.is_real else None
        return self.monotonic() if clock is None else time.clock_gettime(clock)

    def new_id(self) -> str:
        # The time comes first so that new ids land together in the store's index.
        return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)).hex()

    def process_name(self) -> str:
        return f"{socket.gethostname()}:{os.getpid()}"


current = Machine()


@contextmanager
def replaced_by(other: Machine) -> Iterator[None]:
    """Makes `other` the machine of the whole process, for as long as the block lasts."""
    global current
    earlier, current = current, other
    try:
        yield
    finally:
        current = earlier
