"""Tells whether a run has caught up with what its task's earlier runs recorded."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sluicegate.models.records import HIDDEN_TYPES, RecordKey, StoredRecord

# New code may add a call before an old one, but hardly this many more than the old code has left.
ADDED_CALLS = 100


@dataclass(slots=True)
class _Tail:
    """How far a run has gone since it last reached a record of one version."""

    last_place: int = 0  # Of that version's records. Only calls that were made later count.
    later_calls: int = 0
    later_waits: int = 0
    is_outrun: bool = False


class Past:
    """The records of earlier runs that this run has yet to reach.

    New code may leave a recorded call out, so not every record has to be reached. A lone branch
    that reaches a record has passed all that the same version of the code recorded before it.
    Another version may have added its calls anywhere, so each version is followed separately. A
    signal's receives are the exception, as every version takes them in turn.

    Nothing passes a version's last records if their calls are gone. So a run has also left them
    behind once it has made more later calls than a deploy would add before them. Should it reach
    one after all, the rest are ahead again.
    """

    def __init__(self, records: Iterable[StoredRecord] = ()) -> None:
        self._records = {(each.name, each.number): each for each in records}
        self._ahead = {
            key: each
            for key, each in self._records.items()
            if (each.type not in HIDDEN_TYPES or each.type == "submits") and not each.is_void
        }
        self._receivers: defaultdict[str, set[str | None]] = defaultdict(set)  # Versions, by name.
        for each in self._ahead.values():
            if each.type == "receive":
                self._receivers[each.name].add(each.version)
        self._passed: Counter[str | None] = Counter()  # The last place reached, by version.
        self._tails: defaultdict[str | None, _Tail] = defaultdict(_Tail)
        for each in self._records.values():
            tail = self._tails[each.version]
            tail.last_place = max(tail.last_place, each.place)

    def reach(self, key: RecordKey, *, is_alone: bool) -> None:
        if (record := self._ahead.pop(key, None)) and is_alone:
            self._pass(record.version, record.place)
        if record:
            own = self._tails[record.version]
            own.later_calls, own.later_waits, own.is_outrun = 0, 0, False
        for tail in self._tails_before(key):
            tail.later_calls += 1

    def note_waited(self, key: RecordKey) -> None:
        for tail in self._tails_before(key):
            tail.later_waits += 1

    def note_received(self, receive: StoredRecord) -> None:
        """Without this, one call that a deploy removed could stay ahead for the task's life."""
        for version in self._receivers.get(receive.name, ()):
            self._pass(version, receive.place)

    def is_replayed(self, path: str, version: str, redone_from: float = math.inf) -> bool:
        """Whether no record is left that the branch with this path may yet lead to.

        Those after the place `redone_from` may be of siblings that wait for a call to be redone.
        """
        while self._ahead and self._is_behind(next(reversed(self._ahead.values()))):
            self._ahead.popitem()
        return all(
            self.is_passed(each)
            or (each.version == version and (_is_beside(each, path) or each.place > redone_from))
            for each in reversed(self._ahead.values())
        )

    def is_passed(self, record: StoredRecord) -> bool:
        return self._is_behind(record) or self._has_outrun(record.version)

    def _is_behind(self, record: StoredRecord) -> bool:
        return record.place <= self._passed[record.version]

    def _has_outrun(self, version: str | None) -> bool:
        """Whether the run has gone too far without this version's records to reach any more."""
        tail = self._tails[version]
        if not tail.is_outrun and (tail.later_waits > 1 or tail.later_calls > ADDED_CALLS):
            own = (each for each in self._ahead.values() if each.version == version)
            left = [each.type for each in own if not self._is_behind(each)]
            waits = sum(each in ("receive", "delay") for each in left)
            tail.is_outrun = (
                tail.later_waits > max(waits, 1) or tail.later_calls > len(left) + ADDED_CALLS
            )
        return tail.is_outrun

    def _tails_before(self, key: RecordKey) -> Iterable[_Tail]:
        place = record.place if (record := self._records.get(key)) else math.inf
        return [each for each in self._tails.values() if each.last_place < place]

    def _pass(self, version: str | None, place: int) -> None:
        if place > self._passed[version]:
            self._passed[version] = place


def _is_beside(record: StoredRecord, path: str) -> bool:
    """Whether a record is another branch's wait. Only waits have their branch's path."""
    own = record.path or ""
    if record.type not in ("receive", "delay") or not own.startswith("/"):
        return False
    return path.startswith("/") and not (own.startswith(path) or path.startswith(own))
