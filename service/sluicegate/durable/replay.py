"""Answers one run's durable calls from its task's journal, on the node's loop.

A call whose name is recorded returns what was recorded. Any other call does its work, and returns
once that is stored. `Order` decides which call returns next, and `Waits` decides when a handler
that only waits leaves memory.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sluicegate.context import Context, StopReason
from sluicegate.durable import requests
from sluicegate.durable.branches import Branch, Branches
from sluicegate.durable.journal import Children, Journal, Pause
from sluicegate.durable.order import Order, State, Turn, log_keys
from sluicegate.durable.requests import Caller, Outcome, Received, Request
from sluicegate.durable.step_errors import write_failure
from sluicegate.durable.submits import SUBMIT, EarlierSubmits
from sluicegate.durable.timeouts import Timeouts
from sluicegate.durable.waits import Waits
from sluicegate.errors import InvalidCall, TaskCancelled, TaskFailed, no_result
from sluicegate.handlers.endings import NOT_STARTED, Ending, held
from sluicegate.models.records import RESULT, Held, RecordKey, RecordType, StoredRecord, blame
from sluicegate.models.tasks import Task, TaskError, TaskId, TaskState
from sluicegate.models.text import NOTES
from sluicegate.models.time import to_seconds
from sluicegate.runtime import interpreter

A = TypeVar("A")


class Runs(Protocol):
    """What a replay needs from its run."""

    context: Context
    interruption: StopReason | None

    def interrupt(self, why: StopReason) -> None: ...

    def rest(self, is_resting: bool) -> None: ...


class _From(NamedTuple):
    """Who made a call: a branch on this loop, or a caller elsewhere."""

    branch: Branch | None
    path: str


class _Running(NamedTuple):
    """A step or a submit, between its two requests."""

    turn: Turn
    record: RecordKey
    digest: str
    branch: Branch | None


class Replay:
    def __init__(
        self,
        run: Runs,
        journal: Journal,
        children: Children,
        branches: Branches,
        *,
        linger: float,
        replays_every_call: bool,
    ) -> None:
        self._run = run
        self._journal = journal
        self._children = children
        self._branches = branches
        self._replays_every_call = replays_every_call
        self._waits = Waits(journal, linger, self)
        self.order = Order(
            journal,
            branches,
            self._has_branches,
            self._has_other_work,
            self._on_quiet,
            self._on_settled,
        )
        self._timeouts = Timeouts(journal, self.order, branches, self._until_deadline)
        self._submits: EarlierSubmits | None = None
        self._names: set[str] = set()
        self._ordinals: Counter[str] = Counter()
        self._unreceived: dict[str, dict[int, StoredRecord]] = {}
        self._receives: Counter[str] = Counter()
        self._last_place = 0  # That of the newest record from before this run.
        self._asked_about: set[str] = set()
        self._running: dict[str, _Running] = {}
        self._latest: set[RecordKey] = set()  # These calls have returned since the last began.
        self._settled_cancels = 0  # So many of the order's interruptions came before that.
        self._callers: dict[asyncio.Task[Any], Caller | None] = {}
        self._is_shared = False  # Some caller is one whose neighbours we cannot see.
        self._idle: asyncio.Future[None] | None = None
        self._is_over = False
        branches.on_step.append(self._stepped)

    # For the run

    async def load(self) -> None:
        await self._journal.refresh()
        self.order.load()
        for (name, number), record in sorted(self._journal.records.items()):
            self._last_place = max(self._last_place, record.place)
            if record.type == "receive":
                self._unreceived.setdefault(name, {})[number] = record
                self._receives[name] = number

    def held_result(self) -> Ending | None:
        """The handler has returned already if its result is waiting for its children."""
        record = self._journal.records.get(RESULT)
        if record is None or record.is_void or record.value is None:
            return None
        result, asked_about, *notes = msgspec.json.decode(record.value, type=list[Raw])
        self._asked_about = msgspec.json.decode(asked_about, type=set[str])
        return Ending(result=NOTES.join([bytes(result).decode(), *map(msgspec.json.decode, notes)]))

    @property
    def is_resting(self) -> bool:
        return self._waits.is_resting and self.only_waits()

    @property
    def has_steps_at_work(self) -> bool:
        return bool(self._running)

    def hurry(self) -> None:
        self._waits.hurry()

    def interrupt(self) -> None:
        self._waits.interrupt()
        for task, caller in self._callers.items():
            if caller and not caller.is_shielded:  # No cancel of a task would reach this one.
                task.cancel()
        self._on_settled()

    async def until_idle(self) -> None:
        """A handler that has returned waits for the steps that it started, unless it is stopped."""
        if self.order.turns or self._branches.own:
            self._waits.interrupt()
            self._idle = self._branches.loop.create_future()
            self.order.watch()
            await self._idle

    async def close(self) -> None:
        """Cancels the calls that are left, as a `gather` that raises leaves its branches."""
        self._is_over = True
        self._waits.interrupt()
        self._timeouts.close()
        steps = [each.branch.task for each in self._running.values() if each.branch]
        if left := {each for each in (*self._callers, *steps) if not each.done()}:
            for task in left:
                if task in self._callers or not task.cancelling():  # A step may be cleaning up.
                    task.cancel()
            await asyncio.wait(left)
        self.order.close()

    async def conclude(self, ending: Ending) -> Ending | Pause:
        """What the end of the handler's call means, once all of it has stopped."""
        interruption, pause = self._run.interruption, self._waits.pause
        del self._run  # It would make a cycle with this.
        if interruption == "wait" and ending.error is None:
            self._journal.flush()
            await self._journal.finish_writes()
            return replace(pause, cleanup=ending.cleanup)
        await self._journal.finish_writes()
        if ending == NOT_STARTED or ending.held:
            return ending
        if ending.result is None:
            return replace(ending, failed_records=self._spoiled_by(ending))
        return await self._join(ending, interruption == "cancelled")

    # For `Waits`

    def only_waits(self) -> bool:
        return self.order.only_waits

    def may_leave(self) -> bool:
        if self._is_shared or self._run.context._shields or self._has_other_work():
            return False
        if not all(caller.may_leave for caller in self._callers.values() if caller):
            return False
        own = [each for each in self._branches.live.values() if not each.is_in_step]
        stacks = [interpreter.frames_of(each.coroutine) for each in own]
        return not any(
            interpreter.is_cleaning_up(each) or interpreter.holds_a_thread(each) for each in stacks
        )

    def rest(self, is_resting: bool) -> None:
        self._run.rest(is_resting)

    def suspend(self) -> None:
        self.order.log_progress()
        self._run.interrupt("wait")

    # For the handler

    async def answer(self, request: Request[A], caller: Caller | None = None) -> A:
        """`caller` is given if the running task stands in for a thread or a process."""
        task = asyncio.current_task()
        assert task is not None
        is_stopped = self._is_over or (caller and self._run.interruption and not caller.is_shielded)
        if is_stopped and type(request) is not requests.EndStep:
            raise asyncio.CancelledError
        branch = None if caller else self._branches.live.get(task)
        if not (caller.is_alone if caller else branch):
            self._is_shared = True
        self._callers[task] = caller
        try:
            origin = _From(branch, branch.path if branch else _path_of(caller))
            answer: A = await _ANSWERS[type(request)](self, request, origin)
        except Held as reason:
            await self._hold(requests.Hold(str(reason)), origin)
        finally:
            del self._callers[task], task  # A task holds its exception, and so this frame.
        return answer

    async def _begin_step(self, step: requests.BeginStep, origin: _From) -> Outcome | None:
        key, name = (step.name, 0), f"step {step.name}"
        record = self._claim_name(step.name, "step")
        if record and not record.is_void:
            if record.version == self._journal.version and record.digest != step.digest:
                raise Held(
                    f"the step {step.name!r} has other arguments than it was recorded with: give"
                    " each call a name that follows its data, or make its arguments in a step"
                )
            return await self._recorded_outcome(name, record, origin)
        self._journal.check_room(step.name, at_work=len(self._running))
        turn = await self._start(name, key, origin)
        self._running[step.name] = _Running(turn, key, step.digest, origin.branch)
        return None

    async def _begin_submit(
        self, submit: requests.BeginSubmit, origin: _From
    ) -> tuple[RecordKey, Outcome | None]:
        self._submits = self._submits or EarlierSubmits(self._journal)
        record = self._submits.find(submit)
        key, digest = self._submits.record_for(submit, record)
        name = f"{key[0]} {key[1]}"
        if record:
            return key, await self._recorded_outcome(name, record, origin)
        turn = await self._start(name, key, origin)
        self._running[name] = _Running(turn, key, digest, origin.branch)
        return key, None

    async def _end_step(self, end: requests.EndStep, origin: _From) -> Outcome | None:
        if (running := self._running.pop(end.name, None)) is None:
            return None  # Its caller was cancelled before it began.
        turn, outcome = running.turn, end.outcome

        async def store() -> None:
            nonlocal outcome
            if outcome and turn.is_deferred:
                text, has_failed = outcome.text, outcome.has_failed
                self._journal.defer(running.record, "submits", text, has_failed, running.digest)
            elif outcome:
                try:
                    stored = self._write_step(running, outcome, end.seconds)
                    # A cleanup must not wait for a store that may be out.
                    if not (end.was_cancelled or (self._run_is_stopping and origin.branch is None)):
                        if not self._replays_every_call:
                            self.order.log_early(turn)
                        await stored
                except InvalidCall as refusal:  # The step has run, so it must have some record.
                    outcome = write_failure(refusal)
                    await self._write_step(running, outcome, end.seconds)
            if end.was_cancelled:
                raise asyncio.CancelledError
            if not turn.is_deferred:
                await self._replay_if_asked(turn)

        await self._finish(turn, origin, store)
        return outcome

    async def _spawn(self, spawn: requests.Spawn, origin: _From) -> TaskId:
        record, work = self._claim_name(spawn.name, "spawn"), [(spawn.handler, spawn.input)]

        async def add(turn: Turn) -> TaskId:
            await self._children.add(spawn.name, "spawn", work, spawn.options, fails_fast=False)
            if not is_recorded:
                await self._replay_if_asked(turn)
            return self._child(spawn.name)

        is_recorded = record is not None and record.is_whole
        return await self._call(f"spawn {spawn.name}", spawn.name, origin, add, is_recorded)

    async def _map(self, map: requests.Map, origin: _From) -> list[Any]:
        record, key = self._claim_name(map.name, "map"), (map.name, 0)

        async def add(turn: Turn) -> list[Any]:
            await self._children.add(map.name, "map", map.work, map.options, not map.return_errors)
            if not is_whole:
                await self._replay_if_asked(turn)
            ended = await self._until_done(turn, key)
            if ended.first_failure and (ended.fails_fast or not map.return_errors):
                raise blame(no_result(await self._children.get(ended.first_failure)), key)
            return await self._results(map.name)

        is_whole = record is not None and record.is_whole
        is_recorded = is_whole and self._is_done(key)
        return await self._call(f"map {map.name}", map.name, origin, add, is_recorded, not is_whole)

    async def _result(self, request: requests.Result, origin: _From) -> Any:
        self._asked_about.add(name := request.name)

        async def read(turn: Turn) -> Any:
            await self._until_done(turn, (name, 0))
            [result] = await self._results(name)
            if isinstance(result, TaskFailed | TaskCancelled):
                raise result
            return result

        key = self._nth(f"result {name}")
        return await self._call(key, name, origin, read, self._is_done((name, 0)), False)

    async def _cancel_child(self, request: requests.CancelChild, origin: _From) -> Task:
        self._asked_about.add(name := request.name)

        async def cancel(turn: Turn) -> Task:
            if not self._is_done((name, 0)):
                await self._children.cancel(self._child(name))
            await self._until_done(turn, (name, 0))
            return await self._children.get(self._child(name))

        key = self._nth(f"cancel {name}")
        return await self._call(key, name, origin, cancel, self._is_done((name, 0)))

    async def _add_undo(self, undo: requests.AddUndo, origin: _From) -> None:
        is_recorded = self._claim_name(undo.name, "undo") is not None

        async def add(turn: Turn) -> None:
            await self._children.add_undo(undo.name, undo.handler, undo.input)
            if not is_recorded:
                await self._replay_if_asked(turn)

        await self._call(f"undo {undo.name}", undo.name, origin, add, is_recorded)

    async def _receive(self, receive: requests.Receive, origin: _From) -> Received:
        name, seconds, journal = receive.name, receive.timeout, self._journal
        if receive.instead_of is not None:
            unfit = journal.records[name, receive.instead_of]
            if not unfit.has_failed:
                journal.write((name, unfit.number), "receive", action="set_aside")
            if unfit.deadline is not None:
                seconds = max(to_seconds(unfit.deadline - journal.now()), 0)
        # A signal stays with the branch that took it, even if the branches ask in another order.
        unreceived = self._unreceived.get(name, {})
        number = next((n for n, each in unreceived.items() if each.digest == origin.path), None)
        if number is None:
            await self._until_new_work_may_start(origin)
            spare = (n for n, each in unreceived.items() if not each.is_given_up)
            number = next(spare, self._receives[name] + 1)
        self._receives[name] = max(self._receives[name], number)
        if (earlier := unreceived.pop(number, None)) and earlier.is_void:
            seconds = receive.timeout
        record = await self._timed_wait((name, number), "receive", seconds, origin)
        if record.has_failed and record.value is not None:  # An earlier run set it aside.
            return await self._receive(replace(receive, instead_of=number), origin)
        is_other_code = record.version not in (None, journal.version)
        return Received(number, record.value, is_other_code and record.change < self._last_place)

    async def _delay(self, delay: requests.Delay, origin: _From) -> None:
        self._claim_name(delay.name, "delay")
        await self._timed_wait((delay.name, 0), "delay", delay.seconds, origin)

    async def _emit(self, emit: requests.Emit, origin: _From) -> None:
        if emit.anchor is None:
            await self._journal.emit(emit.text, None)
            return
        key = self._nth(f"emit {emit.anchor}")
        # Even an emit that was given up has to be matched with its chunk.
        emitted = self._journal.emit(emit.text, emit.anchor)

        async def store(turn: Turn) -> None:
            if await emitted:
                await self._replay_if_asked(turn)

        await self._call(key, None, origin, store, True)

    async def _hold(self, hold: requests.Hold, origin: _From) -> None:
        self._waits.held = self._waits.held or held(hold.detail, "finished").held
        turn = self._enter(self._nth("hold"), None, origin, is_recorded=False)
        self.order.move(turn, State.WAITING)
        try:
            if self._run_is_stopping:
                raise asyncio.CancelledError
            await self._waits.until_replayed()
        finally:
            self._leave(turn, origin)

    # What the calls share

    @property
    def _run_is_stopping(self) -> bool:
        return self._is_over or self._run.interruption is not None

    async def _call(
        self,
        key: str,
        name: str | RecordKey | None,
        origin: _From,
        work: Callable[[Turn], Awaitable[A]],
        is_recorded: bool,
        is_new: bool | None = None,
    ) -> A:
        """Does a call's work, and returns or raises its outcome when that has its turn."""
        record = (name, 0) if isinstance(name, str) else name
        turn = self._enter(key, record, origin, is_recorded=is_recorded)

        async def begin_and_work() -> A:
            await self._begin(turn, is_new=not is_recorded if is_new is None else is_new)
            return await work(turn)

        return await self._finish(turn, origin, begin_and_work)

    async def _start(self, key: str, record: RecordKey, origin: _From) -> Turn:
        """Returns when a step's function may be called."""
        turn = self._enter(key, record, origin, is_recorded=False)
        try:
            await self._begin(turn, is_new=True)
            await self._journal.confirm_claim()  # A new owner may have recorded the step.
        except BaseException as error:
            await self._finish(turn, origin, partial(_raise, error))
        self.order.move(turn, State.RUNNING)
        return turn

    async def _recorded_outcome(self, key: str, record: StoredRecord, origin: _From) -> Outcome:
        outcome = Outcome(record.value or "", record.has_failed)
        if self.order.passes(key):
            self._note_call()
            self._latest.add((record.name, record.number))
            return outcome

        async def give(turn: Turn) -> Outcome:
            turn.time = _time_of(record)
            return outcome

        return await self._call(key, (record.name, record.number), origin, give, True)

    async def _until_new_work_may_start(self, origin: _From) -> None:
        if not self.order.is_replaying:
            return
        turn = self._enter(self._nth("start"), None, origin, is_recorded=False)
        turn.is_named = False
        try:
            await self.order.begin(turn, is_new=True)
        finally:
            self._leave(turn, origin)

    def _enter(
        self, key: str, record: RecordKey | None, origin: _From, *, is_recorded: bool
    ) -> Turn:
        turn = self.order.enter(key, record, is_recorded=is_recorded)
        if origin.branch:
            origin.branch.turn = turn
        if record:
            turn.is_deferred = record[0] == SUBMIT
            self._note_call()
        return turn

    def _leave(self, turn: Turn, origin: _From) -> None:
        self.order.leave(turn)
        if origin.branch:
            origin.branch.turn = None

    def _note_call(self) -> None:
        self._latest.clear()
        self._settled_cancels = len(self.order.interruptions)

    async def _begin(self, turn: Turn, *, is_new: bool) -> None:
        await self.order.begin(turn, is_new=is_new)
        if is_new and self._waits.held:
            raise Held(self._waits.held)
        await self._take_worker(turn)
        if is_new and not turn.is_deferred and (deferred := self._journal.flush()):
            await deferred

    async def _finish(self, turn: Turn, origin: _From, work: Callable[[], Awaitable[A]]) -> A:
        try:
            try:
                outcome = await work()
            except Exception as error:
                if not (isinstance(error, Held) or (turn.entry and turn.entry.is_used)):
                    await self._take(turn)
                raise
            await self._take(turn)
            return outcome
        except asyncio.CancelledError:
            await self._give_up(turn)
            raise
        finally:
            if turn.entry and turn.entry.is_given_up and turn.entry.is_used:
                self._close_wait(turn)
            self._leave(turn, origin)
            if turn.record:
                self._latest.add(turn.record)

    async def _take(self, turn: Turn) -> None:
        if not self._is_over:
            await self._take_worker(turn)
            await self.order.take(turn)

    async def _give_up(self, turn: Turn) -> None:
        """The handler has cancelled its own call. A replay must see that at the same point."""
        if self._run_is_stopping:
            return
        self.order.cancel(turn)
        while not self._run_is_stopping and not (turn.entry and turn.entry.is_used):
            with suppress(asyncio.CancelledError, TimeoutError):
                await self._take(turn)

    def _close_wait(self, turn: Turn) -> None:
        """Frees a receive's signal for the next. The log already says that it was given up."""
        if turn.record and _is_wait(turn):
            record = self._journal.records.get(turn.record)
            if not (record and record.is_given_up):
                kind: RecordType = "receive" if turn.record[1] else "delay"
                self._journal.write(turn.record, kind, action="give_up")

    async def _take_worker(self, turn: Turn) -> None:
        if self._waits.is_resting:
            self.order.move(turn, State.WAITING)
            await self._waits.take_worker()
            self.order.move(turn, State.WORKING)

    async def _timed_wait(
        self, key: RecordKey, type: RecordType, seconds: float | None, origin: _From
    ) -> StoredRecord:
        def write() -> Awaitable[None]:
            return self._journal.write(key, type, timeout=seconds, digest=origin.path)

        async def wait(turn: Turn) -> StoredRecord:
            if is_new:
                await write()
                await self._replay_if_asked(turn)
            return await self._until_done(turn, key, at_deadline=write)

        record = self._journal.records.get(key)
        is_new = record is None or record.is_void
        name = f"{type} {key[0]} {key[1]}"
        return await self._call(name, key, origin, wait, not is_new and self._is_done(key), is_new)

    async def _until_done(
        self, turn: Turn, key: RecordKey, at_deadline: Callable[[], Awaitable[None]] | None = None
    ) -> StoredRecord:
        """The store decides between a signal and its deadline, when it is told that time is up."""
        journal = self._journal
        while (record := journal.records[key]).ended_at is None:
            if at_deadline and record.deadline is not None and record.deadline <= journal.now():
                await at_deadline()
            await self._until_changed(turn, key, None)
        if record.is_given_up:  # Its entry in the log has been lost with a failed attempt.
            raise blame(TimeoutError("an earlier run of this handler gave this call up"), key)
        turn.time = _time_of(record)
        return record

    async def _until_deadline(self, turn: Turn, deadline: int) -> None:
        while deadline > self._journal.now():
            await self._until_changed(turn, None, deadline)
        turn.time = deadline, 0
        await self._take_worker(turn)

    async def _until_changed(self, turn: Turn, key: RecordKey | None, deadline: int | None) -> None:
        if key:
            self._journal.flush()
        await self._waits.until_changed(
            key, deadline, partial(self.order.move, turn, State.WAITING)
        )
        self.order.move(turn, State.WORKING)

    async def _replay_if_asked(self, turn: Turn) -> None:
        # Other calls would queue behind one that has its entry, and the handler would never leave.
        if self._replays_every_call and not (self._run_is_stopping or turn.entry):
            self.order.move(turn, State.WAITING)
            await self._waits.until_replayed()
            self.order.move(turn, State.WORKING)

    def _write_step(self, step: _Running, outcome: Outcome, seconds: float) -> Awaitable[None]:
        return self._journal.write(
            step.record,
            "step",
            outcome.text,
            has_failed=outcome.has_failed,
            seconds_ago=seconds,
            digest=step.digest,
        )

    async def _results(self, name: str) -> list[Any]:
        results = await self._children.results(name)
        for each in results:
            if isinstance(each, TaskFailed | TaskCancelled):
                blame(each, (name, 0))
        return results

    def _claim_name(self, name: str, type: RecordType) -> StoredRecord | None:
        """Takes a name for this run, and returns what an earlier run recorded under it."""
        if name in self._names:
            raise InvalidCall(
                f"the name {name!r} is used twice in one run: give each call its own, such as"
                f' f"{name}-{{number}}" in a loop'
            )
        self._names.add(name)
        record = self._journal.records.get((name, 0))
        if record and record.type != type:
            raise Held(
                f"{name!r} was recorded by a {record.type}, and is now a {type}: give it a new name"
            )
        return record

    def _nth(self, key: str) -> str:
        self._ordinals[key] += 1
        return f"{key} {self._ordinals[key]}"

    def _is_done(self, key: RecordKey) -> bool:
        return self._journal.records[key].ended_at is not None

    def _child(self, name: str) -> TaskId:
        return self._journal.records[name, 0].value or ""

    # What the handler has going

    def _has_branches(self) -> bool:
        branches = self._branches
        return self._is_shared or branches.own > 1 or branches.has_timeouts or bool(self._idle)

    def _has_other_work(self) -> bool:
        """Whether anything but a durable call may yet make the handler go on."""
        branches = self._branches
        if self._is_shared or not all(self._timeouts.is_durable(each) for each in branches.timers):
            return True
        return branches.threads > 0 or not all(
            each.turn or each.is_in_step or branches.awaited_by(each)
            for each in branches.live.values()
        )

    def _stepped(self, branch: Branch | None) -> None:
        if not (branch and (branch.turn or branch.is_in_step)):
            self.order.stir()
            if self._idle:
                self.order.watch()

    def _on_quiet(self) -> None:
        if not self._is_over:
            self._timeouts.update()

    def _on_settled(self) -> None:
        if self._idle is None:
            self._waits.settle()
        elif not self._idle.done() and (self._run_is_stopping or self.order.only_waits):
            self._idle.set_result(None)

    # The end of the run

    def _spoiled_by(self, ending: Ending) -> list[RecordKey]:
        """The records that a retry does again. An error that the handler got over is not one."""
        spoiled = {*ending.failed_records, *self._latest.intersection(ending.handled_records)}
        interruptions = self.order.interruptions
        fired = [each for each in interruptions if each.is_timer]
        spoiled |= set(self._timeouts.records) - {each.record for each in fired}
        if ending.has_timed_out and fired and fired[-1].record:
            spoiled.add(fired[-1].record)
        again = [
            each
            for index, each in enumerate(interruptions)
            if not each.is_timer
            and (
                index >= self._settled_cancels
                or (each.cause and each.cause.record in spoiled)
                or not spoiled.isdisjoint(log_keys([each]))
            )
        ]
        waits = [each.record for each in again if _is_wait(each)]
        entries = [key for each in spoiled for key in self.order.entries.get(each, ())]
        return [*spoiled, *entries, *log_keys(again), *filter(None, waits), RESULT]

    async def _join(self, ending: Ending, is_cancelled: bool) -> Ending | Pause:
        """A parent that returns first waits for its children, and answers for their failures."""
        journal = self._journal
        children = [each for each in journal.records.values() if each.type in ("spawn", "map")]
        if any(each.ended_at is None for each in children):
            await journal.refresh()
            children = [journal.records[each.name, 0] for each in children]
        # A map that was given up while it was being stored never ends, though its children do.
        if any(each.unfinished and each.ended_at is None for each in children) and not is_cancelled:
            result, *notes = (ending.result or "").split(NOTES, 1)
            kept = msgspec.json.encode([Raw(result), self._asked_about, *notes]).decode()
            try:
                await journal.write(RESULT, "result", kept)
            except asyncio.CancelledError:  # The store knows what a cancel does to the result.
                return ending
            return Pause([journal.records[RESULT]])
        for record in children:
            is_news = record.type == "spawn" and record.name not in self._asked_about
            if is_news and record.first_failure and not record.is_void:
                task = await self._children.get(record.first_failure)
                if task.state is TaskState.FAILED:
                    error = TaskError("TaskFailed", f"the child {record.name!r}: {no_result(task)}")
                    return Ending(error=error, failed_records=[(record.name, 0), RESULT])
        return ending


_ANSWERS: dict[type[Request[Any]], Callable[[Replay, Any, _From], Awaitable[Any]]] = {
    requests.BeginStep: Replay._begin_step,
    requests.BeginSubmit: Replay._begin_submit,
    requests.EndStep: Replay._end_step,
    requests.Spawn: Replay._spawn,
    requests.Map: Replay._map,
    requests.Result: Replay._result,
    requests.CancelChild: Replay._cancel_child,
    requests.AddUndo: Replay._add_undo,
    requests.Receive: Replay._receive,
    requests.Delay: Replay._delay,
    requests.Emit: Replay._emit,
    requests.Hold: Replay._hold,
}


def _path_of(caller: Caller | None) -> str:
    return caller.anchor if caller and not caller.is_alone else ""


def _is_wait(turn: Turn) -> bool:
    return turn.key.startswith(("receive ", "delay "))


def _time_of(record: StoredRecord) -> tuple[int, int]:
    """A wait that ran out did so at its deadline, however late a node came to say so."""
    ended_at = record.ended_at or 0
    return min(ended_at, record.deadline or ended_at), record.change


async def _raise(error: BaseException) -> None:
    raise error
