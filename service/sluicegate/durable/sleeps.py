"""Ends the `asyncio.sleep`s of a handler's branches at the same points on every run.

A replay gets recorded outcomes sooner than the first run did, so a sleep could win a race that it
once lost, or lose one that it won. So sleeps end in batches, between outcomes, and a batch gets a
mark in the log of `order.py`. A replay holds a marked sleep until its mark's turn, and one that had
not ended until the log is used up. Each sleep still takes its time on every run.

A loop that polls must neither fill the log nor make a replay last as long as the first run. So of
a branch's sleeps in a row only the last is marked, with their count. Those before it are not held,
and the log waits for a branch only if it has few of them left.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

FEW = 3
PAUSE = 5  # The loop's iterations after an outcome or a batch, in which no sleep ends.
MOST_UNLOGGED = 200  # Batches. A replay leaves any before these to their own timing.

Counts = dict[str, int]  # By a branch's path, the number of one of its sleeps in a row.


class Log(Protocol):
    @property
    def progress(self) -> int: ...

    @property
    def is_replaying(self) -> bool: ...

    def watch(self) -> None: ...


class Mark(Protocol):
    sleeps: Counts
    is_used: bool


@dataclass(slots=True, eq=False)
class Batch:
    counts: Counts
    is_cancelled: bool
    progress: int  # The handler's, before these sleeps ended.


@dataclass(slots=True, eq=False)
class Sleep:
    """The callback of a sleep's timer."""

    sleeps: "Sleeps"
    path: str
    number: int
    end: Callable[[], object]

    def __call__(self) -> None:
        self.sleeps.note_due(self)


class Sleeps:
    def __init__(self) -> None:
        self.log: Log | None = None  # With none, a sleep ends when it is due.
        self.by_path: dict[str, Sleep] = {}
        self.counts: Counts = {}  # A durable call or a cancel begins its branch's count anew.
        self.pause = 0
        self._due: dict[Sleep, None] = {}
        self._held: dict[Sleep, None] = {}
        self._marks: defaultdict[str, deque[Mark]] = defaultdict(deque)
        self._unlogged: dict[Batch, None] = {}
        self._batches: dict[str, Batch] = {}  # The same, by the path of each branch in them.

    @property
    def has_due(self) -> bool:
        return bool(self._due or self._held)

    def expect(self, marks: Iterable[Mark]) -> None:
        for mark in marks:
            for path in mark.sleeps:
                self._marks[path].append(mark)

    def add(
        self, path: str, end: Callable[..., object], future: asyncio.Future[Any], result: Any
    ) -> Sleep:
        if (batch := self._batches.pop(path, None)) and path in self.counts:
            del batch.counts[path]
            if not batch.counts:
                del self._unlogged[batch]
        number = self.counts[path] = self.counts.get(path, 0) + 1
        sleep = self.by_path[path] = Sleep(self, path, number, partial(end, future, result))
        future.add_done_callback(partial(self._remove, sleep))
        return sleep

    def note_due(self, sleep: Sleep) -> None:
        if self.log is None:
            sleep.end()
        else:
            is_held = self.log.is_replaying and sleep.number >= self._marked(sleep.path)
            (self._held if is_held else self._due)[sleep] = None
            self.log.watch()

    def end_due(self) -> None:
        """Call it in each iteration of the loop, while there is a pause or a sleep is due."""
        self.pause -= 1
        if self.pause > 0 or not (self.log and self.has_due):
            return
        if not self.log.is_replaying:
            self._due, self._held = self._held | self._due, {}
            self._note_batch(self._due, is_cancelled=False)
        self._end(self._due)

    def near(self, counts: Counts) -> list[Sleep]:
        """The sleeps of a mark's branches, where the marked one is this or one of the next few."""
        found = filter(None, map(self.by_path.get, counts))
        return [each for each in found if 0 <= counts[each.path] - each.number < FEW]

    def replay(self, counts: Counts) -> bool:
        """Ends a mark's sleeps once they are all due. Returns whether its turn goes on."""
        near = self.near(counts)
        if all(each.number == counts[each.path] and each in self._held for each in near):
            for each in near:
                del counts[each.path]
            self._end(near)
        return bool(near)

    def end_unmarked(self) -> None:
        """Call it when the log waits for work that is not durable, which may depend on these."""
        self._end([each for each in self._held if each.number != self._marked(each.path)])

    def take_unlogged(self) -> list[Batch]:
        batches, self._unlogged, self._batches = [*self._unlogged], {}, {}
        return batches

    def stop_holding(self) -> None:
        self.log = None
        self._end(self._held | self._due)

    def _marked(self, path: str) -> int:
        """The number of the branch's next marked sleep, or 0."""
        marks = self._marks.get(path)
        while marks and (marks[0].is_used or path not in marks[0].sleeps):
            marks.popleft()
        return marks[0].sleeps[path] if marks else 0

    def _end(self, sleeps: Iterable[Sleep]) -> None:
        for sleep in (batch := [*sleeps]):
            self._due.pop(sleep, None)
            self._held.pop(sleep, None)
            sleep.end()
        if batch and self.log:
            self.pause = PAUSE
            self.log.watch()

    def _note_batch(self, sleeps: Iterable[Sleep], *, is_cancelled: bool) -> None:
        assert self.log
        batch = Batch({each.path: each.number for each in sleeps}, is_cancelled, self.log.progress)
        self._unlogged[batch] = None
        self._batches |= dict.fromkeys(batch.counts, batch)
        if len(self._unlogged) > MOST_UNLOGGED:
            del self._unlogged[oldest := next(iter(self._unlogged))]
            for path in oldest.counts:
                if self._batches.get(path) is oldest:
                    del self._batches[path]

    def _remove(self, sleep: Sleep, future: asyncio.Future[Any]) -> None:
        self._due.pop(sleep, None)
        self._held.pop(sleep, None)
        if self.by_path.get(sleep.path) is sleep:
            del self.by_path[sleep.path]
        if future.cancelled():
            self.counts.pop(sleep.path, None)
            # With no mark, a replay would hold the sleeps before this one too.
            if sleep.number > 1 and self.log and not self.log.is_replaying:
                self._note_batch([sleep], is_cancelled=True)
