"""Gives a handler the outcomes of its durable calls in the same order on every run.

On a replay every recorded outcome is ready at once. A handler with several branches, such as those
of a `gather`, could then see another of them win a race, and take a path that it never took. So the
order is stored like any result. Each outcome gets an entry in a log, and is handed over only once
that entry is stored. A cancel of a call is an outcome too. A lone branch needs no log.

Outcomes go one at a time, each when the handler is quiet: none of its branches has run for a few
iterations of the event loop. So the handler does the same between any two outcomes on every run.

A replay follows the log, and starts no new work until the log is used up. If the code no longer
makes the call that is next, the replay passes over that entry.

Work that is not durable, such as a sleep, takes its time again on a replay. So an entry also has
the handler's progress, which counts its calls and its ended branches, and waits until the replay
has made as much. A mark is an entry with no call. It has only that, or a batch of `sleeps.py` too.
"""

import asyncio
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextvars import Context as Variables
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial
from typing import Protocol

import msgspec

from sluicegate.durable.journal import Journal
from sluicegate.durable.sleeps import PAUSE, Marked, Members, Sleeps
from sluicegate.models.records import RecordKey, StoredRecord, blame
from sluicegate.models.time import to_seconds

QUIET_ITERATIONS = 5  # A task's end takes an iteration to pass each `gather` or `shield` around it.
MAX_ITERATIONS = 100  # A branch that never rests must not hold up the others.

# A branch may need time to reach its next call, as it did the first time. The replay waits for as
# long as that took, within these bounds in seconds.
LEAST_PATIENCE, MOST_PATIENCE = 1.0, 60.0

_LOG, _MARK = " turn", "mark"


class State(IntEnum):
    """What a pending call is doing. An `IntEnum` is much quicker to hash than an `Enum`."""

    STARTING = auto()  # Has new work, and waits for the log to be used up.
    WORKING = auto()  # Reads or writes the store.
    RUNNING = auto()  # Is in the user's function for a step.
    WAITING = auto()  # Waits for a signal, a time or a child.
    READY = auto()  # Has an outcome, which has no entry yet.
    QUEUED = auto()  # Waits for its entry's turn.


_AT_WORK = State.WORKING, State.RUNNING


@dataclass(slots=True, eq=False)
class Entry:
    """One outcome in the log."""

    key: str  # Names the call, in the same way on every run.
    number: int
    place: int  # Usually its number. A call that new code adds goes in after an earlier entry.
    is_given_up: bool
    progress: int  # The calls that had been made, and the branches that had ended.
    time: int = 0
    sleeps: Members = field(default_factory=dict)  # Of a mark. They ended before that progress.
    is_stored: bool = True
    is_used: bool = False


@dataclass(slots=True, eq=False)
class PendingCall:
    """One durable call of this run, from its start until its caller has the outcome."""

    key: str
    record: RecordKey | None
    entry: Entry | None
    is_ordered: bool  # The handler had other branches when the call was made.
    is_timer: bool = False  # It stands for an adopted timeout; see `timeouts.py`.
    is_named: bool = True  # A new receive has no lasting key until it may start.
    is_deferred: bool = False  # Its entry is stored only with the task's next record.
    follows_cancels: bool = False  # Its work starts only once all cancelled calls have left.
    state: State = State.WORKING
    time: tuple[int, ...] = ()  # When its outcome came, by the store's clock and changes.
    is_cancelled: bool = False
    cause: "PendingCall | None" = None  # The last outcome that the handler had before the cancel.
    released: asyncio.Future[None] | None = None

    @property
    def is_wait(self) -> bool:
        return self.key.startswith(("receive ", "delay "))


class Observer(Protocol):
    """The replay whose calls are being ordered."""

    def has_branches(self) -> bool:
        """Whether two calls, or a call and a timeout, could race."""

    def ended_branches(self) -> int: ...

    def has_other_work(self) -> bool:
        """Whether anything but a durable call may yet make the handler go on."""

    def on_quiet(self) -> None:
        """Called before each choice of an outcome."""

    def on_settled(self) -> None:
        """Called after each choice of an outcome."""


