"""Converts limits between the form that callers use and the form that is stored."""

from typing import Any

from sluicegate.models.limits import LIMIT_OPTIONS, LimitOptions, Limits
from sluicegate.models.names import invalid
from sluicegate.models.options import refuse_unknown
from sluicegate.models.time import to_micros, to_seconds
from sluicegate.store.commands import StoredLimits
from sluicegate.store.constants import QUOTA_PREFIX


def fields_to_change(options: LimitOptions, *, is_for_group: bool) -> dict[str, Any]:
    """The fields of a `LimitsChange`. Raises `InvalidRequest`, naming the option at fault."""
    refuse_unknown("set_limits", options, LIMIT_OPTIONS)
    if not is_for_group and options.get("capacity") is not None:
        raise invalid("capacity", "is for a group; a kind or a quota has none of its own")
    fields = {name: LIMIT_OPTIONS[name].check_field(name, each) for name, each in options.items()}
    if "limit" in fields:
        fields["max_running"] = fields.pop("limit")
    if "rate" in fields:
        rate = fields.pop("rate")
        fields |= {"max_starts": rate and rate[0], "period": rate and to_micros(rate[1])}
    return fields


def as_limits(stored: StoredLimits) -> Limits:
    starts, period = stored.max_starts, stored.period
    is_quota = stored.name.startswith(QUOTA_PREFIX)
    return Limits(
        kind=None if stored.is_group or is_quota else stored.name,
        quota=stored.name.removeprefix(QUOTA_PREFIX) if is_quota else None,
        group=stored.name if stored.is_group else None,
        paused=bool(stored.is_paused),
        limit=stored.max_running,
        rate=(starts, to_seconds(period)) if starts and period else None,
        capacity=stored.capacity,
    )
