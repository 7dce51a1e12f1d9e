"""Answers one run's durable calls from its task's journal, on the node's loop.

A call whose name is recorded returns what was recorded. Any other call does its work, and returns
once that is stored. `Waits` decides when a handler that only waits should leave memory.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from heapq import heappop, heappush
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sluicegate.common.records import RESULT, RecordKey, RecordType, StoredRecord, blame
from sluicegate.common.results import no_result
from sluicegate.common.settings import check_seconds
from sluicegate.errors import InvalidCall, TaskCancelled, TaskFailed
from sluicegate.execution.endings import NOT_STARTED, Ending
from sluicegate.execution.journal import Children, Journal, Pause
from sluicegate.execution.waits import Waits
from sluicegate.tasks import Duration, Task, TaskError, TaskId, TaskState


class Replay:
    def __init__(
        self, journal: Journal, children: Children, waits: Waits, *, replays_every_call: bool
    ) -> None:
        self._journal = journal
        self._children = children
        self._waits = waits
        self._replays_every_call = replays_every_call
        self._names: set[str] = set()
        self._receives: Counter[str] = Counter()
        self._given_up: dict[str, list[int]] = {}  # These receives have lost their callers.
        self._asked_about: set[str] = set()
        self._steps: dict[str, asyncio.Task[Any] | None] = {}
        self._callers: Counter[asyncio.Task[Any]] = Counter()
        self._remote_callers: set[asyncio.Task[Any]] = set()
        self._interrupted: set[asyncio.Task[Any]] = set()
        self._shielded_calls = 0
        self._is_over = False

    async def answer(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        """Carries out a call for the running task, which is the handler's or a branch of it."""
        caller = asyncio.current_task()
        assert caller is not None
        if self._is_over and method != "end_step":
            raise asyncio.CancelledError
        self._callers[caller] += 1
        self._shielded_calls += is_shielded
        try:
            if method != "end_step":
                await self._waits.take_worker()
            with self._waits.working():
                return await getattr(self, f"_{method}")(*arguments)
        finally:
            self._shielded_calls -= is_shielded
            self._callers[caller] -= 1
            if not self._callers[caller]:
                del self._callers[caller]
            del caller  # A task holds its exception, whose traceback holds this frame.

    async def answer_remotely(
        self, method: str, arguments: tuple[Any, ...], is_shielded: bool
    ) -> Any:
        """Stands in for a thread or a process, which no cancel of a task would reach."""
        caller = asyncio.current_task()
        assert caller is not None
        if not is_shielded:
            if not self._waits.is_interrupted:
                self._remote_callers.add(caller)
                caller.add_done_callback(self._remote_callers.discard)
            elif method != "end_step":
                raise asyncio.CancelledError
            elif arguments[1] is not None:  # Its outcome is sent before this cancel strikes.
                caller.cancel()
        del caller  # It would make a cycle, as in `answer`.
        return await self.answer(method, arguments, is_shielded)

    def begin_work(self) -> None:
        """The handler may be about to make a call, so it is not parked until `end_work`."""
        self._waits.begin_work()

    def end_work(self) -> None:
        self._waits.end_work()

    def interrupt(self) -> None:
        self._waits.interrupt()
        self._interrupted = self._active_tasks()
        for caller in self._remote_callers:
            caller.cancel()

    async def load(self) -> None:
        await self._journal.refresh()

    def held_result(self) -> Ending | None:
        """The handler has returned already if its result is waiting for its children."""
        record = self._journal.records.get(RESULT)
        if record is None or record.is_void or record.value is None:
            return None
        result, self._asked_about = msgspec.json.decode(record.value, type=tuple[Raw, set[str]])
        return Ending(result=bytes(result).decode())

    async def conclude(self, ending: Ending, interruption: str | None) -> Ending | Pause:
        """What the end of the handler's call means, once none of its durable calls is left."""
        self._is_over = True
        self._waits.close()
        # A `gather` that raises or is cancelled returns before its other branches have stopped.
        branches = {each for each in self._interrupted | self._active_tasks() if not each.done()}
        self._interrupted = set()  # A cancelled task's traceback would make a cycle with this.
        for branch in branches:
            if not branch.cancelling():
                branch.cancel()
        if branches:
            await asyncio.wait(branches)
        await self._journal.finish_writes()

        if ending == NOT_STARTED or ending.held:
            return ending
        if interruption == "wait" and ending.error is None:
            return Pause(self._waits.awaited, ending.cleanup)
        if ending.result is None:
            return replace(ending, failed_records=[*ending.failed_records, RESULT])
        return await self._join(ending, interruption == "cancelled")

    async def _join(self, ending: Ending, is_cancelled: bool) -> Ending | Pause:
        """A parent that returns first waits for its children, and answers for their failures."""
        journal = self._journal
        children = [each for each in journal.records.values() if each.type in ("spawn", "map")]
        if any(each.ended_at is None for each in children):
            await journal.refresh()
            children = [journal.records[each.name, 0] for each in children]
        # A map that was given up while it was being stored never ends, though its children do.
        if any(each.unfinished and each.ended_at is None for each in children) and not is_cancelled:
            held = msgspec.json.encode([Raw(ending.result or ""), self._asked_about]).decode()
            try:
                await journal.write(RESULT, "result", held)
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

    def _active_tasks(self) -> set[asyncio.Task[Any]]:
        return {*self._callers, *filter(None, self._steps.values())}

    # Each of these is one durable call.

    async def _begin_step(self, name: str) -> tuple[bool, str | None] | None:
        if (record := self._recorded(name, "step")) and not record.is_void:
            return record.has_failed, record.value
        await self._journal.confirm_claim()  # A new owner may have recorded the step.
        self._steps[name] = asyncio.current_task()
        self._waits.begin_work()
        return None

    async def _end_step(
        self, name: str, outcome: tuple[bool, str] | None, seconds: float, was_cancelled: bool
    ) -> None:
        if name in self._steps:
            del self._steps[name]
            self._waits.end_work()
        if outcome is not None:
            has_failed, text = outcome
            stored = self._journal.write(
                (name, 0), "step", text, has_failed=has_failed, seconds_ago=seconds
            )
            if not was_cancelled:  # A cleanup must not wait for a store that may be out.
                await stored
                await self._replay_if_asked()

    async def _spawn(self, name: str, handler: Any, input: Any, options: dict[str, Any]) -> TaskId:
        await self._add_children(name, "spawn", [(handler, input)], options, fails_fast=False)
        return self._child(name)

    async def _result(self, name: str) -> Any:
        self._asked_about.add(name)
        [result] = await self._results(name)
        if isinstance(result, TaskFailed | TaskCancelled):
            raise result
        return result

    async def _cancel(self, name: str) -> Task:
        self._asked_about.add(name)
        if self._journal.records[name, 0].ended_at is None:
            await self._children.cancel(self._child(name))
            await self._until_done((name, 0))
        return await self._children.get(self._child(name))

    async def _map(
        self, name: str, work: list[tuple[Any, Any]], return_errors: bool, options: dict[str, Any]
    ) -> list[Any]:
        await self._add_children(name, "map", work, options, fails_fast=not return_errors)
        record = await self._until_done((name, 0))
        if record.first_failure and (record.fails_fast or not return_errors):
            raise blame(no_result(await self._children.get(record.first_failure)), (name, 0))
        return await self._results(name)

    async def _add_undo(self, name: str, handler: Any, input: Any) -> None:
        record = self._recorded(name, "undo")
        await self._children.add_undo(name, handler, input)
        if not record:
            await self._replay_if_asked()

    async def _receive(self, name: str, timeout: Duration | None) -> tuple[int, str | None]:
        seconds = None if timeout is None else _seconds("timeout", timeout)
        if given_up := self._given_up.get(name):  # The next signal goes to the oldest of them.
            number = heappop(given_up)
        else:
            number = self._receives[name] = self._receives[name] + 1
        try:
            record = await self._timed_wait((name, number), "receive", seconds)
        except asyncio.CancelledError:
            heappush(self._given_up.setdefault(name, []), number)
            raise
        return record.number, record.value

    async def _delay(self, name: str, duration: Duration) -> None:
        self._recorded(name, "delay")
        await self._timed_wait((name, 0), "delay", _seconds("a delay", duration))

    async def _emit(self, text: str, anchor: str | None) -> None:
        if await self._journal.emit(text, anchor) and anchor is not None:
            await self._replay_if_asked()

    def _recorded(self, name: str, type: RecordType) -> StoredRecord | None:
        """Takes a name for this run, and returns what an earlier run recorded under it."""
        if name in self._names:
            raise InvalidCall(
                f"the name {name!r} is used twice in one run: give each call its own, such as"
                f' f"{name}-{{number}}" in a loop'
            )
        self._names.add(name)
        record = self._journal.records.get((name, 0))
        if record and record.type != type:
            raise InvalidCall(
                f"{name!r} was recorded by a {record.type}, and is now a {type}: give it a new name"
            )
        return record

    def _child(self, name: str) -> TaskId:
        return self._journal.records[name, 0].value or ""

    async def _add_children(
        self,
        name: str,
        type: RecordType,
        work: list[tuple[Any, Any]],
        options: dict[str, Any],
        *,
        fails_fast: bool,
    ) -> None:
        record = self._recorded(name, type)
        is_whole = record and record.is_whole
        await self._children.add(name, type, work, options, fails_fast)
        if not is_whole:
            await self._replay_if_asked()

    async def _results(self, name: str) -> list[Any]:
        await self._until_done((name, 0))
        results = await self._children.results(name)
        for each in results:
            if isinstance(each, TaskFailed | TaskCancelled):
                blame(each, (name, 0))
        return results

    async def _timed_wait(
        self, key: RecordKey, type: RecordType, seconds: float | None
    ) -> StoredRecord:
        async def write() -> None:
            await self._journal.write(key, type, timeout=seconds)

        if not (record := self._journal.records.get(key)) or record.is_void:
            await write()
            await self._replay_if_asked()
        return await self._until_done(key, at_deadline=write)

    async def _until_done(
        self, key: RecordKey, at_deadline: Callable[[], Any] | None = None
    ) -> StoredRecord:
        """The store decides between a signal and its deadline, when it is told that time is up."""
        journal = self._journal
        while (record := journal.records[key]).ended_at is None:
            if at_deadline and record.deadline is not None and record.deadline <= journal.now():
                await at_deadline()
            await self._waits.until_changed(key)
        return record

    async def _replay_if_asked(self) -> None:
        if self._replays_every_call and not (self._waits.is_interrupted or self._shielded_calls):
            await self._waits.until_replayed()


def _seconds(what: str, duration: Any) -> float:
    """A duration that is worked out from a time in the past is no error, and is over at once."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    try:
        is_past = isinstance(duration, int | float) and duration < 0
        return check_seconds(what, 0 if is_past else duration)
    except ValueError as error:
        raise InvalidCall(str(error)) from None
