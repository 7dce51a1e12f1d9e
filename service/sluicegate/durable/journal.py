"""What a replay needs from its node, which keeps the task's records in the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Struct

from sluicegate.models.records import (
    Fence,
    RecordAction,
    RecordKey,
    RecordType,
    Restart,
    StoredRecord,
)
from sluicegate.models.tasks import Cleanup, Task, TaskDraft, TaskId


class Suspension(Struct, frozen=True):
    """The handler has left memory. It runs again when a record in `awaited` ends, or at `until`.

    With neither, it runs again at once.
    """

    awaited: list[StoredRecord]
    until: int | None = None
    held: str | None = None  # Why the code and the task's records disagree.
    cleanup: Cleanup = "finished"
    restart: Restart | None = None


class Usage(Struct, frozen=True):
    """What a try of a step tells the quotas when it ends."""

    used: dict[str, int]
    holds: dict[str, float]  # In seconds.


class Quotas(Protocol):
    """The quotas of a task's steps. A write is made even if its caller is cancelled."""

    def acquire(self, step: str, uses: dict[str, int]) -> Awaitable[bool]:
        """Gives false if the step has to wait for its record, and then ask again.

        Raises `InvalidCall` for a quota that is not declared, or that the step can never fit.
        """

    def free(self, step: str, usage: Usage, *, gives_up: bool = False) -> None:
        """Gives back the step's slots. With `gives_up`, a step that waits leaves its line."""


class Journal(Protocol):
    """A task's records. Each method goes on trying while the store is unavailable.

    A write begins at once, and is made even if its caller is cancelled. If the task is no longer
    the node's to write to, the run is interrupted, and the write raises `CancelledError`.
    """

    records: dict[RecordKey, StoredRecord]
    version: str
    is_watched: bool  # The handler reads `should_restart`.

    @property
    def quotas(self) -> Quotas: ...

    def now(self) -> int:
        """The store's time."""

    def follow(self, on_poll: Callable[[list[RecordKey]], None] | None) -> None:
        """Keeps `records` up to date, and calls back with the changed keys. `None` stops that."""

    async def refresh(self) -> None: ...

    async def confirm_claim(self) -> None:
        """Raises `CancelledError` if the task is another node's. In doubt, it asks the store."""

    def check_room(self, name: str, *, at_work: int = 0) -> None:
        """Raises `Held` if the records are at a limit, counting `at_work` running steps."""

    @property
    def is_long(self) -> bool:
        """Whether the task has stored enough that it should restart."""

    def write(
        self,
        key: RecordKey,
        type: RecordType,
        value: str | None = None,
        *,
        has_failed: bool = False,
        seconds_ago: float = 0,
        timeout: float | None = None,
        digest: str | None = None,
        action: RecordAction = "write",
        tries: int = 1,
    ) -> asyncio.Future[None]: ...

    @property
    def bytes_left(self) -> int: ...

    async def fence(self, name: str, digest: str) -> Fence | None:
        """What writes a step's record in the handler's own transaction.

        On SQLite, it is `None` under a `Harness`, and otherwise this raises `InvalidCall`.
        """

    def defer(
        self,
        key: RecordKey,
        type: RecordType,
        value: str,
        has_failed: bool = False,
        digest: str | None = None,
    ) -> None:
        """Keeps a record in memory until `flush`. Without a flush, it is never stored."""

    def flush(self) -> Awaitable[object] | None: ...

    def emit(self, text: str, anchor: str | None) -> Awaitable[bool]:
        """Gives false if an earlier run of this attempt made this emit; see `output.py`."""

    def reply(self, request: RecordKey, text: str, is_rejection: bool) -> Awaitable[None]:
        """Answers the request that a receive has taken, unless it has an answer."""

    async def finish_writes(self) -> None: ...

    def free_worker(self) -> None: ...

    async def take_worker(self) -> None: ...

    @property
    def lacks_worker(self) -> bool:
        """Whether a call could go on if there were a free worker."""

    def note_long_stay(self, until: int | None) -> None:
        """The handler waits in memory, and only a signal, a child or this time will move it."""

    def holds_others_back(self) -> bool:
        """Whether the last check found tasks waiting for a limit that this one counts against."""


class Children(Protocol):
    """A task's children and undos. A method raises `Held` if its record does not fit the call."""

    async def add_undo(self, name: str, handler: Any, input: Any) -> None:
        """Registers the undo, unless it is recorded."""

    async def add(
        self,
        name: str,
        type: RecordType,
        work: list[tuple[Any, Any]],
        options: dict[str, Any],
        fails_fast: bool,
    ) -> None:
        """Stores the children that are missing. For a void record, failed ones run again."""

    async def results(self, name: str) -> list[Any]:
        """The result or error for each of the `work` that `add` was given, once all have ended."""

    async def cancel(self, child: TaskId) -> None:
        """Does nothing if the task is another node's, and a heartbeat then stops the run."""

    async def get(self, child: TaskId) -> Task: ...

    def own_draft(self, input: Any) -> TaskDraft:
        """The task's own kind with another input, or `call`. Raises `InvalidCall`."""
