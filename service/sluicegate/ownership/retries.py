"""Retries by hand: checks one, has the store carry it out, and explains a refusal."""

import asyncio
import difflib
from typing import Any

from msgspec import UNSET

from sluicegate.errors import NotRetryable, not_found
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.names import clean_name, invalid
from sluicegate.models.tasks import Call, Task, TaskDraft, TaskId, TaskState
from sluicegate.ownership.committer import Committer
from sluicegate.store.commands import NewRepair, Repair, RepairVerdict, Requeue
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.store.interface import Store

NAMES_SUGGESTED = 5
PAUSES = (0, 0.05, 0.2, 0.75, 2)

_WHOLE_COMMIT = BYTE_BUDGET  # A retry may delete a whole journal, so a commit takes only one.
_REFUSALS = {
    "undone": "has had its work undone, so it can only start afresh; leave out from_step",
    "has_children": "has unfinished children from that step on; wait for them, or cancel them",
}


class Retries:
    def __init__(self, store: Store, committer: Committer, catalog: Catalog) -> None:
        self._store = store
        self._committer = committer
        self._catalog = catalog

    async def retry(self, task_id: TaskId, from_step: str | None, input: Any) -> None:
        if from_step is not None:
            from_step = clean_name("from_step", from_step)
        elif input is UNSET:
            if await self._committer.request(Requeue, task_id, _WHOLE_COMMIT):
                return
            if (task := await self._get(task_id)).done:  # Otherwise it may be held.
                raise NotRetryable(f"{task_id!r} {_why_not(task)}")
        draft = None if input is UNSET else self._draft(await self._get(task_id), input)
        verdict = await self._repair(NewRepair(task_id, from_step, draft))
        if verdict == "no_such_step":
            raise invalid("from_step", await self._unknown_step(task_id, from_step or ""))
        if verdict != "queued":
            why = _REFUSALS.get(verdict) or _why_not(await self._get(task_id))
            raise NotRetryable(f"{task_id!r} {why}")

    async def _repair(self, repair: NewRepair) -> RepairVerdict:
        """A node may be trying a held task just now, so this waits a little for the next hold."""
        for pause in PAUSES:
            await asyncio.sleep(pause)
            verdict = await self._committer.request(Repair, repair, _WHOLE_COMMIT)
            if verdict != "being_tried":
                break
        return verdict

    async def _get(self, task_id: TaskId) -> Task:
        if stored := (await self._store.get([task_id], "none")).get(task_id):
            return stored.task
        raise not_found(task_id)

    def _draft(self, task: Task, input: Any) -> TaskDraft:
        if task.parent and not task.is_undo:
            raise NotRetryable(
                f"{task.id!r} is a child, so its input comes from {task.parent!r}; retry the root"
                " of its tree"
            )
        if task.kind not in self._catalog.handlers:
            raise invalid("input", f"cannot be checked, as no handler here is named {task.kind!r}")
        work = (input,) if type(input) is Call else (task.kind, input)
        try:
            draft = self._catalog.draft(*work)
        except UnicodeDecodeError:
            raise invalid("input", "is not valid UTF-8") from None
        if draft.kind != task.kind:
            raise invalid("input", f"is a call of {draft.kind!r}, and the task is a {task.kind!r}")
        return draft

    async def _unknown_step(self, task_id: TaskId, name: str) -> str:
        names = list({step.name: None for step in await self._store.steps(task_id) or ()})
        if not names:
            return f"{task_id!r} has recorded no durable call"
        near = difflib.get_close_matches(name, names, NAMES_SUGGESTED)
        listed = ", ".join(map(repr, near or names[-NAMES_SUGGESTED:]))
        which = "nearest" if near else "last"
        return f"{task_id!r} has no record named {name!r}; the {which} are {listed}"


def _why_not(task: Task) -> str:
    is_held = task.waiting is not None and task.waiting.reason == "code"
    if not is_held and task.state not in (TaskState.FAILED, TaskState.CANCELLED):
        return f"is {task.state}; only Failed and Cancelled can be retried, or a task that is held"
    if task.done and task.parent and not task.is_undo:
        return f"is a child of {task.parent!r}; retry the root of its tree"
    if task.undo == "failed":
        return "has an undo that failed; retry that first"
    return "was retried or pruned a moment ago"
