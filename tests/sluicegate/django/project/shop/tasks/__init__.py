import asyncio
import os
import sys

from django import tasks
from django.db import connection, transaction
from django.dispatch import receiver
from django.tasks.signals import task_finished, task_started

from shop.models import Order
from sluicegate import Context
from sluicegate.django import task


class Declined(Exception):
    pass


def not_a_task():
    Order.objects.create(name="never")


@tasks.task
def add(a, b=0):
    return a + b


@tasks.task(takes_context=True)
@transaction.atomic
def transfer(context, amount, memo="", *, to, fee=0):
    return [amount, to]


@tasks.task
def echo(*args, **kwargs):
    return [args, kwargs]


@tasks.task
def name_of(order_id):
    return Order.objects.get(id=order_id).name


@tasks.task
def use_the_orm(name):
    Order.objects.create(name=name)
    Context.current().sleep(0.02)  # Tasks overlap, as those that call other services do.


@tasks.task
async def use_the_async_orm(name):
    await Order.objects.acreate(name=name)
    await asyncio.sleep(0.02)


@tasks.task
def leave_a_transaction_open():
    transaction.atomic().__enter__()
    Order.objects.create(name="left open")


@tasks.task
def break_the_connection():
    connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")


@tasks.task
def decline(message):
    raise Declined(message)


@tasks.task
def bad_query():
    connection.cursor().execute("SELECT nothing FROM nowhere")


@task(retries=2, backoff=0)
def return_a_model():
    return Order()


@task(takes_context=True, retries=2, backoff=600, max_backoff=0, retry_on=ValueError)
def third_time(context):
    if context.attempt < 3:
        raise ValueError(f"attempt {context.attempt}")
    result = context.task_result
    return [result.id, result.status, len(result.errors), Context.current().attempt]


@task(timeout=0.05)
def too_slow():
    Context.current().sleep(600)


@task(process=True)
def in_a_process(order_id):
    return [os.getpid(), os.getppid(), name_of.enqueue(order_id).id, Order.objects.count() > 0]


@tasks.task
async def wait_for_approval():
    ctx = Context.current()
    await ctx.emit("waiting")
    return await ctx.receive("approval", str)


@tasks.task(queue_name="gpu")
def render():
    return "rendered"


@task(limit=1)
def one_at_a_time():
    return "alone"


@task(rate=(100, 1))
def not_too_often():
    return "in time"


@tasks.task(backend="inline")
def usually_inline():
    return os.getpid()


@tasks.task
def enqueue_a_stranger():
    from shop.stranger import stranger

    stranger.enqueue()


@tasks.task
def watched(fails, gate):
    if fails:
        raise Declined("watched")
    return "seen"


@receiver([task_started, task_finished])
def record(signal, sender, task_result, **_):
    if task_result.task.func is watched.func:
        stored = watched.get_result(task_result.id).status
        seen = [sender.__name__, task_result.status, stored, type(sys.exception()).__name__]
        Order.objects.create(name=" ".join([task_result.id, *seen]))
        if signal is task_finished:
            gate = task_result.kwargs["gate"]
            tasks.default_task_backend.service.blocking.signal(gate, "approval", "recorded")
        raise RuntimeError("a receiver's fault harms no task")
