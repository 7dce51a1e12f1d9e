"""What the design promises of trees, checked on a real store's tables. It never asks the model."""

from collections import Counter

from sluicegate.store.commands import Blocker, Claimed, Leave, Park, Record, Repair, Requeue

LANE_COLUMNS = {
    "Queued": "queued",
    "QueuedChild": "queued_children",
    "WaitingChild": "waiting_children",
    **{state: state.lower() for state in ("Running", "Cancelling", "Waiting", "Sleeping")},
    **{state: state.lower() for state in ("Unwinding", "Succeeded", "Failed", "Cancelled")},
}

TABLES = {
    "tasks": "seq, id, parent, record, input, restarts",
    "live": "seq, kind, state, blockers, rank, node, claim, verdict, parent, group_name",
    "group_lanes": "group_name, kind, head_rank, tasks, capacity_used",
    "aliases": "id",
    "retries": "seq",
    "endings": "seq, kind, state",
    "lanes": f"kind, head_rank, head_seq, {', '.join(LANE_COLUMNS.values())}",
    "journals": "seq, children, unread",
    "records": "seq, name, number, type, deadline, ended_at, unfinished, spawned, total",
    "signals": "seq, name, sent_at, is_read",
    "chunks": "seq",
    "cancels": "parent",
    "undos": "owner",
    "failed_undos": "undo",
}


class BrokenInvariant(AssertionError):
    pass


def _require(holds, promise, *evidence):
    if not holds:
        raise BrokenInvariant(f"{promise}: {evidence}")


