"""A service's settings, and the checks on numbers that callers choose."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sluicegate.models.numbers import check_count, check_seconds

_LEAST_COUNTS = {"capacity": 1, "waiting_capacity": 1, "concurrency": 0, "processes": 1}
_LEAST_SECONDS = {
    **dict.fromkeys(("linger", "grace", "kill_after", "retention", "hang_timeout"), 0),
    "node_timeout": 0.1,
}


def check_version(version: object) -> str:
    text = str(version).strip() if type(version) in (str, int) else ""
    if not (0 < len(text) <= 200 and text.isprintable()):
        raise ValueError(f"version must be one line of up to 200 characters, not {version!r}")
    return text


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has no affinity.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _current_folder() -> str:
    with suppress(FileNotFoundError):  # It has been deleted.
        return os.getcwd()
    return ""


def queue_names(queues: Iterable[str]) -> frozenset[str]:
    """One string, as a flag or a variable gives it, may name several with commas."""
    given = [queues] if isinstance(queues, str) else list(queues)
    if not all(isinstance(each, str) for each in given):
        raise ValueError(f"queues must be names, not {given!r}")
    if not (names := frozenset(",".join(given).replace(",", " ").split())):
        raise ValueError("queues names no queue: leave it out to run all, or use concurrency=0")
    return names


def check_schema(schema: object) -> str:
    """The name goes into SQL between quotes, with nothing escaped. PostgreSQL keeps 63 bytes."""
    name = schema.strip() if isinstance(schema, str) else ""
    if not re.fullmatch(r"[\w-]+", name) or len(name.encode()) > 63:
        raise ValueError(
            f"schema must be 1 to 63 bytes of letters, digits, _ and -, not {schema!r}"
        )
    if name.startswith("pg_") or name in ("public", "information_schema"):
        raise ValueError(f"schema must be the store's alone, and {name!r} is not: choose another")
    return name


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
    waiting_capacity: int = 1_000_000
    hang_timeout: float = 300
    schedules: bool = True
    linger: float = 0.05
    replay: bool = False
    clock: Callable[[], float] | None = None
    store_factory: Callable[..., Any] | None = None  # Verification's stand-in for `create_store`.
    group_limit: int | None = None
    group_capacity: int | None = None
    queues: frozenset[str] | None = None
    authorize: Callable[[Any], object] | None = None
    folder: str = field(default_factory=_current_folder)  # A relative `store` starts here.
    has_default_store: bool = False  # Neither the code nor the environment named one.
    schema: str = "sluicegate"
    version: str | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST_COUNTS.items():
            object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        for name, shortest in _LEAST_SECONDS.items():
            object.__setattr__(self, name, check_seconds(name, getattr(self, name), shortest))
        for name in ("group_limit", "group_capacity"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), 1))
        if self.queues is not None:
            object.__setattr__(self, "queues", queue_names(self.queues))
        origins = [self.origins] if isinstance(self.origins, str) else self.origins
        tidy = frozenset(each.strip().rstrip("/").lower() for each in origins)
        object.__setattr__(self, "origins", tidy)
        object.__setattr__(self, "store", os.fspath(self.store))
        if self.authorize is not None and not callable(self.authorize):
            raise ValueError("authorize must be a function that takes the request")
        object.__setattr__(self, "schema", check_schema(self.schema))
        if self.version is not None:
            object.__setattr__(self, "version", check_version(self.version))
        token = self.token
        if token is not None and not (token and all("!" <= char <= "~" for char in token)):
            raise ValueError("token must be ASCII, not empty, with no spaces")
