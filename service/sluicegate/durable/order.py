"""Gives a handler the outcomes of its durable calls in the same order on every run.

With one branch there is only one order. With several, the order decides which of them wins a race,
so it has to be stored like any result. Each outcome therefore gets an entry in a log, and is handed
over only once that entry is stored. Outcomes go one at a time, each when the handler has gone quiet
after the last, so the handler does the same between any two of them on every run.

A cancel of a call is an outcome too. It is logged, and waits its turn, before the caller gets it.

A replay follows the log, and starts no new work until the log is used up. If the code no longer
makes the call that is next, the replay passes over that entry.

Work that is not durable, such as a sleep, takes its time again on a replay. So an entry also says
how far the handler had come, and waits until it is as far again.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import Context as Variables
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import msgspec

from sluicegate.durable.branches import Branches
from sluicegate.durable.journal import Journal
from sluicegate.models.records import RecordKey, blame
from sluicegate.models.time import to_seconds

QUIET_TURNS = 5  # An ending needs a turn of the loop for each `gather` or `shield` around it.
MOST_TURNS = 100  # A branch that never rests must not hold up the others.

# A branch may need time to reach its next call, as it did the first time. The replay waits for as
# long as that took, within these bounds in seconds.
LEAST_PATIENCE, MOST_PATIENCE = 1.0, 60.0

_LOG, _MARK = " turn", "mark"


class State(Enum):
    STARTING = auto()  # It has new work, which waits for the log to be used up.
    WORKING = auto()  # It reads or writes the store.
    RUNNING = auto()  # It is a step, in the user's function.
    WAITING = auto()  # It waits for a signal, a time or a child.
    READY = auto()  # It has an outcome, which has no entry yet.
    QUEUED = auto()  # It waits for its entry's turn.


@dataclass(slots=True, eq=False)
class Entry:
    key: str
    number: int
    place: int  # Usually its number. A call that new code adds goes in after an earlier entry.
    is_given_up: bool
    progress: int  # The calls that had been made, and the branches that had ended.
    time: int = 0
    is_stored: bool = True
    is_used: bool = False


@dataclass(slots=True, eq=False)
class Turn:
    """One durable call of this run, from its start until its caller has the outcome."""

    key: str
    record: RecordKey | None
    entry: Entry | None
    is_ordered: bool
    is_timer: bool = False
    is_named: bool = True  # A new receive has no lasting key until it may start.
    is_deferred: bool = False  # Its entry is stored only with the task's next record.
    state: State = State.WORKING
    time: tuple[int, ...] = ()  # When its outcome came, by the store's clock and changes.
    is_cancelled: bool = False
    cause: "Turn | None" = None  # The last outcome that the handler had before the cancel.
    released: asyncio.Future[None] | None = None


class Order:
    def __init__(
        self,
        journal: Journal,
        branches: Branches,
        has_branches: Callable[[], bool],
        has_other_work: Callable[[], bool],
        on_quiet: Callable[[], None],
        on_settled: Callable[[], None],
    ) -> None:
        """`on_quiet` comes before each choice of an outcome, and `on_settled` after it."""
        self._journal = journal
        self._branches = branches
        self._calls = self._logged_progress = 0
        self._has_branches = has_branches
        self._has_other_work = has_other_work
        self._on_quiet = on_quiet
        self._on_settled = on_settled
        self._loop = asyncio.get_running_loop()
        self._variables = Variables()
        self._history: deque[Entry] = deque()
        self._recorded: dict[str, Entry] = {}
        self._queue: deque[Entry] = deque()
        self._starting: list[Turn] = []
        self._ready: list[Turn] = []
        self._numbers = self._place = self._time = 0
        self._quiet_turns = self._busy_turns = 0
        self._is_counting = self._had_branches = False
        self._patience: asyncio.TimerHandle | None = None
        self._is_patient = True
        self.turns: dict[str, Turn] = {}
        self.states: Counter[State] = Counter()
        self.unseen_work = 0  # Callers elsewhere that have yet to go quiet.
        self.entries: defaultdict[RecordKey, list[RecordKey]] = defaultdict(list)  # By call.
        self.last: Turn | None = None
        self.interruptions: list[Turn] = []  # The timeouts and cancels that the handler has had.

    @property
    def is_alone(self) -> bool:
        return len(self.turns) <= 1 and not self._has_branches()

    @property
    def is_replaying(self) -> bool:
        return self._head() is not None

    @property
    def is_quiet(self) -> bool:
        return not self._is_counting and not self.unseen_work

    @property
    def only_waits(self) -> bool:
        return self.is_quiet and self.states[State.WAITING] == len(self.turns)

    @property
    def _progress(self) -> int:
        return self._calls + self._branches.ended

    def load(self) -> None:
        records = self._journal.records
        for (name, number), record in records.items():
            if name == _LOG:
                self._numbers = max(self._numbers, number)
                key, place, is_given_up, progress = msgspec.json.decode(record.value or "")
                entry = Entry(key, number, place, is_given_up, progress, record.started_at)
                self._logged_progress = max(self._logged_progress, progress)
                if not record.is_void and number >= self._recorded.get(key, entry).number:
                    self._recorded[key] = entry  # A call's last entry replaces any before it.
        self._history += sorted(self._recorded.values(), key=lambda each: (each.place, each.number))
        if self._history:
            self._time = min(each.started_at for each in records.values())

    def passes(self, key: str) -> bool:
        """Whether a recorded outcome may be handed over with no more ado, which uses its entry."""
        if self.turns or self._has_branches():
            return False
        if entry := self._recorded.get(key):
            if entry.is_given_up:
                return False
            self._pass_to(self._recorded.pop(key))
        self._calls += 1
        return True

    def enter(self, key: str, record: RecordKey | None, *, is_recorded: bool) -> Turn:
        entry = self._recorded.pop(key, None)
        if entry and not (is_recorded or entry.is_given_up):  # A retry does the call again.
            entry.is_used, entry = True, None
        turn = self.turns[key] = Turn(key, record, entry, False)
        turn.is_ordered = not self.is_alone
        self._had_branches |= turn.is_ordered
        self._calls += record is not None
        self.states[turn.state] += 1
        self.stir()
        return turn

    def leave(self, turn: Turn) -> None:
        if self.turns.get(turn.key) is turn:
            del self.turns[turn.key]
            self.states[turn.state] -= 1
            if turn.entry:
                turn.entry.is_used = True
            self.stir()

    def move(self, turn: Turn, state: State) -> None:
        if self.turns.get(turn.key) is turn:
            self.states[turn.state] -= 1
            self.states[state] += 1
            turn.state = state
            self.look()

    async def begin(self, turn: Turn, *, is_new: bool) -> None:
        """Returns when the call may do its work. One that an earlier run gave up never does."""
        if turn.entry and turn.entry.is_given_up:
            await self._until_released(turn, State.QUEUED)
        elif is_new and self._head() and not self.is_alone:
            self._starting.append(turn)
            await self._until_released(turn, State.STARTING)
        elif is_new and self._had_branches and self.is_alone:
            self.log_progress()

    def log_early(self, turn: Turn) -> None:
        """Lets a step's entry share the commit of its record."""
        if turn.is_ordered and not self._head() and not self._ready:
            self._log(turn)

    def log_progress(self) -> None:
        """At a park, and when branches have become one, no outcome says how far they came."""
        had_branches, self._had_branches = self._had_branches, self._has_branches()
        if (had_branches or self._had_branches) and self._progress > self._logged_progress:
            self._logged_progress = self._progress
            number = self._numbers = self._numbers + 1
            place = self._place if self._head() else number
            value = msgspec.json.encode([f"{_MARK} {number}", place, False, self._progress])
            self._journal.defer((_LOG, number), "turn", value.decode())

    async def take(self, turn: Turn) -> None:
        """Returns when the caller may have the call's outcome."""
        if turn.is_ordered or turn.is_cancelled or not self.is_alone:
            if turn.entry is None:
                turn.time = turn.time or (self._journal.now(), 0)
                self._ready.append(turn)
            await self._until_released(turn, State.QUEUED if turn.entry else State.READY)
        elif turn.entry:
            self._pass_to(turn.entry)

    def cancel(self, turn: Turn) -> None:
        """Makes the cancel the call's outcome, which `take` then waits for."""
        if not turn.is_cancelled:
            turn.is_cancelled, turn.cause, turn.time = True, self.last, (0,)
            if turn.entry and not turn.entry.is_given_up:
                turn.entry.is_used, turn.entry = True, None
            self.stir()

    def stir(self) -> None:
        """The handler has run, so it is not quiet."""
        self._quiet_turns = 0
        self.look()

    def look(self) -> None:
        """Looks for something to do once the handler is quiet."""
        if not self._is_counting and not self._is_plain():
            self.watch()

    def watch(self) -> None:
        if not self._is_counting:
            self._is_counting, self._busy_turns = True, 0
            self._loop.call_soon(self._count, context=self._variables)

    def close(self) -> None:
        self._has_branches = self._has_other_work = bool
        self._on_quiet = self._on_settled = lambda: None  # They would make a cycle with the replay.
        self._stop_waiting()

    def _is_plain(self) -> bool:
        """One branch that works or computes needs no watching."""
        at_work = self.states[State.WORKING] + self.states[State.RUNNING]
        return not self.turns or (at_work == len(self.turns) and self.is_alone)

    def _count(self) -> None:
        self._quiet_turns += 1
        self._busy_turns += 1
        if self._quiet_turns < QUIET_TURNS and self._busy_turns < MOST_TURNS:
            self._loop.call_soon(self._count, context=self._variables)
            return
        self._is_counting = False
        if not self.unseen_work:
            self._on_quiet()
            if not self._is_counting:
                self._choose()
            else:
                self._quiet_turns = QUIET_TURNS  # Only a timer has come or gone.
            self._on_settled()

    def _choose(self) -> None:
        if (head := self._head()) is None:
            self._start_and_log()
        if new := _first_unused(self._queue):
            self._release_if_due(self.turns[new.key], new)
        elif head:
            turn = self.turns.get(head.key)
            if self._progress < head.progress and self._is_patient and self._has_other_work():
                self._wait_for(head)
            elif head.key.startswith(_MARK):
                self._stop_waiting()
                self._pass_to(head)
                self.watch()
            elif turn and turn.is_cancelled >= head.is_given_up:
                self._release_if_due(turn, head)
            else:
                self._go_on_without(head, turn)

    def _go_on_without(self, head: Entry, turn: Turn | None) -> None:
        """The handler has not made the call that is next, or has not cancelled it."""
        is_at_work = self.states[State.WORKING] or self.states[State.RUNNING]
        if self._is_patient and self._has_other_work():
            return self._wait_for(head)
        if not turn and (self._starting or self._ready) and self._start_and_log():
            return
        if self._is_patient and is_at_work:
            return self._wait_for(head)
        if turn and turn.released and not turn.released.done():
            self._hand_over(turn, head)
            error = TimeoutError("an earlier run of this handler gave this call up")
            turn.released.set_exception(blame(error, (_LOG, head.number)))
        elif not turn and any(each.entry for each in self.turns.values()):
            while (entry := self._head()) and entry.key not in self.turns:
                self._recorded.pop(entry.key, None)
                entry.is_used = True
            self.watch()

    def _start_and_log(self) -> bool:
        """Returns whether anything moved."""
        starting, self._starting = self._starting, []
        starting = [each for each in starting if each.state is State.STARTING and self._has(each)]
        for turn in starting:
            self._release(turn)
        if starting or self.states[State.WORKING]:  # Its outcome may prove to have come earlier.
            return bool(starting)
        ready = {each: None for each in self._ready if not each.entry and self._has(each)}
        self._ready, was_queued = [], _first_unused(self._queue)
        for turn in sorted(ready, key=lambda each: each.time):
            # What came before a deadline may lead to more that did, so a timer goes last.
            if self._ready or (turn.is_timer and _first_unused(self._queue)):
                self._ready.append(turn)
            else:
                self._log(turn)
                self.move(turn, State.QUEUED)
        return _first_unused(self._queue) is not was_queued

    def _log(self, turn: Turn) -> None:
        number = self._numbers = self._numbers + 1
        place = self._place if self._head() else number
        progress = self._logged_progress = self._progress
        entry = turn.entry = Entry(turn.key, number, place, turn.is_cancelled, progress)
        self._queue.append(entry)
        value = msgspec.json.encode([turn.key, place, turn.is_cancelled, progress]).decode()
        if turn.is_deferred:
            self._journal.defer((_LOG, number), "turn", value)
        else:
            entry.is_stored = False
            self._journal.flush()
            written = self._journal.write((_LOG, number), "turn", value)
            written.add_done_callback(partial(self._logged, turn, entry))

    def _logged(self, turn: Turn, entry: Entry, written: asyncio.Future[None]) -> None:
        if written.cancelled():  # The claim is lost, and the run is being interrupted.
            return
        if (error := written.exception()) and turn.released and not turn.released.done():
            turn.released.set_exception(error)
        entry.is_stored = True
        self.look()

    def _release_if_due(self, turn: Turn, entry: Entry) -> None:
        # anyio repeats a cancel at each turn of the loop, so that caller is never found waiting.
        is_expected = turn.is_cancelled or not _is_over(turn.released)
        if turn.state is State.QUEUED and entry.is_stored and is_expected:
            self._hand_over(turn, entry)
            self._release(turn)

    def _hand_over(self, turn: Turn, entry: Entry) -> None:
        self._stop_waiting()
        if turn.record and not entry.is_given_up:
            self.entries[turn.record].append((_LOG, entry.number))
        entry.is_used, self._place, self._time = True, entry.place, entry.time
        if not entry.is_given_up:
            self.last = turn
        if entry.is_given_up or turn.is_timer:
            self.interruptions.append(turn)
        self.move(turn, State.WORKING)
        self.stir()

    def _release(self, turn: Turn) -> None:
        self.move(turn, State.WORKING)
        if turn.released and not turn.released.done():
            turn.released.set_result(None)

    async def _until_released(self, turn: Turn, state: State) -> None:
        turn.released = self._loop.create_future()
        self.move(turn, state)
        try:
            await turn.released
        finally:
            turn.released = None

    def _pass_to(self, entry: Entry) -> None:
        """A lone branch has gone on, so no call before this one will be made."""
        while not entry.is_used and (head := self._head()):
            head.is_used = True
            self._recorded.pop(head.key, None)
        self._place, self._time = entry.place, entry.time

    def _wait_for(self, head: Entry) -> None:
        if self._patience is None:
            seconds = LEAST_PATIENCE + min(
                max(to_seconds(head.time - self._time), 0), MOST_PATIENCE
            )
            self._patience = self._loop.call_later(seconds, self._lose_patience)

    def _lose_patience(self) -> None:
        self._is_patient = False
        self.watch()

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None

    def _head(self) -> Entry | None:
        return _first_unused(self._history)

    def _has(self, turn: Turn) -> bool:
        return self.turns.get(turn.key) is turn


def log_keys(turns: Iterable[Turn]) -> list[RecordKey]:
    return [(_LOG, each.entry.number) for each in turns if each.entry]


def _first_unused(entries: deque[Entry]) -> Entry | None:
    while entries and entries[0].is_used:
        entries.popleft()
    return entries[0] if entries else None


def _is_over(future: asyncio.Future[None] | None) -> bool:
    return future is None or future.done()
