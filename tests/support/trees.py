"""Reading a tree back, for tests."""

from contextlib import aclosing


async def run(service, kind, *input, **options):
    return await service.wait((await service.submit(kind, *input, **options)).task.id)


async def children(service, task_id):
    """Oldest first."""
    return (await service.list(parent=task_id, limit=200)).tasks[::-1]


def is_claimed(service, task_id):
    return task_id in service._node.dispatcher.claimed_ids()


async def waiting(service, task_id, reason):
    """On a service with no `linger`, it also waits for the handler to leave memory."""
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if task.waiting and task.waiting.reason == reason:
                while not service.settings.linger and is_claimed(service, task_id):
                    await service.poll()
                return task
    raise AssertionError(f"{task_id} ended as {task}")


async def outcomes(service, task_id):
    return [each.outcome for each in await service.attempts(task_id)]
