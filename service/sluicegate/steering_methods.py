"""The methods of `Service` that steer many tasks at once: bulk calls, schedules and limits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from msgspec import UNSET
from msgspec.json import decode

from sluicegate.handlers.declarations import Handlers
from sluicegate.models.bulk import run_in_parts
from sluicegate.models.filters import BulkAction, BulkOptions, Filter, check_filters, split_options
from sluicegate.models.limits import GroupPage, LimitOptions, Limits, LimitsPage
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.schedule_pages import collect_schedules
from sluicegate.models.schedules import ScheduleOptions, ScheduleStatus
from sluicegate.models.tasks import GroupName, Submission, TaskId, Work
from sluicegate.ownership.node import Node
from sluicegate.ownership.steering import Kind
from sluicegate.schedules.schedule import Schedule
from sluicegate.store.rows import decoded_submission


class SteeringMethods(Handlers, ABC):
    @abstractmethod
    def _node_on_this_loop(self) -> Node: ...

    # Bulk calls

    async def retry_many(self, **options: Unpack[BulkOptions]) -> int:
        """Queue the Failed and Cancelled roots that match again, and return how many.

        It skips superseded tasks and, like `retry`, is not held to `capacity`.
        """
        return await self._bulk("retry", options)

    async def cancel_many(self, **options: Unpack[BulkOptions]) -> int:
        """Cancel the Queued and Running roots that match, and return how many cancels it stored.

        It waits for no cleanup, so those that had started may still be Cancelling.
        """
        return await self._bulk("cancel", options)

    async def delete_many(self, **options: Unpack[BulkOptions]) -> int:
        """Delete the ended roots that match, each with its tree, and return how many roots."""
        return await self._bulk("delete", options)

    async def _bulk(self, action: BulkAction, options: BulkOptions) -> int:
        filters, ids, how = split_options(options)
        bulk = self._node_on_this_loop().operations.bulk
        return await run_in_parts(partial(bulk.act, action, self._filter(filters, ids=ids)), *how)

    def _filter(self, filters: Mapping[str, Any], **more: Any) -> Filter:
        if callable(kind := filters.get("kind")):
            filters = {**filters, "kind": self._catalog.find(kind).kind}
        return check_filters(filters, **more)

    # Schedules

    async def set_schedule(
        self, name: str, kind: Work, input: Any = UNSET, **options: Unpack[ScheduleOptions]
    ) -> ScheduleStatus:
        """Store a schedule, in place of any with this name. The same again is harmless.

        `kind` is a handler, its name or a `call`, and the options are those of `schedule`.
        Raises `InvalidRequest` or `ScheduleRefused`.
        """
        draft = self._catalog.for_schedule(self._catalog.draft(kind, input))
        schedule = Schedule.checked(name, draft, **options)
        return _with_input(await self._node_on_this_loop().schedules.set(schedule))

    async def remove_schedule(self, name: str) -> bool:
        """Delete a schedule, but not its tasks. Returns false if there was none.

        Raises `ScheduleRefused` while a live node declares it.
        """
        return await self._node_on_this_loop().schedules.remove(name)

    async def schedules(
        self, *, group: GroupName | None = None, after: str | None = None, limit: int | None = None
    ) -> list[ScheduleStatus]:
        """The schedules by name: all of them, or up to `limit` whose names come `after` this."""
        found = await collect_schedules(
            partial(self._node_on_this_loop().schedules.page, group), after, limit
        )
        return [_with_input(each) for each in found]

    async def pause_schedule(self, name: str) -> ScheduleStatus:
        """Stop a schedule's ticks on every node, until it is resumed. Raises `ScheduleNotFound`."""
        return _with_input(await self._node_on_this_loop().schedules.pause(name))

    async def resume_schedule(self, name: str) -> ScheduleStatus:
        """Let a paused schedule tick again, from now on. Raises `ScheduleNotFound`."""
        return _with_input(await self._node_on_this_loop().schedules.resume(name))

    async def run_schedule(self, name: str, *, id: TaskId | None = None) -> Submission:
        """Submit a schedule's task now, even if it is paused. The same `id` again is harmless.

        If its last run is unfinished, that is returned, with `accepted` false. Raises
        `ScheduleNotFound`, `TaskConflict` or `QueueFull`.
        """
        return decoded_submission(await self._node_on_this_loop().schedules.run(name, id))

    # Pauses and limits

    async def pause(self, *, kind: Kind | None = None, group: GroupName | None = None) -> Limits:
        """Let no task of a kind, or of a group, start on any node. It lasts until `resume`.

        Tasks are still accepted, and those that are running go on.
        """
        return await self._node_on_this_loop().steering.set_paused(kind, group, True)

    async def resume(self, *, kind: Kind | None = None, group: GroupName | None = None) -> Limits:
        """End a pause."""
        return await self._node_on_this_loop().steering.set_paused(kind, group, False)

    async def set_limits(
        self,
        *,
        kind: Kind | None = None,
        group: GroupName | None = None,
        **limits: Unpack[LimitOptions],
    ) -> Limits:
        """Store a `limit` or `rate` for a kind or a group, or a group's `capacity`, for all nodes.

        What is left out stays as it is. `None` restores what the code says.
        """
        return await self._node_on_this_loop().steering.set_limits(kind, group, limits)

    async def limits(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> LimitsPage:
        """A page of the pauses and limits that are stored: those of kinds, then of groups."""
        return await self._node_on_this_loop().steering.limits(cursor, limit)

    async def groups(self, *, cursor: str | None = None, limit: int = MAX_PAGE_SIZE) -> GroupPage:
        """A page of the groups that have unfinished tasks, by name."""
        return await self._node_on_this_loop().steering.groups(cursor, limit)


def _with_input(schedule: ScheduleStatus) -> ScheduleStatus:
    return replace(schedule, input=decode(schedule.input))
