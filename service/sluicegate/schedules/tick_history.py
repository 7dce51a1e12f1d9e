"""Which of a schedule's ticks may have run, kept so that none runs again if the clock goes back.

A single mark would do that too, but after a brief jump forward it would silence the schedule until
the clock got there again. Tasks' ids are no guard either, as tasks are pruned. So a schedule keeps
a few ranges of time that cover every tick that it has submitted. The stretch that a jump passed
over lies between two of them, and its ticks can still run.
"""

from dataclasses import dataclass
from typing import Self

from msgspec import json

MOST_RANGES = 4

_decoder = json.Decoder(list[tuple[int, int]])


@dataclass(frozen=True, slots=True)
class TickHistory:
    ranges: list[tuple[int, int]]  # Sorted pairs of a first and a last tick, both included.

    @classmethod
    def read(cls, stored: str) -> Self:
        return cls(_decoder.decode(stored))

    def covered_until(self, tick: int) -> int | None:
        """The end of the range that has this tick, if one does."""
        return next((last for first, last in self.ranges if first <= tick <= last), None)

    def stored_with(self, tick: int, previous: int | None) -> str:
        """Adds a tick. If the one before it has run, `previous` is that, and they share a range."""
        ranges = [(first, tick if last == previous else last) for first, last in self.ranges]
        if ranges == self.ranges:
            ranges = sorted([*ranges, (tick, tick)])

        def worth(gap: int) -> float:
            """A long, recent gap is the most worth keeping, as the clock may return to it."""
            start, end = ranges[gap][1], ranges[gap + 1][0]
            return (end - start) / (abs(tick - end) + 1)

        if len(ranges) > MOST_RANGES:
            gap = min(range(MOST_RANGES), key=worth)
            ranges[gap : gap + 2] = [(ranges[gap][0], max(ranges[gap][1], ranges[gap + 1][1]))]
        return json.encode(ranges).decode()
