"""Chooses the records that a failed attempt voids, so that its retry makes those calls again.

A retry should get past what made the attempt fail, and keep all else. So it redoes the calls whose
errors ended the attempt or were answered with `Retry`, and those that the failure cancelled. An
error that the handler got over stands, since later work rests on it.

A timeout may end an attempt without raising, as that of `asyncio.wait` does. So it also starts
anew if no work followed it. Cancelling a child is no such work, as the retry runs that child again.
"""

from sluicegate.durable.journal import Journal
from sluicegate.durable.order import Order, PendingCall, log_keys
from sluicegate.handlers.endings import Ending
from sluicegate.models.records import RESULT, RecordKey


class Redo:
    def __init__(self, journal: Journal, order: Order) -> None:
        self._journal = journal
        self._order = order
        self.just_returned: set[RecordKey] = set()  # The calls since the newest began.
        self.ran_out: set[RecordKey] = set()  # The receives that timed out since the last work.
        # How many interruptions the order had at the newest call, and at the last work.
        self._before_call = self._before_work = 0
        self.replied: set[RecordKey] = set()  # The requests that this run has answered.

    def note_call(self, *, is_work: bool = True) -> None:
        self.just_returned.clear()
        self._before_call = len(self._order.interruptions)
        if is_work:
            self.ran_out.clear()
            self._before_work = self._before_call

    def note_reply(self, request: RecordKey) -> None:
        """A reply has no record, but nothing can take it back."""
        self.replied.add(request)
        self.note_call()

    def records(
        self, ending: Ending, timeouts: list[RecordKey], *, has_caught_up: bool
    ) -> list[RecordKey]:
        """`timeouts` are this run's. Until it has caught up, more work may follow them."""
        interruptions = self._order.interruptions
        has_caught_up = has_caught_up and self._has_repeated_all_replies()
        failed = {*ending.failed_records}
        if has_caught_up or ending.asks_for_retry:
            failed |= self.just_returned.intersection(ending.handled_records)
        fired = [each.record for each in interruptions if each.is_timer and each.record]
        failed |= set(timeouts).difference(fired)
        if has_caught_up:
            last = interruptions[self._before_work :]
            failed |= self.ran_out | {each.record for each in last if each.is_timer and each.record}
        cancelled = [
            each
            for index, each in enumerate(interruptions)
            if not each.is_timer
            and (
                index >= self._before_call
                or (each.cause and each.cause.record in failed)
                or not failed.isdisjoint(log_keys([each]))
            )
        ]
        failed |= {each.record for each in cancelled if each.record and self._is_late(each, failed)}
        waits = [each.record for each in cancelled if each.record and each.is_wait]
        entries = [key for each in failed for key in self._order.entries.get(each, ())]
        return [*failed, *entries, *log_keys(cancelled), *waits, RESULT]

    def _has_repeated_all_replies(self) -> bool:
        records = self._journal.records.items()
        return all(key in self.replied for key, each in records if each.request == "answered")

    def _is_late(self, call: PendingCall, failed: set[RecordKey]) -> bool:
        """Whether a timeout that starts anew gave up on children, which then did not succeed."""
        record = call.record and self._journal.records.get(call.record)
        timed_out = call.cause and call.cause.is_timer and call.cause.record in failed
        return bool(timed_out and record and record.total and record.has_failed)
