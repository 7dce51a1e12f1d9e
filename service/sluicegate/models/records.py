"""A record is what a durable call leaves in its task's journal, for a replay to return."""

from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

RecordKey = tuple[str, int]
"""A record's name, and 0. A receive has the signal's name, and which receive it is, from 1."""

RecordType = Literal[
    "step",
    "spawn",
    "map",
    "undo",
    "receive",
    "delay",
    "result",
    "turn",
    "timeout",
    "submits",
    "opening",
    "backoff",
    "marker",
]

HIDDEN_TYPES = frozenset({"result", "opening", "turn", "timeout", "submits", "marker"})
"""These records are the replay's own, and callers never see them."""

FACT_TYPES = ("step", "opening", "turn", "timeout", "submits", "marker")
"""Records of what has already happened. Each is done at once, and a cancel does not refuse it."""

WAIT_TYPES = ("receive", "delay", "backoff")
"""Records that end at a signal or a time. A backoff is a step's record before a try: it waits for
the time of a retry, or for quotas."""

RecordAction = Literal["write", "give_up", "set_aside"]

RESULT: RecordKey = ("", 0)
"""This record keeps a handler's result while its children finish. No caller can use its name."""

SUBMIT = " submit"
"""The name of each record of a handler's own submit. The records are numbered from 1."""


EVERY_VERSION = ""
"""The version of a record from before a retry replaced the input. Its arguments must still match
under any code, since other arguments may now come from the new input."""


_HANDLING = " except "


class StoredRecord(Struct, gc=False):
    name: str
    number: int
    type: RecordType
    change: int = 0  # The journal's count of changes when the record last changed.
    place: int = 0  # That count when the record was made.
    started_at: int = 0
    deadline: int | None = None
    ended_at: int | None = None
    has_failed: bool = False
    is_void: bool = False  # A failed attempt has voided it, so the next does the call again.
    total: int | None = None  # This and the next five describe the children of a spawn or a map.
    spawned: int | None = None
    unfinished: int | None = None
    fails_fast: bool = False
    first_child: int | None = None
    first_failure: str | None = None
    value: str | None = None
    digest: str | None = None  # Of the call's arguments. A record of format 2 has none.
    version: str | None = None  # Of the code that made the call.
    is_given_up: bool = False  # The caller of a receive or a delay stopped waiting for it.
    tries: int = 1  # How often a step's function has ended.
    request: Literal["open", "answered"] | None = None  # Set if a receive's signal is a request.
    sent_at: int | None = None  # Of a receive's signal.

    @property
    def call_type(self) -> RecordType:
        return "step" if self.type == "backoff" else self.type

    @property
    def quota(self) -> str | None:
        """If this is a step's wait for quotas, the one that it lacked."""
        return self.digest if self.type == "backoff" else None

    @property
    def path(self) -> str | None:
        """If this is a receive or a delay, the path of its branch. See `wait_digest`."""
        return self.digest and self.digest.partition(_HANDLING)[0]

    @property
    def handled(self) -> list[RecordKey]:
        """If this is a receive, the calls whose errors the handler was handling when it began."""
        keys = (self.digest or "").partition(_HANDLING)[2]
        return msgspec.json.decode(keys, type=list[RecordKey]) if keys else []

    def gives_way_to(self, type: RecordType, tries: int) -> bool:
        """Whether a write of such a record replaces this one."""
        is_later = type != "backoff" or tries > self.tries
        return self.is_void or (self.type == "backoff" and is_later)

    def is_of(self, version: str) -> bool:
        """Whether code of this version must make the call with the same arguments."""
        return self.version in (version, EVERY_VERSION)

    @property
    def end_order(self) -> tuple[int, int]:
        """Sorts records by their ends. A wait ended at its signal or its deadline, however late."""
        ended_at = self.ended_at or 0
        return min(ended_at, self.deadline or ended_at, self.sent_at or ended_at), self.change

    @property
    def is_whole(self) -> bool:
        """Whether its call has nothing left to store. A map may have been stored in part."""
        is_stopped = self.has_failed and self.fails_fast
        return not self.is_void and (self.spawned == self.total or is_stopped)


def wait_digest(path: str, handled: list[RecordKey]) -> str:
    """A wait has no arguments to compare, so its `digest` holds its `path` and `handled`."""
    return path + _HANDLING + msgspec.json.encode(handled).decode() if handled else path


class Fence(Protocol):
    """Writes a step's record in the handler's own transaction, which commits only under its claim.

    `begin` and `end` return an awaitable if the connection is asynchronous.
    """

    def connection_of(self, manager: Any, value: Any) -> Any:
        """The connection of a context manager that has been entered. Raises `InvalidCall`."""

    def begin(self, connection: Any) -> Any: ...

    def end(self, connection: Any, result: str, seconds: float) -> Any: ...

    def is_conflict(self, error: Exception) -> bool:
        """Whether to run the transaction again. Raises `InvalidCall` for the store's refusal."""


class Restart(Struct, frozen=True):
    """How a task is to start again."""

    input: str
    is_named: bool
    unseen: list[RecordKey]  # Receives that the handler got nothing from. Their signals go back.
    dropped_rows: int = 0  # With `dropped_bytes`, about how much the store has to delete.
    dropped_bytes: int = 0


class Held(Exception):
    """The code and the task's records disagree. The message names the call and the way out."""


def or_retry_from(name: str) -> str:
    """The advice that ends the message of a `Held`, if a retry by hand would free the task."""
    return f"; to make the call again, retry the task with from_step={name!r}"


def blame(error: BaseException, key: RecordKey) -> BaseException:
    """Notes which record an error came from. If it ends the attempt, a retry does that again."""
    vars(error)["_sluicegate_record"] = key
    return error


def blamed(error: BaseException) -> RecordKey | None:
    key: RecordKey | None = vars(error).get("_sluicegate_record")
    return key
