"""Holds the ends of `asyncio.sleep` in a handler with several branches, until `Order` allows them.

A replay gets recorded outcomes sooner than the first run did, so a sleep could win a race that it
once lost, or lose one that it won. Each sleep still takes its time on every run.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

# A branch's path, and how many sleeps the branch has begun since its last durable call.
SleepName = tuple[str, int]


@dataclass(slots=True, eq=False)
class Sleep:
    """The callback of a sleep's timer."""

    sleeps: "Sleeps"
    name: SleepName
    end: Callable[[], object]

    def __call__(self) -> None:
        if self.sleeps.on_due is None:
            self.end()
        else:
            self.sleeps.due[self] = None
            self.sleeps.on_due()


class Sleeps:
    def __init__(self) -> None:
        self.by_path: dict[str, Sleep] = {}
        self.due: dict[Sleep, None] = {}  # Those whose time is up, oldest first.
        self.on_due: Callable[[], None] | None = None  # With none, a sleep ends when it is due.

    def add(
        self, name: SleepName, end: Callable[..., object], future: asyncio.Future[Any], result: Any
    ) -> Sleep:
        sleep = self.by_path[name[0]] = Sleep(self, name, partial(end, future, result))
        future.add_done_callback(partial(self._remove, sleep))
        return sleep

    def leading_to(self, name: SleepName | None) -> Sleep | None:
        """The sleep of this name, or an earlier one of its branch, if the branch is in it now."""
        sleep = self.by_path.get(name[0]) if name else None
        return sleep if sleep and name and sleep.name <= name else None

    def take_due(self, awaited: SleepName | None) -> Sleep | None:
        """While a branch is on its way to the `awaited` sleep, no other branch's is taken."""
        sleep = self.leading_to(awaited) or next(iter(self.due), None)
        if sleep not in self.due:
            return None
        del self.due[sleep]
        return sleep

    def stop_holding(self) -> None:
        self.on_due = None
        while sleep := self.take_due(None):
            sleep.end()

    def _remove(self, sleep: Sleep, _: object) -> None:
        self.due.pop(sleep, None)
        if self.by_path.get(sleep.name[0]) is sleep:
            del self.by_path[sleep.name[0]]
