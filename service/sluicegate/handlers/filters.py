"""Checks the filters that `list`, `count` and the bulk calls share."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict, get_args
from uuid import UUID

from sluicegate.handlers.options import seconds
from sluicegate.models.names import clean_label, clean_name, invalid, trimmed
from sluicegate.models.tasks import GroupName, TaskId, TaskState, WaitingFor
from sluicegate.models.text import MAX_ERROR_TEXT, storable_text
from sluicegate.models.time import to_timestamp
from sluicegate.store.commands import Filter

MAX_IDS = 1000
WAITING_REASONS = (*get_args(WaitingFor), "paused", "group", "children", "signal", "undo", "code")


class Filters(TypedDict, total=False):
    """A task must match all that are given. `None` is the same as leaving one out."""

    state: TaskState | str | None
    waiting: str | None
    kind: str | Callable[..., Any] | None
    group: GroupName | None
    key: str | int | UUID | None
    parent: TaskId | None
    error: str | type[BaseException] | None
    id_prefix: str | None
    since: datetime | timedelta | None
    until: datetime | timedelta | None


class BulkOptions(Filters, total=False):
    """What `retry_many`, `cancel_many` and `delete_many` take."""

    ids: Iterable[TaskId] | None
    """Only these tasks. An empty list matches none."""
    dry_run: bool
    """Change nothing, and return how many tasks the call would take."""
    confirm: Callable[[int], bool] | None
    """Count first, and go on only if this approves of the count. No later task is then taken."""
    progress: Callable[[int], object] | None
    """It is called with the count so far, about once a second."""


MEANINGS = {
    "state": "Only tasks in this state.",
    "waiting": "Only tasks that wait for this reason.",
    "kind": "Only tasks of this kind.",
    "group": "Only tasks of this group.",
    "key": "Only tasks with this key.",
    "parent": "Only this task's children and undos.",
    "error": "Only tasks whose error has this type.",
    "id_prefix": "Only tasks whose id starts with this.",
    "since": "Only tasks that ended, or if unfinished were accepted, at this time or later.",
    "until": "Only tasks that ended, or if unfinished were accepted, before this time.",
}
TIMES = ("since", "until")


def as_text(filters: Mapping[str, object]) -> dict[str, str]:
    """The filters that are given, as they travel over HTTP. A duration becomes a fixed time."""
    texts = {}
    for name, value in filters.items():
        if name not in MEANINGS:
            raise TypeError(f"{name!r} is not one of the filters: {', '.join(MEANINGS)}")
        if name == "error" and isinstance(value, type):
            value = value.__name__
        if name in ("group", "key") and value is not None:
            value = clean_label(name, value)
        if name == "error" and value is not None:
            texts[name] = _error_type(value)
        elif value is not None:
            texts[name] = (
                _moment(name, value).isoformat() if name in TIMES else str(clean_name(name, value))
            )
    return texts


def check_filters(
    filters: Mapping[str, object], *, roots: bool = False, ids: Iterable[TaskId] | None = None
) -> Filter:
    given: dict[str, Any] = as_text(filters)
    if "state" in given:
        states = {state.lower(): state for state in TaskState}
        given["state"] = states.get(given["state"].lower())
        if given["state"] is None:
            raise invalid("state", f"must be one of {', '.join(TaskState)}")
    if "waiting" in given:
        given["waiting"] = given["waiting"].lower()
        if given["waiting"] not in WAITING_REASONS:
            raise invalid("waiting", f"must be one of {', '.join(WAITING_REASONS)}")
    for name in given.keys() & TIMES:
        given[name] = to_timestamp(datetime.fromisoformat(given[name]))
    if given.keys() >= {*TIMES} and given["since"] > given["until"]:
        raise invalid("since", "is later than until, so nothing could match")
    return Filter(**given, roots=bool(roots), ids=None if ids is None else _check_ids(ids))


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], Any, tuple[Any, Any, Any]]:
    """`BulkOptions` as the filters, the ids, and what `run_in_parts` takes."""
    filters = dict(options)
    ids = filters.pop("ids", None)
    how = filters.pop("dry_run", False), filters.pop("confirm", None), filters.pop("progress", None)
    return filters, None if ids is None else _check_ids(ids), how


def _check_ids(ids: Iterable[TaskId]) -> list[TaskId]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise invalid("ids", f"must be a list of ids, not {type(ids).__name__}")
    checked = [clean_name("ids", each) for each in ids]
    if len(checked) > MAX_IDS:
        raise invalid("ids", f"has {len(checked):,} ids, over the limit of {MAX_IDS:,}")
    return checked


def _error_type(value: object) -> str:
    """A class can have nearly any name, so this takes more than `clean_name` does."""
    if "\0" in (text := trimmed("error", value)):
        raise invalid("error", "must not contain the control character U+0000")
    return storable_text(text, MAX_ERROR_TEXT)  # A failure's type was stored in the same way.


def _moment(name: str, value: object) -> datetime:
    if isinstance(value, timedelta):
        return datetime.now(UTC) - timedelta(seconds=seconds(name, value))
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip().upper())
        except ValueError:
            raise invalid(
                name, "must be a time such as 2030-01-31T09:00Z; in a URL, write + as %2B"
            ) from None
    if not isinstance(value, datetime):  # A number could be a timestamp, or seconds ago.
        raise invalid(
            name, f"must be a datetime, or a timedelta for so long ago, not {type(value).__name__}"
        )
    if value.utcoffset() is None:
        raise invalid(name, "has no UTC offset; end it with Z or an offset such as +02:00")
    return value
