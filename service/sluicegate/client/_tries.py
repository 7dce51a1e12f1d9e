"""The tries of one request: whether to make another, when, and what to say after the last."""

import math
import random
import time
from enum import Enum, auto

import httpx2

from sluicegate.errors import (
    MailboxFull,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    Unavailable,
)

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0


class Effect(Enum):
    NONE = auto()
    IDEMPOTENT = auto()
    EACH_TIME = auto()


class Tries:
    def __init__(self, effect: Effect, patience: float, deadline: float = math.inf) -> None:
        self.effect = effect
        self._patience = patience
        self._deadline = deadline
        self._backoff = FIRST_PAUSE
        self._doubt: OutcomeUnknown | None = None

    def pause_after(self, error: SluicegateError, response: httpx2.Response | None) -> float:
        """Seconds until the next try. If there is to be none, raises the verdict."""
        if isinstance(error, OutcomeUnknown):
            if self.effect is Effect.EACH_TIME:
                raise error
            if self.effect is Effect.NONE:
                error = Unavailable(str(error))
            else:
                self._doubt = error
        now = time.monotonic()
        # Patience runs from the first failure: a long wait may have come before it.
        self._deadline = min(self._deadline, now + self._patience)
        left, asked = self._deadline - now, _retry_after(response)
        if not isinstance(error, Unavailable | QueueFull | MailboxFull) or left <= asked:
            raise self.verdict(error)
        pause = max(asked, self._backoff) * random.uniform(1, 1.25)
        self._backoff = min(2 * self._backoff, LONGEST_PAUSE)
        return min(pause, left)

    def verdict(self, error: SluicegateError) -> SluicegateError:
        """A refusal speaks for its own try. An earlier one may be stored, or still on its way."""
        settles_all = isinstance(error, TaskConflict | TaskEnded | TaskNotFound)
        if self._doubt is None or error is self._doubt or settles_all:
            return error
        return OutcomeUnknown(f"{self._doubt}; after that, {error}")


def _retry_after(response: httpx2.Response | None) -> float:
    seconds = response.headers.get("retry-after", "") if response else ""
    return float(seconds) if seconds.isdecimal() else 0
