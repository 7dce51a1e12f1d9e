"""Tasks that use the durable calls, and give them other tasks."""

import os
import sys
from contextlib import suppress

from django.db import IntegrityError, connection, transaction
from django.dispatch import receiver
from django.tasks import default_task_backend
from django.tasks.signals import task_finished

from shop.models import Order
from shop.tasks import Declined, add
from sluicegate import Context, call, step
from sluicegate.django import task


@task(priority=9)
def double(number):
    return 2 * number


@task
def note(*, name):
    return Order.objects.create(name=name).name


@task(process=True)
def fan_out(numbers):
    ctx = Context.current().blocking
    doubled = ctx.map("double", double, numbers)
    sums = ctx.map("add", [call(add, each, b=1) for each in doubled])
    by_name = ctx.spawn("by-name", add, {"a": 1, "b": 2}).result()
    return [doubled, sums, by_name, ctx.step("inline", double, 5)]


@task
async def book(name):
    await Context.current().add_undo("note", note, f"{name} undone")
    raise Declined(name)


@task
def count_down(number):
    if number:
        Context.current().blocking.restart(call(count_down, number - 1))
    return "lift off"


@task(signals={"approval": bool})
def approve():
    try:
        return Context.current().blocking.receive("approval", bool, timeout=86_400)
    except TimeoutError:
        return "nobody answered"


@task(retries=1, backoff=0)
def step_in_atomic(name):
    with transaction.atomic():
        Context.current().blocking.step("note", note, name=name)
        assert Context.current().attempt > 1


@task
@transaction.atomic
def spawn_in_atomic():
    Context.current().blocking.spawn("note", note, "too early")


@task(retries=1, backoff=0)
def in_a_transaction(name):
    ctx = Context.current()
    ctx.blocking.transaction("note", transaction.atomic, note, name=name)
    assert ctx.attempt > 1


@task
async def async_in_a_transaction(name):
    return await Context.current().transaction("note", transaction.atomic, note, name=name)


def database_session():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


@task
async def use_the_orm_in_a_step():
    return await Context.current().step("session", database_session)


@step(retries=1, backoff=0)
def lose_the_connection_once(tries):
    tries.append(None)
    if len(tries) == 1:
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return [len(tries), Order.objects.filter(id=0).count()]


@task
def retry_a_step():
    return Context.current().blocking.step("flaky", lose_the_connection_once, [])


@task
def leave():
    raise SystemExit(3)


@task(process=True)
def fail_elsewhere():
    raise Declined(f"in {os.getpid()}")


@receiver(task_finished)
def report(task_result, **_):
    """A task's note may name another task, which then returns what was seen here."""
    if (note := getattr(task_result.task, "note", None) or "").startswith("tell "):
        seen = f"{task_result.status} {type(sys.exception()).__name__} {sys.exception()}"
        default_task_backend.service.blocking.signal(note.removeprefix("tell "), "approval", seen)


@task(takes_context=True, process=True)
def name_the_workers(context):
    return context.task_result.worker_ids


@task(retries=2, backoff=3600)
def use_transactions(order_id):
    with suppress(IntegrityError):
        Order.objects.create(id=order_id, name="twice")
    with transaction.atomic(durable=True):
        attempt = Context.current().attempt
        Order.objects.create(name=f"attempt {attempt}")
        transaction.on_commit(lambda: note.enqueue(name=f"after commit {attempt}"))
        note.enqueue(name=f"with commit {attempt}")
        assert attempt == 3
