"""What a site does while no worker runs, when its store is not its database.

As a program, it takes names as scenarios.py does. Each scenario starts with no rows and no tasks.
"""

import asyncio
import contextvars
import json
import os
import signal
import ssl
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from unittest.mock import patch

import django
import pytest
from django.db import connections, transaction
from django.tasks import default_task_backend as backend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued

from sluicegate import Hooks, InvalidRequest, QueueFull, TaskConflict, Unavailable, call, prepared
from sluicegate.django import enqueue_many, services
from sluicegate.django.outbox import Outbox

django.setup()

from shop import tasks  # noqa: E402
from shop.models import Order  # noqa: E402
from shop.tasks import fans  # noqa: E402

from sluicegate.django.models import OutboxRow  # noqa: E402


class _RollBack(Exception):
    pass


def _roll_back():
    raise _RollBack


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _until_killed(work):
    connections.close_all()
    backend.service.blocking.close()
    if not (child := os.fork()):
        try:
            work()
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@contextmanager
def _losing_its_callbacks():
    with suppress(_RollBack), transaction.atomic():
        transaction.on_commit(_roll_back)
        yield


def _work():
    """Runs a worker until it has swept the outbox once, and has no task left to run."""
    swept, sweep = threading.Event(), Outbox.sweep

    async def run(service):
        async with service:
            assert await asyncio.to_thread(swept.wait, 60)
            while (await service.poll(until_idle=True) or 1) <= 0.001:  # A debounce is not yet due.
                pass

    with patch.object(Outbox, "sweep", lambda self: (sweep(self), swept.set())):
        asyncio.run(run(backend.service))


def _sweep():
    services.of(backend).outbox.sweep()


def _stored(**filters):
    """The first argument of each task in the store, oldest first."""
    return [each.input["args"][0] for each in backend.service.blocking.list(**filters).tasks][::-1]


def _names():
    return sorted(Order.objects.values_list("name", flat=True))


def _order(name, last=lambda: None):
    with transaction.atomic():
        Order.objects.create(name=name)
        tasks.use_the_orm.enqueue(f"{name}, ran")
        tasks.use_the_orm.using(key=name, unique=True).enqueue(f"{name}, unique")
        tasks.use_the_orm.using(key=f"{name}!", debounce=0.001).enqueue(f"{name}, debounced")
        last()


def _assert_ran_once(name):
    _work()
    assert _names() == [name, f"{name}, debounced", f"{name}, ran", f"{name}, unique"]
    assert not OutboxRow.objects.exists()


def a_kill_before_the_commit_leaves_neither_rows_nor_tasks():
    _until_killed(lambda: _order("tea", last=_die))
    _work()
    assert (_names(), _stored()) == ([], [])


def a_kill_after_the_commit_loses_no_task():
    with patch.object(Outbox, "move", _die):
        _until_killed(lambda: _order("tea"))
    assert (_names(), OutboxRow.objects.exists()) == (["tea"], True)
    _assert_ran_once("tea")


def a_kill_between_the_two_commits_repeats_no_task():
    with patch.object(Outbox, "_delete", _die):
        _until_killed(lambda: _order("tea"))
    assert (len(_stored()), OutboxRow.objects.exists()) == (3, True)
    _assert_ran_once("tea")


def a_kill_of_a_worker_that_is_sweeping_repeats_no_task():
    def sweep_and_die():
        backend.service.configure(concurrency=0)
        _work()

    with _losing_its_callbacks():
        _order("tea")
    with patch.object(Outbox, "_delete", _die):
        _until_killed(sweep_and_die)
    assert (len(_stored()), OutboxRow.objects.exists()) == (3, True)
    _assert_ran_once("tea")


def a_worker_sweeps_a_database_whose_options_cannot_be_copied():
    with _losing_its_callbacks():
        _order("tea")
    with patch.dict(connections.settings["default"], TLS=ssl.create_default_context()):
        _assert_ran_once("tea")


def a_commit_moves_its_tasks_and_a_savepoint_drops_its_own():
    once = tasks.add.using(key="k", unique=True)
    with transaction.atomic():
        kept = once.enqueue(1)
        with suppress(_RollBack), transaction.atomic():
            dropped = once.using(key="other").enqueue(2)
            _roll_back()
        assert (backend.get_result(kept.id).args, _stored()) == ([1], [])
        assert kept.enqueued_at is not None
    assert (_stored(), OutboxRow.objects.exists()) == ([1], False)
    with pytest.raises(TaskResultDoesNotExist):
        dropped.refresh()


def only_a_new_task_is_announced():
    seen, once = [], tasks.add.using(key="k", unique=True)
    task_enqueued.connect(record := lambda task_result, **_: seen.append(task_result.args))
    with transaction.atomic():
        once.enqueue(1)
        once.enqueue(2)
        assert seen == []
    task_enqueued.disconnect(record)
    assert (seen, _stored()) == ([[1]], [1])


def an_outage_of_the_store_delays_the_task_and_fails_no_commit():
    with patch.object(prepared, "_on_loop", side_effect=Unavailable("away")), transaction.atomic():
        result = tasks.add.using(id="a", key="k", unique=True).enqueue(1)
    assert (_stored(), backend.get_result(result.id).status) == ([], "READY")
    _work()
    assert backend.get_result(result.id).return_value == 1


