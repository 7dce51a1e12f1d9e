"""What a store must answer about a task's journal and its tree."""

from collections import Counter

from msgspec import Raw

from sluicegate.models.records import EVERY_VERSION, HIDDEN_TYPES, StoredRecord
from sluicegate.models.tasks import Chunk, Progress, TaskState, Waiting
from sluicegate.store.rows import RequestState, StoredChild, StoredReply, step_of

from .rules import Rules


class TreeReads(Rules):
    def records(self, task):
        """They are in the order in which they were made, and have no change numbers."""
        stored = [self._stored(key, record) for key, record in task.records.items()]
        for each, record in zip(stored, task.records.values(), strict=True):
            if record.place <= task.new_input_at and record.type != "receive":
                each.version = EVERY_VERSION
        return stored

    def steps(self, task):
        is_over = task.ended_at is not None or task.verdict not in (None, TaskState.QUEUED)
        steps = []
        for key, record in task.records.items():
            children = (
                [record.undo] if record.undo and self.exists(record.undo) else record.children
            )
            states = dict(Counter(child.state for child in children))
            states = None if record.total is None and not record.undo else states
            if record.type not in HIDDEN_TYPES:
                stored = self._stored(key, record)
                steps.append(step_of(stored, states, is_over=is_over))
        return sorted(steps, key=lambda step: step.started_at)

    def ended_children(self, record):
        ended = [child for child in record.children if child.ended_at]
        return [(each.seq, each.new.id, each.kind, each.state, each.result) for each in ended]

    def child_inputs(self, record):
        return [
            StoredChild(
                *(each.seq, each.new.id, each.kind, *_first_input(each)),
                each.state if each.ended_at else None,
                bool(self.failed_undos(each)),
            )
            for each in record.children
            if not each.is_dropped
        ]

    def output(self, task, after):
        return [
            Chunk(number, attempt, Raw(new.value))
            for number, (attempt, new) in task.chunks.items()
            if number > after
        ]

    def emits(self, task, attempt):
        since = [each for number, each in task.chunks.items() if number > task.earlier_chunks]
        anchors = Counter(new.anchor for of, new in since if of == attempt)
        del anchors[None]
        sizes = {0: 0} | {number: new.bytes for number, (_, new) in task.chunks.items()}
        return max(sizes), sizes[max(sizes)], sizes[task.earlier_chunks], anchors

    def reply_to(self, task_id, signal_id):
        if (task := self.tasks.get(task_id)) is None:
            return StoredReply(RequestState.NO_TASK, None)
        signal = task.signals.get(signal_id)
        if signal and signal.reply is not None:
            state = RequestState.REJECTED if signal.is_rejected else RequestState.ANSWERED
            return StoredReply(state, signal.reply)
        if not signal or signal not in [*task.mailbox, *(r.signal for r in task.records.values())]:
            return StoredReply(RequestState.DROPPED, None)
        return StoredReply(RequestState.ENDED if task.ended_at else RequestState.OPEN, None)

    def _waiting_in_memory(self, task):
        waits = {
            "signal": ["receive"],
            "children": ["map"],
            "quota": [],
            "time": ["delay", "backoff"],
        }
        for reason, types in waits.items():
            for (name, _), record in task.records.items():
                if reason == "quota" and record.is_in_line:
                    return Waiting(reason, record.digest)
                if record.type in types and not record.ended_at and not record.is_void:
                    return Waiting(reason, name)
        return None

    def _map_progress(self, task):
        maps = [record for record in task.records.values() if record.type == "map"]
        total = sum(record.total for record in maps)
        ended = sum(len(record.children) - len(record.unfinished) for record in maps)
        return Progress(ended / total, f"{ended} of {total}") if total else None

    def _undo(self, task):
        if self.failed_undos(task):
            return "failed"
        is_aborted = task.state in (TaskState.FAILED, TaskState.CANCELLED)
        return "finished" if is_aborted and task.tree_has_undone else None

    def _stored(self, key, record):
        has_children, failure = record.total is not None, record.first_failure
        first = record.children[0] if record.children else record.undo
        return StoredRecord(
            *key,
            record.type,
            started_at=record.started_at,
            deadline=record.deadline,
            ended_at=record.ended_at,
            has_failed=record.has_failed,
            is_void=record.is_void,
            total=record.total,
            spawned=len(record.children) if has_children else None,
            unfinished=len(record.unfinished) if has_children else None,
            fails_fast=record.fails_fast,
            first_child=first and first.seq,
            first_failure=failure and failure.new.id,
            value=record.value,
            digest=record.digest,
            version=record.version,
            is_given_up=record.is_given_up,
            request=_request_state(record.signal),
            sent_at=record.signal and record.signal.sent_at,
            tries=record.tries,
        )


def _first_input(task):
    if task.first_input is None:
        return task.new.draft.input, task.new.draft.is_named
    return task.first_input, task.first_is_named


def _request_state(signal):
    if signal and signal.request:
        return "open" if signal.reply is None else "answered"
    return None
