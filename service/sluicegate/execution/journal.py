"""What a replay needs from its node, which keeps the task's records in the store."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Struct

from sluicegate.common.records import RecordKey, RecordType, StoredRecord
from sluicegate.tasks import Cleanup, Task, TaskId


class Pause(Struct, frozen=True):
    """The handler has left memory. It runs again when one of these is done, or at once if none."""

    awaited: list[StoredRecord]
    cleanup: Cleanup = "finished"


class Journal(Protocol):
    """A call goes on trying while the store is out.

    A write is made even if its caller is cancelled. If the task is no longer the node's to write
    to, the run is interrupted, and the write raises `CancelledError`.
    """

    records: dict[RecordKey, StoredRecord]
    on_change: Callable[[list[RecordKey]], None] | None
    """While this is set, `records` follows the store."""

    def now(self) -> int:
        """The store's time."""

    async def refresh(self) -> None: ...

    async def confirm_claim(self) -> None:
        """Raises `CancelledError` if the task is another node's. In doubt, it asks the store."""

    def write(
        self,
        key: RecordKey,
        type: RecordType,
        value: str | None = None,
        *,
        has_failed: bool = False,
        seconds_ago: float = 0,
        timeout: float | None = None,
    ) -> Awaitable[None]:
        """The write begins at once, whether or not it is awaited."""

    async def emit(self, text: str, anchor: str | None) -> bool:
        """Returns false if an earlier run of this attempt made this emit; see `emits.py`."""

    async def finish_writes(self) -> None: ...

    def free_worker(self) -> None: ...

    async def take_worker(self) -> None: ...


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
        """Stores the children that are missing. Of a void record, it queues the failed again."""

    async def results(self, name: str) -> list[Any]:
        """The result or error for each of the `work` that `add` was given, once all have ended."""

    async def cancel(self, child: TaskId) -> None:
        """Does nothing if the task is another node's, and a heartbeat then stops the run."""

    async def get(self, child: TaskId) -> Task: ...
