"""What is measured, and what it is held to."""

from collections import defaultdict
from statistics import median, quantiles
from typing import NamedTuple

RATE = "tasks/s"


class Measure(NamedTuple):
    title: str
    unit: str
    charted: bool = True


Series = tuple[Measure, str]  # the second is whose samples they are


class Target(NamedTuple):
    """A bound on a series, or on its ratio to the best of the series in `over`."""

    title: str
    of: Series
    over: tuple[Series, ...] | list[Series] = ()
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None

    @property
    def more_is_better(self):
        return self.of[0].unit == RATE

    def reaches(self, value, bound):
        return value >= bound if self.more_is_better else value <= bound


class Results:
    def __init__(self):
        self.samples = defaultdict(dict)  # by measure, then by name: one for each round

    def add(self, measure, name, value):
        self.samples[measure].setdefault(name, []).append(value)

    def add_latencies(self, measures, name, seconds):
        middle, tail = measures
        self.add(middle, name, 1000 * median(seconds))
        self.add(tail, name, 1000 * quantiles(seconds, n=100, method="inclusive")[98])

    def values(self, target):
        """The target's figure in each round, or none if a series that it needs was not run."""
        ours, *others = (
            self.samples.get(measure, {}).get(name) for measure, name in [target.of, *target.over]
        )
        if not ours or not all(others):
            return []
        if not others:
            return ours
        best = (max if target.more_is_better else min)(others, key=median)
        return [mine / theirs for mine, theirs in zip(ours, best, strict=False)]


def latency_measures(title):
    return Measure(f"{title}, median", "ms"), Measure(f"{title}, 99th percentile", "ms")
