"""Answers the calls that wait for the outside world: `receive` for a signal, `delay` for a time."""

from collections import Counter, defaultdict
from collections.abc import Awaitable
from typing import NamedTuple

from sluicegate.durable.journal import Journal
from sluicegate.durable.order import PendingCall
from sluicegate.durable.replay import Caller, Replay
from sluicegate.models.records import RecordKey, RecordType, StoredRecord
from sluicegate.models.time import to_seconds


class Received(NamedTuple):
    number: int  # Which receive of that name it is, from 1.
    text: str | None  # With none, the time ran out.
    was_taken: bool  # Other code took this signal and went on, so it cannot be set aside.


class _Receives:
    """For each signal's name, the records that this run has yet to use, and the last number."""

    def __init__(self, journal: Journal) -> None:
        self.unused: defaultdict[str, dict[int, StoredRecord]] = defaultdict(dict)
        self.last: Counter[str] = Counter()
        for (name, number), record in sorted(journal.records.items()):
            if record.type == "receive":
                self.unused[name][number] = record
                self.last[name] = number


async def receive(
    replay: Replay, caller: Caller, name: str, timeout: float | None, instead_of: int | None
) -> Received:
    """With `instead_of`, it first sets that receive's signal aside, and keeps its deadline."""
    journal, receives, seconds = replay.journal, replay.state(_Receives), timeout
    if instead_of is not None:
        unfit = journal.records[name, instead_of]
        if not unfit.has_failed:
            journal.write((name, unfit.number), "receive", action="set_aside")
        if unfit.deadline is not None:
            seconds = max(to_seconds(unfit.deadline - journal.now()), 0)
    # A signal stays with the branch that took it, even if the branches ask in another order.
    unused = receives.unused[name]
    number = next((n for n, each in unused.items() if each.digest == caller.path), None)
    if number is None:
        await _until_new_work_may_start(replay, caller)
        spare = (n for n, each in unused.items() if not each.is_given_up)
        number = next(spare, receives.last[name] + 1)
    receives.last[name] = max(receives.last[name], number)
    if (earlier := unused.pop(number, None)) and earlier.is_void:
        seconds = timeout
    record = await _wait(replay, caller, (name, number), "receive", seconds)
    if record.has_failed and record.value is not None:  # An earlier run set the signal aside.
        return await receive(replay, caller, name, timeout, number)
    is_other_code = record.version not in (None, journal.version)
    was_taken = is_other_code and record.change < replay.last_earlier_place
    return Received(number, record.value, was_taken)


async def delay(replay: Replay, caller: Caller, name: str, seconds: float) -> None:
    replay.claim_name(name, "delay")
    await _wait(replay, caller, (name, 0), "delay", seconds)


async def _wait(
    replay: Replay, caller: Caller, key: RecordKey, type: RecordType, seconds: float | None
) -> StoredRecord:
    record = replay.journal.records.get(key)
    is_new = record is None or record.is_void

    def write() -> Awaitable[None]:
        return replay.journal.write(key, type, timeout=seconds, digest=caller.path)

    async def wait(call: PendingCall) -> StoredRecord:
        if is_new:
            await write()
            await replay.replay_if_asked(call)
        return await replay.until_done(call, key, at_deadline=write)

    name, is_done = f"{type} {key[0]} {key[1]}", not is_new and replay.is_done(key)
    return await replay.perform(caller, name, key, wait, is_recorded=is_done, is_new=is_new)


async def _until_new_work_may_start(replay: Replay, caller: Caller) -> None:
    """A new receive picks its number only after the replayed branches have claimed theirs."""
    if replay.order.is_replaying:
        call = replay.enter(caller, replay.numbered("start"), None)
        call.is_named = False
        try:
            await replay.order.begin(call, is_new=True)
        finally:
            replay.leave(caller, call)
