"""The buckets in which the rollups count times, and the percentiles that follow from them.

A bucket's number is stored, so the bounds belong to the store's format. Each bound is at most a
third above the one before.
"""

from bisect import bisect_right
from collections.abc import Mapping

_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)
BOUNDS = [step * 10**power for power in range(2, 12) for step in _STEPS]
"""Microseconds, from a millisecond to three months. Bucket `n` ends just before `BOUNDS[n]`."""


def bucket_of(micros: int) -> int:
    return bisect_right(BOUNDS, micros)


def bucket_in_sql(micros: str, low: int = 0, high: int = len(BOUNDS)) -> str:
    """`bucket_of` as a binary search in SQL, since SQLite may be built without logarithms."""
    if low == high:
        return str(low)
    middle = (low + high) // 2 if low else 0  # Most times are in bucket 0, so it goes first.
    below, above = bucket_in_sql(micros, low, middle), bucket_in_sql(micros, middle + 1, high)
    return f"CASE WHEN {micros} < {BOUNDS[middle]} THEN {below} ELSE {above} END"


def percentile(counts: Mapping[int, int], fraction: float, longest: int) -> int | None:
    """An estimate that takes the times in a bucket to be evenly spread, up to `longest`."""
    left = fraction * sum(counts.values())
    for bucket, tasks in sorted(counts.items()):
        if left <= tasks:
            low = BOUNDS[bucket - 1] if bucket else 0
            high = min([*BOUNDS[bucket : bucket + 1], longest])
            return round(low + (high - low) * left / tasks)
        left -= tasks
    return None
