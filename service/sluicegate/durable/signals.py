"""Answers the calls that wait for the outside world: `receive` for a signal, `delay` for a time.

A request is a signal whose sender waits. Its reply is stored with the signal and not as a record,
so that the reply outlasts a restart.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable
from typing import NamedTuple

import msgspec

from sluicegate.durable.journal import Journal
from sluicegate.durable.order import PendingCall
from sluicegate.durable.replay import Caller, Replay
from sluicegate.errors import InvalidCall
from sluicegate.models.records import RecordKey, RecordType, StoredRecord
from sluicegate.models.text import MAX_ERROR_TEXT, storable_text
from sluicegate.models.time import to_seconds
from sluicegate.values import payloads

_TAKEOVER = " takeover"  # Names the markers that give a receive's branch where its record does not.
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


class _Receives:
    """For each signal's name, the records that this run has yet to use, and the last number."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.owners: dict[RecordKey, str | None] = {}  # The paths of their branches.
        self.unused: defaultdict[str, dict[int, StoredRecord | None]] = defaultdict(dict)
        self.last: Counter[str] = Counter()
        self.last_taken: Counter[tuple[str, str]] = Counter()  # By name and branch.
        self.pending: Counter[str] = Counter()  # The receives that have yet to return.
        self.seen: set[RecordKey] = set()  # The receives whose outcomes the handler has had.
        self.answered: set[RecordKey] = set()
        ranks: dict[RecordKey, tuple[int, int]] = {}  # A branch gets its receives in this order.
        for key, record in sorted(journal.records.items()):
            if key[0] == _TAKEOVER:
                name, number, path, last = msgspec.json.decode(record.value or "")
                self.owners[name, number], ranks[name, number] = path, (last, key[1])
                self.last[_TAKEOVER] = key[1]
        for key, record in journal.records.items():
            if record.type == "receive" and key not in ranks:
                self.owners[key], ranks[key] = record.digest, (key[1], 0)
        for name, number in sorted(ranks, key=ranks.__getitem__):
            self.unused[name][number] = journal.records.get((name, number))
            self.last[name] = max(self.last[name], number)

    def take(self, name: str, number: int, path: str) -> StoredRecord | None:
        """Takes a receive's record for this branch, and stores a marker if it was another's."""
        self.last[name] = max(self.last[name], number)
        self.last_taken[name, path] = number
        if self.owners.get((name, number), path) != path:
            self.mark_owner(name, number, path)
        return self.unused[name].pop(number, None)

    def mark_owner(self, name: str, number: int, path: str | None) -> None:
        self.owners[name, number] = path
        self.last[_TAKEOVER] += 1
        value = payloads.encode([name, number, path, self.last[name]])
        self._journal.defer((_TAKEOVER, self.last[_TAKEOVER]), "marker", value)


async def receive(
    replay: Replay, caller: Caller, name: str, timeout: float | None, instead_of: Unfit | None
) -> Received | None:
    """With `instead_of`, it first sets that receive's signal aside, and keeps its deadline.

    Gives nothing once the handler has called `restart`, as the new input lacks this signal.
    """
    if replay.restart:
        return None
    journal, receives, seconds = replay.journal, replay.state(_Receives), timeout
    if instead_of is not None:
        unfit = journal.records[name, instead_of.number]
        if not unfit.has_failed:
            why = rejection(instead_of.cause)
            journal.write((name, unfit.number), "receive", why, action="set_aside")
        if unfit.deadline is not None:
            seconds = max(to_seconds(unfit.deadline - journal.now()), 0)
    # A signal stays with the branch that took it, even if the branches ask in another order.
    unused = receives.unused[name]
    number = next((n for n in unused if receives.owners[name, n] == caller.path), None)
    if number is not None and _older_unseen(replay, name, number):
        await replay.until_log_is_used(caller, or_quiet=True)
        if number not in unused:  # Another branch has taken it over meanwhile.
            number = None
        elif older := _older_unseen(replay, name, number):
            receives.mark_owner(name, number, None)
            number = older
    if number is None:
        await replay.until_log_is_used(caller)
        spare = (n for n, r in unused.items() if r and _is_spare(replay, r, caller.path, timeout))
        number = next(spare, receives.last[name] + 1)
    if (earlier := receives.take(name, number, caller.path)) and earlier.is_void:
        seconds = timeout
    if unused:
        replay.on_rest = _release_unused
    receives.pending[name] += 1
    try:
        record = await _wait(replay, caller, (name, number), "receive", seconds)
    finally:
        receives.pending[name] -= 1
    if record.has_failed and record.value is not None:  # An earlier run set the signal aside.
        return await receive(replay, caller, name, timeout, Unfit(number, ""))
    if replay.restart:
        return None
    receives.seen.add((name, number))
    replay.past.note_received(record)
    if record.value is None:
        replay.redo.ran_out.add((name, number))
    elif not (earlier and earlier.ended_at):
        replay.begin_stretch()
    was_taken = _is_other_code(replay, record) and record.change < replay.last_earlier_place
    return Received(number, record.value, was_taken, record.request is not None)


