"""Confines one request of a scoped caller to its own tasks.

Every id that the caller names is looked up here first, every filter gains the scope's bounds, and
every answer loses what would tell of other tasks.

Ids and keys are shared by the whole store, so a tenant could probe or take another's. Those that a
group's caller chooses therefore get its *namespace* in front, whether or not they are in use.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple, Self

from msgspec import UNSET, structs

from sluicegate.errors import InvalidRequest, TaskConflict, Unavailable, caught, not_found
from sluicegate.models.access import Access, OutOfScope
from sluicegate.models.filters import Filter
from sluicegate.models.names import MAX_NAME, clean_id, invalid
from sluicegate.models.protocol import IssuedGrant
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Submission, Task, TaskError, TaskId, Waiting
from sluicegate.ownership.grants import Grant, Grants
from sluicegate.store.constants import SUPERSEDED_BY
from sluicegate.store.interface import Store
from sluicegate.store.rows import StoredTask
from sluicegate.store.search import SeqRange

NO_TREE = 0  # No task has this sequence number.

_IS_PLAIN = re.compile(r"[\w.@-]{1,40}", re.ASCII).fullmatch
_LONGEST_CURSOR = 56  # Each is padded to this, as its length would show how many tasks there are.


class Found(NamedTuple):
    name: TaskId  # The task's id, or an alias of it.
    stored: StoredTask


def namespace_of(group: str) -> str:
    """The prefix of the ids and keys that a group's caller chooses.

    A name that is long or unusual becomes a digest, which is longer than any plain name. So no
    group's namespace begins another's.
    """
    return f"{group if _IS_PLAIN(group) else hashlib.sha256(group.encode()).hexdigest()[:41]}~"


class TaskScope:
    def __init__(self, store: Store, grants: Grants, access: Access, tree: int | None) -> None:
        self._store = store
        self._grants = grants
        self.tree = tree
        self.group = None if access.group is UNSET else str(access.group)
        self.kinds = None if access.kinds is UNSET else access.kinds
        self._namespace = "" if self.group is None else namespace_of(self.group)
        self._accepted_at: dict[TaskId, datetime] = {}

    @classmethod
    async def of(
        cls, store: Store, grants: Grants, access: Access, tree: int | None = None
    ) -> Self:
        """`tree` is the sequence number of the access's `task`, if a grant has fixed it."""
        if tree is None and access.task is not UNSET:
            # The top of the tree may be of another kind than the tasks that the caller sees.
            around = cls(store, grants, replace(access, kinds=UNSET), None)
            found = (await around._find([str(access.task)])).get(str(access.task))
            tree = found.stored.seq if found else NO_TREE
        return cls(store, grants, access, tree)

    # What the caller sends

    async def find(self, task_id: TaskId) -> Found:
        """Raises `TaskNotFound`, in the same words whether the task is another's or nobody's."""
        if isinstance(name := caught(InvalidRequest, clean_id, task_id), str):
            for found in (await self._find([name])).values():
                self._accepted_at[found.stored.task.id] = found.stored.task.accepted_at
                return found
        raise not_found(task_id)

    async def filter(self, asked: Filter) -> Filter:
        found = await self._find([*(asked.ids or ()), *filter(None, [asked.parent])])
        ids = asked.ids and [found[each].name for each in asked.ids if each in found]
        is_elsewhere = self.group is not None and asked.group not in (None, self.group)
        if is_elsewhere or (asked.parent and asked.parent not in found):
            ids = []
        return structs.replace(
            asked,
            ids=ids,
            parent=found[asked.parent].name if asked.parent in found else asked.parent,
            group=self.group or asked.group,
            kinds=None if self.kinds is None else f" {' '.join(self.kinds)} ",
            tree=self.tree,
            namespace=self._namespace or None,
        )

    def check_kind(self, kind: str | None) -> None:
        if self.kinds is not None and kind not in self.kinds:
            allowed = ", ".join(sorted(self.kinds)) or "(none)"
            raise OutOfScope(f"kind: the caller may use only these kinds: {allowed}", "kind")

    async def own_ids(self, batch: Sequence[NewTask]) -> set[TaskId]:
        """The batch's ids that already name a task of this scope, so `admit` adds no namespace."""
        found = await self._find([new.id for new in batch] if self._namespace else [])
        return {each.name for each in found.values()}

    def admit(self, new: NewTask, own_ids: set[TaskId]) -> NewTask:
        """The task to store in place of the one sent. Raises `InvalidRequest`."""
        if self.tree is not None:
            raise OutOfScope("the caller has access to one task's tree, so it can submit no other")
        if self.group is None:
            return new
        if new.group not in (None, self.group):
            raise OutOfScope(f"group: the caller may submit only to {self.group!r}", "group")
        if new.priority > 0:
            raise OutOfScope("priority: a group's caller may not go ahead of others", "priority")
        return structs.replace(
            new,
            id=new.id if new.id in own_ids else self._in_namespace("id", new.id),
            key=new.key and self._in_namespace("key", new.key),
            group=self.group,
        )

    async def unseal(self, cursor: str) -> str:
        if (data := await self._grants.unseal("cursor", cursor)) is None:
            raise invalid("cursor", "must be a cursor from an earlier answer to this caller")
        return data.decode().strip()

    # What the caller is answered

    async def seal(self, cursor: str) -> str:
        return await self._grants.seal("cursor", cursor.ljust(_LONGEST_CURSOR).encode())

    def own(self, submission: Submission) -> Submission | TaskConflict:
        """The submission, or a conflict if it found a task outside the scope."""
        if self._covers(task := submission.task):
            self._accepted_at[task.id] = task.accepted_at
            return submission
        return TaskConflict("the id or the key belongs to other work")

    async def shown(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks, with no id of a task outside the scope.

        Raises `TaskNotFound` if, since `find`, a task was deleted and another has taken its id.
        """
        for task in tasks:
            is_same = self._accepted_at.get(task.id, task.accepted_at) == task.accepted_at
            if not (is_same and self._covers(task)):
                raise not_found(task.id)
        mentions = [_mentioned_by(task) for task in tasks]
        visible: dict[TaskId, Found] = {}
        with suppress(Unavailable):  # The answer may be to a write, which is stored.
            visible = await self._find([*filter(None, mentions)])
        return [
            task if id is None or (id in visible and visible[id].name == id) else _without(task)
            for task, id in zip(tasks, mentions, strict=True)
        ]

    async def _find(self, ids: Sequence[TaskId]) -> dict[TaskId, Found]:
        """The task of this scope that each id means: as it is, or else in the namespace."""
        if not ids:
            return {}
        names = [*{prefix + each for each in ids for prefix in ("", self._namespace)}]
        own_ids = dict(zip(names, await self._store.own_ids(names), strict=True))
        stored = await self._store.get([*set(own_ids.values())], "none")
        tasks = {id: each for id, each in stored.items() if self._covers(each.task)}
        if self.tree is not None and any(each.seq != self.tree for each in tasks.values()):
            search = self._store.search(Filter(ids=[*tasks], tree=self.tree))
            in_tree = set((await search.newest(SeqRange(), len(tasks) + 1))[0])
            tasks = {id: each for id, each in tasks.items() if each.seq in in_tree}
        return {
            given: Found(name, tasks[own_ids[name]])
            for given in ids
            for name in (self._namespace + given, given)  # The later one wins.
            if own_ids[name] in tasks
        }

    def _covers(self, task: Task) -> bool:
        """Whether the task's group and kind fit. Only the store knows its ancestors."""
        return self.group in (None, task.group) and (self.kinds is None or task.kind in self.kinds)

    def _in_namespace(self, field: str, name: str) -> str:
        room = MAX_NAME - len(self._namespace)
        if len(own := name.removeprefix(self._namespace)) > room:
            raise invalid(field, f"has {len(own)} characters, over this caller's limit of {room}")
        return self._namespace + own


async def issue_grant(
    store: Store, grants: Grants, access: Access, seconds: float, granter: Grant | None = None
) -> IssuedGrant:
    """A grant from a caller who has every task. Its `task` need not have been submitted yet."""
    if not isinstance(access, Access):
        raise TypeError(f"a grant is made from an Access, not a {type(access).__name__}")
    tree = (await TaskScope.of(store, grants, access)).tree
    return await grants.issue(access, seconds, None if tree == NO_TREE else tree, granter)


def _mentioned_by(task: Task) -> TaskId | None:
    """The task that holds this one's key, or that has superseded it."""
    if task.waiting and task.waiting.reason == "key":
        return task.waiting.detail
    if task.error and task.error.message.startswith(SUPERSEDED_BY):
        return task.error.message.removeprefix(SUPERSEDED_BY) if task.attempt == 0 else None
    return None


def _without(task: Task) -> Task:
    """The task, less what `_mentioned_by` finds."""
    if task.waiting and task.waiting.reason == "key":
        return replace(task, waiting=Waiting("key"))
    return replace(task, error=TaskError("Superseded", f"{SUPERSEDED_BY}another task"))
