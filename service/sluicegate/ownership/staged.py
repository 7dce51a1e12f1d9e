"""Answers submissions that are written in their caller's own transaction."""

from collections.abc import Sequence

from sluicegate.errors import InvalidRequest, SluicegateError
from sluicegate.models.settings import Settings
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Submission, TaskId
from sluicegate.ownership import admission
from sluicegate.ownership.resubmits import Answers, Batch
from sluicegate.store.address import is_postgres
from sluicegate.store.postgres.staging import Staged


class StagedBatch:
    """The caller stages `tasks`, with or without `await`, and then asks for the `answers`."""

    def __init__(self, batch: Batch, settings: Settings, same_work: admission.SameWork) -> None:
        if not is_postgres(settings.store):
            raise InvalidRequest("connection: needs a PostgreSQL store", "connection")
        self.settings = settings
        self._same_work = same_work
        self._batch = [_checked(each) for each in batch]
        first_of_each_id: dict[TaskId, NewTask] = {}
        for new in admission.valid_tasks(self._batch):
            first_of_each_id.setdefault(new.id, new)
        self.tasks = [*first_of_each_id.values()]

    def answers(self, staged: Sequence[Staged]) -> Answers:
        by_id = {new.id: each for new, each in zip(self.tasks, staged, strict=True)}
        answers: Answers = []
        for item in self._batch:
            if isinstance(item, NewTask):
                answers.append(self._answer(item, by_id[item.id]))
                by_id[item.id] = by_id[item.id]._replace(is_new=False)
            else:
                answers.append(item)
        return answers

    def _answer(self, new: NewTask, staged: Staged) -> Submission | SluicegateError:
        if staged.is_left_out:
            return admission.too_large_to_repeat(new.id)
        if new.group and staged.group_capacity:
            return admission.group_full(new.group, staged.group_capacity)
        if staged.stored is None:
            return admission.queue_full(self.settings)
        if staged.is_new:
            return Submission(True, staged.stored.task)
        return admission.repeat_or_conflict(new, staged.stored, self._same_work)


def _checked(item: NewTask | InvalidRequest) -> NewTask | InvalidRequest:
    for option in ("debounce", "unique"):  # Both need the lock that only a node's commit takes.
        if isinstance(item, NewTask) and getattr(item, option):
            return InvalidRequest(f"{option}: does not work with connection=", option)
    return item
