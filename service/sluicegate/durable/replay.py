"""Answers one run's durable calls from its task's journal, on the node's loop.

A call whose name is recorded returns what was recorded. Any other call does its work, and returns
once that is stored. `Order` decides which call returns next, and `Waits` decides when a handler
that only waits leaves memory.

This module has what all calls share. What each kind does is a function in `steps.py`, `submits.py`,
`children.py` or another module beside them, which `calls.py` sends here in a `Request`.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sluicegate.context import Context, StopReason
from sluicegate.durable.branches import Branch, Branches
from sluicegate.durable.journal import Children, Journal, Suspension
from sluicegate.durable.order import Order, PendingCall, State
from sluicegate.durable.past import Past
from sluicegate.durable.redo import Redo
from sluicegate.durable.timeouts import Timeouts
from sluicegate.durable.waits import Waits
from sluicegate.errors import InvalidCall
from sluicegate.handlers.endings import NOT_STARTED, Ending, causes, handled_records, held
from sluicegate.models.records import (
    SUBMIT,
    Held,
    RecordKey,
    RecordType,
    Restart,
    StoredRecord,
    blame,
    or_retry_from,
)
from sluicegate.models.tasks import Task, TaskState
from sluicegate.runtime import interpreter

A = TypeVar("A")

_LONG = " long "  # With a call's key, names the marker that turns `should_restart` true after it.

finished_call: ContextVar[tuple[str, RecordKey | None] | None] = ContextVar(
    "sluicegate_finished_call", default=None
)
"""The key and the record of the call that a remote caller's stand-in has finished."""


class Request(Struct, Generic[A], frozen=True):
    """Asks the node to call `answer(replay, caller, *arguments)`. A process sends it pickled."""

    answer: Callable[..., Awaitable[A]]
    arguments: tuple[Any, ...]
    may_wait: bool = False  # The task may leave memory during this call.
    is_cleanup: bool = False  # It is answered even after the run has been interrupted.


class Caller(NamedTuple):
    branch: Branch | None  # A caller in another thread or process has none.
    path: str  # Tells the caller from the handler's other branches, in the same way on each run.
    is_stopped: bool = False  # The caller is remote, and its interruption came before this request.


class RemoteCaller(Struct, frozen=True):
    """What a caller in another thread or process says of itself, as the node cannot see it."""

    is_shielded: bool  # An interruption leaves its call alone.
    is_alone: bool  # The handler has no other thread or task.
    may_leave: bool  # The handler would lose nothing by leaving memory.
    path: str
    reads_should_restart: bool


class RunningStep(NamedTuple):
    """A step or a submit whose function the handler is calling."""

    call: PendingCall
    record: RecordKey
    digest: str
    branch: Branch | None
    is_fenced: bool = False  # The function's own transaction writes the record.


class Interruptible(Protocol):
    """What a replay needs from its run."""

    context: Context
    interruption: StopReason | None

    def interrupt(self, why: StopReason) -> None: ...

    def rest(self, is_resting: bool) -> None: ...


