"""The filters that `list`, `count` and the bulk calls share."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

from msgspec import Struct

from sluicegate.models.names import clean_name, invalid, trimmed
from sluicegate.models.numbers import check_seconds
from sluicegate.models.options import (
    ID,
    LABEL,
    NAME,
    Constraint,
    Option,
    check_offset,
    declared,
    one_of,
)
from sluicegate.models.tasks import GroupName, TaskId, TaskState
from sluicegate.models.text import MAX_ERROR_TEXT, storable_text
from sluicegate.models.time import to_timestamp

MAX_IDS = 1000
WAITING_REASONS = (
    *("time", "key", "limit", "rate", "node", "worker", "paused", "group"),
    *("children", "signal", "undo", "code", "quota"),
)


def _check_error(name: str, value: object) -> str:
    """An exception class, or its name, for which `clean_name` would be too strict."""
    if "\0" in (text := trimmed(name, value.__name__ if isinstance(value, type) else value)):
        raise invalid(name, "must not contain the control character U+0000")
    return storable_text(text, MAX_ERROR_TEXT)  # A failure's type was stored in the same way.


def _check_moment(name: str, value: object) -> datetime:
    if isinstance(value, timedelta):
        return datetime.now(UTC) - timedelta(seconds=check_seconds(name, value))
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
    return check_offset(name, value)


_ERROR = Constraint(_check_error, NAME.schema)
_PARENT = Constraint(clean_name, ID.schema)  # A name that cannot be an id matches nothing.
_MOMENT = Constraint(_check_moment, {"type": "string", "format": "date-time"}, form="past")
_ENDED = "Only tasks that ended, or if unfinished were accepted,"


class Filters(TypedDict, total=False):
    """A task must match all that are given. `None` is the same as leaving one out."""

    state: Annotated[TaskState | str | None, Option(one_of(TaskState), "Only tasks in this state.")]
    waiting: Annotated[
        str | None, Option(one_of(WAITING_REASONS), "Only tasks that wait for this reason.")
    ]
    kind: Annotated[str | Callable[..., Any] | None, Option(NAME, "Only tasks of this kind.")]
    group: Annotated[GroupName | None, Option(LABEL, "Only tasks of this group.")]
    key: Annotated[str | int | UUID | None, Option(LABEL, "Only tasks with this key.")]
    parent: Annotated[TaskId | None, Option(_PARENT, "Only this task's children and undos.")]
    error: Annotated[
        str | type[BaseException] | None, Option(_ERROR, "Only tasks whose error has this type.")
    ]
    id_prefix: Annotated[str | None, Option(NAME, "Only tasks whose id starts with this.")]
    since: Annotated[
        datetime | timedelta | None, Option(_MOMENT, f"{_ENDED} at this time or later.")
    ]
    until: Annotated[datetime | timedelta | None, Option(_MOMENT, f"{_ENDED} before this time.")]


class BulkOptions(Filters, total=False):
    """What `retry_many`, `cancel_many` and `delete_many` take."""

    ids: Iterable[TaskId] | None
    """Only these tasks. An empty list matches none."""
    dry_run: bool
    """Change nothing, and return how many tasks the call would take."""
    confirm: Callable[[int], bool] | None
    """Count first, and go on only if this approves of the count. No later task is then taken."""
    progress: Callable[[int], object] | None
    """Called with the count so far, about once a second."""


FILTERS = declared(Filters)

BulkAction = Literal["retry", "cancel", "delete"]


class Filter(Struct, frozen=True, omit_defaults=True):
    """Checked filters, as the store takes them. `store/matching.py` says what each means."""

    state: TaskState | None = None
    waiting: str | None = None
    kind: str | None = None
    group: str | None = None
    key: str | None = None
    parent: TaskId | None = None
    error: str | None = None
    id_prefix: str | None = None
    since: int | None = None
    until: int | None = None
    roots: bool = False
    ids: list[TaskId] | None = None  # A search applies this one, and `matching.py` does not.
    action: BulkAction | None = None  # Only roots that this applies to, now and at `began`.
    began: int | None = None
    # The rest confine a scoped caller.
    kinds: str | None = None  # Names, each between spaces.
    tree: int | None = None  # Only the task with this sequence number, and those under it.
    namespace: str | None = None  # `key` and `id_prefix` also match with this in front.


def as_text(filters: Mapping[str, object]) -> dict[str, str]:
    """The filters that are given, as they travel over HTTP. A duration becomes a fixed time."""
    return {
        name: value.isoformat() if isinstance(value, datetime) else str(value)
        for name, value in _given(filters).items()
    }


def check_filters(
    filters: Mapping[str, object], *, roots: bool = False, ids: Iterable[TaskId] | None = None
) -> Filter:
    given: dict[str, Any] = {
        name: to_timestamp(value) if isinstance(value, datetime) else value
        for name, value in _given(filters).items()
    }
    if "since" in given and "until" in given and given["since"] > given["until"]:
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


def _given(filters: Mapping[str, object]) -> dict[str, Any]:
    for name in filters.keys() - FILTERS.keys():
        raise TypeError(f"{name!r} is not one of the filters: {', '.join(FILTERS)}")
    return {
        name: FILTERS[name].check_field(name, value)
        for name, value in filters.items()
        if value is not None
    }
