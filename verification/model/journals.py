"""The rules for what a running task writes down: records, output and the signals that it gets."""

from sluicegate.models.records import RESULT
from sluicegate.models.tasks import TaskState
from sluicegate.store import constants

from .state import ModelRecord, ModelSignal, State

FACTS = ("step", "opening", "turn", "timeout", "submits", "marker")


def _gives_way(record, new):
    is_later = new.type != "backoff" or new.tries > record.tries
    return record.is_void or (record.type == "backoff" and is_later)


class Journals(State):
    def __init__(self, now):
        super().__init__(now)
        self.undo_records = {}  # By the undo's number.

    def record(self, me, command):
        return [self._add_record(new) for new in command.records]

    def emit(self, me, command):
        tasks = [self.claimed(new.seq, new.claim) for new in command.chunks]
        for task, new in zip(tasks, command.chunks, strict=True):
            if task:
                task.note_change(new.value)
                task.chunks.setdefault(new.number, (task.attempt, new))
                for number in list(task.chunks)[: len(new.value.encode()) + 1]:
                    if task.chunks[number][1].bytes < new.drops_below:
                        del task.chunks[number]
        return [task is not None for task in tasks]

    def signal(self, me, command):
        return [self._add_signal(new) for new in command.signals]

    def reply(self, me, command):
        tasks = [self.claimed(new.seq, new.claim) for new in command.replies]
        for task, new in zip(tasks, command.replies, strict=True):
            if task:
                self._add_reply(task, (new.name, new.number), new.value, new.is_rejection)
        return [task is not None for task in tasks]

    def _add_reply(self, task, key, value, is_rejection):
        signal = key in task.records and task.records[key].signal
        if signal and signal.request and signal.reply is None:
            signal.reply, signal.is_rejected = value, is_rejection
            task.journal_size += len(value.encode())

    def _restart_journal(self, task, unseen):
        for key in task.records.keys() & set(unseen):
            if (signal := task.records[key].signal) and signal.reply is None:
                task.mailbox = sorted([signal, *task.mailbox], key=lambda each: each.number)
        taken = [each for each in task.signals.values() if each not in task.mailbox]
        for signal in taken:
            signal.dropped_by = signal.dropped_by or task.restarts
        task.signals = {
            id: signal
            for id, signal in task.signals.items()
            if signal in task.mailbox
            or sum(each.dropped_by > signal.dropped_by for each in taken) < constants.KEPT_SIGNALS
        }
        task.records, task.earlier_chunks = {}, max(task.chunks, default=0)
        sizes = [chunk.bytes for _, chunk in task.chunks.values()] or [0]
        kept = [s.value if s in task.mailbox else s.reply or "" for s in task.signals.values()]
        task.has_journal, task.journal_size = True, sizes[-1] - sizes[0]
        for value in kept:
            task.note_change(value)

    def _add_record(self, new):
        task, key = self.claimed(new.seq, new.claim), (new.name, new.number)
        if task and new.action != "write":
            if new.action == "set_aside":
                self._add_reply(task, key, new.value, is_rejection=True)
            if key in task.records:
                {"give_up": self._give_up, "set_aside": self._set_aside}[new.action](task, key)
            return True
        if task is None or (
            task.state == TaskState.CANCELLING and new.type not in (*FACTS, "backoff")
        ):
            return False
        task.note_change(new.undo.input if new.undo else new.value)
        if key not in task.records or _gives_way(task.records[key], new):
            task.records.pop(key, None)  # The new one takes the last place.
            task.records[key] = ModelRecord(
                new.type,
                started_at=self.now - int(new.seconds_ago * 1e6),
                deadline=None if new.timeout is None else self.now + new.timeout,
                has_failed=new.has_failed,
                value=new.value,
                digest=new.digest,
                version=new.version,
                tries=new.tries,
                place=task.changes,
            )
            task.crashes = 0
            if new.undo:
                self.last_undo += 1
                task.undos[self.last_undo] = new.undo
                self.undo_records[self.last_undo] = task.records[key]
            if new.type in (*FACTS, "undo") or (key == RESULT and not self.children(task)):
                task.records[key].ended_at = self.now
        if new.type == "receive":
            self._deliver(task, new.name)
        record = task.records[key]
        if record.ended_at is None and record.deadline and record.deadline <= self.now:
            record.has_failed = record.type != "delay"
            self._complete(task, key)
        return True

    def _give_up(self, task, key):
        record = task.records[key]
        if record.type in ("receive", "delay", "backoff") and not record.is_given_up:
            record.is_given_up = True
            self._complete(task, key)
            if record.signal:
                task.mailbox = sorted([record.signal, *task.mailbox], key=lambda each: each.number)
                record.signal = record.value = None
                self._deliver(task, key[0])

    def _set_aside(self, task, key):
        record = task.records[key]
        if record.signal:
            record.has_failed, record.signal = True, None
            self._complete(task, key)

    def _add_signal(self, new):
        if (task := self.tasks.get(new.id)) is None:
            return "unknown"
        if earlier := task.signals.get(new.signal_id):
            return "duplicate" if new.request in (None, earlier.request) else "conflict"
        if task.ended_at:
            return "ended"
        self.last_signal += 1
        signal = ModelSignal(new.name, new.value, self.now, self.last_signal, new.request)
        if len(task.mailbox) >= constants.UNREAD_SIGNALS and not self._receive_for(task, signal):
            return "full"
        task.note_change(new.value)
        task.signals[new.signal_id] = signal
        task.mailbox.append(signal)
        self._deliver(task, new.name)
        return "stored"

    def _deliver(self, task, name):
        for signal in [each for each in task.mailbox if each.name == name]:
            if key := self._receive_for(task, signal):
                task.mailbox.remove(signal)
                task.records[key].value, task.records[key].signal = signal.value, signal
                self._complete(task, key)

    def _receive_for(self, task, signal):
        in_time = [
            (name, number)
            for (name, number), record in task.records.items()
            if (name, record.type, record.ended_at) == (signal.name, "receive", None)
            and min(signal.sent_at, self.now) <= (record.deadline or self.now)
        ]
        return min(in_time, default=None)

    def _complete(self, task, key):
        task.note_change()
        task.records[key].ended_at, task.records[key].change = self.now, task.changes
        if task.parking and key in task.parking.awaited:
            self._wake(task)

    def _wake(self, task):
        if task.is_asleep or task.is_delayed:
            task.is_asleep, task.is_delayed, task.run_at = False, False, self.now
