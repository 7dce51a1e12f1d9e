"""What a caller of the HTTP API may do, and to which tasks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args
from uuid import UUID

from msgspec import UNSET, UnsetType

from sluicegate.errors import AccessDenied, InvalidRequest
from sluicegate.models.handlers import check_name
from sluicegate.models.names import clean_group, clean_id, invalid
from sluicegate.models.options import ID, LABEL, Constraint, Option, seconds
from sluicegate.models.tasks import GroupName, TaskId

Permission: TypeAlias = Literal["read", "submit", "signal", "cancel", "steer"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)

GRANT_LIFETIME = 3600  # Seconds, unless `expires` is given.


class OutOfScope(AccessDenied, InvalidRequest):
    """A known caller asks for more than it has. In a batch, only that task is refused."""


def _names(field: str, given: Any) -> frozenset[str]:
    # Iterating `{"steer": False}` would give `steer`.
    if isinstance(given, Mapping) or not isinstance(given, Collection):
        raise TypeError(f"{field} must be a set of names, not a {type(given).__name__}")
    return frozenset(given.replace(",", " ").split() if isinstance(given, str) else given)


def _check_can(field: str, given: object) -> frozenset[str]:
    can = _names(field, given)
    if unknown := sorted(map(repr, can.difference(PERMISSIONS))):
        raise ValueError(f"{field} takes {', '.join(PERMISSIONS)}, not {', '.join(unknown):.200}")
    return can


def _check_kinds(field: str, given: object) -> frozenset[str]:
    return frozenset(check_name("kind", each) for each in _names(field, given))


def _check_task(field: str, given: object) -> TaskId:
    try:
        return clean_id(given)
    except ValueError as error:
        raise invalid(field, str(error).removeprefix("id: ")) from None


def _list_of(check: Any, item: dict[str, Any]) -> Constraint:
    return Constraint(check, {"type": "array", "items": item}, list[str], "names")


# In JSON Schema, `\w` is only ASCII.
_KIND = {"type": "string", "pattern": r"^[\p{L}\p{N}_][\p{L}\p{N}_.:-]{0,99}$"}
ACCESS_OPTIONS = {
    "group": Option(
        Constraint(lambda _, group: clean_group(group), LABEL.schema, LABEL.json_type),
        "Only this group's tasks.",
        UNSET,
    ),
    "task": Option(Constraint(_check_task, ID.schema), "Only this task and those under it.", UNSET),
    "kinds": Option(
        _list_of(_check_kinds, _KIND),
        "Only tasks of these kinds.",
        UNSET,
    ),
    "can": Option(
        _list_of(_check_can, {"type": "string", "enum": [*PERMISSIONS]}),
        f"Only these permissions, of {', '.join(PERMISSIONS)}.",
        UNSET,
    ),
}
EXPIRES = Option(seconds(0.001), "For how many seconds it works. The default is an hour.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """What `authorize` returns for a caller, or a grant gives its holder. `Access()` is everything.

    With a `group`, a `task` (and all under it) or some `kinds`, the caller is *scoped*: other tasks
    do not exist for it. `can` holds any of `read`, `submit`, `signal`, `cancel` and `steer`, and
    none implies another. `steer` covers retries, bulk calls, grants, tracebacks and logs, and for
    a caller that is not scoped also limits, schedules, nodes and metrics.

    Raises `ValueError` for a value that is not valid. `None` is one, so that a user with no tenant
    cannot get every tenant's tasks.
    """

    group: GroupName | UnsetType = UNSET
    task: TaskId | UUID | UnsetType = UNSET
    kinds: Collection[str] | UnsetType = UNSET
    can: Collection[str] = PERMISSIONS

    def __post_init__(self) -> None:
        for name, option in ACCESS_OPTIONS.items():
            if (given := getattr(self, name)) is None:
                raise ValueError(f"{name} must not be None; to set no such bound, leave it out")
            object.__setattr__(self, name, option.check(name, given))

    @property
    def is_scoped(self) -> bool:
        return not (self.group is self.task is self.kinds is UNSET)


def bounds_of(access: Access) -> dict[str, Any]:
    """The fields that make an access less than everything, as JSON values."""
    if not isinstance(access, Access):
        raise TypeError(f"a grant is made from an Access, not a {type(access).__name__}")
    fields = {name: getattr(access, name) for name in ACCESS_OPTIONS}
    return {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in fields.items()
        if value != getattr(EVERYTHING, name)
    }


EVERYTHING = Access()
