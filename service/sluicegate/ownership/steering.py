"""Pauses and limits that are set at run time. Claims read them, so each holds once it is stored."""

from collections.abc import Callable
from typing import Any, TypeVar

from sluicegate.errors import InvalidRequest
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.limits import GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.names import clean_group, clean_name, invalid
from sluicegate.models.numbers import check_count, check_rate
from sluicegate.models.tasks import GroupName
from sluicegate.models.time import to_micros, to_seconds
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.operations import check_page_size
from sluicegate.ownership.watchers import Watchers
from sluicegate.store.commands import LimitsChange, Steer, StoredLimits
from sluicegate.store.interface import Store

T = TypeVar("T")

Kind = str | Callable[..., Any]


class Steering:
    def __init__(
        self, store: Store, committer: Committer, catalog: Catalog, watchers: Watchers
    ) -> None:
        self._store = store
        self._committer = committer
        self._catalog = catalog
        self._watchers = watchers

    async def set_paused(self, kind: Kind | None, group: GroupName | None, paused: bool) -> Limits:
        return await self._change(LimitsChange(*await self._find(kind, group), is_paused=paused))

    async def set_limits(
        self, kind: Kind | None, group: GroupName | None, options: LimitOptions
    ) -> Limits:
        for unknown in options.keys() - LimitOptions.__annotations__.keys():
            raise TypeError(f"set_limits() got an unexpected keyword argument {unknown!r}")
        fields: dict[str, Any] = {}
        if "limit" in options:
            fields["max_running"] = _checked("limit", options["limit"], _count("limit"))
        if "rate" in options:
            rate = _checked("rate", options["rate"], check_rate)
            fields |= {"max_starts": rate and rate[0], "period": rate and to_micros(rate[1])}
        if "capacity" in options:
            if kind is not None and options["capacity"] is not None:
                raise invalid("capacity", "is for a group; a kind has none of its own")
            fields["capacity"] = _checked("capacity", options["capacity"], _count("capacity"))
        return await self._change(LimitsChange(*await self._find(kind, group), **fields))

    async def limits(self, cursor: str | None, limit: int) -> LimitsPage:
        scope, _, after = ("kind", "", None) if cursor is None else str(cursor).partition(":")
        if scope not in ("kind", "group"):
            raise invalid("cursor", "must be the next_cursor of an earlier page")
        check_page_size(limit)
        found = await self._store.limits(scope == "group", _after(after), limit + 1)
        if len(found) <= limit:
            return LimitsPage([*map(_limits, found)])
        last = found[limit - 1]
        following = f"{'group' if last.is_group else 'kind'}:{last.name}"
        return LimitsPage([*map(_limits, found[:limit])], following)

    async def groups(self, cursor: str | None, limit: int) -> GroupPage:
        check_page_size(limit)
        found = await self._store.groups(_after(cursor), limit + 1)
        return GroupPage(found[:limit], found[limit - 1].name if len(found) > limit else None)

    async def _change(self, change: LimitsChange) -> Limits:
        stored = await self._committer.request(Steer, change)
        self._watchers.anything_changed()  # Tasks now wait for other reasons.
        return _limits(stored)

    async def _find(self, kind: Kind | None, group: GroupName | None) -> tuple[bool, str]:
        """A misspelt kind is refused, or a pause would seem to have worked."""
        if (kind is None) == (group is None):
            raise invalid("kind", "give either a kind or a group")
        if kind is None:
            return True, clean_group(group)
        if not callable(kind) and await self._is_stored(name := clean_name("kind", kind)):
            return False, name
        return False, self._catalog.find(kind).kind

    async def _is_stored(self, kind: str) -> bool:
        """Whether the store knows a kind, which only other nodes may declare."""
        return kind in self._catalog.handlers or await self._store.has_kind(kind)


def _count(field: str) -> Callable[[object], int]:
    return lambda value: check_count(field, value, 1)


def _checked(field: str, value: object, check: Callable[[object], T]) -> T | None:
    try:
        return None if value is None else check(value)
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None


def _after(name: str | None) -> str:
    return "" if name is None else clean_name("cursor", name)


def _limits(stored: StoredLimits) -> Limits:
    starts, period = stored.max_starts, stored.period
    return Limits(
        kind=None if stored.is_group else stored.name,
        group=stored.name if stored.is_group else None,
        paused=bool(stored.is_paused),
        limit=stored.max_running,
        rate=(starts, to_seconds(period)) if starts and period else None,
        capacity=stored.capacity,
    )
