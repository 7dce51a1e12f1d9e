"""Checks the numbers that callers choose. Each check raises `ValueError`."""

import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from numbers import Integral, Real

MAX_SECONDS = 100 * 365 * 86_400
MAX_COUNT = 2**31 - 1

_NUMBERS = (int, float, Real, Decimal)  # The first two spare most calls the slow test of `Real`.
_NOT_NUMBERS = ("bool", "timedelta64")  # Both pass for integers, NumPy's in a unit of its own.
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", re.ASCII).fullmatch


def whole_number(value: object) -> int | None:
    """An `int` for any integer, such as an `IntEnum`'s or NumPy's, or for `7.0`. Else None."""
    if isinstance(value, Integral) and type(value).__name__ not in _NOT_NUMBERS:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else None


def check_count(name: str, value: object, least: int) -> int:
    if (count := whole_number(value)) is None or not least <= count <= MAX_COUNT:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return count


def check_seconds(name: str, value: object, least: float = 0) -> float:
    """The seconds in a duration, which is a number of them or a `timedelta`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, _NUMBERS) and type(seconds).__name__ not in _NOT_NUMBERS:
        with suppress(ValueError, OverflowError):
            if least <= (number := float(seconds)) <= MAX_SECONDS:
                return int(number) if number.is_integer() else number
    raise ValueError(
        f"{name} must be a number of seconds or a timedelta, {least} to 100 years, not {value!r}"
    )


def check_memory(name: str, value: object) -> int:
    """The bytes in a size, which is a number of them or a text such as `512MB` or `2 GiB`."""
    size = whole_number(value)
    if isinstance(value, str) and (found := _SIZE(value.strip().lower())):
        base = 1024 if found[3] else 1000
        size = int(float(found[1]) * base ** (" kmgt".index(found[2] or " ")))
    if size is None or size < 10**6:  # So small a number was meant in another unit.
        raise ValueError(
            f"{name} must be 1 MB or more, in bytes or with a unit as in '512MB', not {value!r}"
        )
    return size


def check_rate(rate: object) -> tuple[int, float]:
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise ValueError(f"rate is (starts, seconds), such as (10, 60), not {rate!r}")
    return check_count("rate's starts", rate[0], 1), check_seconds("rate's period", rate[1], 0.001)
