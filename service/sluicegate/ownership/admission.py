"""Stores submissions in batches, and answers each only after its commit."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

from msgspec import Struct

from kchannel import Channel, ChannelClosed
from sluicegate.errors import (
    InvalidRequest,
    OutcomeUnknown,
    QueueFull,
    SluicegateError,
    TaskConflict,
    TooLarge,
    Unavailable,
)
from sluicegate.models.settings import Settings
from sluicegate.models.submits import COMPARED_PER_COMMIT, NewTask
from sluicegate.models.tasks import Submission, TaskDraft, TaskId
from sluicegate.models.text import size_of
from sluicegate.ownership.committer import Commit, Committer, after_commit, unless_failed
from sluicegate.ownership.watchers import Watchers
from sluicegate.store import rows
from sluicegate.store.commands import Admit, Admitted, Supersede
from sluicegate.store.constants import BYTE_BUDGET, MAX_REPEATED_BYTES, TASKS_PER_SEAT
from sluicegate.store.interface import CommitRejected, Store
from sluicegate.store.rows import StoredTask

INBOX_SIZE = 2048
TASKS_PER_COMMIT = 1000
MAX_BATCH_INPUT = 4_000_000
SMALLEST_SHARE = 16  # Fewer submissions are not worth splitting over two commits.

SameWork = Callable[[NewTask, TaskDraft], bool]


class _Committed(Struct):
    now: int
    result: Admitted
    sent: dict[TaskId, NewTask]

    def acceptance(self, new: NewTask) -> Submission | None:
        if new.id not in self.result.stored or self.sent[new.id] is not new:
            return None
        return Submission(True, rows.admitted_task(new, self.now, self.result))


_Answer = _Committed | Unavailable | InvalidRequest
_Request = tuple[Sequence[NewTask], asyncio.Future[_Answer]]


class Admission:
    def __init__(
        self,
        store: Store,
        committer: Committer,
        watchers: Watchers,
        settings: Settings,
        same_work: SameWork,
        *,
        leaves_half: bool = False,
    ) -> None:
        """With `leaves_half`, it fills only half of `capacity`, and of each group's."""
        if leaves_half:
            settings = replace(settings, capacity=settings.capacity - settings.capacity // 2)
        self._leaves_half = leaves_half
        self._store = store
        self._committer = committer
        self._watchers = watchers
        self._settings = settings
        self._capacities = settings.capacity, settings.waiting_capacity, settings.group_capacity
        self._same_work = same_work
        self._loop = asyncio.get_running_loop()
        self._inbox = Channel[_Request](INBOX_SIZE, on_undelivered=self._refuse)
        self._last_taken = 0

    async def submit(self, new: NewTask) -> Submission:
        committed = await self._commit((new,))
        if acceptance := committed.acceptance(new):
            return acceptance
        [answer] = await self._answer_others([(new, committed)])
        return unless_refused(answer)

    async def submit_many(self, tasks: Sequence[NewTask]) -> list[Submission | SluicegateError]:
        outcomes = list(zip(tasks, await self._commit_in_parts(tasks), strict=True))
        known = [
            outcome.acceptance(new) if isinstance(outcome, _Committed) else outcome
            for new, outcome in outcomes
        ]
        others = [
            (new, outcome)
            for (new, outcome), answer in zip(outcomes, known, strict=True)
            if answer is None and isinstance(outcome, _Committed)
        ]
        answers = iter(await self._answer_others(others))
        return [next(answers) if answer is None else answer for answer in known]

    def add_to(self, commit: Commit) -> None:
        if not commit.takes_requests:
            commit.failed.append(self._refuse_waiting)
            return
        requests: list[_Request] = []
        share, tasks, compared, size = self._share_of_inbox(), 0, 0, 0
        while (
            len(requests) < share
            and tasks < TASKS_PER_COMMIT
            and compared < COMPARED_PER_COMMIT
            and size < BYTE_BUDGET
        ):
            requests.append(self._inbox.try_receive().value)
            for new in requests[-1][0]:
                tasks += 1
                compared += new.unique or new.debounce is not None
                size += size_of(new.draft.input) + size_of(new.note)
        self._last_taken = len(requests)
        if requests:
            commit.add_items(requests, self._admit, _answer_admitted, _reject)
            commit.failed.append(partial(_answer, requests))
            if compared:  # A debounce may end a task that is watched.
                commit.succeeded.append(lambda _: self._watchers.anything_changed())
        if len(self._inbox):
            self._committer.wake()

    def close(self) -> None:
        self._inbox.cancel()

    def _admit(self, requests: list[_Request]) -> Admit:
        tasks = list(_first_of_each_id(requests).values())
        may_stage = len(tasks) <= TASKS_PER_SEAT and not any(new.key or new.group for new in tasks)
        return Admit(tasks, *self._capacities, may_stage, self._leaves_half)

    async def _commit_in_parts(self, tasks: Sequence[NewTask]) -> list[_Committed | InvalidRequest]:
        """Halves a batch that is too much for a commit, or of which the store rejects a task."""
        if sum(new.unique or new.debounce is not None for new in tasks) <= COMPARED_PER_COMMIT:
            try:
                return [await self._commit(tasks)] * len(tasks)
            except InvalidRequest as rejection:
                if len(tasks) <= 1:
                    return [copy(rejection)] * len(tasks)
        first = await self._commit_in_parts(tasks[: len(tasks) // 2])
        return first + await after_commit(self._commit_in_parts(tasks[len(tasks) // 2 :]))

    async def _commit(self, tasks: Sequence[NewTask]) -> _Committed:
        answer: asyncio.Future[_Answer] = self._loop.create_future()
        self._committer.wake()
        if not self._inbox.try_send((tasks, answer)).is_success:
            with suppress(ChannelClosed):  # `_refuse` has answered the request.
                await self._inbox.send((tasks, answer))
        committed = unless_failed(await answer)
        if committed.result.backlogs:
            await after_commit(self._supersede_backlogs(tasks, committed.result))
        return committed

    async def _supersede_backlogs(self, tasks: Sequence[NewTask], result: Admitted) -> None:
        for new in tasks:
            after = result.backlogs.get(new.id)
            while after is not None:  # A size of `BYTE_BUDGET` allows one of these per commit.
                after = await self._committer.request(Supersede, (new.id, after), BYTE_BUDGET)
                self._watchers.anything_changed()

    async def _answer_others(
        self, others: Sequence[tuple[NewTask, _Committed]]
    ) -> list[Submission | SluicegateError]:
        """The answers to the submissions that were not stored."""
        answers: list[Submission | SluicegateError] = []
        repeats: dict[TaskId, list[int]] = {}
        for index, (new, committed) in enumerate(others):
            result = committed.result
            if new.id in result.contended:
                answers.append(_try_again(new, "had to give way to an open transaction"))
            elif new.id in result.known or new.id in result.stored:
                repeats.setdefault(result.aliases.get(new.id, new.id), []).append(index)
                answers.append(_try_again(new, "was pruned a moment ago"))  # Until it is read.
            elif new.group and new.group in result.full_groups:
                answers.append(group_full(new.group, result.full_groups[new.group]))
            else:
                answers.append(queue_full(self._settings, result.too_many_wait))
        size = 0
        try:
            async for stored in self._store.read(list(repeats)):
                for index in repeats[stored.task.id]:
                    answers[index] = repeat_or_conflict(others[index][0], stored, self._same_work)
                    if isinstance(answers[index], Submission):
                        size += stored.size
                        if size > MAX_REPEATED_BYTES:
                            answers[index] = too_large_to_repeat(stored.task.id)
        except Unavailable as fault:  # Plain `Unavailable` would say that nothing was stored.
            raise OutcomeUnknown(str(fault)) from None
        return answers

    def _share_of_inbox(self) -> int:
        """How many waiting requests this commit takes.

        Callers that submit in a loop fall into two groups: the event loop serves one while the
        store commits the other. Groups of 1 and 63 would leave each of them idle in turn, so this
        takes the mean of the two sizes, which evens them out.
        """
        waiting = len(self._inbox)
        if not self._last_taken:
            return waiting
        return min(waiting, max((waiting + self._last_taken + 1) // 2, SMALLEST_SHARE))

    def _refuse_waiting(self, _: Unavailable) -> None:
        while len(self._inbox):
            self._refuse(self._inbox.try_receive().value)

    def _refuse(self, request: _Request) -> None:
        _answer([request], self._committer.refusal())


def unless_refused(answer: Submission | SluicegateError) -> Submission:
    if isinstance(answer, Submission):
        return answer
    raise copy(answer)  # The caller holds the original, so raising that would make a cycle.


def valid_tasks(batch: Sequence[NewTask | InvalidRequest]) -> list[NewTask]:
    """Raises `TooLarge` if they are too much for one batch."""
    valid = [item for item in batch if isinstance(item, NewTask)]
    if sum(len(new.draft.input) for new in valid) > MAX_BATCH_INPUT:
        raise TooLarge(f"tasks: their inputs are over {MAX_BATCH_INPUT:,} characters", "tasks")
    return valid


def queue_full(settings: Settings, too_many_wait: bool = False) -> QueueFull:
    if too_many_wait:
        return QueueFull(
            f"{settings.waiting_capacity:,} tasks wait for a signal or a time, which is the"
            " waiting_capacity"
        )
    return QueueFull(f"the queue is at its capacity of {settings.capacity:,}")


def group_full(group: str, capacity: int) -> QueueFull:
    error = QueueFull(f"the group {group!r} is at its capacity of {capacity:,}")
    error.group = group
    return error


def repeat_or_conflict(
    new: NewTask, stored: StoredTask, same_work: SameWork
) -> Submission | TaskConflict:
    """The answer to a submission whose id is taken. It is compared with the first submission."""
    is_alias = stored.task.id != new.id  # `unique` looked at its kind and key, never its input.
    first = stored.first_draft or stored.draft
    if (is_alias and stored.task.kind == new.draft.kind) or same_work(new, first):
        return Submission(False, stored.task)
    differs = "input" if stored.task.kind == new.draft.kind else "kind"
    return TaskConflict(f"the id {new.id!r} belongs to a task with another {differs}")


def _try_again(new: NewTask, reason: str) -> Unavailable:
    return Unavailable(f"{new.id!r} {reason}; try again")


def too_large_to_repeat(task_id: TaskId) -> TooLarge:
    return TooLarge(
        f"tasks: {task_id!r} is already stored, but the answer has reached its limit of"
        f" {MAX_REPEATED_BYTES:,} bytes; get that task by its id",
        "tasks",
    )


def _first_of_each_id(requests: list[_Request]) -> dict[TaskId, NewTask]:
    sent: dict[TaskId, NewTask] = {}
    for tasks, _ in requests:
        for new in tasks:
            sent.setdefault(new.id, new)
    return sent


def _answer_admitted(requests: list[_Request], result: Admitted, now: int) -> None:
    _answer(requests, _Committed(now, result, _first_of_each_id(requests)))


def _reject(request: _Request, rejection: CommitRejected) -> None:
    _answer([request], InvalidRequest(str(rejection)))


def _answer(requests: list[_Request], answer: _Answer) -> None:
    for _, future in requests:
        if not future.done():
            future.set_result(answer)