class Invariants:
    def __init__(self):
        self._registered = set()  # An undo is known by its input, which the workload never repeats.
        self._owners = {}  # By undo that has not started, oldest first.
        self._started = set()
        self._retried = set()
        self._restarts = Counter()
        self._awaited = {}  # By claim.

    def check(self, commands, results, tables):
        """Call it after every commit, with the rows of `TABLES`."""
        self._tables = tables
        self._tasks = {row.seq: row for row in tables.tasks}
        self._live = {row.seq: row for row in tables.live}
        self._endings = {row.seq: row.state for row in tables.endings}
        self._children = Counter(row.parent for row in tables.live)
        self._note(commands, results)
        self._no_child_outlives_its_parent()
        self._no_cancel_is_outrun(commands, results)
        self._undos_run_in_order()
        self._no_wake_is_lost()
        self._counts_are_true()

    def check_all_ended(self):
        _require(not self._live, "everything ends", self._live)

    def check_all_pruned(self):
        left = {name: rows for name, rows in vars(self._tables).items() if rows and name != "lanes"}
        _require(not left, "a prune leaves nothing behind", left)

    def _note(self, commands, results):
        for command, result in zip(commands, results, strict=True):
            if isinstance(command, Record):
                for new, is_allowed in zip(command.records, result, strict=True):
                    if new.undo and is_allowed and new.undo.input not in self._registered:
                        self._registered.add(new.undo.input)
                        self._owners[new.undo.input] = new.seq
            elif isinstance(command, Park):
                self._awaited |= {(each.seq, each.claim): each.awaited for each in command.parkings}
            elif isinstance(command, Requeue):
                self._retried |= result
            elif isinstance(command, Repair):
                pairs = zip(command.repairs, result, strict=True)
                self._retried |= {new.id for new, verdict in pairs if verdict == "queued"}

    def _no_child_outlives_its_parent(self):
        for row in self._live.values():
            if row.parent:
                task = self._tasks[row.seq]
                is_excused = task.id in self._retried and task.record is None
                has_parent = row.parent in (self._tasks if is_excused else self._live)
                _require(has_parent, "no child outlives its parent", task)

    def _no_cancel_is_outrun(self, commands, results):
        if Leave in map(type, commands):  # A crash after the claim may have failed a parent.
            return
        for claimed in (task for each in results if type(each) is Claimed for task in each.tasks):
            task = self._tasks[claimed.seq]
            while task.record is not None:
                parent = self._live[task.parent]
                _require(not parent.verdict, "nothing starts under a cancel", claimed.id, parent)
                task = self._tasks[task.parent]

    def _undos_run_in_order(self):
        restarted = {seq for seq, t in self._tasks.items() if t.restarts > self._restarts[seq]}
        self._restarts = Counter({seq: task.restarts for seq, task in self._tasks.items()})
        for undo, owner in list(self._owners.items()):
            while self._endings.get(owner) == "Succeeded" and self._tasks[owner].record:
                owner = self._owners[undo] = self._tasks[owner].parent
            if self._endings.get(owner) == "Succeeded" or owner in restarted:
                del self._owners[undo]

        for task in self._tasks.values():
            if task.parent and task.record is None and task.seq not in self._started:
                self._started.add(task.seq)
                self._check_start_of_undo(task)

        for undo, owner in self._owners.items():
            _require(owner in self._live, "every undo of an aborted task runs", undo)

    def _check_start_of_undo(self, task):
        parent = self._live.get(task.parent)
        is_aborted = parent and parent.verdict in ("Failed", "Cancelled")
        _require(is_aborted, "only an aborted task is undone", task)
        owned = [undo for undo, owner in self._owners.items() if owner == task.parent]
        _require(owned[-1:] == [task.input], "the newest undo runs first", task, owned)
        del self._owners[task.input]
        siblings = [self._tasks[row.seq] for row in self._live.values() if row.parent == parent.seq]
        others = [each for each in siblings if each is not task and each.id not in self._retried]
        _require(not others, "an undo runs alone", task, others)

    def _no_wake_is_lost(self):
        promise, records = "no wake-up is lost", self._tables.records
        done = {(row.seq, row.name, row.number) for row in records if row.ended_at}
        for row in self._live.values():
            if row.node is None and row.verdict:
                _require(self._children[row.seq] or row.blockers & Blocker.REVIEW, promise, row)
            elif "Queued" not in row.state and row.blockers & (Blocker.TIME | Blocker.TREE):
                awaited = {(row.seq, *key) for key in self._awaited.get((row.seq, row.claim), ())}
                _require(not awaited & done, promise, row)

        unread = [row for row in self._tables.signals if not row.is_read]
        for row in (row for row in records if not row.ended_at):
            _require(row.unfinished != 0 or row.spawned < row.total, promise, row)
            _require(row.type != "result" or self._children[row.seq], promise, row)
            for signal in unread:
                is_its_own = (row.seq, row.name, row.type) == (signal.seq, signal.name, "receive")
                is_in_time = signal.sent_at <= (row.deadline or signal.sent_at)
                _require(not (is_its_own and is_in_time), promise, row, signal)

    def _counts_are_true(self):
        promise, tables = "counts are true", self._tables
        counted = [row for row in tables.live if not row.blockers & Blocker.STAGED]
        states = Counter((row.kind, row.state) for row in counted + tables.endings)
        lanes = {lane.kind: lane for lane in tables.lanes}
        for kind, lane in lanes.items():
            for state, column in LANE_COLUMNS.items():
                _require(getattr(lane, column) == states[kind, state], promise, lane, state)
        for row in counted:
            if row.node is None and not row.blockers and not row.group_name:
                head = lanes[row.kind].head_rank, lanes[row.kind].head_seq
                _require(head[1] and head <= (row.rank, row.seq), promise, head, row)

        grouped = {(row.group_name, row.kind) for row in counted if row.group_name}
        _require(grouped == {(row.group_name, row.kind) for row in tables.group_lanes}, promise)
        for lane in tables.group_lanes:
            own = [
                row for row in counted if (row.group_name, row.kind) == (lane.group_name, lane.kind)
            ]
            ranks = [row.rank for row in own if row.node is None and not row.blockers]
            used = sum(row.state in ("Queued", "Waiting") for row in own)
            wanted = min(ranks, default=None), len(own), used
            _require((lane.head_rank, lane.tasks, lane.capacity_used) == wanted, promise, lane, own)

        unread = Counter(row.seq for row in tables.signals if not row.is_read)
        for row in tables.journals:
            _require(row.children == self._children[row.seq], promise, row)
            _require(row.unread == unread[row.seq] or row.seq not in self._tasks, promise, row)
        unfinished = Counter((row.parent, self._tasks[row.seq].record) for row in tables.live)
        for row in tables.records:
            _require(row.unfinished in (None, unfinished[row.seq, row.name]), promise, row)
