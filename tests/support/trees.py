"""Reading a tree back, for tests."""

from contextlib import aclosing


async def run(service, kind, *input, **options):
    return await service.wait((await service.submit(kind, *input, **options)).task.id)


async def children(service, task_id):
    """Oldest first."""
    return (await service.list(parent=task_id, limit=200)).tasks[::-1]


async def waiting(service, task_id, reason):
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if task.waiting and task.waiting.reason == reason:
                return task
    raise AssertionError(f"{task_id} ended as {task}")


async def outcomes(service, task_id):
    return [each.outcome for each in await service.attempts(task_id)]
