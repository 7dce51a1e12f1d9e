"""A submit in two halves, for an outbox: tasks are prepared now, and stored later by any process.

The first half runs in the submitter: the checks, the `submitting` hooks, and the record that keeps
a handler's replay from submitting again. The second half needs no handler and calls no hook.
Every function here blocks.
"""

from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from sluicegate.context import current_step
from sluicegate.errors import QueueFull, SluicegateError, Unavailable
from sluicegate.handlers.submits import Submits
from sluicegate.models.backfill import BYTES_PER_BATCH
from sluicegate.models.submits import COMPARED_PER_COMMIT, MAX_BATCH, NewTask, TaskRequest
from sluicegate.models.tasks import Submission, Task, TaskId
from sluicegate.models.time import system_clock
from sluicegate.ownership import resubmits
from sluicegate.ownership.admission import repeat_or_conflict, unless_refused, valid_tasks
from sluicegate.ownership.blocking import run_on
from sluicegate.ownership.resubmits import Transaction
from sluicegate.ownership.staged import StagedBatch
from sluicegate.runtime.threads import run_blocking as run_blocking
from sluicegate.service import Service
from sluicegate.store import rows
from sluicegate.store.commands import Admitted
from sluicegate.store.postgres import staging

T = TypeVar("T")

Answer = Submission | SluicegateError
Send = Callable[[list[NewTask]], Sequence[Answer | None]]
"""Takes charge of prepared tasks. `None` answers one that it has kept, to store later."""


def submit(
    service: Service, request: TaskRequest, send: Send, transaction: Transaction | None
) -> Submission:
    """Prepares a task for `send`. `transaction` is the one in which `send` writes, if any."""
    with service._catalog.hooks.submits() as submits:
        new = service._catalog.prepare(request, submits)
        [answer] = _send([new], send, submits, transaction)
        return answer or Submission(True, snapshot(new))


def submit_all(
    service: Service, requests: Iterable[TaskRequest], send: Send, transaction: Transaction | None
) -> None:
    """`submit` for any number. The batches depend only on the requests, as a replay needs."""
    with service._catalog.hooks.submits() as submits:
        batch: list[NewTask] = []
        size = 0
        for request in requests:
            batch.append(new := service._catalog.prepare(request, submits))
            size += len(new.draft.input)
            if len(batch) == MAX_BATCH or size >= BYTES_PER_BATCH:
                _send(batch, send, submits, transaction)
                batch, size = [], 0
        if batch:
            _send(batch, send, submits, transaction)


def is_replayed() -> bool:
    """Whether the caller is a handler's own code, which runs again after a wait."""
    return resubmits.calling_handler() is not None and not current_step.get()


def stage(service: Service, tasks: list[NewTask], connection: Any) -> list[Answer]:
    """Stores tasks in the transaction of a connection to the store's own database."""
    batch = StagedBatch(tasks, service._real_settings(), service._catalog.same_work)
    return service._staged(batch, staging.stage_blocking(connection, batch.tasks, batch.settings))


def send_now(service: Service, tasks: list[NewTask]) -> list[Answer]:
    """A `Send` that stores its tasks at once."""
    return [*map(_decoded, store(service, tasks, {}))]


def store(service: Service, tasks: Sequence[NewTask], behind: dict[str, Answer]) -> list[Answer]:
    """Stores tasks so that none passes an earlier one with its key. Raises `Unavailable`.

    `behind` has the answer of each key whose task has to be sent again, and this call adds to it.
    The tasks in the answers hold their payloads as JSON text.
    """
    answers: list[Answer] = []
    for part in _parts(tasks):
        known = [behind.get(new.key) if new.key else None for new in part]
        sent = [new for new, answer in zip(part, known, strict=True) if answer is None]
        fresh = iter(_on_loop(service, partial(_admit, service, sent)) if sent else ())
        for new, answer in zip(part, known, strict=True):
            answers.append(answer := answer or next(fresh))
            if new.key and is_temporary(answer):
                behind[new.key] = answer
    return answers


def is_temporary(answer: Answer) -> bool:
    return isinstance(answer, QueueFull | Unavailable)


def repeats(
    service: Service, pairs: Sequence[tuple[NewTask, NewTask | None]]
) -> list[Answer | None]:
    """What a submit would answer for each task whose id is taken, and `None` for the others.

    Each comes with the earlier task that has its id and is yet to be stored, if there is one.
    """
    try:
        found = _on_loop(service, partial(_read, service, [new.id for new, _ in pairs]))
    except Unavailable:  # An outbox takes tasks during an outage too.
        found = {}
    same_work = service._catalog.same_work
    answers: list[Answer | None] = []
    for new, earlier in pairs:
        stored = found.get(new.id) or (_as_if_stored(earlier) if earlier else None)
        answers.append(_decoded(repeat_or_conflict(new, stored, same_work)) if stored else None)
    return answers


def snapshot(new: NewTask) -> Task:
    """How a task looks until it is stored."""
    return rows.decoded(_as_if_stored(new).task)


def _as_if_stored(new: NewTask) -> rows.StoredTask:
    task = rows.admitted_task(new, system_clock(), Admitted({new.id: 0}, {}, set()))
    return rows.StoredTask(0, task, new.draft.is_named, size=0, chunks=0, input=new.draft.input)


def _decoded(answer: Answer) -> Answer:
    return rows.decoded_submission(answer) if isinstance(answer, Submission) else answer


def _send(
    batch: list[NewTask], send: Send, submits: Submits, transaction: Transaction | None
) -> Sequence[Submission | None]:
    """Raises the first refusal."""

    async def send_for_the_record(again: resubmits.Batch) -> resubmits.Answers:
        tasks = valid_tasks(again)
        pairs = zip(tasks, send(tasks), strict=True)
        return [answer or Submission(True, snapshot(new)) for new, answer in pairs]

    answers: Sequence[Answer | None]
    if handler := resubmits.calling_handler():
        answers = handler.block(
            lambda calls: resubmits.send_once(calls, batch, send_for_the_record, transaction)
        )
    else:
        answers = send(batch)
    submits.end(batch, answers)
    return [unless_refused(answer) if answer else None for answer in answers]


def _parts(tasks: Sequence[NewTask]) -> Iterator[list[NewTask]]:
    """Splits tasks where a key changes its group, and where the store would start another commit.

    Across such a point, a task could be stored although an earlier one with its key was refused.
    """
    part: list[NewTask] = []
    groups: dict[str, str | None] = {}
    compared = 0
    for new in tasks:
        changes_group = new.key and groups.get(new.key, new.group) != new.group
        if changes_group or compared == COMPARED_PER_COMMIT:
            yield part
            part, groups, compared = [], {}, 0
        part.append(new)
        if new.key:
            groups[new.key] = new.group
            compared += new.unique or new.debounce is not None
    yield part


def _on_loop(service: Service, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    return run_on(service.blocking._bridge.loop(), work)


async def _admit(service: Service, tasks: list[NewTask]) -> list[Answer]:
    return await service._operations.submit_many(tasks)


async def _read(service: Service, ids: list[TaskId]) -> dict[TaskId, rows.StoredTask]:
    return await service._frontend().store.get(ids)
