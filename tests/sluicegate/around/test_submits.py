"""`Hooks.submitting` as a context manager."""

from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest

from sluicegate import Hooks, InvalidRequest, QueueFull, TaskRequest, Unavailable
from tests.support import gated

current = ContextVar("current", default="none")


class Surrounds(Hooks):
    def __init__(self):
        self.seen = {}

    @contextmanager
    def submitting(self, request):
        before = current.get()
        current.set(request.id)
        try:
            yield {"before": before}
            self.seen[current.get()] = None
        except Exception as error:  # This tries to suppress it.
            self.seen[current.get()] = type(error)


class Refuses(Hooks):
    def submitting(self, request):
        if request.id == "bad":
            raise InvalidRequest("id: no", "id")
        return {"saw": request.meta["before"]}


class FailsLate(Hooks):
    @contextmanager
    def submitting(self, request):
        with suppress(QueueFull):
            yield
        raise OSError("late")


async def test_each_task_of_a_batch_has_its_own_context_and_outcome():
    hooks = [surrounds := Surrounds(), Refuses()]
    async with gated.create_service(hooks=hooks, capacity=2, concurrency=0) as service:
        ids = ("a", "bad", "b", "full")
        answers = await service.submit_many([TaskRequest("echo", "x", id=id) for id in ids])
        assert answers[2].task.meta == {"before": "none", "saw": "none"}
        service.stop()
        with pytest.raises(Unavailable):
            await service.submit_many([TaskRequest("echo", "x", id="late")])
    refusals = {"bad": InvalidRequest, "full": QueueFull, "late": Unavailable}
    assert (surrounds.seen, current.get()) == ({"a": None, "b": None} | refusals, "none")


async def test_a_fault_after_the_commit_is_logged_and_changes_no_answer(caplog):
    async with gated.create_service(hooks=[FailsLate()], capacity=1, concurrency=0) as service:
        assert (await service.submit("echo", "x")).accepted
        with pytest.raises(QueueFull):
            await service.submit("echo", "x")
    assert [str(each.exc_info[1]) for each in caplog.records if each.exc_info] == ["late"] * 2