class Order:
    def __init__(self, journal: Journal, sleeps: Sleeps, observer: Observer) -> None:
        self._journal = journal
        self._sleeps = sleeps
        self._observer: Observer | None = observer
        self._calls_made = self._logged_progress = 0
        # How far the last outcome took the handler. It is `None` until that has been seen.
        self._explained_progress: int | None = None
        self._loop = asyncio.get_running_loop()
        self._variables = Variables()
        self._history: deque[Entry] = deque()  # The entries of earlier runs, in order.
        self._recorded: dict[str, Entry] = {}  # The same, by key, until their calls are made.
        self._logged_keys: frozenset[str] = frozenset()
        self.first_void = math.inf  # From this entry on, an attempt has gone another way.
        self.redone_from = math.inf  # The place of a void outcome whose call has no new one yet.
        self._queue: deque[Entry] = deque()  # This run's entries, until they are handed over.
        self._starting: list[PendingCall] = []
        self._ready: list[PendingCall] = []
        self._last_number = 0
        self._place = self._time = 0  # Those of the last entry that was handed over.
        self._quiet_iterations = self._iterations = 0
        self._is_counting = self._had_branches = False
        self._patience: asyncio.TimerHandle | None = None
        self._is_patient = True
        self.calls: dict[str, PendingCall] = {}
        self.states: Counter[State] = Counter()
        self.unseen_work = 0  # Callers in other threads or processes that are not yet quiet.
        self.entries: defaultdict[RecordKey, list[RecordKey]] = defaultdict(list)  # By call.
        self._last: PendingCall | None = None  # The call whose outcome was handed over last.
        self.interruptions: list[PendingCall] = []  # The timeouts and cancels, as they came.

    @property
    def is_alone(self) -> bool:
        return len(self.calls) <= 1 and not self._has_branches()

    @property
    def is_replaying(self) -> bool:
        return self._head() is not None

    @property
    def later_outcomes(self) -> Iterable[StoredRecord]:
        """The entries left to replay that show an earlier run to have got further than this one.

        An entry with no more progress shows nothing: it may have been logged just before a crash.
        Other code counts its progress differently, and so did an attempt that was failing.
        """
        for entry in self._history:
            if not (entry.is_used or entry.key.startswith(_MARK)):
                record = self._journal.records[_LOG, entry.number]
                is_further = entry.progress > self.progress and entry.number < self.first_void
                if is_further or record.version != self._journal.version:
                    yield record

    @property
    def is_quiet(self) -> bool:
        return not self._is_counting and not self.unseen_work

    @property
    def only_waits(self) -> bool:
        return self.is_quiet and self.states[State.WAITING] == len(self.calls)

    @property
    def progress(self) -> int:
        return self._calls_made + (self._observer.ended_branches() if self._observer else 0)

    def load(self) -> None:
        records, voids = self._journal.records, {}
        for (name, number), record in records.items():
            if name == _LOG:
                self._last_number = max(self._last_number, number)
                key, place, is_given_up, progress, *rest = msgspec.json.decode(record.value or "")
                entry = Entry(key, number, place, is_given_up, progress, record.started_at)
                if rest:
                    entry.sleeps = {path: Marked(*each) for path, each in rest[0].items()}
                self._logged_progress = max(self._logged_progress, progress)
                if record.is_void:
                    self.first_void = min(self.first_void, number)
                    voids[key] = math.inf if is_given_up else record.place
                elif number >= self._recorded.get(key, entry).number:
                    self._recorded[key] = entry  # A call's last entry replaces any before it.
        self._history += sorted(self._recorded.values(), key=lambda each: (each.place, each.number))
        self._logged_keys = frozenset(self._recorded)
        pending = (place for key, place in voids.items() if key not in self._recorded)
        self.redone_from = min(pending, default=math.inf)
        self._sleeps.expect(self._history)
        if self._history:
            self._time = min(each.started_at for each in records.values())

    def was_logged(self, key: str) -> bool:
        return key in self._logged_keys

    def was_given_up(self, key: str) -> bool:
        return key in self._recorded and self._recorded[key].is_given_up

    def passes(self, key: str) -> bool:
        """Whether a recorded outcome may be handed over at once. If so, its entry is used up."""
        if self.calls or self._has_branches():
            return False
        if entry := self._recorded.get(key):
            if entry.is_given_up:
                return False
            self._pass_to(self._recorded.pop(key))
        self._calls_made += 1
        return True

    def enter(
        self, key: str, record: RecordKey | None, *, is_recorded: bool, is_timer: bool = False
    ) -> PendingCall:
        entry = self._recorded.pop(key, None)
        if entry and not (is_recorded or entry.is_given_up):  # A retry does the call again.
            entry.is_used, entry = True, None
        call = self.calls[key] = PendingCall(key, record, entry, False, is_timer)
        call.is_ordered = not self.is_alone
        self._had_branches |= call.is_ordered
        self._calls_made += record is not None and not is_timer  # One run may adopt more timers.
        self.states[call.state] += 1
        self.note_activity()
        return call

    def leave(self, call: PendingCall) -> None:
        if self.calls.get(call.key) is call:
            del self.calls[call.key]
            self.states[call.state] -= 1
            if call.entry:
                if call.entry.is_given_up and not call.entry.is_used:  # The handler ended first.
                    self.interruptions.append(call)
                call.entry.is_used = True
            self.note_activity()

    def forget_entry_before(self, call: PendingCall, place: int) -> None:
        """Passes over the call's entry if the journal had it before this place."""
        if call.entry and self._journal.records[_LOG, call.entry.number].place < place:
            call.entry.is_used, call.entry = True, None

    def move(self, call: PendingCall, state: State) -> None:
        if self.calls.get(call.key) is call:
            self.states[call.state] -= 1
            self.states[state] += 1
            call.state = state
            self._watch_if_needed()

    async def begin(self, call: PendingCall, *, is_new: bool) -> None:
        """Returns when the call may do its work.

        One that an earlier run gave up waits for its cancel, unless a retry has gone another way.
        """
        self._log_sleeps()
        if call.entry and call.entry.is_given_up:
            await self._until_released(call, State.QUEUED)
        if is_new and (call.follows_cancels or (self._head() and not self.is_alone)):
            self._starting.append(call)
            await self._until_released(call, State.STARTING)
        elif is_new and self._had_branches and self.is_alone:
            self.log_progress()

    def log_early(self, call: PendingCall) -> None:
        """Lets a step's entry share the commit of its record."""
        if call.is_ordered and not self._head() and not self._ready:
            self._log(call)

    def log_progress(self) -> None:
        """Call it at a park or when only one branch is left, as no outcome will log their work."""
        self._log_sleeps()
        had_branches, self._had_branches = self._had_branches, self._has_branches()
        if (had_branches or self._had_branches) and self.progress > self._logged_progress:
            self._log_mark(self._place if self._head() else self._last_number + 1, self.progress)

    async def until_its_turn(self, call: PendingCall) -> None:
        """Returns when the caller may have the call's outcome."""
        if call.is_ordered or call.is_cancelled or not self.is_alone:
            if call.entry is None:
                call.time = call.time or (self._journal.now(), 0)
                self._ready.append(call)
            await self._until_released(call, State.QUEUED if call.entry else State.READY)
        elif call.entry:
            self._pass_to(call.entry)

    def cancel(self, call: PendingCall) -> None:
        """Makes the cancel the call's outcome, for which `until_its_turn` then waits."""
        if not call.is_cancelled:
            call.is_cancelled, call.cause, call.time = True, self._last, (0,)
            if call.entry and not call.entry.is_given_up:
                call.entry.is_used, call.entry = True, None
            self.note_activity()

    def note_activity(self) -> None:
        """The handler has run, so it is not quiet."""
        self._quiet_iterations = 0
        self._watch_if_needed()

    def _watch_if_needed(self) -> None:
        """Every durable call comes here, so a lone branch skips the counting."""
        if not self._is_counting and not self._is_plain():
            self.watch()

    def watch(self) -> None:
        """Counts iterations until the handler is quiet, and then chooses an outcome."""
        if not self._is_counting:
            self._is_counting, self._iterations = True, 0
            self._loop.call_soon(self._count, context=self._variables)

    def close(self) -> None:
        self._observer = None  # The replay holds this order, which would make a reference cycle.
        self._stop_waiting()
        self._sleeps.stop_holding()

    def _has_branches(self) -> bool:
        return self._observer is not None and self._observer.has_branches()

    def _has_other_work(self) -> bool:
        return self._observer is not None and self._observer.has_other_work()

    def _is_plain(self) -> bool:
        """Whether there is nothing to order: no call, or a lone one that is at work."""
        if len(self.calls) != 1:
            return not (self.calls or self._sleeps.has_due)
        [call] = self.calls.values()
        return call.state in _AT_WORK and not self._has_branches()

    def _count(self) -> None:
        self._sleeps.end_due()
        self._quiet_iterations += 1
        self._iterations += 1
        is_active = self._quiet_iterations < QUIET_ITERATIONS or self._sleeps.pause > 0
        if is_active and self._iterations < MAX_ITERATIONS:
            self._loop.call_soon(self._count, context=self._variables)
            return
        self._is_counting = False
        if not self.unseen_work and (observer := self._observer):
            observer.on_quiet()
            if not self._is_counting:
                self._choose()
            else:
                self._quiet_iterations = QUIET_ITERATIONS  # Only a timer has come or gone.
            observer.on_settled()
        if self._sleeps.has_due:
            self._mind_sleeps()

    def _mind_sleeps(self) -> None:
        """A sleep is held only while the log is sure to go on without it."""
        if self._sleeps.pause > 0 or not (head := self._head()):
            self.watch()
        elif not (
            self._is_counting or self.states[State.WORKING] or self._sleeps.near(head.sleeps)
        ):
            self._sleeps.end_held(keeps_marked=True)

    def _choose(self) -> None:
        if self._explained_progress is None:
            self._explained_progress = self.progress
        if (head := self._head()) is None:
            self._start_and_log()
        if new := _first_unused(self._queue):
            self._release_if_due(self.calls[new.key], new)
        elif head:
            call = self.calls.get(head.key)
            if head.sleeps and not head.is_given_up and self._sleeps.replay(head.sleeps):
                self._stop_waiting()  # These sleeps are sure to end.
                self._place = head.place  # What they lead to is logged after them.
            elif self.progress < head.progress and self._is_patient and self._has_other_work():
                self._wait_for(head)
            elif head.key.startswith(_MARK):
                self._stop_waiting()
                self._pass_to(head)
                self.watch()
            elif call and call.is_cancelled >= head.is_given_up:
                self._release_if_due(call, head)
            else:
                self._go_on_without(head, call)

    def _go_on_without(self, head: Entry, call: PendingCall | None) -> None:
        """The handler has not made the call that is next, or has not cancelled it."""
        is_at_work = any(self.states[each] for each in _AT_WORK)
        if self._is_patient and self._has_other_work():
            return self._wait_for(head)
        is_any_logged = not call and any(each.entry for each in self.calls.values())
        # A timer that has no entry did not fire before a call that has one.
        holds_timers = is_any_logged and not is_at_work
        if not call and (self._starting or self._ready) and self._start_and_log(holds_timers):
            return
        if self._is_patient and is_at_work:
            return self._wait_for(head)
        if call and call.released and not call.released.done():
            if head.number > self.first_void and not call.is_deferred:
                # The cancel came of a failure, which this attempt has got past.
                self._stop_waiting()
                head.is_used, call.entry = True, None
                self._release(call)
                return self.watch()
            self._hand_over(call, head)
            error = TimeoutError("an earlier run of this handler gave this call up")
            call.released.set_exception(blame(error, (_LOG, head.number)))
        elif is_any_logged:
            while (entry := self._head()) and entry.key not in self.calls:
                self._recorded.pop(entry.key, None)
                entry.is_used = True
            self.watch()

    def _start_and_log(self, holds_timers: bool = False) -> bool:
        """Starts the new calls, or else logs the ready ones. Returns whether it did either."""
        starting, self._starting = self._starting, []
        starting = [each for each in starting if each.state is State.STARTING and self._has(each)]
        if starting and any(each.is_cancelled for each in self.calls.values()):
            self._starting = [each for each in starting if each.follows_cancels]
            starting = [each for each in starting if not each.follows_cancels]
        for call in starting:
            self._release(call)
        if starting or self.states[State.WORKING]:  # Their outcomes may prove to be earlier.
            return bool(starting)
        ready = {each: None for each in self._ready if not each.entry and self._has(each)}
        held = [each for each in ready if each.is_timer and holds_timers]
        self._ready, was_queued = [], _first_unused(self._queue)
        for call in sorted(
            (each for each in ready if each not in held), key=lambda each: each.time
        ):
            # What came before a deadline may lead to more that did, so a timer goes last.
            if self._ready or (call.is_timer and _first_unused(self._queue)):
                self._ready.append(call)
            else:
                self._log(call)
                self.move(call, State.QUEUED)
        self._ready += held
        return _first_unused(self._queue) is not was_queued

    def _log(self, call: PendingCall) -> None:
        self._log_sleeps()
        number = self._last_number = self._last_number + 1
        place = self._place if self._head() else number
        progress = self._logged_progress = self.progress
        if self._explained_progress is None:
            self._explained_progress = progress
        entry = call.entry = Entry(call.key, number, place, call.is_cancelled, progress)
        self._queue.append(entry)
        value = msgspec.json.encode([call.key, place, call.is_cancelled, progress]).decode()
        if call.is_deferred:
            self._journal.defer((_LOG, number), "turn", value)
        else:
            entry.is_stored = False
            self._journal.flush()
            written = self._journal.write((_LOG, number), "turn", value)
            written.add_done_callback(partial(self._logged, call, entry))

    def _log_sleeps(self) -> None:
        """The sleeps that have ended come before any entry that has yet to be handed over."""
        if batches := self._sleeps.take_unlogged():
            waiting = _first_unused(self._queue)
            after = [*(each.progress for each in batches[1:]), self.progress]
            for batch, progress in zip(batches, after, strict=True):
                place = waiting.place - 1 if waiting else self._last_number + 1
                self._log_mark(place, progress, batch.is_cancelled, batch.members)

    def _log_mark(
        self, place: int, progress: int, is_given_up: bool = False, *sleeps: Members
    ) -> None:
        self._logged_progress = progress
        number = self._last_number = self._last_number + 1
        value = msgspec.json.encode([f"{_MARK} {number}", place, is_given_up, progress, *sleeps])
        self._journal.defer((_LOG, number), "turn", value.decode())

    def _logged(self, call: PendingCall, entry: Entry, written: asyncio.Future[None]) -> None:
        if written.cancelled():  # The claim is lost, and the run is being interrupted.
            return
        if (error := written.exception()) and call.released and not call.released.done():
            call.released.set_exception(error)
        entry.is_stored = True
        self._watch_if_needed()

    def _release_if_due(self, call: PendingCall, entry: Entry) -> None:
        # anyio repeats a cancel in each iteration of the loop, so its caller is never seen waiting.
        is_expected = call.is_cancelled or not _is_over(call.released)
        if call.state is State.QUEUED and entry.is_stored and is_expected:
            self._hand_over(call, entry)
            self._release(call)

    def _hand_over(self, call: PendingCall, entry: Entry) -> None:
        self._stop_waiting()
        self._log_sleeps()
        self._sleeps.pause = PAUSE
        # Other work, such as a thread, may have moved the handler on while the entry was committed.
        explained = max(entry.progress, self._explained_progress or 0)
        if self.progress > explained and entry.place == entry.number and not self._head():
            self._log_mark(entry.place - 1, self.progress)
        self._explained_progress = None
        if call.record and not entry.is_given_up:
            self.entries[call.record].append((_LOG, entry.number))
        entry.is_used, self._place = True, entry.place
        self._time = entry.time or self._time  # An entry of this run has none.
        if not entry.is_given_up:
            self._last = call
        if entry.is_given_up or call.is_timer:
            self.interruptions.append(call)
        self.move(call, State.WORKING)
        self.note_activity()

    def _release(self, call: PendingCall) -> None:
        self.move(call, State.WORKING)
        if call.released and not call.released.done():
            call.released.set_result(None)

    async def _until_released(self, call: PendingCall, state: State) -> None:
        call.released = self._loop.create_future()
        self.move(call, state)
        try:
            await call.released
        finally:
            call.released = None

    def _pass_to(self, entry: Entry) -> None:
        """A lone branch has gone on, so no call before this one will be made."""
        while not entry.is_used and (head := self._head()):
            head.is_used = True
            self._recorded.pop(head.key, None)
        self._place = entry.place
        if not entry.key.startswith(_MARK):  # A mark's time is that of the record after it.
            self._time = entry.time

    def _wait_for(self, head: Entry) -> None:
        if self._patience is None:
            seconds = LEAST_PATIENCE + min(
                max(to_seconds(head.time - self._time), 0), MOST_PATIENCE
            )
            self._patience = self._loop.call_later(seconds, self._lose_patience)

    def _lose_patience(self) -> None:
        self._patience = None
        self._is_patient = self._sleeps.end_held(keeps_marked=False)  # The code may have changed.
        self.watch()

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None

    def _head(self) -> Entry | None:
        """The next entry to replay. With none, the run has caught up."""
        return _first_unused(self._history)

    def _has(self, call: PendingCall) -> bool:
        return self.calls.get(call.key) is call


def log_keys(calls: Iterable[PendingCall]) -> list[RecordKey]:
    return [(_LOG, each.entry.number) for each in calls if each.entry]


def _first_unused(entries: deque[Entry]) -> Entry | None:
    while entries and entries[0].is_used:
        entries.popleft()
    return entries[0] if entries else None


def _is_over(future: asyncio.Future[None] | None) -> bool:
    return future is None or future.done()
