"""Decides what is wrong with the service. The dashboard, `status` and the metrics only show it.

A concern is critical if work is failing, is refused, or cannot run until someone acts. Critical
ones come first, and within a severity those that affect the most tasks.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.quotas import Quota
from sluicegate.models.schedules import ScheduleStatus
from sluicegate.models.settings import Settings
from sluicegate.models.status import Concern, Status, Subject
from sluicegate.models.tasks import TaskState
from sluicegate.models.time import to_datetime, to_timestamp
from sluicegate.ownership.lease import BEATS_PER_TIMEOUT
from sluicegate.ownership.schedules import status_of
from sluicegate.store.constants import LONG_WAIT, MINUTE, MOST_FAILURES, MOST_TROUBLED, RECENT
from sluicegate.store.interface import Store
from sluicegate.store.rows import ScheduleRow
from sluicegate.store.statistics import ErrorCount, NodeStatus, Summary, Troubled, Troubles

BEATS_TO_BE_LATE = 3
RECENT_SKIP = 60 * MINUTE
OVERDUE = 10_000_000
SUCCESSES_PER_FAILURE = 9  # Failures are critical from a tenth of a kind's tasks.
MANY_RETRIES = 10

_HOLDS = {
    "last_run": "Its last run has not ended.",
    "capacity": "The queue, or its group's part of it, is full.",
}
_SKIPS = {
    "last_run": "its last run had not ended",
    "capacity": "there was no room",
    "late": "no node took it in time",
}


async def read_status(store: Store, settings: Settings) -> Status:
    troubles = await store.troubles(settings.group_capacity, MAX_PAGE_SIZE)
    names = await store.troubled_schedules(RECENT_SKIP, OVERDUE, MAX_PAGE_SIZE)
    schedules = await store.schedules_named([*{*names, *troubles.failing_schedules}])
    check = _Check(await store.summary(), troubles, settings)
    concerns = [
        *check.stuck_tasks(),
        *check.failures(),
        *check.retries(),
        *check.room(),
        *check.backlogs(),
        *check.nodes(),
        *filter(None, map(_quota, await store.quotas())),
        *check.pauses(),
        *filter(None, map(check.schedule, schedules)),
    ]
    concerns.sort(
        key=lambda each: (each.severity != "critical", -each.tasks, each.type == "paused")
    )
    level = concerns[0].severity if concerns else None
    return Status(to_datetime(check.summary.now), level or "ok", concerns)


def is_late(node: NodeStatus, now: int) -> bool:
    return now - node.seen_at > node.timeout * BEATS_TO_BE_LATE / BEATS_PER_TIMEOUT


def is_silent(node: NodeStatus, now: int) -> bool:
    """Whether a node is past its timeout. It stays listed until a live node removes it."""
    return now - node.seen_at > node.timeout


@dataclass(frozen=True)
class _About:
    subject: Subject
    name: str | None = None

    def __call__(
        self,
        type: str,
        title: str,
        detail: str,
        tasks: int = 0,
        since: int | None = None,
        *,
        critical: bool = False,
    ) -> Concern:
        return Concern(
            severity="critical" if critical else "warning",
            type=type,
            subject=self.subject,
            name=self.name,
            tasks=tasks,
            since=None if since is None else to_datetime(since),
            title=title,
            detail=detail,
        )


class _Check:
    def __init__(self, summary: Summary, troubles: Troubles, settings: Settings) -> None:
        self.summary, self._troubles, self._settings = summary, troubles, settings
        live = [node for node in summary.nodes if not is_silent(node, summary.now)]
        self._served = {kind for node in live if node.concurrency for kind in node.kinds}
        self._queued = {kind: n for kind, state, n in summary.counts if state is TaskState.QUEUED}

    def failures(self) -> Iterator[Concern]:
        by_kind: dict[str, list[ErrorCount]] = defaultdict(list)
        for each in self._troubles.failed:
            by_kind[each.kind].append(each)
        for kind, errors in sorted(by_kind.items()):
            failed, lately = sum(each.tasks for each in errors), sum(each.lately for each in errors)
            succeeded, succeeded_lately = self._troubles.succeeded.get(kind, (0, 0))
            top = max(errors, key=lambda each: each.tasks)
            cause = top.type if len(errors) == 1 else f"{top.type} in {top.tasks:,} of them"
            pace = f"{lately:,}" if lately else "None"
            yield _About("kind", kind)(
                "failing",
                f"{_tasks(failed, top.tasks >= MOST_FAILURES)} of {kind} failed",
                f"{cause}. {pace} failed in the last {RECENT // MINUTE} minutes.",
                failed,
                min(each.first_at for each in errors),
                critical=_is_often(failed, succeeded) or _is_often(lately, succeeded_lately),
            )

    def retries(self) -> Iterator[Concern]:
        for each in self._troubles.retrying:
            _, succeeded_lately = self._troubles.succeeded.get(each.name, (0, 0))
            cause = f"The oldest failed with {each.sample}." if each.sample else ""
            yield _of_kind(
                each,
                "retrying",
                "{tasks} of {kind} {are} being retried",
                cause or "Each has failed at least once.",
                critical=each.tasks >= MANY_RETRIES and _is_often(each.tasks, succeeded_lately),
            )

    def stuck_tasks(self) -> Iterator[Concern]:
        for each in self._troubles.held:
            detail = f"The code does not fit: {each.sample}"
            yield _of_kind(each, "held", "{tasks} of {kind} {are} held", detail, critical=True)
        for each in self._troubles.stuck:
            title = "{tasks} of {kind} {are} still Cancelling"
            detail = "A handler has not stopped, or an undo has not ended."
            yield _of_kind(each, "stuck", title, detail, critical=False)
        for each in self._troubles.failed_undos:
            detail = "Work was not taken back. Retry each undo, or delete its tree by its id."
            title = "{tasks} of {kind} failed as an undo"
            yield _of_kind(each, "failed_undo", title, detail, critical=True)

    def room(self) -> Iterator[Concern]:
        summary, settings = self.summary, self._settings
        service = _About("service")
        for about, type, what, used, bound in [
            (service, "full", "The queue", summary.capacity_used, settings.capacity),
            (
                service,
                "waiting_full",
                "The room for waiting tasks",
                summary.waiting_capacity_used,
                settings.waiting_capacity,
            ),
            *(
                (_About("group", name), "full", f"Group {name}", used, bound)
                for name, used, bound in self._troubles.full_groups
            ),
        ]:
            if used and used >= bound:
                detail = f"{used:,} of {bound:,} places are in use, so new tasks are refused."
                yield about(type, f"{what} is full", detail, used, critical=True)

    def backlogs(self) -> Iterator[Concern]:
        summary = self.summary
        for kind in sorted({*self._queued, *summary.waiting}):
            about, queued = _About("kind", kind), self._queued.get(kind, 0)
            due_at = summary.oldest_ready.get(kind)
            waited = summary.now - (due_at or summary.now)
            if kind not in self._served:
                tasks = queued + summary.waiting.get(kind, 0)
                detail = f"{_tasks(tasks)} cannot go on until one does."
                yield about(
                    "unserved", f"No node runs {kind}", detail, tasks, due_at, critical=True
                )
            elif waited > LONG_WAIT and kind not in self._troubles.paused_kinds:
                doubt = " It may be in a paused group." * bool(self._troubles.paused_groups)
                detail = f"The oldest has been due for {waited // MINUTE:,} minutes.{doubt}"
                yield about("slow", f"Tasks of {kind} are waiting long", detail, queued, due_at)

    def nodes(self) -> Iterator[Concern]:
        now = self.summary.now
        if not self._served:
            yield _About("service")("unserved", "No node runs tasks", "Tasks are only stored.")
        for node in self.summary.nodes:
            about, facts = _About("node", node.name), (node.running, node.seen_at)
            detail = f"It has sent no heartbeat, and has {_tasks(node.running)}."
            if is_silent(node, now):
                yield about("silent", f"Node {node.name} is silent", detail, *facts, critical=True)
            elif is_late(node, now):
                yield about("late", f"Node {node.name} is late", detail, *facts)
        for lost in self.summary.lost_nodes:
            title, detail = f"Node {lost.name} was lost", f"It had {_tasks(lost.tasks)}."
            yield _About("node", lost.name)("lost", title, detail, lost.tasks, lost.lost_at)

    def pauses(self) -> Iterator[Concern]:
        detail = "Its tasks are accepted, and none starts."
        for kind in sorted(self._troubles.paused_kinds):
            queued = self._queued.get(kind, 0)
            yield _About("kind", kind)("paused", f"Kind {kind} is paused", detail, queued)
        for group, queued in self._troubles.paused_groups:
            yield _About("group", group)("paused", f"Group {group} is paused", detail, queued)

    def schedule(self, row: ScheduleRow) -> Concern | None:
        """A schedule has only its worst concern."""
        status, now = status_of(row), self.summary.now
        about, title = _About("schedule", status.name), f"Schedule {status.name}"
        if status.paused:
            return about("paused", f"{title} is paused", "It submits nothing.")
        due_at = to_timestamp(status.next_at) if status.next_at else row.next_at
        lack = self._lack(status)
        if due_at and now - due_at > OVERDUE and status.held_by not in _HOLDS:
            detail = lack or "No node has taken its tick."
            # A deploy that removes a schedule leaves it undeclared, which harms nothing.
            is_removed = status.held_by == "undeclared" and status.kind in self._served
            title = f"{title} is overdue"
            return about("overdue", title, detail, since=due_at, critical=not is_removed)
        if status.name in self._troubles.failing_schedules:
            return about("failing", f"{title} is failing", "Its last run failed.", critical=True)
        if lack:
            return about("unserved", f"{title} has no node", lack)
        if hold := status.held_by:
            return about("held_up", f"{title} is held up", _HOLDS.get(hold, hold), since=due_at)
        if (skip := status.last_skip) and now - to_timestamp(skip.at) <= RECENT_SKIP:
            detail = f"It missed a tick, because {_SKIPS.get(skip.reason, skip.reason)}."
            return about("skipping", f"{title} is skipping", detail, since=row.skipped_at)
        return None

    def _lack(self, schedule: ScheduleStatus) -> str | None:
        if schedule.held_by == "undeclared":
            return "No live node declares it. If the code no longer has it, remove it."
        return None if schedule.kind in self._served else f"No node runs {schedule.kind}."


def _quota(quota: Quota) -> Concern | None:
    about, title = _About("quota", quota.name), f"Quota {quota.name}"
    steps = "1 step waits" if quota.waiting == 1 else f"{quota.waiting:,} steps wait"
    if quota.paused:
        return about("paused", f"{title} is paused", f"{steps} for it.", quota.waiting)
    if quota.held_until:
        detail = f"A step asked everyone to wait, and {steps} for it."
        return about("held_up", f"{title} is held up", detail, quota.waiting)
    if quota.waiting:
        return about("full", f"{title} is used up", f"{steps} for it.", quota.waiting)
    return None


def _of_kind(found: Troubled, type: str, title: str, detail: str, *, critical: bool) -> Concern:
    tasks, are = _tasks(found.tasks, found.tasks >= MOST_TROUBLED), ("are", "is")[found.tasks == 1]
    title = title.format(tasks=tasks, kind=found.name, are=are)
    about = _About("kind", found.name)
    return about(type, title, detail, found.tasks, found.since, critical=critical)


def _is_often(failures: int, successes: int) -> bool:
    return failures > 0 and successes <= failures * SUCCESSES_PER_FAILURE


def _tasks(count: int, is_cut_short: bool = False) -> str:
    return f"{count:,}{' or more' * is_cut_short} task{'s' * (count != 1)}"