def _is_spare(replay: Replay, record: StoredRecord, path: str, timeout: float | None) -> bool:
    """Whether a branch may take over another's receive.

    It does not go back for a signal that was handled by a branch which a deploy has removed. Under
    the same code, it does not take the deadline of what is clearly another call.
    """
    receives, key = replay.state(_Receives), (record.name, record.number)
    if record.is_given_up:
        return False
    if _is_other_code(replay, record):
        is_passed = record.number < receives.last_taken[record.name, path]
        return not (is_passed and replay.order.was_logged(key_of("receive", key)))
    if record.value is not None or record.is_void or record.version is None:
        return True
    is_alike = (record.deadline is None) == (timeout is None)
    return is_alike and not replay.has_branch(receives.owners[key])


def _older_unseen(replay: Replay, name: str, own: int) -> int | None:
    """An unused receive of other code, whose signal is older than that of the branch's own."""
    unused = replay.state(_Receives).unused[name]
    if (record := unused[own]) and _is_unseen(replay, record):
        for number, each in unused.items():
            has_signal = each and each.value is not None and _is_unseen(replay, each)
            if each and has_signal and number < own and _is_other_code(replay, each):
                return number
    return None


def _is_unseen(replay: Replay, record: StoredRecord) -> bool:
    """Whether a receive is open, or has a signal that came after all that earlier runs stored."""
    is_late = record.ended_at is None or record.change >= replay.last_earlier_place
    return is_late and not (record.is_given_up or record.is_void or record.has_failed)


def _release_unused(replay: Replay) -> None:
    """Gives up the receives that no branch has come back to, or they would take others' signals."""
    receives, may_yet_come = replay.state(_Receives), replay.has_other_work()
    for name in +receives.pending:
        for number in [*receives.unused[name]]:
            record = replay.journal.records.get((name, number))
            if not (record and _is_unseen(replay, record)):
                continue
            if _is_other_code(replay, record) or not may_yet_come:
                del receives.unused[name][number]
                receives.mark_owner(name, number, None)
                replay.journal.flush()
                replay.journal.write((name, number), "receive", action="give_up")


def _is_other_code(replay: Replay, record: StoredRecord) -> bool:
    return record.version not in (None, replay.journal.version)


async def keep_defaults(replay: Replay, caller: Caller, receive: RecordKey, text: str) -> str:
    """Returns the signal as the first run completed it. It never waits, so no cancel can come."""
    key = _DEFAULTS, replay.journal.records[receive].place
    if kept := replay.journal.records.get(key):
        return kept.value or text
    replay.prerequisite = replay.journal.write(key, "marker", text)
    return text


def key_of(type: RecordType, key: RecordKey) -> str:
    """A wait's key in the order."""
    return f"{type} {key[0]} {key[1]}"


def unseen(replay: Replay) -> list[RecordKey]:
    """The receives that may have taken a signal which this run's handler never got."""
    seen = replay.state(_Receives).seen
    records = replay.journal.records.items()
    return [key for key, each in records if each.type == "receive" and key not in seen]


def note_seen(replay: Replay, *, but_for: list[RecordKey]) -> None:
    """Takes over what the handler saw in an earlier run, when this run does not call it again."""
    replay.state(_Receives).seen.update(replay.journal.records.keys() - but_for)


async def reply(
    replay: Replay, caller: Caller, request: RecordKey, text: str, is_rejection: bool
) -> None:
    journal, answered = replay.journal, replay.state(_Receives).answered
    if request in answered:
        raise InvalidCall(
            f"the request {request[0]!r} has been answered: call one of reply and reject, once"
        )
    answered.add(request)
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
    await _wait(replay, caller, (name, 0), "delay", seconds)


async def _wait(
    replay: Replay, caller: Caller, key: RecordKey, type: RecordType, seconds: float | None
) -> StoredRecord:
    record = replay.journal.records.get(key)
    is_new = record is None or record.is_void

    def write() -> Awaitable[None]:
        return replay.journal.write(key, type, timeout=seconds, digest=caller.path)

    async def wait() -> StoredRecord:
        try:
            await replay.begin(call, is_new=is_new)
        except asyncio.CancelledError:
            # A replay finds a receive's number by its branch, and no record will have that.
            if type == "receive" and key not in replay.state(_Receives).owners:
                replay.state(_Receives).mark_owner(*key, caller.path)
            raise
        if is_new:
            await write()
            await replay.replay_if_asked(call)
        return await replay.until_done(call, key, at_deadline=write)

    is_done = not is_new and replay.is_done(key)
    call = replay.enter(caller, key_of(type, key), key, is_recorded=is_done)
    # A cancelled receive may give back a signal that is older than the next in the mailbox.
    call.follows_cancels = type == "receive" and replay.state(_Receives).pending[key[0]] > 1
    ended = await replay.finish(caller, call, wait)
    replay.past.note_waited(key)
    return ended
