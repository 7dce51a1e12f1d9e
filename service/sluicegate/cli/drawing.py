"""Draws a task's tree for `show`, in a bounded number of lines and requests.

It draws 6 children of a map, failures first, and 20 calls of a task, and counts the rest. It stops
at 150 lines or 50 requests, and says so.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from sluicegate.cli import display
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.tasks import Step, Task, TaskPage, TaskState

if TYPE_CHECKING:
    from sluicegate.client import Client

MAX_REQUESTS = 50
MAX_LINES = 150
STEPS_SHOWN = 20
CHILDREN_SHOWN = 6

_CHILD_ORDER = {TaskState.FAILED: 0, TaskState.CANCELLING: 1, TaskState.RUNNING: 1}
_STEP_ORDER = {"failed": 0, "waiting": 1}


@dataclass
class _Branch:
    label: str
    below: list["_Branch"] = field(default_factory=list)


def draw_tree(client: "Client", task: Task) -> list[str]:
    """The tree's lines. A task that made no durable call has none."""
    reader = _Reader(client)
    lines = list(islice(_lines(reader.below(task), "  "), MAX_LINES + 1))
    if reader.is_cut_short or len(lines) > MAX_LINES:
        lines[MAX_LINES:] = ["  The tree is larger than this. Show a child to see its part."]
    return lines


def _lines(branches: list[_Branch], indent: str) -> Iterator[str]:
    for branch in branches:
        fork, trunk = ("└─ ", "   ") if branch is branches[-1] else ("├─ ", "│  ")
        yield indent + fork + branch.label
        yield from _lines(branch.below, indent + trunk)


class _Reader:
    def __init__(self, client: "Client") -> None:
        self._client = client
        self._requests = 0
        self.is_cut_short = False

    def below(self, task: Task) -> list[_Branch]:
        if not task.attempt or not self._may_ask():
            return []
        steps = self._client.steps(task.id)
        children, is_whole = self._children(task, steps)
        spawned = {step.child for step in steps if step.type == "spawn"}
        mapped = [each for each in children.values() if not (each.is_undo or each.id in spawned)]
        undos = [each for each in children.values() if each.is_undo]
        maps = [step for step in steps if step.type == "map"]

        branches = []
        for step in _steps_to_show(steps):
            branches.append(branch := _Branch(display.step_line(step)))
            if step.type == "spawn" and step.child in children:
                branch.below = [self._branch(children[step.child])]
            elif step.type == "map" and len(maps) == 1:
                branch.below = self._folded(mapped, step.children or 0, is_whole)
        if len(steps) > STEPS_SHOWN:
            more = f"… {len(steps) - STEPS_SHOWN:,} more calls; see `sluicegate steps`"
            branches.insert(0, _Branch(more))
        if len(maps) > 1:  # A child does not say which map it belongs to.
            total = sum(step.children or 0 for step in maps)
            branches.append(_Branch("children of the maps", self._folded(mapped, total, is_whole)))
        if undos:
            branches.append(_Branch("undos", self._folded(undos, len(undos))))
        return branches

    def _children(self, task: Task, steps: list[Step]) -> tuple[dict[str, Task], bool]:
        """The newest, failed and running children, and whether every failed one is among them."""
        has_children = any(step.type in ("spawn", "map", "undo") for step in steps)
        pages = [self._page(task, None)] if has_children else []
        has_every_failure = True
        if pages and pages[0].next_cursor:
            pages += [self._page(task, TaskState.FAILED), self._page(task, TaskState.RUNNING)]
            has_every_failure = pages[1].next_cursor is None
        return {each.id: each for page in pages for each in page.tasks[::-1]}, has_every_failure

    def _page(self, task: Task, state: TaskState | None) -> TaskPage:
        if not self._may_ask():
            return TaskPage([], "unread")
        return self._client.list(parent=task.id, state=state, limit=MAX_PAGE_SIZE)

    def _folded(
        self, tasks: list[Task], total: int, has_every_failure: bool = True
    ) -> list[_Branch]:
        ordered = sorted(tasks, key=lambda task: _CHILD_ORDER.get(task.state, 2))
        shown, hidden = ordered[:CHILDREN_SHOWN], ordered[CHILDREN_SHOWN:]
        branches = [self._branch(task) for task in shown]
        if total > len(shown):
            label = f"… {total - len(shown):,} more"
            if failed := sum(task.state is TaskState.FAILED for task in hidden):
                label += f", of which {'' if has_every_failure else 'at least '}{failed} failed"
            branches.append(_Branch(f"{label}; see `sluicegate list --parent`"))
        return branches

    def _branch(self, task: Task) -> _Branch:
        return _Branch(display.task_line(task), self.below(task))

    def _may_ask(self) -> bool:
        self._requests += 1
        self.is_cut_short = self._requests > MAX_REQUESTS
        return not self.is_cut_short


def _steps_to_show(steps: list[Step]) -> list[Step]:
    """Chooses the failed, then the waiting, then the newest, and keeps them in their order."""
    places = sorted(range(len(steps)), key=lambda at: (_STEP_ORDER.get(steps[at].state, 2), -at))
    return [steps[at] for at in sorted(places[:STEPS_SHOWN])]