def a_full_queue_delays_the_task_and_a_full_outbox_refuses_it_in_time():
    backend.service.configure(capacity=2)
    tasks.add.enqueue(1)
    for number in (2, 3, 4):
        with transaction.atomic():
            tasks.add.using(key=number, unique=True).enqueue(number)
    with transaction.atomic(), pytest.raises(QueueFull, match="outbox is at its capacity of 2"):
        tasks.add.using(key=5, unique=True).enqueue(5)
    assert _stored() == [1, 2]
    backend.service.blocking.cancel_many(kind="shop.tasks.add")
    _sweep()
    assert (_stored(), OutboxRow.objects.exists()) == ([1, 2, 3, 4], False)


def a_full_group_holds_up_only_its_own_tasks_and_their_keys():
    backend.service.configure(group_capacity=1)
    with transaction.atomic():
        tasks.add.using(group="full", key="first", unique=True).enqueue(1)
        tasks.add.using(group="full", key="k", unique=True).enqueue(2)
        tasks.add.using(group="other", key="k").enqueue(3)
        tasks.add.using(group="other", key="free", unique=True).enqueue(4)
    assert _stored() == [1, 4]
    backend.service.blocking.cancel_many(kind="shop.tasks.add")
    _sweep()
    assert _stored() == [1, 4, 2, 3]


def a_task_that_was_left_behind_never_replaces_a_later_one():
    later = tasks.add.using(key="k", debounce=600)
    for enqueue in (
        later.enqueue,
        transaction.atomic(later.enqueue),
        lambda number: enqueue_many([call(later, number)]),
    ):
        with _losing_its_callbacks():
            later.enqueue(1)
        enqueue(2)
        _sweep()
        assert _stored(state="Queued") == [2]


def an_id_that_is_taken_is_answered_inside_the_transaction():
    once = tasks.add.using(key="k", unique=True)
    tasks.add.using(id="stored").enqueue(1)
    with transaction.atomic():
        once.using(id="new", key="other").enqueue(1)
        for taken in (once.using(id="stored"), once.using(id="new")):
            assert taken.enqueue(1).id == taken.id
            with pytest.raises(TaskConflict):
                taken.enqueue(2)
        assert OutboxRow.objects.count() == 1
    assert _stored() == [1, 1]


def the_submitting_hooks_run_once_and_in_the_caller():
    tenant, calls = contextvars.ContextVar("tenant", default="nobody"), []

    class Tenants(Hooks):
        def submitting(self, request):
            calls.append(request.id)
            return {"tenant": tenant.get()}

    backend.service.configure(hooks=[Tenants()])
    with _losing_its_callbacks():
        tenant.set("東京 🍵")
        result = tasks.add.using(key="🍵", unique=True).enqueue(1)
    tenant.set("someone else")
    _sweep()
    assert backend.service.blocking.get(result.id).meta == {"tenant": "東京 🍵"}
    assert calls == [result.id]


def a_wake_enqueues_nothing_again():
    backend.service.configure(replay=True)
    result = fans.fan_out.enqueue()
    _work()
    assert backend.get_result(result.id).status == "SUCCESSFUL"
    assert sorted(_stored(kind="shop.tasks.add")) == [1, 2, 3, 4]


def a_backfill_fits_beside_a_checkout():
    assert backend.service.settings.capacity == 1_000_000
    assert enqueue_many(call(tasks.add, number) for number in range(8000)) == 8000
    with transaction.atomic():
        assert enqueue_many(call(tasks.add, number, b=1) for number in range(2500)) == 2500
    tasks.add.enqueue(1)
    assert (backend.service.blocking.count(), OutboxRow.objects.exists()) == (10_501, False)


def a_backfill_in_a_transaction_is_all_or_nothing():
    good = [call(tasks.add, number) for number in range(1001)]
    with transaction.atomic():
        with pytest.raises(InvalidRequest, match=r"input\.args"):
            enqueue_many([*good, call(tasks.add, 1, 2, 3)])
        with pytest.raises(TypeError, match=r"iterable of call\(task"):
            enqueue_many([(1, 2)])
        assert enqueue_many([]) == 0
    assert _stored() == []


def a_backfill_that_half_fits_is_finished_later():
    backend.service.configure(capacity=3)
    with _losing_its_callbacks():
        enqueue_many([call(tasks.add.using(key="k", unique=True), 0)])
        enqueue_many(call(tasks.add.using(key="k"), number) for number in range(1, 5))
    _sweep()
    assert _stored() == [0, 1, 2]
    backend.service.blocking.cancel_many(kind="shop.tasks.add")
    backend.service.blocking.delete_many(kind="shop.tasks.add")
    _sweep()
    assert (_stored(), OutboxRow.objects.exists()) == ([3, 4], False)


def a_backfill_takes_each_tasks_options_and_backend():
    calls = [
        call(tasks.echo.using(group="acme", id="a"), (1, 2), name=b"x"),
        call(tasks.use_the_orm.using(backend="default", priority=7), "tea"),
        call(tasks.transfer.using(backend="inline"), 5, to="bob"),
    ]
    assert enqueue_many(calls) == 3
    second, first = backend.service.blocking.list().tasks
    assert (first.id, first.group, second.priority) == ("a", "acme", 7)
    assert first.input == {"args": [[1, 2]], "kwargs": {"name": "x"}}


def _start_afresh():
    services.forget()
    for model in (Order, OutboxRow):
        model.objects.all().delete()
    blocking = backend.service.blocking
    for kind in {each.kind for each in blocking.list().tasks}:
        blocking.cancel_many(kind=kind)
        blocking.delete_many(kind=kind)


if __name__ == "__main__":
    for name in sys.stdin:
        try:
            _start_afresh()
            globals()[name.strip()]()
            print("null", flush=True)
        except BaseException as error:
            variables = f"{error.__traceback__.tb_next.tb_frame.f_locals!s:.3000}"
            print(json.dumps(traceback.format_exc() + variables), flush=True)
