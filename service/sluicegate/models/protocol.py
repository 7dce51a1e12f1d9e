"""The numbers and bodies of the HTTP API that the server and its clients both need."""

from datetime import datetime
from typing import Any

import msgspec

from sluicegate.models.tasks import Attempt, Step, Task

CANCEL_WAIT = 30.0
ASK_WAIT = 30.0
MAX_WAIT = 3600.0
PAGE_SIZE = 50
MAX_PAGE_SIZE = 200
MAX_CHUNK = 999_999_999
KEEP_ALIVE_INTERVAL = 15.0
END = "end"  # The name of a stream's last event.
OUTPUT_EVENT_ID = f"^({END}-)?([0-9]{{1,9}})$"
PAGE_CURSOR = "^[0-9]{1,18}$"
BULK_CURSOR = r"^([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})$"
SEALED_CURSOR = "^[A-Za-z0-9_-]{96}$"  # A scoped caller's, in place of either.
GRANT_PREFIX = "sgrant_"
MAX_GRANT = 4000  # Servers and proxies refuse a much longer URL or header.


class Problem(msgspec.Struct, omit_defaults=True):
    """What went wrong. `type` is stable; `field` says where an invalid request is at fault.

    `group` names a group that is at its capacity.
    """

    type: str
    title: str
    status: int
    detail: str
    field: str | None = None
    group: str | None = None


class BatchOutcome(msgspec.Struct, omit_defaults=True):
    """What one task of a batch would have been answered alone: a task, or a problem."""

    status: int
    accepted: bool
    task: Task | None = None
    problem: Problem | None = None


class BatchOutcomes(msgspec.Struct):
    outcomes: list[BatchOutcome]


class Attempts(msgspec.Struct):
    attempts: list[Attempt]


class Steps(msgspec.Struct):
    steps: list[Step]


class Probe(msgspec.Struct):
    status: str


class SignalOutcome(msgspec.Struct):
    """`accepted` is false when a signal with this id was already there."""

    accepted: bool


class AskOutcome(msgspec.Struct):
    """While `answered` is false, send the same request again with this `signal_id`."""

    signal_id: str
    answered: bool
    reply: Any


class IssuedGrant(msgspec.Struct):
    """`token` works as a bearer token, or as `?access_token=`, until `expires_at`."""

    token: str
    expires_at: datetime


class ScheduleRemoval(msgspec.Struct):
    """`removed` is false when there was no such schedule."""

    removed: bool


class Count(msgspec.Struct):
    """With a `next_cursor`, there may be more: send it back, and add up the counts."""

    count: int
    next_cursor: str | None


class BulkOutcome(msgspec.Struct):
    """One part of a bulk call. Send `next_cursor` back until it is null, and add up the counts.

    After a dry run, start from its `first_cursor` to take no task that it did not count.
    """

    count: int
    next_cursor: str | None
    first_cursor: str
