"""Drives a store directly, as one node."""

from types import SimpleNamespace

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft, TaskState
from sluicegate.models.time import to_micros
from sluicegate.store import commands
from sluicegate.store.commands import (
    NewChildren,
    NewRecord,
    NodeKind,
    Parking,
    Renew,
    UnsuccessfulRun,
)
from sluicegate.store.rows import decoded

TIMEOUT = 12
PRUNE_LIMIT = 500


def new(task_id, kind="a", input="null", delay=0, **fields):
    return NewTask(task_id, TaskDraft(kind, input), delay=to_micros(delay), **fields)


def succeeded(claim, result="null"):
    return claim.seq, claim.claim, result


def failed(claim, retry_in=None):
    state = TaskState.FAILED if retry_in is None else TaskState.QUEUED
    error = '{"type":"Oops","message":"no"}'
    delay = to_micros(retry_in or 0)
    return UnsuccessfulRun(
        claim.seq, claim.claim, state, "failed", "finished", error, '"trace"', delay, True
    )


def record(claim, name, type="step", number=0, **fields):
    return NewRecord(claim.seq, claim.claim, name, number, type, **fields)


def undo(claim, name):
    return record(claim, name, "undo", undo=TaskDraft("a", f'"{name}"'))


def children(claim, name, ids, total=None, first=0, **fields):
    tasks = [new(each) for each in ids]
    total = len(tasks) if total is None else total
    return NewChildren(claim.seq, claim.claim, name, "map", total, first, tasks, **fields)


def parking(claim, name, number=0):
    reason = "signal" if number else "children"
    return Parking(claim.seq, claim.claim, [(name, number)], reason, name, None, not number)


class StoreNode:
    def __init__(self, store, kinds=None, retention=0):
        self.store = store
        kinds = list(kinds or [NodeKind("a")])
        declared = {"declared": [each.kind for each in kinds], "retention": to_micros(retention)}
        self.renew = Renew("test", 1, to_micros(TIMEOUT), kinds, **declared)

    def commands(
        self,
        *,
        renew=False,
        reports=(),
        outcomes=(),
        retries=(),
        submissions=(),
        capacity=10**6,
        cancels=(),
        slots=0,
        process_slots=0,
        leaving=False,
        prunes=False,
    ):
        results = [each for each in outcomes if isinstance(each, tuple)]
        unsuccessful_runs = [each for each in outcomes if isinstance(each, UnsuccessfulRun)]
        wanted = [
            renew and self.renew,
            reports and commands.Report(reports),
            results and commands.Succeed(results),
            unsuccessful_runs and commands.Settle(unsuccessful_runs),
            retries and commands.Requeue(retries),
            submissions and commands.Admit(submissions, capacity),
            cancels and commands.Cancel(cancels),
            commands.Advance(),
            slots and commands.Claim(slots, process_slots),
            leaving and commands.Leave(),
            prunes and commands.Prune(PRUNE_LIMIT),
            commands.Poll(renew),
        ]
        return [each for each in wanted if isinstance(each, commands.Command)]

    async def commit(self, **fields):
        """One commit. Each command's result is under its rule's name."""
        sent = self.commands(**fields)
        receipt = await self.store.commit(sent)
        names = (type(each).__name__.lower() for each in sent)
        return SimpleNamespace(now=receipt.now, **dict(zip(names, receipt.results, strict=True)))

    async def send(self, command, *items):
        """A commit of one command that takes a list. Returns the command's result."""
        return (await self.store.commit([command(list(items))])).results[0]

    async def review_all(self):
        while (await self.commit()).advance.unwound:
            pass

    async def beat(self, **fields):
        return await self.commit(renew=True, **fields)

    async def add(self, *tasks, **fields):
        return (await self.commit(submissions=list(tasks), **fields)).admit

    async def claim(self, slots=100, **fields):
        return (await self.beat(slots=slots, **fields)).claim.tasks

    async def claim_ids(self, slots=100, **fields):
        return [claim.id for claim in await self.claim(slots, **fields)]

    async def settle(self, *outcomes):
        return await self.commit(outcomes=list(outcomes))

    async def get(self, task_id):
        stored = (await self.store.get([task_id])).get(task_id)
        return stored and decoded(stored.task)


def starting(claim, name, quota="model"):
    return commands.StartingStep(claim.seq, claim.claim, name, quota, {quota: 1})


def ended(step):
    return commands.EndedStep(step.seq, step.claim, step.name)


def commands_of(kind, sent):
    """The commands of one type in a commit that a test has intercepted."""
    return [each for each in sent if isinstance(each, kind)]


def admitted_by(sent):
    return [task for each in commands_of(commands.Admit, sent) for task in each.tasks]


def claimed_by(receipt):
    return [task for each in commands_of(commands.Claimed, receipt.results) for task in each.tasks]
