"""Django's rows and transactions in a tree."""

import pytest

from tests.support.django import Project, new_project, on_sqlite

SEND_THE_UNSENT = """
import asyncio
from django.contrib.auth.models import User
from sluicegate import Context, Service
from sluicegate.testing import Harness

service = Service()
for name in "abcd":
    User.objects.create(username=name)

def deactivate(user):
    user.is_active = False
    user.save()

@service.task
def everyone(ctx: Context):
    for number, user in enumerate(User.objects.filter(is_active=True).order_by("pk")):
        ctx.blocking.step(f"user-{number}", deactivate, user)
        ctx.blocking.delay(f"rest-{number}", 3600)

@service.task
def one(ctx: Context):
    ctx.blocking.step("user", deactivate, User.objects.get(username="d"))
    ctx.blocking.delay("rest", 3600)

async def main():
    async with Harness(service) as harness:
        for handler in (one, everyone):
            try:
                print("outcome:", (await harness.run(handler)).state.value)
            except RuntimeError as error:
                print("outcome:", "held" if "'user-0' has other arguments" in str(error) else error)

asyncio.run(main())
"""


def test_another_row_under_a_steps_name_holds_the_task_and_a_changed_row_does_not(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path))
    project.manage("migrate")
    lines = project.shell(SEND_THE_UNSENT).splitlines()
    outcomes = [line.removeprefix("outcome: ") for line in lines if line.startswith("outcome: ")]
    assert outcomes == ["Succeeded", "held"]


WAIT_IN_ATOMIC = """
import asyncio
from django.db import transaction
from sluicegate import Context, Service
from sluicegate.testing import Harness

service = Service()

@service.task
def work(ctx: Context):
    with transaction.atomic():
        ctx.blocking.delay("rest", 3600)

async def main():
    async with Harness(service) as harness:
        task = await harness.run(work)
    print(task.state.value, task.error and task.error.message)

asyncio.run(main())
"""


def test_a_wait_that_would_roll_atomic_back_is_refused(tmp_path):
    outcome = Project(tmp_path, on_sqlite(tmp_path)).shell(WAIT_IN_ATOMIC).splitlines()[-1]
    assert outcome.startswith("Failed") and "transaction.atomic()" in outcome
    assert "ctx.transaction" in outcome


IN_ATOMIC = """
import asyncio
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.tasks import default_task_backend
from sluicegate import Context, Service, StepFailed
from sluicegate.testing import Harness

service = Service(default_task_backend.service.settings.store)

def add(name: str) -> str:
    user = User.objects.create(username=name)
    assert name != "bad"
    return user.username

@service.task
def work(ctx: Context):
    try:
        ctx.blocking.transaction("bad", transaction.atomic, add, "bad")
    except StepFailed:
        name = ctx.blocking.transaction("good", transaction.atomic, add, "good")
    ctx.blocking.delay("replay", 0.1)
    return name, list(User.objects.values_list("username", flat=True))

async def main():
    async with service if connection.vendor == "postgresql" else Harness(service):
        print(await service.result(await service.submit(work)))

asyncio.run(main())
"""


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_a_transaction_takes_atomic(request, tmp_path, vendor):
    with new_project(request, tmp_path, vendor) as project:
        project.configure()
        project.manage("migrate")
        assert project.shell(IN_ATOMIC).splitlines()[-1] == "('good', ['good'])"


ENQUEUE_THEN_WAIT = """
import asyncio
from contextlib import suppress
from django.db import transaction
from django.tasks import default_task_backend
from shop import tasks
from sluicegate import Context, Service

service, seen = Service(":memory:"), []
service.configure(linger=0)
store = default_task_backend.service.blocking

@service.task
def work(ctx: Context):
    with suppress(ZeroDivisionError), transaction.atomic():
        result = tasks.add.enqueue(1)
        1 / len(seen)  # The first run rolls back.
    store.cancel_many(ids=[result.id])
    seen.append(store.delete_many(ids=[result.id]))
    for name in "ab":
        ctx.blocking.delay(name, 0.3)

async def main():
    async with service:
        await service.result(await service.submit(work))
    print(seen[:3])

asyncio.run(main())
"""


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_a_wake_repeats_no_committed_enqueue_though_its_task_is_gone(request, tmp_path, vendor):
    with new_project(request, tmp_path, vendor) as project:
        project.configure()
        project.manage("migrate")
        assert project.shell(ENQUEUE_THEN_WAIT).splitlines()[-1] == "[0, 1, 0]"
