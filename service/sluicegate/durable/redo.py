"""Chooses the records that a failed attempt voids, so that its retry makes those calls again.

A retry should get past what made the attempt fail, and keep all else. So it redoes the calls whose
errors ended the attempt or were answered with `Retry`, and those that the failure cancelled. An
error that the handler got over stands, since later work rests on it.

A timeout may end an attempt without raising, as that of `asyncio.wait` does. So it also starts
anew if no work followed it. Cancelling a child is no such work, as the retry runs that child again.

A failure that the handler never got is redone too, or each would cost a retry of its own.
"""

from collections.abc import Iterator, Mapping

from sluicegate.durable.journal import Journal
from sluicegate.durable.order import Order, PendingCall, log_keys
from sluicegate.handlers.endings import Ending
from sluicegate.models.records import RESULT, RecordKey, StoredRecord


def redone_errors(
    receive: StoredRecord, records: Mapping[RecordKey, StoredRecord]
) -> set[RecordKey]:
    """The calls whose errors were being handled at a receive, and which a retry has since voided.

    The retry may skip that `except` block, and then no other receive may get the block's signal.
    """
    if receive.ended_at is None or receive.is_given_up or receive.is_void:
        return set()
    # A record that this run has written, and has yet to read back, has a `change` of 0.
    return {
        key
        for key in receive.handled
        if (call := records.get(key)) and (call.is_void or not 0 < call.change < receive.place)
    }


def is_used_up(receive: StoredRecord, records: Mapping[RecordKey, StoredRecord]) -> bool:
    """Whether a failed attempt had this receive's signal, and a later one need not come to it."""
    return receive.is_void or bool(redone_errors(receive, records))


class Redo:
    def __init__(self, journal: Journal, order: Order) -> None:
        self._journal = journal
        self._order = order
        self.just_returned: set[RecordKey] = set()  # The calls since the newest began.
        self.ran_out: set[RecordKey] = set()  # The receives that timed out since the last work.
        # How many interruptions the order had at the newest call, and at the last work.
        self._before_call = self._before_work = 0
        self.missed: dict[RecordKey, PendingCall] = {}  # These were cancelled before their outcome.
        # The handler got these errors or cancelled these children, even if another call is missed.
        self.known_failures: set[RecordKey | None] = set()
        self.last_signal: RecordKey | None = None  # A receive that only replies have followed.
        self.replied: set[RecordKey] = set()  # The requests that this run has answered.

    def note_call(self, *, is_work: bool = True, is_reply: bool = False) -> None:
        self.just_returned.clear()
        if not is_reply:
            self.last_signal = None
        self._before_call = len(self._order.interruptions)
        if is_work:
            self.ran_out.clear()
            self._before_work = self._before_call

    def note_reply(self, request: RecordKey) -> None:
        """A reply has no record, but nothing can take it back."""
        self.replied.add(request)
        self.note_call(is_reply=True)

    def records(
        self, ending: Ending, timeouts: list[RecordKey], *, has_caught_up: bool
    ) -> list[RecordKey]:
        """`timeouts` are this run's. Until it has caught up, more work may follow them."""
        has_caught_up = has_caught_up and self._has_repeated_all_replies()
        failed = self._causes(ending, timeouts, has_caught_up)
        cancelled = self._cancelled_by(failed)
        failed |= {each.record for each in cancelled if each.record and self._is_late(each, failed)}
        waits = [each.record for each in cancelled if each.record and each.is_wait]
        # Any later cancel may have come of the failure, or of a race that must end as it did. Its
        # entry holds the call back, and at its turn `Order` sees whether the cancel comes again.
        later = self._interruptions_after(failed)
        waits += [key for each in later if (key := each.record) and self._is_given_up(key)]
        held = {each for each in later if not (each.is_deferred or _came_of(each, failed))}
        entries = log_keys({*cancelled, *later} - held)
        if has_caught_up:
            failed.update(self._missed_failures(cancelled, with_children=not ending.asks_for_retry))
        # A signal that only led to the retry is used up, so the next failure waits for another.
        if (signal := self.last_signal) and failed & {*self._journal.records[signal].handled}:
            failed.add(signal)
        return [*failed, *self._entries_of(failed), *entries, *waits, RESULT]

    def _causes(
        self, ending: Ending, timeouts: list[RecordKey], has_caught_up: bool
    ) -> set[RecordKey]:
        """The calls whose errors ended the attempt, and the timeouts that no work rests on."""
        interruptions, failed = self._order.interruptions, {*ending.failed_records}
        if has_caught_up or ending.asks_for_retry:
            failed |= self.just_returned.intersection(ending.handled_records)
        failed |= set(timeouts).difference(each.record for each in interruptions if each.is_timer)
        if has_caught_up:
            last = interruptions[self._before_work :]
            failed |= self.ran_out | {each.record for each in last if each.is_timer and each.record}
        return failed

    def _cancelled_by(self, failed: set[RecordKey]) -> set[PendingCall]:
        return {
            each
            for index, each in enumerate(self._order.interruptions)
            if not each.is_timer and (index >= self._before_call or _came_of(each, failed))
        }

    def _interruptions_after(self, failed: set[RecordKey]) -> list[PendingCall]:
        """Those that follow a failure of this attempt, or of an earlier one, in the log."""
        first = min([self._order.first_void, *(number for _, number in self._entries_of(failed))])
        interruptions = self._order.interruptions
        return [each for each in interruptions if each.entry and each.entry.number > first]

    def _entries_of(self, calls: set[RecordKey]) -> list[RecordKey]:
        return [key for each in calls for key in self._order.entries.get(each, ())]

    def _is_given_up(self, key: RecordKey) -> bool:
        return key in self._journal.records and self._journal.records[key].is_given_up

    def _missed_failures(
        self, cancelled: set[PendingCall], *, with_children: bool
    ) -> Iterator[RecordKey]:
        """A child that lost a race stays as it is, since nothing would hold it back."""
        for key, call in self.missed.items():
            record = self._journal.records.get(key)
            if record and record.has_failed and key not in self.known_failures:
                is_child = with_children and record.total is not None
                has_lost = call.is_cancelled and call not in cancelled
                if record.type == "step" or (is_child and not has_lost):
                    yield key

    def _has_repeated_all_replies(self) -> bool:
        records = self._journal.records
        return all(
            key in self.replied or is_used_up(each, records)
            for key, each in records.items()
            if each.request == "answered"
        )

    def _is_late(self, call: PendingCall, failed: set[RecordKey]) -> bool:
        """Whether a timeout that starts anew gave up on children, which then did not succeed."""
        record = call.record and self._journal.records.get(call.record)
        timed_out = call.cause and call.cause.is_timer and call.cause.record in failed
        return bool(timed_out and record and record.total and record.has_failed)


def _came_of(cancel: PendingCall, failed: set[RecordKey]) -> bool:
    is_caused = cancel.cause and cancel.cause.record in failed
    return bool(is_caused) or not failed.isdisjoint(log_keys([cancel]))
