"""Stores keep time as whole microseconds since 1970; callers use seconds and datetimes."""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def system_clock() -> int:
    return time.time_ns() // 1000


def to_micros(seconds: float) -> int:
    return round(seconds * 1_000_000)


def to_seconds(micros: int) -> float:
    return micros / 1_000_000


def to_timestamp(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


@lru_cache(maxsize=16)  # The tasks of one commit share their times.
def to_datetime(timestamp: int) -> datetime:
    return _EPOCH + _MICROSECOND * timestamp
