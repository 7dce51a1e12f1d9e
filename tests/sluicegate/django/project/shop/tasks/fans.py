from django.db import transaction

from shop.tasks import add
from sluicegate import Context, call
from sluicegate.django import enqueue_many, task


@task
def fan_out():
    add.enqueue(1)
    enqueue_many([call(add, 2)])
    with transaction.atomic():
        add.using(key="k", debounce=0.001).enqueue(3)
        enqueue_many([call(add, 4)])
    Context.current().blocking.delay("pause", 0)
