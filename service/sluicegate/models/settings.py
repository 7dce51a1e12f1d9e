"""A service's settings, each with its default, its check and its help."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from sluicegate.models.numbers import check_memory
from sluicegate.models.options import Constraint, Option, count, declared, seconds


def _check_schema(_: str, schema: object) -> str:
    """The name goes into SQL between quotes, with nothing escaped. PostgreSQL keeps 63 bytes."""
    name = schema.strip() if isinstance(schema, str) else ""
    if not re.fullmatch(r"[\w-]+", name) or len(name.encode()) > 63:
        raise ValueError(
            f"schema must be 1 to 63 bytes of letters, digits, _ and -, not {schema!r}"
        )
    if name.startswith("pg_") or name in ("public", "information_schema"):
        raise ValueError(f"schema must be the store's alone, and {name!r} is not: choose another")
    return name


def _check_queues(_: str, queues: Iterable[str]) -> frozenset[str]:
    """One string, as a flag or a variable gives it, may name several with commas."""
    given = [queues] if isinstance(queues, str) else list(queues)
    if not all(isinstance(each, str) for each in given):
        raise ValueError(f"queues must be names, not {given!r}")
    if not (names := frozenset(",".join(given).replace(",", " ").split())):
        raise ValueError("queues names no queue: leave it out to run all, or use concurrency=0")
    return names


def _check_version(_: str, version: object) -> str:
    text = str(version).strip() if type(version) in (str, int) else ""
    if not (0 < len(text) <= 200 and text.isprintable()):
        raise ValueError(f"version must be one line of up to 200 characters, not {version!r}")
    return text


def _check_token(_: str, token: str) -> str:
    if not (token and all("!" <= char <= "~" for char in token)):
        raise ValueError("token must be ASCII, not empty, with no spaces")
    return token


def _check_authorize(_: str, authorize: object) -> object:
    if not callable(authorize):
        raise ValueError("authorize must be a function that takes the request")
    return authorize


def _check_origins(_: str, origins: Iterable[str]) -> frozenset[str]:
    given = [origins] if isinstance(origins, str) else origins
    return frozenset(each.strip().rstrip("/").lower() for each in given)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has no affinity.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _current_folder() -> str:
    with suppress(FileNotFoundError):  # The folder has been deleted.
        return os.getcwd()
    return ""


_PATH = Constraint(lambda _, store: os.fspath(store))
_QUEUES = Constraint(_check_queues, form="names")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Service`, checked. Durations are seconds. Raises `ValueError`."""

    store: Annotated[str, Option(_PATH, "A SQLite file, :memory:, or a postgresql:// address.")] = (
        field(repr=False)
    )
    schema: Annotated[
        str, Option(Constraint(_check_schema), "The PostgreSQL schema that holds the store.")
    ] = "sluicegate"
    capacity: Annotated[int, Option(count(1), "How many tasks may be Queued.")] = 10_000
    waiting_capacity: Annotated[
        int, Option(count(1), "How many may wait for a signal or a time.")
    ] = 1_000_000
    group_capacity: Annotated[
        int | None, Option(count(1), "How much of the capacity one group may use.")
    ] = None
    concurrency: Annotated[int, Option(count(0), "How many tasks run at once; 0 runs none.")] = 100
    group_limit: Annotated[
        int | None, Option(count(1), "How many tasks of one group run at once, across all nodes.")
    ] = None
    queues: Annotated[
        frozenset[str] | None, Option(_QUEUES, "Run only these queues' tasks, such as default,gpu.")
    ] = None
    processes: Annotated[int, Option(count(1), "How many process=True tasks run at once.")]
    max_tasks_per_process: Annotated[
        int | None, Option(count(1), "Replace a worker process after it has run so many tasks.")
    ] = None
    max_process_memory: Annotated[
        int | None,
        Option(
            Constraint(check_memory), "Replace a worker process that outgrows this, such as 512MB."
        ),
    ] = None
    grace: Annotated[
        float, Option(seconds(), "How long running tasks get to finish at shutdown.")
    ] = 20
    kill_after: Annotated[
        float, Option(seconds(), "How long an interrupted process gets for its cleanup.")
    ] = 5
    retention: Annotated[
        float, Option(seconds(), "How long an ended task is kept, and so deduplicates its id.")
    ] = 7 * 86_400
    node_timeout: Annotated[
        float, Option(seconds(0.1), "How long after this node dies others take its tasks.")
    ] = 12
    hang_timeout: Annotated[
        float, Option(seconds(), "How long this node keeps its tasks while it is alive but stuck.")
    ] = 300
    version: Annotated[
        str | None, Option(Constraint(_check_version), "The name of this release of your code.")
    ] = None
    token: Annotated[
        str | None, Option(Constraint(_check_token), "The bearer token that requests must carry.")
    ] = field(default=None, repr=False)
    authorize: Annotated[
        Callable[[Any], object] | None,
        Option(Constraint(_check_authorize), "Says what a request without the token may do."),
    ] = None
    origins: Annotated[
        frozenset[str],
        Option(Constraint(_check_origins), "Other sites whose pages may use the API."),
    ] = frozenset()

    # Only `Service.configure` takes these five.
    linger: Annotated[float, Option(seconds(), "How long a task that waits stays in memory.")] = (
        0.05
    )
    schedules: bool = True
    replay: bool = False
    is_under_test: bool = False  # On SQLite, `ctx.transaction` commits first and then records.
    clock: Callable[[], float] | None = None

    store_factory: Callable[..., Any] | None = None  # Verification's stand-in for `create_store`.
    folder: str = field(default_factory=_current_folder)  # A relative `store` starts here.
    has_default_store: bool = False  # Neither the code nor the environment named one.

    def __post_init__(self) -> None:
        for name, option in SETTINGS.items():
            object.__setattr__(self, name, option.check(name, getattr(self, name)))

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **overrides: Any) -> Self:
        """The settings among the arguments of `Service`, with the defaults of this process."""
        if_none = {
            "schema": os.getenv("SLUICEGATE_SCHEMA") or cls.schema,
            "processes": _usable_cores(),
            "version": os.getenv("SLUICEGATE_VERSION") or None,
            "token": os.getenv("SLUICEGATE_TOKEN") or None,
        }
        given: dict[str, Any] = {
            name: if_none.get(name) if value is None else value
            for name, value in arguments.items()
            if name in SETTINGS
        }
        return cls(**given | overrides)


SETTINGS = declared(Settings)
