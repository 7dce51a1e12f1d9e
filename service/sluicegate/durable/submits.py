"""Tells a replay's submits from new ones, so that a wake submits nothing again.

A submit has no name, so it is known by its inputs. Its record is stored only with the task's next
write, and a handler that never makes a durable call stores none.
"""

from collections import deque

from sluicegate.durable import steps
from sluicegate.durable.journal import Journal
from sluicegate.durable.replay import Caller, Replay
from sluicegate.models.records import EVERY_VERSION, SUBMIT, Held, RecordKey, StoredRecord


async def begin(
    replay: Replay, caller: Caller, kinds: str, anchor: str, digest: str
) -> tuple[RecordKey, steps.Outcome | None]:
    """Like `steps.begin`, but it also gives the record's key, which names it in `steps.end`."""
    earlier, place = replay.state(EarlierSubmits), f"{kinds} {anchor}"
    if earlier.is_in_doubt(place, digest):  # The record at this place may be another branch's.
        await replay.until_log_is_used(caller)
    while record := earlier.find(kinds, place, digest):
        key = SUBMIT, record.number
        # An empty record is of a submit that was given up. After a retry, that is made again.
        if record.value or replay.order.was_given_up(name_of(key)):
            return key, await steps.recorded_outcome(replay, caller, name_of(key), record)
        replay.past.reach(key, is_alone=False)
    earlier.last_number += 1
    key = SUBMIT, earlier.last_number
    step = await steps.start(replay, caller, name_of(key), key, f"{digest} {place}")
    replay.running_steps[step.call.key] = step
    return key, None


async def note(replay: Replay, caller: Caller, submit: RecordKey, text: str) -> None:
    """Stores the text by which a later run can tell whether a submit's transaction committed."""
    replay.journal.defer(_note_key(submit, len(_notes(replay, submit))), "marker", text)


async def noted(replay: Replay, caller: Caller, submit: RecordKey) -> str | None:
    """The last note. There are several if a rollback made a later run submit again."""
    return next(reversed(_notes(replay, submit)), None)


def _notes(replay: Replay, submit: RecordKey) -> list[str | None]:
    notes: list[str | None] = []
    while record := replay.journal.records.get(_note_key(submit, len(notes))):
        notes.append(record.value)
    return notes


def _note_key(submit: RecordKey, number: int) -> RecordKey:
    return f" note{name_of(submit)}", number


def name_of(key: RecordKey) -> str:
    return f"{key[0]} {key[1]}"


def _described(kinds: str) -> str:
    """The other calls that are recorded as submits have their names in brackets."""
    return f"a call of {kinds[1:-1]}" if kinds.startswith("(") else f"a submit of {kinds}"


class EarlierSubmits:
    """A submit's place is its kinds, and the durable call that its branch made before it."""

    def __init__(self, journal: Journal) -> None:
        self._version = journal.version
        self._by_digest: dict[str, deque[StoredRecord]] = {}
        self._by_place: dict[str, dict[int, StoredRecord]] = {}
        self.last_number = 0
        for key in sorted(key for key in journal.records if key[0] == SUBMIT):
            self.last_number = key[1]
            if not (record := journal.records[key]).is_void:
                digest, _, place = (record.digest or "").partition(" ")
                self._by_digest.setdefault(digest, deque()).append(record)
                self._by_place.setdefault(place, {})[record.number] = record

    def is_in_doubt(self, place: str, digest: str) -> bool:
        return bool(self._by_place.get(place)) and not self._by_digest.get(digest)

    def find(self, kinds: str, place: str, digest: str) -> StoredRecord | None:
        """Takes the record with these inputs or, under other code, the one at this place."""
        alike = self._by_digest.get(digest, ())
        while alike:
            record = alike.popleft()
            if self._by_place[(record.digest or "").partition(" ")[2]].pop(record.number, None):
                return record
        for record in (in_place := self._by_place.get(place, {})).values():
            if record.version == EVERY_VERSION:  # A submit that a new input has changed is new.
                continue
            if record.version == self._version and record.value:
                raise Held(
                    f"{_described(kinds)} has another input than it had before the task waited:"
                    " make that input in a step, or make the call inside one; to make it again,"
                    " retry the task with a from_step that comes before it"
                )
            return in_place.pop(record.number)
        return None
