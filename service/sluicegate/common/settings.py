"""A service's settings, and the checks on numbers that callers choose."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_SECONDS = 100 * 365 * 86_400
MAX_COUNT = 2**31 - 1


def check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_seconds(name: str, value: object, least: float = 0) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value <= MAX_SECONDS
    ):
        raise ValueError(f"{name} must be a number of seconds, {least} to 100 years, not {value!r}")


@dataclass(frozen=True, slots=True)
class Settings:
    """See `Service` and `Service.configure` for what each means."""

    store: str = field(repr=False)
    capacity: int
    concurrency: int
    processes: int
    grace: float
    kill_after: float
    retention: float
    node_timeout: float
    token: str | None = field(repr=False)
    origins: frozenset[str]
    schedules: bool = True
    clock: Callable[[], float] | None = None

    def __post_init__(self) -> None:
        check_count("capacity", self.capacity, 1)
        check_count("concurrency", self.concurrency, 0)
        check_count("processes", self.processes, 1)
        check_seconds("grace", self.grace)
        check_seconds("kill_after", self.kill_after)
        check_seconds("retention", self.retention)
        check_seconds("node_timeout", self.node_timeout, 0.1)
        origins = [self.origins] if isinstance(self.origins, str) else self.origins
        tidy = frozenset(each.strip().rstrip("/").lower() for each in origins)
        object.__setattr__(self, "origins", tidy)
        object.__setattr__(self, "store", os.fspath(self.store))
        token = self.token
        if token is not None and not (token and all("!" <= char <= "~" for char in token)):
            raise ValueError("token must be ASCII, not empty, with no spaces")
