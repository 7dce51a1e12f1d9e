"""Makes `asyncio.timeout`, `wait_for` and the like durable, when they surround a durable call.

The loop's timer would start again from zero on each replay. So such a timer is adopted: its
deadline is stored, the loop no longer fires it, and its firing is an outcome in the run's `Order`.

Its record is named after the call that it was first seen around. A set's order or a deploy may put
another call first, so the record also has the timer's place: its branch, its position in the code,
and the variables of the loops around it. A replay finds the record by either.

A timer that falls due in a race, with no call under it, is named by its branch and its count there.
Another run may find a call under the same timer, so every record also has that name as its value.

A timer whose block ends in time is marked as met. Its deadline says nothing about a replay, which
may come days later and have new calls in that block. So a replay gives a met timer its whole time
again, and stores that deadline only if the handler leaves memory inside the block.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import Context as Variables
from functools import cached_property, partial
from itertools import chain, count, filterfalse, repeat
from typing import NamedTuple

from sluicegate.durable.branches import Branch, Branches, Timer
from sluicegate.durable.journal import Journal
from sluicegate.durable.order import Order, PendingCall
from sluicegate.models.records import RecordKey
from sluicegate.models.time import to_micros
from sluicegate.runtime import interpreter
from sluicegate.values.digests import digest

_PREFIX = " timeout "
_OPAQUE = digest([object()], {})  # That of any value with no JSON form.


class _Adoption(NamedTuple):
    call: PendingCall
    task: asyncio.Task[None]
    key: RecordKey  # Of the deadline that counts. After a met one, it may not be stored.
    is_stored: bool


class _EarlierTimeouts:
    def __init__(self, journal: Journal) -> None:
        self.by_name: defaultdict[str, list[RecordKey]] = defaultdict(list)
        self.by_place: dict[str, RecordKey] = {}
        self.by_timer: dict[str | None, RecordKey] = {}  # Other code may count differently.
        for key, record in journal.records.items():
            if key[0].startswith(_PREFIX) and not record.is_void:
                self.by_name[key[0]].append(key)
                if record.digest:
                    self.by_place[record.digest] = key
                if record.version == journal.version:
                    self.by_timer[record.value] = key


class Timeouts:
    def __init__(
        self,
        journal: Journal,
        order: Order,
        branches: Branches,
        wait: Callable[[PendingCall, int], Awaitable[None]],
    ) -> None:
        """`wait` returns at a deadline, by the store's clock."""
        self._journal = journal
        self._order = order
        self._branches = branches
        self._wait = wait
        self._adopted: dict[Timer, _Adoption] = {}
        self._places: Counter[str] = Counter()
        self._taken: set[RecordKey] = set()
        self.fired: dict[int, tuple[RecordKey, object]] = {}  # By the id of a part of its state.
        self.records: list[RecordKey] = []
        branches.holds_timeout = self._holds

    @cached_property
    def _earlier(self) -> _EarlierTimeouts:
        return _EarlierTimeouts(self._journal)

    def update(self, *, is_stopping: bool) -> None:
        """Call it while the handler is quiet, so that every run finds the same timers."""
        for timer in [each for each in self._adopted if not each.is_pending]:
            call, _, key, is_stored = self._adopted[timer]
            has_fired = call.entry and call.entry.is_used
            if (is_stored or call.entry) and not (has_fired or is_stopping):
                self._journal.defer(_met(key), "timeout", "")
            self._drop(timer)
        new: list[tuple[Timer, str, str | None]] = []
        for timer in self._branches.timers:
            if timer.is_timeout and not timer.is_adopted and timer.owner:
                calls = list(self._calls_under(timer.owner, set()))
                earlier = self._earlier.by_timer.get(timer.name)
                if earlier == (_PREFIX + timer.name, 1):
                    new.append((timer, timer.name, None))
                elif keys := [each.key for each in calls if each.is_named]:
                    new.append((timer, min(keys), self._place_of(timer, timer.owner)))
                elif not calls and self._is_in_a_race(timer):
                    if earlier and earlier not in self._taken:
                        self._adopt(timer, earlier, None)
                    else:
                        new.append((timer, timer.name, None))
                elif timer.is_due and not calls:
                    timer.fire()
                    self._order.note_activity()
                    self._order.watch()
        places = {place for _, _, place in new if place}
        for timer, name, place in new:
            self._adopt(timer, self._key_for(_PREFIX + name, place, places), place)

    def is_durable(self, timer: Timer) -> bool:
        """Whether a timer is adopted, or will be as soon as the call under it has its name."""
        owner = timer.owner if timer.is_timeout else None
        return timer.is_adopted or bool(owner and any(self._calls_under(owner, set())))

    def store_deadlines(self) -> None:
        """Call it before the handler leaves memory."""
        for timer, adoption in self._adopted.items():
            if timer.is_pending and not adoption.is_stored:
                self._journal.write(adoption.key, "timeout", timeout=self._seconds_left(timer))

    def behind(self, errors: Iterable[BaseException]) -> list[RecordKey]:
        """The timeouts that raised these errors. Any other `TimeoutError` looks the same."""
        found = (
            self.fired.get(id(value))
            for each in errors
            if type(each) is TimeoutError
            for value in interpreter.variables_where_raised(each)
        )
        return [*{key: None for key, _ in filter(None, found)}]

    def close(self) -> None:
        self._branches.holds_timeout = None
        for timer in self._branches.timers:
            if timer.is_due and not timer.is_adopted:
                timer.fire()
        for timer in list(self._adopted):
            self._drop(timer)
        del self._wait  # A method of the replay, which would make a reference cycle.

    def _holds(self, timer: Timer) -> bool:
        """Whether a timer that is due waits for `update`. Like a sleep, it needs an order."""
        is_ordered = self._branches.sleeps.log or timer.is_adopted or self._order.calls
        if is_held := bool(is_ordered or self._is_recorded((_PREFIX + timer.name, 1))):
            self._order.watch()
        return is_held

    def _is_in_a_race(self, timer: Timer) -> bool:
        """Whether a held sleep could beat this timeout, or another branch's call by an event."""
        sleeps = self._branches.sleeps
        has_rivals = self._order.calls or (sleeps.log and sleeps.by_path)
        return self._is_recorded((_PREFIX + timer.name, 1)) or bool(timer.is_due and has_rivals)

    def _is_recorded(self, key: RecordKey) -> bool:
        record = self._journal.records.get(key)
        return record is not None and not record.is_void

    def _seconds_left(self, timer: Timer) -> float:
        return 0 if timer.is_due else max(timer.handle.when() - self._branches.loop.time(), 0)

    def _calls_under(self, branch: Branch, seen: set[Branch]) -> Iterator[PendingCall]:
        if branch.branches and branch not in seen:
            seen.add(branch)
            if branch.call:
                yield from [branch.call] * (not branch.call.is_deferred)
            else:
                for each in self._branches.awaited_by(branch, or_some=True) or ():
                    yield from self._calls_under(each, seen)

    def _place_of(self, timer: Timer, owner: Branch) -> str | None:
        """A digest of where the timer began. `None` if a loop's variable has no JSON form."""
        mentions, values = interpreter.position_of(owner.coroutine, timer.offsets)
        digests = [digest([each], {}) for each in values]
        if _OPAQUE in digests:
            return None
        place = digest([owner.path, mentions, digests], {})
        self._places[place] += 1
        return f"{place} {self._places[place]}"

    def _key_for(self, name: str, place: str | None, new_places: set[str]) -> RecordKey:
        """Finds a timer's record by name, then by place, or else takes a new key.

        A match by name is skipped if its record has one of `new_places`, the places of the timers
        that are being adopted now.
        """
        earlier, records = self._earlier, self._journal.records
        named = [
            key for key in earlier.by_name.get(name, ()) if records[key].digest not in new_places
        ]
        if in_place := earlier.by_place.get(place or ""):
            named.insert(0 if in_place[0] == name else len(named), in_place)
        unused = filterfalse(self._is_recorded, zip(repeat(name), count(1)))
        return next(key for key in chain(named, unused) if key not in self._taken)

    def _adopt(self, timer: Timer, key: RecordKey, place: str | None) -> None:
        self._taken.add(key)
        is_recorded = self._is_recorded(key)
        call = self._order.enter(f"{key[0]} {key[1]}", key, is_recorded=is_recorded, is_timer=True)
        timer.is_adopted = True
        self.records += key, _met(key)
        while is_recorded and self._is_recorded(_met(key)):
            # The block may have ended while the timer's firing was being stored. The ending wins.
            self._order.forget_entry_before(call, self._journal.records[_met(key)].place)
            key = f" again{key[0]}", key[1]
            self.records += key, _met(key)
        write = partial(self._journal.write, key, "timeout", timer.name, digest=place)
        written = None if is_recorded else write(timeout=self._seconds_left(timer))
        task = asyncio.Task(self._fire_in_turn(timer, call, key, written), context=Variables())
        self._adopted[timer] = _Adoption(call, task, key, not is_recorded or self._is_recorded(key))

    async def _fire_in_turn(
        self, timer: Timer, call: PendingCall, key: RecordKey, written: Awaitable[None] | None
    ) -> None:
        if written:
            await written
        if call.entry is None and self._is_recorded(key):
            await self._wait(call, self._journal.records[key].deadline or 0)
        elif call.entry is None:
            await self._wait(call, self._journal.now() + to_micros(self._seconds_left(timer)))
        await self._order.until_its_turn(call)
        self.fired |= {id(each): (call.record or key, each) for each in timer.state}
        timer.fire()
        self._order.leave(call)

    def _drop(self, timer: Timer) -> None:
        adoption = self._adopted.pop(timer)
        adoption.task.cancel()
        self._order.leave(adoption.call)


def _met(key: RecordKey) -> RecordKey:
    return f" met{key[0]}", key[1]
