"""Answers the calls that wait for the outside world: `receive` for a signal, `delay` for a time.

A request is a signal whose sender waits. Its reply is stored with the signal and not as a record,
so that the reply outlasts a restart.
"""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple

from sluicegate.durable.order import PendingCall
from sluicegate.durable.receives import Receives, choose, is_other_code, key_of
from sluicegate.durable.replay import Caller, Replay
from sluicegate.errors import InvalidCall
from sluicegate.models.records import RecordKey, RecordType, StoredRecord, wait_digest
from sluicegate.models.text import MAX_ERROR_TEXT, storable_text
from sluicegate.models.time import to_seconds
from sluicegate.values import payloads

_DEFAULTS = " defaults"  # Names the markers that keep a signal with the defaults of its type.


class Received(NamedTuple):
    number: int  # Which receive of that name it is, from 1.
    text: str | None  # With none, the time ran out.
    was_taken: bool  # Other code took this signal and went on, so it cannot be set aside.
    is_request: bool


class Unfit(NamedTuple):
    """A receive whose signal is of the wrong type."""

    number: int
    cause: str


async def receive(
    replay: Replay,
    caller: Caller,
    name: str,
    timeout: float | None,
    handled: list[RecordKey],
    instead_of: Unfit | None,
) -> Received | None:
    """With `instead_of`, it first sets that receive's signal aside, and keeps its deadline.

    `handled` has the calls whose errors the caller is handling, for when it is remote.
    Gives nothing once the handler has called `restart`, as the new input lacks this signal.
    """
    if replay.restart:
        return None
    journal, receives, seconds = replay.journal, replay.state(Receives), timeout
    if instead_of is not None:
        unfit = journal.records[name, instead_of.number]
        if not unfit.has_failed:
            why = rejection(instead_of.cause)
            journal.write((name, unfit.number), "receive", why, action="set_aside")
        if unfit.deadline is not None:
            seconds = max(to_seconds(unfit.deadline - journal.now()), 0)
    handled = replay.handled_records(caller) or handled
    number = await choose(replay, caller, name, timeout, handled)
    if (earlier := receives.take(name, number, caller.path)) and earlier.is_void:
        seconds = timeout
    receives.pending[name] += 1
    try:
        record = await _wait(replay, caller, (name, number), "receive", seconds, handled)
    finally:
        receives.pending[name] -= 1
    if record.has_failed and record.value is not None:  # An earlier run set the signal aside.
        return await receive(replay, caller, name, timeout, handled, Unfit(number, ""))
    if replay.restart:
        return None
    receives.seen.add((name, number))
    replay.past.note_received(record)
    replay.redo.last_signal = name, number
    if record.value is None:
        replay.redo.ran_out.add((name, number))
    elif not (earlier and earlier.ended_at):
        replay.begin_stretch()
    was_taken = is_other_code(replay, record) and record.change < replay.last_earlier_place
    return Received(number, record.value, was_taken, record.request is not None)


async def keep_defaults(replay: Replay, caller: Caller, receive: RecordKey, text: str) -> str:
    """Returns the signal as the first run completed it. It never waits, so no cancel can come."""
    key = _DEFAULTS, replay.journal.records[receive].place
    if kept := replay.journal.records.get(key):
        return kept.value or text
    replay.prerequisite = replay.journal.write(key, "marker", text)
    return text


async def reply(
    replay: Replay, caller: Caller, request: RecordKey, text: str, is_rejection: bool
) -> None:
    journal = replay.journal
    if request in replay.redo.replied:
        raise InvalidCall(
            f"the request {request[0]!r} has been answered: call one of reply and reject, once"
        )
    replay.redo.note_reply(request)
    # The write begins before the call's turn, so a reply is stored even if its caller is cancelled.
    is_open = journal.records[request].request == "open"
    stored = journal.reply(request, text, is_rejection) if is_open else None

    async def until_stored(call: PendingCall) -> None:
        if stored:
            await stored
            await replay.replay_if_asked(call)

    key = f"reply {request[0]} {request[1]}"
    if stored or not replay.skips_the_order(key, None):
        await replay.perform(caller, key, None, until_stored, is_recorded=True, is_new=False)


async def acknowledge(replay: Replay, caller: Caller, request: RecordKey) -> None:
    """A plain `receive` cannot answer, so the asker gets null, which says that it was taken."""
    replay.redo.note_reply(request)
    if replay.journal.records[request].request == "open":
        replay.journal.reply(request, "null", is_rejection=False)


def rejection(reason: str) -> str:
    return payloads.encode(storable_text(reason, MAX_ERROR_TEXT))


async def delay(replay: Replay, caller: Caller, name: str, seconds: float) -> None:
    replay.claim_name(name, "delay")
    await _wait(replay, caller, (name, 0), "delay", seconds, [])


async def _wait(
    replay: Replay,
    caller: Caller,
    key: RecordKey,
    type: RecordType,
    seconds: float | None,
    handled: list[RecordKey],
) -> StoredRecord:
    record = replay.journal.records.get(key)
    is_new = record is None or record.is_void

    def write() -> Awaitable[None]:
        digest = wait_digest(caller.path, handled)
        return replay.journal.write(key, type, timeout=seconds, digest=digest)

    async def wait() -> StoredRecord:
        try:
            await replay.begin(call, is_new=is_new)
        except asyncio.CancelledError:
            # A replay finds a receive's number by its branch, and no record will have that.
            if type == "receive" and key not in replay.state(Receives).owners:
                replay.state(Receives).mark_owner(*key, caller.path)
            raise
        if is_new:
            await write()
            await replay.replay_if_asked(call)
        return await replay.until_done(call, key, at_deadline=write)

    is_done = not is_new and replay.is_done(key)
    call = replay.enter(caller, key_of(type, key), key, is_recorded=is_done)
    # A cancelled receive may give back a signal that is older than the next in the mailbox.
    call.follows_cancels = type == "receive" and replay.state(Receives).pending[key[0]] > 1
    ended = await replay.finish(caller, call, wait)
    replay.past.note_waited(key)
    return ended
