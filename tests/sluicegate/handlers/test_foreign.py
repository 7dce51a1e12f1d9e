"""A framework's own task objects, which an adapter lets stand for handlers."""

import pytest

from sluicegate import Call, Context, Hooks, InvalidRequest, Service, TaskRequest, call
from sluicegate.testing import Harness


class Job:
    def __init__(self, **options):
        self.options = options


def adapter(work, input):
    if isinstance(work, Call):
        work, [input] = work.handler, work.args
    return TaskRequest("double", input, **work.options) if isinstance(work, Job) else None


@pytest.fixture
async def harness():
    service = Service()
    service.configure(adapter=adapter)
    service.task(name="double")(lambda number: 2 * number)

    @service.task
    async def parent(ctx: Context, options: dict):
        return await ctx.map("all", Job(**options), [1, 2])

    async with Harness(service) as harness:
        harness.service = service
        yield harness


async def test_a_submit_follows_the_objects_options_and_its_own_win(harness):
    job = Job(key="k", priority=1, meta={"a": "1"})
    task = await harness.run(call(job, 4), priority=2, meta={"b": "2"})
    assert (task.result, task.key, task.priority, task.meta) == (8, "k", 2, {"a": "1", "b": "2"})


@pytest.mark.parametrize("way", ["submit_many", "submit_all"])
async def test_a_request_overrides_the_object_even_with_an_options_default(harness, way):
    job = Job(priority=9, key="k", unique=True, delay=60)
    requests = [TaskRequest(job, 1), TaskRequest(job, 2, priority=0, unique=False)]
    await getattr(harness.service, way)(requests)
    tasks = (await harness.service.list(kind="double")).tasks
    assert {each.input: each.priority for each in tasks} == {1: 9, 2: 0}


async def test_a_hook_sees_the_default_of_an_option_that_was_left_out():
    seen = []

    class Watching(Hooks):
        def submitting(self, request):
            seen.append((request.priority, request.unique))

    service = Service(hooks=[Watching()])
    service.task(name="double")(lambda number: 2 * number)
    async with Harness(service) as harness:
        await harness.run("double", 1)
    assert seen == [(0, False)]


@pytest.mark.parametrize(("options", "priority"), [({}, 3), ({"priority": 7}, 7)])
async def test_a_child_has_the_objects_priority_or_else_its_parents(harness, options, priority):
    assert (await harness.run("parent", options, priority=3)).result == [2, 4]
    children = (await harness.service.list(kind="double")).tasks
    assert [each.priority for each in children] == [priority] * 2


async def test_an_option_that_could_not_be_followed_is_refused(harness):
    task = await harness.run("parent", {"key": "k"})
    assert "key: is set on 'double'" in task.error.message
    with pytest.raises(InvalidRequest, match="delay: is set on 'double'"):
        await harness.service.set_schedule("s", Job(delay=1), 1, every=60)


async def test_each_priority_is_the_callers_or_the_objects_or_the_parents(address):
    service = Service(address)
    service.configure(adapter=adapter)
    service.task(name="double")(lambda number: 2 * number)

    @service.task
    async def parent(ctx: Context):
        await ctx.map("mixed", [call(Job(priority=9), 1), call(Job(), 2)])
        await ctx.map("plain", Job(priority=9), [3], priority=0)

    async with service:
        await service.result(await service.submit(parent, priority=50))
        await service.submit(Job(priority=9), 4, priority=0)
        for priority in 6, 7:
            await service.set_schedule("s", Job(priority=priority), 5, cron="@yearly")
        await service.run_schedule("s")
        tasks = (await service.list(kind="double")).tasks
    assert {each.input: each.priority for each in tasks} == {1: 9, 2: 50, 3: 0, 4: 0, 5: 7}
