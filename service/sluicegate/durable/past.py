"""Tells whether a run has caught up with what its task's earlier runs recorded."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from sluicegate.models.records import HIDDEN_TYPES, RecordKey, StoredRecord


class Past:
    """The records of earlier runs that this run has yet to reach.

    New code may leave a recorded call out, so not every record has to be reached. A lone branch
    that reaches a record has passed all that the same version of the code recorded before it.
    Another version may have added its calls anywhere, so each version is followed separately. A
    signal's receives are the exception, as every version takes them in turn.
    """

    def __init__(self, records: Iterable[StoredRecord] = ()) -> None:
        self._ahead = {
            (each.name, each.number): each
            for each in records
            if (each.type not in HIDDEN_TYPES or each.type == "submits") and not each.is_void
        }
        self._receivers: defaultdict[str, set[str | None]] = defaultdict(set)  # Versions, by name.
        for each in self._ahead.values():
            if each.type == "receive":
                self._receivers[each.name].add(each.version)
        self._passed: Counter[str | None] = Counter()  # The last place reached, by version.

    def reach(self, key: RecordKey, *, is_alone: bool) -> None:
        if (record := self._ahead.pop(key, None)) and is_alone:
            self._pass(record.version, record.place)

    def note_received(self, receive: StoredRecord) -> None:
        """Without this, one call that a deploy removed could stay ahead for the task's life."""
        for version in self._receivers.get(receive.name, ()):
            self._pass(version, receive.place)

    def is_replayed(self, path: str, version: str) -> bool:
        """Whether no record is left that the branch with this path may yet lead to."""
        while self._ahead and self.is_passed(next(reversed(self._ahead.values()))):
            self._ahead.popitem()
        return all(
            self.is_passed(each) or (each.version == version and _is_beside(each, path))
            for each in reversed(self._ahead.values())
        )

    def is_passed(self, record: StoredRecord) -> bool:
        return record.place <= self._passed[record.version]

    def _pass(self, version: str | None, place: int) -> None:
        self._passed[version] = max(self._passed[version], place)


def _is_beside(record: StoredRecord, path: str) -> bool:
    """Whether a record is another branch's wait. Only waits have their branch's path."""
    own = record.digest or ""
    if record.type not in ("receive", "delay") or not own.startswith("/"):
        return False
    return path.startswith("/") and not (own.startswith(path) or path.startswith(own))