class Replay:
    def __init__(
        self,
        run: Interruptible,
        journal: Journal,
        children: Children,
        branches: Branches,
        *,
        linger: float,
        replays_every_call: bool,
    ) -> None:
        self.journal = journal
        self.children = children
        self.replays_every_call = replays_every_call
        self.order = Order(journal, branches.sleeps, self)
        self.running_steps: dict[str, RunningStep] = {}
        self.awaited_children: set[str] = set()  # The handler has asked how these ended.
        self.last_earlier_place = 0  # The place of the newest record from before this run.
        self.restart: Restart | None = None  # Set once the handler has called `restart`.
        self.should_restart = False
        self.on_rest: Callable[[Replay], None] | None = None  # Called when the handler only waits.
        self.prerequisite: asyncio.Future[None] | None = None  # A write that new work waits for.
        self.past = Past()
        self.redo = Redo(journal, self.order)
        self._run = run
        self._branches = branches
        self._waits = Waits(journal, linger, self)
        self._timeouts = Timeouts(journal, self.order, branches, self._until_deadline)
        self._states: dict[object, Any] = {}
        self._names: set[str] = set()
        self._ordinals: Counter[str] = Counter()
        self._callers: dict[asyncio.Task[Any], RemoteCaller | None] = {}
        self._has_unseen_branches = False  # A caller has threads or tasks that we cannot see.
        self._idle: asyncio.Future[None] | None = None
        self._is_closed = False
        branches.on_activity.append(self._on_activity)

    # For the run

    async def load(self) -> None:
        await self.journal.refresh()
        self.order.load()
        self.past = Past(self.journal.records.values())
        places = (each.place for each in self.journal.records.values())
        self.last_earlier_place = max(places, default=0)

    @property
    def is_resting(self) -> bool:
        return self._waits.is_resting and self.only_waits()

    def hurry(self) -> None:
        self._waits.hurry()

    def interrupt(self) -> None:
        self._waits.interrupt()
        self._branches.sleeps.stop_holding()
        for task, remote in self._callers.items():
            if remote and not remote.is_shielded:  # The handler's cancel does not reach this task.
                task.cancel()
        self.on_settled()

    async def answer(self, request: Request[A], remote: RemoteCaller | None = None) -> A:
        """`remote` is given if the running task stands in for a thread or a process."""
        task = asyncio.current_task(self._branches.loop)
        assert task is not None
        is_stopped = bool(remote and self.is_stopping and not remote.is_shielded)
        if (is_stopped or self._is_closed) and not request.is_cleanup:
            raise asyncio.CancelledError
        branch = None if remote else self._branches.live.get(task)
        sleeps = self._branches.sleeps
        # A first run has no order before its first call, so no run holds a timer until then.
        if sleeps.log is None and not self.is_stopping:
            sleeps.log = self.order
        if branch and sleeps.counts:
            sleeps.counts.pop(branch.path, None)
        if not (remote.is_alone if remote else branch):
            self._has_unseen_branches = True
        if remote.reads_should_restart if remote else self._run.context._should_restart is not None:
            self.journal.is_watched = True
        self._callers[task] = remote
        caller = Caller(
            branch, remote.path if remote else branch.path if branch else "", is_stopped
        )
        try:
            answer = await request.answer(self, caller, *request.arguments)
        except Held as reason:
            await self.hold(caller, str(reason))
        finally:
            del self._callers[task], task  # A task holds its exception, and so this frame.
        return answer

    async def until_idle(self) -> None:
        """A handler that has returned waits for the steps that it started, unless it is stopped."""
        if self.order.calls or self._branches.own:
            self._waits.interrupt()
            self._idle = self._branches.loop.create_future()
            self.order.watch()
            await self._idle

    async def close(self) -> None:
        """Cancels the calls that are left, such as the other branches of a `gather` that raised."""
        self._is_closed = True
        self._waits.interrupt()
        self._timeouts.close()
        steps = [each.branch.task for each in self.running_steps.values() if each.branch]
        if left := {each for each in (*self._callers, *steps) if not each.done()}:
            for task in left:
                if task in self._callers or not task.cancelling():  # A step may be cleaning up.
                    task.cancel()
            await asyncio.wait(left)
        self.order.close()

    async def conclude(self, ending: Ending) -> Ending | Suspension:
        """What the handler's ending means for the task. Call it once all has stopped."""
        interruption, suspension = self._run.interruption, self._waits.suspension
        del self._run  # The run holds this replay, which would make a reference cycle.
        if ending.exception and (timed_out := self._timeouts.behind(causes(ending.exception))):
            ending = replace(ending, failed_records=[*ending.failed_records, *timed_out])
        self._timeouts.fired.clear()  # A timer's state holds its task, and so this replay.
        if interruption == "wait" and ending.error is None:
            self.journal.flush()
            await self.journal.finish_writes()
            return replace(suspension, cleanup=ending.cleanup)
        await self.journal.finish_writes()
        if ending.result is not None or ending == NOT_STARTED or ending.held:
            return ending
        has_failed = ending.error is not None and not interruption
        if has_failed and self.journal.records:
            await self.journal.refresh()  # What this run wrote or spawned is known only in part.
        has_caught_up = self.past.is_replayed("", self.journal.version)
        redone = self.redo.records(ending, self._timeouts.records, has_caught_up=has_caught_up)
        if has_failed and has_caught_up and not ending.asks_for_retry:
            redone += [(name, 0) for name in await self.unnoticed_failures()]
        return replace(ending, failed_records=redone)

    async def unnoticed_failures(self) -> dict[str, Task]:
        """The failed children that the handler has not asked about, by name."""
        failed = {}
        for record in [*self.journal.records.values()]:
            is_unnoticed = record.type == "spawn" and record.name not in self.awaited_children
            if is_unnoticed and record.first_failure and not record.is_void:
                task = await self.children.get(record.first_failure)
                if task.state is TaskState.FAILED:
                    failed[record.name] = task
        return failed

    # For the functions that answer requests

    @property
    def is_stopping(self) -> bool:
        return self._is_closed or self._run.interruption is not None

    def has_caught_up(self, path: str = "") -> bool:
        """Whether no earlier run is known to have got further than the branch with this path."""
        redone_from = self.order.redone_from if path else math.inf
        is_replayed = self.past.is_replayed(path, self.journal.version, redone_from)
        later = self.order.later_outcomes
        return is_replayed and (self.order.is_alone or all(map(self.past.is_passed, later)))

    def handled_records(self, caller: Caller) -> list[RecordKey]:
        """The calls and timeouts whose errors a branch is handling, or was started to handle."""
        error = caller.branch and (interpreter.caught_error() or caller.branch.started_in)
        if not error:
            return []
        return handled_records(error) + self._timeouts.behind(causes(error, with_contexts=True))

    def has_branch(self, path: str | None) -> bool:
        return any(each.path == path for each in self._branches.live.values())

    def state(self, make: Callable[[Journal], A]) -> A:
        """What one kind of call remembers during this run. `make` is called on first use."""
        if make not in self._states:
            self._states[make] = make(self.journal)
        state: A = self._states[make]
        return state

    def claim_name(self, name: str, type: RecordType) -> StoredRecord | None:
        """Takes a name for this run, and returns what an earlier run recorded under it."""
        if name in self._names:
            raise InvalidCall(
                f"the name {name!r} is used twice in one run: give each call its own, such as"
                f' f"{name}-{{number}}" in a loop'
            )
        self._names.add(name)
        record = self.journal.records.get((name, 0))
        if record and record.call_type != type:
            retry = "" if record.type == "undo" else or_retry_from(name)  # An undo's record stays.
            raise Held(
                f"{name!r} was recorded by a {record.call_type}, and is now a {type}:"
                f" give it a new name{retry}"
            )
        return record

    def numbered(self, key: str) -> str:
        """A key in the order for a call that a run may make more than once."""
        self._ordinals[key] += 1
        return f"{key} {self._ordinals[key]}"

    def is_done(self, record: RecordKey) -> bool:
        return self.journal.records[record].ended_at is not None

    async def perform(
        self,
        caller: Caller,
        key: str,
        record: RecordKey | None,
        work: Callable[[PendingCall], Awaitable[A]],
        *,
        is_recorded: bool,
        is_new: bool,
    ) -> A:
        """Does a whole call: `enter`, `begin`, its work and `finish`.

        `is_recorded` says that an earlier run stored the outcome, and `is_new` that the work has
        something to store. A wait that is still open is neither.
        """
        call = self.enter(caller, key, record, is_recorded=is_recorded)

        async def begin_and_work() -> A:
            await self.begin(call, is_new=is_new)
            return await work(call)

        return await self.finish(caller, call, begin_and_work)

    async def until_log_is_used(self, caller: Caller, *, or_quiet: bool = False) -> None:
        """Lets the replayed branches claim their records first, for a call that has no name.

        With `or_quiet`, they get their chance even if there is no log.
        """
        if self.order.is_replaying or or_quiet:
            call = self.enter(caller, self.numbered("start"), None)
            call.is_named, call.follows_cancels = False, or_quiet
            try:
                await self.order.begin(call, is_new=True)
            finally:
                self.leave(caller, call)

    def skips_the_order(self, key: str, record: RecordKey | None) -> bool:
        """The quick way to replay a lone branch. If true, the recorded call has been made."""
        if not self.order.passes(key):
            return False
        if record:
            self.redo.note_call()
            self.redo.just_returned.add(record)
            self.past.reach(record, is_alone=True)
        self._note_if_marked(key)
        return True

    def enter(
        self, caller: Caller, key: str, record: RecordKey | None, *, is_recorded: bool = False
    ) -> PendingCall:
        call = self.order.enter(key, record, is_recorded=is_recorded)
        if caller.branch:
            caller.branch.call = call
        if record:
            call.is_deferred = record[0] == SUBMIT
            self.past.reach(record, is_alone=not call.is_ordered)
            self.redo.note_call(is_work=not key.startswith("cancel "))
        return call

    async def begin(self, call: PendingCall, *, is_new: bool) -> None:
        """Returns when the call may do its work: the order allows it, and the run has a worker."""
        await self.order.begin(call, is_new=is_new)
        if is_new and self._waits.held:
            raise Held(self._waits.held)
        await self.take_worker(call)
        if is_new and self.prerequisite and not self.prerequisite.done():
            await asyncio.wait([self.prerequisite])
        if is_new and not call.is_deferred and (deferred := self.journal.flush()):
            await deferred
        if is_new and not call.is_deferred:
            await self.mark_if_long(call)

    async def mark_if_long(self, call: PendingCall) -> None:
        """Stores that `should_restart` is true once this new call has returned.

        A replay must not see it true any earlier, or it would restart before the work in between.
        """
        journal = self.journal
        if (
            journal.is_watched
            and not self.should_restart
            and journal.is_long
            and self.has_caught_up()
        ):
            await journal.write((_LONG + call.key, 0), "marker")

    async def finish(
        self, caller: Caller, call: PendingCall, work: Callable[[], Awaitable[A]]
    ) -> A:
        """Does the rest of a call's work, and returns or raises its outcome in its turn."""
        try:
            try:
                outcome = await work()
            except Exception as error:
                if not (isinstance(error, Held) or (call.entry and call.entry.is_used)):
                    await self._until_its_turn(call)
                self.redo.known_failures.add(call.record)
                raise
            await self._until_its_turn(call)
            return outcome
        except asyncio.CancelledError:
            if call.record:
                self.redo.missed[call.record] = call
            await self._give_up(call)
            raise
        finally:
            # Also if the handler ended before the cancel's turn, as a retry voids the record.
            if call.entry and call.entry.is_given_up:
                self._close_wait(call)
            self.leave(caller, call)
            if call.record:
                self.redo.just_returned.add(call.record)
            if not caller.branch:
                finished_call.set((call.key, call.record))

    async def give_up_late(self, caller: Caller, key: str, record: RecordKey | None) -> None:
        """A remote caller was cancelled while the outcome was on its way, and so never got it."""
        if not self.is_stopping:
            call = self.enter(caller, key, None)  # With the record, it would count as a new call.
            call.record = record
            await self.finish(caller, call, _cancelled)

    def leave(self, caller: Caller, call: PendingCall) -> None:
        self.order.leave(call)
        self._note_if_marked(call.key)
        if caller.branch:
            caller.branch.call = None

    async def until_done(
        self,
        call: PendingCall,
        key: RecordKey,
        at_deadline: Callable[[], Awaitable[None]] | None = None,
    ) -> StoredRecord:
        """Waits for a record to end.

        `at_deadline` tells the store that time is up, and the store decides if a signal came first.
        """
        journal = self.journal
        while (record := journal.records[key]).ended_at is None:
            if at_deadline and record.deadline is not None and record.deadline <= journal.now():
                await at_deadline()
            journal.flush()
            await self._until_changed(call, key, None)
        if record.is_given_up:  # A failed attempt has voided its entry in the order's log.
            raise blame(TimeoutError("an earlier run of this handler gave this call up"), key)
        call.time = record.end_order
        return record

    def begin_stretch(self) -> None:
        """A wait that was over at once also starts the handler's timeout anew."""
        if self.order.states[State.WAITING] == len(self.order.calls):
            self._run.rest(False)

    async def take_worker(self, call: PendingCall) -> None:
        if self._waits.is_resting:
            self.order.move(call, State.WAITING)
            await self._waits.take_worker()
            self.order.move(call, State.WORKING)

    async def replay_if_asked(self, call: PendingCall) -> None:
        """Call it after storing something new. A `Harness` then runs the handler from the top."""
        # Other calls would queue behind one that has its entry, and the handler would never leave.
        if self.replays_every_call and not (self.is_stopping or call.entry):
            self.order.move(call, State.WAITING)
            await self._waits.until_replayed()
            self.order.move(call, State.WORKING)

    async def hold(self, caller: Caller, detail: str) -> None:
        """Takes the task out of memory until other code runs it, and so never returns."""
        self._waits.held = self._waits.held or held(detail, "finished").held
        call = self.enter(caller, self.numbered("hold"), None)
        self.order.move(call, State.WAITING)
        try:
            if self.is_stopping:
                raise asyncio.CancelledError
            await self._waits.until_replayed()
        finally:
            self.leave(caller, call)

    # For `Waits`

    def only_waits(self) -> bool:
        return self.order.only_waits

    def runs_a_step(self) -> bool:
        return self.order.states[State.RUNNING] > 0

    def may_leave(self) -> bool:
        if self._run.context._shields or self.has_other_work():
            return False
        if not all(remote.may_leave for remote in self._callers.values() if remote):
            return False
        own = [each for each in self._branches.live.values() if not each.is_in_step]
        stacks = [interpreter.frames_of(each.coroutine) for each in own]
        return not any(
            interpreter.is_cleaning_up(each, is_waiting=True) or interpreter.holds_a_thread(each)
            for each in stacks
        )

    def rest(self, is_resting: bool) -> None:
        self._run.rest(is_resting)
        if is_resting and self.on_rest and not self._waits.held:
            self.on_rest(self)

    def suspend(self) -> None:
        self._timeouts.store_deadlines()
        self.order.log_progress()
        self._run.interrupt("wait")

    # For `Order`

    def has_branches(self) -> bool:
        branches = self._branches
        return bool(
            self._has_unseen_branches or branches.own > 1 or branches.has_timeouts or self._idle
        )

    def ended_branches(self) -> int:
        return self._branches.ended

    def has_other_work(self) -> bool:
        branches = self._branches
        if self._has_unseen_branches or not all(map(self._timeouts.is_durable, branches.timers)):
            return True
        return branches.threads > 0 or not all(
            each.call or each.is_in_step or branches.awaited_by(each)
            for each in branches.live.values()
        )

    def on_quiet(self) -> None:
        if not self._is_closed:
            self._timeouts.update(is_stopping=self.is_stopping)

    def on_settled(self) -> None:
        if self._idle is None:
            self._waits.settle()
        elif not self.is_stopping and any(map(self._has_backoff, self.order.calls.values())):
            self._waits.resume(self)  # The handler has returned, but its step has tries to make.
        elif not self._idle.done() and (self.is_stopping or self.order.only_waits):
            self._idle.set_result(None)

    def _on_activity(self, branch: Branch | None) -> None:
        if not (branch and (branch.call or branch.is_in_step)):
            self.order.note_activity()
            if self._idle:
                self.order.watch()

    def _has_backoff(self, call: PendingCall) -> bool:
        record = call.record and self.journal.records.get(call.record)
        return record is not None and record.type == "backoff"

    def _note_if_marked(self, key: str) -> None:
        if (_LONG + key, 0) in self.journal.records:
            self.should_restart = self._run.context._should_restart = True

    async def _until_its_turn(self, call: PendingCall) -> None:
        if not self._is_closed:
            await self.take_worker(call)
            await self.order.until_its_turn(call)

    async def _give_up(self, call: PendingCall) -> None:
        """The handler has cancelled its own call. A replay must see that at the same point."""
        if self.is_stopping:
            return
        self.order.cancel(call)
        while not self.is_stopping and not (call.entry and call.entry.is_used):
            with suppress(asyncio.CancelledError, TimeoutError):
                await self._until_its_turn(call)

    def _close_wait(self, call: PendingCall) -> None:
        """Marks a wait's record as given up, so that the next receive gets its signal."""
        if call.record and (call.is_wait or self._has_backoff(call)):
            record = self.journal.records.get(call.record)
            if not (record and record.is_given_up):
                kind: RecordType = "receive" if call.record[1] else "delay"
                self.journal.write(call.record, kind, action="give_up")

    async def _until_deadline(self, call: PendingCall, deadline: int) -> None:
        while deadline > self.journal.now():
            await self._until_changed(call, None, deadline)
        call.time = deadline, 0
        await self.take_worker(call)

    async def _until_changed(
        self, call: PendingCall, key: RecordKey | None, deadline: int | None
    ) -> None:
        on_wait = partial(self.order.move, call, State.WAITING)
        await self._waits.until_changed(key, deadline, on_wait)
        self.order.move(call, State.WORKING)


async def _cancelled() -> None:
    raise asyncio.CancelledError
