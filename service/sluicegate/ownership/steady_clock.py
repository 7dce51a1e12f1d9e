"""Notices that the store's clock has jumped ahead, before that expires or prunes any task.

The store cannot tell a jump from a long silence. A process can, as it also counts elapsed time.

A process that sees a jump of over 10 seconds expires and prunes by its own count for 10 minutes. If
the clock comes back, each wait that began meanwhile starts again.
"""

import math

from sluicegate.models import machine
from sluicegate.models.settings import Settings
from sluicegate.models.time import to_micros
from sluicegate.store.commands import Expected

LONGEST_STEP = 10.0  # A longer step ahead is a jump.
LONGEST_TEST_STEP = 3600.0  # The same for a test's clock, which is moved on purpose.
LONGEST_JUMP = 600.0  # After this long, the new time is taken to be right.


class SteadyClock:
    def __init__(self, settings: Settings) -> None:
        self._is_trusting = settings.is_under_test
        self._slack = to_micros(LONGEST_TEST_STEP if settings.clock else LONGEST_STEP)
        self._offset: int | None = None  # The store's time less the uptime, at most.
        self._jumped_at = math.inf

    def expected(self) -> Expected | None:
        if self._offset is None or self._is_trusting:
            return None
        now = self._offset + to_micros(machine.current.uptime())
        return Expected(now, now + self._slack, self._jumped_at < math.inf)

    def note(self, sent_at: float, now: int) -> None:
        """Takes the time of a commit that was sent at this uptime."""
        expected, uptime = self.expected(), machine.current.uptime()
        if expected and now > expected.latest and uptime < self._jumped_at + LONGEST_JUMP:
            self._jumped_at = min(self._jumped_at, uptime)
        else:
            self._offset, self._jumped_at = now - to_micros(sent_at), math.inf
