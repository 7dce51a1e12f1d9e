"""Tells a replay's submits from new ones, so that a wake submits nothing again.

A submit has no name, so it is known by its inputs. Its record is stored only with the task's next
write, and a handler that never makes a durable call stores none.
"""

from collections import deque

from sluicegate.durable.journal import Journal
from sluicegate.durable.requests import BeginSubmit
from sluicegate.models.records import Held, RecordKey, StoredRecord

SUBMIT = " submit"


class EarlierSubmits:
    def __init__(self, journal: Journal) -> None:
        self._version = journal.version
        self._by_digest: dict[str, deque[StoredRecord]] = {}
        self._by_place: dict[str, dict[int, StoredRecord]] = {}
        self._count = 0
        for key in sorted(key for key in journal.records if key[0] == SUBMIT):
            self._count = key[1]
            if not (record := journal.records[key]).is_void:
                digest, _, place = (record.digest or "").partition(" ")
                self._by_digest.setdefault(digest, deque()).append(record)
                self._by_place.setdefault(place, {})[record.number] = record

    def find(self, submit: BeginSubmit) -> StoredRecord | None:
        alike = self._by_digest.get(submit.digest, ())
        while alike:
            record = alike.popleft()
            if self._by_place[(record.digest or "").partition(" ")[2]].pop(record.number, None):
                return record
        # An earlier run submitted the same kind at this point, with another input.
        for record in (in_place := self._by_place.get(_place(submit), {})).values():
            if record.version == self._version:
                raise Held(
                    f"a submit of {submit.kinds} has another input than it had before the task"
                    " waited: make that input in a step, or submit inside a step"
                )
            return in_place.pop(record.number)
        return None

    def record_for(self, submit: BeginSubmit, found: StoredRecord | None) -> tuple[RecordKey, str]:
        """The key and the digest of a submit's record."""
        self._count += found is None
        return (SUBMIT, found.number if found else self._count), f"{submit.digest} {_place(submit)}"


def _place(submit: BeginSubmit) -> str:
    return f"{submit.kinds} {submit.anchor}"
