"""Ends the `asyncio.sleep`s of a handler's branches at the same points on every run.

A replay gets recorded outcomes sooner than the first run did, so a sleep could win a race that it
once lost, or lose one that it won. So sleeps end in batches, between outcomes, and a batch gets a
mark in the log of `order.py`. A replay holds a marked sleep until its mark's turn, and one that had
not ended until the log is used up. Each sleep still takes its time on every run.

A loop that polls or beats must not fill the log, miss a beat, or make a replay last as long as the
first run. So of a loop's sleeps only the last is marked, with their count, and no other is held.
The log waits for a branch only if it has few sleeps left, and they are about as long as they were.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

FEW = 3
PAUSE = 5  # The loop's iterations after an outcome or a batch, in which no sleep ends.
MOST_UNLOGGED = 200  # Batches. A replay leaves any before these to their own timing.

_DROPPED = "*"  # In place of a path, it stands for the batches that were too many.


class Marked(NamedTuple):
    """What the log says of a sleep."""

    number: int  # Its branch counts anew after a durable call, a new branch or a cancel.
    seconds: float
    is_in_loop: bool


Members = dict[str, Marked]  # By the path of each sleep's branch.


class Log(Protocol):
    @property
    def progress(self) -> int: ...

    @property
    def is_replaying(self) -> bool: ...

    def watch(self) -> None: ...


class Mark(Protocol):
    sleeps: Members
    is_used: bool


@dataclass(slots=True, eq=False)
class Batch:
    members: Members
    is_cancelled: bool
    progress: int  # The handler's, before these sleeps ended.


@dataclass(slots=True, eq=False)
class Sleep:
    """The callback of a sleep's timer."""

    sleeps: "Sleeps"
    path: str
    own: Marked
    end: Callable[[], object]

    def __call__(self) -> None:
        self.sleeps.note_due(self)

    def is_near(self, marked: Marked) -> bool:
        """Whether this may be the marked sleep, or one of the few before it."""
        is_alike = self.own.seconds <= 1 + 2 * marked.seconds
        return is_alike and 0 <= marked.number - self.own.number < FEW


class Sleeps:
    def __init__(self) -> None:
        self.log: Log | None = None  # With none, a sleep ends when it is due.
        self.by_path: dict[str, Sleep] = {}
        self.counts: dict[str, int] = {}
        self.pause = 0
        self._due: dict[Sleep, None] = {}
        self._held: dict[Sleep, None] = {}
        self._marks: defaultdict[str, deque[Mark]] = defaultdict(deque)
        self._unlogged: dict[Batch, None] = {}
        self._last_batches: dict[str, Batch] = {}  # Among those, by path.

    @property
    def has_due(self) -> bool:
        return bool(self._due or self._held)

    def expect(self, marks: Iterable[Mark]) -> None:
        """A loop's sleep may have been logged before the loop went on, and is then left out."""
        for mark in marks:
            for path, marked in mark.sleeps.items():
                earlier = self._marks[path]
                last = earlier[-1].sleeps[path] if earlier else marked
                if last.is_in_loop and last.number < marked.number:
                    del earlier.pop().sleeps[path]
                earlier.append(mark)

    def add(
        self,
        path: str,
        seconds: float,
        is_in_loop: bool,
        end: Callable[..., object],
        future: asyncio.Future[Any],
        result: Any,
    ) -> Sleep:
        batch = self._last_batches.pop(path, None)
        if batch and self.counts.get(path) and batch.members[path].is_in_loop:
            del batch.members[path]
            if not batch.members:
                del self._unlogged[batch]
        number = self.counts[path] = self.counts.get(path, 0) + 1
        own = Marked(number, round(float(min(seconds, 10**9)), 3), is_in_loop)
        sleep = self.by_path[path] = Sleep(self, path, own, partial(end, future, result))
        future.add_done_callback(partial(self._remove, sleep))
        return sleep

    def note_due(self, sleep: Sleep) -> None:
        if self.log is None:
            sleep.end()
            return
        if marked := self._marked(sleep.path):
            is_held = sleep.own.number >= marked.number
        else:
            is_held = self.log.is_replaying and not (sleep.own.is_in_loop or self._marked(_DROPPED))
        (self._held if is_held else self._due)[sleep] = None
        self.log.watch()

    def end_due(self) -> None:
        """Call it in each iteration of the loop, while there is a pause or a sleep is due."""
        self.pause -= 1
        if self.pause <= 0 and self.log and self.has_due:
            if not self.log.is_replaying:
                self._due, self._held = self._held | self._due, {}
                self._note_batch(self._due, is_cancelled=False)
            self._end(self._due)

    def near(self, members: Members) -> list[Sleep]:
        found = filter(None, map(self.by_path.get, members))
        return [each for each in found if each.is_near(members[each.path])]

    def replay(self, members: Members) -> bool:
        """Ends a mark's sleeps once they are all due. Returns whether its turn goes on."""
        near = self.near(members)
        if earlier := [each for each in near if each.own.number < members[each.path].number]:
            self._end(each for each in earlier if each in self._held)  # For a mark that was passed.
        elif all(each in self._held for each in near):
            for each in near:
                del members[each.path]
            self._end(near)
        return bool(near)

    def end_held(self, *, keeps_marked: bool) -> bool:
        """For when the log waits for work that may depend on them. Returns whether any ended."""

        def is_kept(sleep: Sleep) -> bool:
            marked = keeps_marked and self._marked(sleep.path)
            return bool(marked and marked.number == sleep.own.number and sleep.is_near(marked))

        self._end(ended := [each for each in self._held if not is_kept(each)])
        return bool(ended)

    def take_unlogged(self) -> list[Batch]:
        batches, self._unlogged, self._last_batches = [*self._unlogged], {}, {}
        return batches

    def stop_holding(self) -> None:
        self.log = None
        self._end(self._held | self._due)

    def _marked(self, path: str) -> Marked | None:
        """The branch's next marked sleep."""
        marks = self._marks.get(path)
        while marks and (marks[0].is_used or path not in marks[0].sleeps):
            marks.popleft()
        return marks[0].sleeps[path] if marks else None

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
        batch = Batch({each.path: each.own for each in sleeps}, is_cancelled, self.log.progress)
        self._unlogged[batch] = None
        self._last_batches |= dict.fromkeys(batch.members, batch)
        if len(self._unlogged) > MOST_UNLOGGED:
            first, second, *_ = self._unlogged
            for path in (*first.members, *second.members):
                if self._last_batches.get(path) in (first, second):
                    del self._last_batches[path]
            del self._unlogged[second]
            first.members, first.is_cancelled = {_DROPPED: Marked(0, 0, False)}, True

    def _remove(self, sleep: Sleep, future: asyncio.Future[Any]) -> None:
        self._due.pop(sleep, None)
        self._held.pop(sleep, None)
        if self.by_path.get(sleep.path) is sleep:
            del self.by_path[sleep.path]
        if future.cancelled():
            self.counts.pop(sleep.path, None)
            # With no mark, a replay would let a loop run on, and perhaps win.
            if sleep.own.is_in_loop and self.log and not self.log.is_replaying:
                self._note_batch([sleep], is_cancelled=True)
