"""Matches a run's receives with the records of earlier runs.

A receive has no name of its own, so its record has a number, and the path of its branch. A signal
then stays with the branch that took it, even if a replay's branches ask in another order.

A deploy or a retry may leave records that no branch comes back to. A receive that has none of its
own takes such a *spare* over, and those that are left are given up once the handler only waits.
"""

from collections import Counter, defaultdict

import msgspec

from sluicegate.durable.journal import Journal
from sluicegate.durable.redo import is_used_up, redone_errors
from sluicegate.durable.replay import Caller, Replay
from sluicegate.models.records import RecordKey, RecordType, StoredRecord
from sluicegate.values import payloads

_TAKEOVER = " takeover"  # Names the markers that give a receive's branch where its record does not.


class Receives:
    """For each signal's name, the records that this run has yet to use, and the last number."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.owners: dict[RecordKey, str | None] = {}  # The paths of their branches.
        self.unused: defaultdict[str, dict[int, StoredRecord | None]] = defaultdict(dict)
        self.last: Counter[str] = Counter()
        self.last_taken: Counter[tuple[str, str]] = Counter()  # By name and branch.
        self.pending: Counter[str] = Counter()  # The receives that have yet to return.
        self.seen: set[RecordKey] = set()  # The receives whose outcomes the handler has had.
        ranks: dict[RecordKey, tuple[int, int]] = {}  # A branch gets its receives in this order.
        for key, record in sorted(journal.records.items()):
            if key[0] == _TAKEOVER:
                name, number, path, last = msgspec.json.decode(record.value or "")
                self.owners[name, number], ranks[name, number] = path, (last, key[1])
                self.last[_TAKEOVER] = key[1]
        for key, record in journal.records.items():
            if record.type == "receive" and key not in ranks:
                self.owners[key], ranks[key] = record.path, (key[1], 0)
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


async def choose(
    replay: Replay, caller: Caller, name: str, timeout: float | None, handled: list[RecordKey]
) -> int:
    """The number of the record that this receive is to use."""
    receives = replay.state(Receives)
    unused = receives.unused[name]

    def is_on_offer(number: int) -> bool:
        errors = (record := unused[number]) and redone_errors(record, replay.journal.records)
        return not (errors and errors.isdisjoint(handled))

    own = (n for n in unused if receives.owners[name, n] == caller.path)
    number = next(filter(is_on_offer, own), None)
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
        number = next(filter(is_on_offer, spare), receives.last[name] + 1)
    if len(unused) > (number in unused):
        replay.on_rest = _release_unused
    return number


def key_of(type: RecordType, key: RecordKey) -> str:
    """A wait's key in the order."""
    return f"{type} {key[0]} {key[1]}"


def unseen(replay: Replay) -> list[RecordKey]:
    """The receives that may have taken a signal which this run's handler never got."""
    seen, records = replay.state(Receives).seen, replay.journal.records
    return [
        key
        for key, each in records.items()
        if each.type == "receive" and key not in seen and not is_used_up(each, records)
    ]


def note_seen(replay: Replay, *, but_for: list[RecordKey]) -> None:
    """Takes over what the handler saw in an earlier run, when this run does not call it again."""
    replay.state(Receives).seen.update(replay.journal.records.keys() - but_for)


def _is_spare(replay: Replay, record: StoredRecord, path: str, timeout: float | None) -> bool:
    """Whether a branch may take over another's receive.

    It does not go back for a signal that was handled by a branch which a deploy has removed. Under
    the same code, it does not take the deadline of what is clearly another call.
    """
    receives, key = replay.state(Receives), (record.name, record.number)
    if record.is_given_up:
        return False
    if is_other_code(replay, record):
        is_passed = record.number < receives.last_taken[record.name, path]
        return not (is_passed and replay.order.was_logged(key_of("receive", key)))
    if record.value is not None or record.is_void or record.version is None:
        return True
    is_alike = (record.deadline is None) == (timeout is None)
    return is_alike and not replay.has_branch(receives.owners[key])


def _older_unseen(replay: Replay, name: str, own: int) -> int | None:
    """An unused receive of other code, whose signal is older than that of the branch's own."""
    unused = replay.state(Receives).unused[name]
    if (record := unused[own]) and _is_unseen(replay, record):
        for number, each in unused.items():
            has_signal = each and each.value is not None and _is_unseen(replay, each)
            if each and has_signal and number < own and is_other_code(replay, each):
                return number
    return None


def _is_unseen(replay: Replay, record: StoredRecord) -> bool:
    """Whether a receive is open, or has a signal that came after all that earlier runs stored."""
    is_late = record.ended_at is None or record.change >= replay.last_earlier_place
    return is_late and not (record.is_given_up or record.is_void or record.has_failed)


def _release_unused(replay: Replay) -> None:
    """Gives up the receives that no branch has come back to, or they would take others' signals."""
    receives, may_yet_come = replay.state(Receives), replay.has_other_work()
    for name in +receives.pending:
        for number in [*receives.unused[name]]:
            record = replay.journal.records.get((name, number))
            if not (record and _is_unseen(replay, record)):
                continue
            if is_other_code(replay, record) or not may_yet_come:
                del receives.unused[name][number]
                receives.mark_owner(name, number, None)
                replay.journal.flush()
                replay.journal.write((name, number), "receive", action="give_up")


def is_other_code(replay: Replay, record: StoredRecord) -> bool:
    return record.version not in (None, replay.journal.version)
