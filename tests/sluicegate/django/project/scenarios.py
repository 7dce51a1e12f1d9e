"""What a site does, beside a worker of the queues `default` and `mail`.

As a program, it reads the names of scenarios, and answers each with its traceback or with null.
"""

import asyncio
import dataclasses
import json
import os
import pickle
import socket
import sys
import traceback
import uuid
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from unittest.mock import patch

import django
import pytest
from django import template
from django.db import connection, connections, models, transaction
from django.tasks import default_task_backend as backend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.tasks.signals import task_enqueued
from django.test import override_settings
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

import sluicegate
from sluicegate import InvalidRequest, TaskCancelled, TooLarge, call
from sluicegate.django import Backend, task

os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
django.setup()

from shop import tasks  # noqa: E402
from shop.models import Order  # noqa: E402
from shop.tasks import trees  # noqa: E402


class RollBack(Exception):
    pass


def finished(result):
    backend.service.blocking.wait(result.id, timeout=60)
    result.refresh()
    return result


def is_stored(result):
    with suppress(sluicegate.TaskNotFound):
        return bool(backend.service.blocking.get(result.id))
    return False


@contextmanager
def enqueued_signals():
    seen = []

    def record(sender, task_result, **_):
        seen.append((sender, task_result.id))

    task_enqueued.connect(record)
    yield seen
    task_enqueued.disconnect(record)


def an_argument_that_the_function_lacks_is_refused_and_order_is_kept():
    with pytest.raises(InvalidRequest, match=r"input\.kwargs\.currency"):
        tasks.add.enqueue(1, currency="JPY")
    with pytest.raises(InvalidRequest, match=r"input\.args"):
        tasks.add.enqueue(1, 2, 3)
    result = finished(tasks.echo.using(key=42).enqueue(payer="ann", payee="bob"))
    assert [*result.kwargs] == ["payer", "payee"]


def an_argument_that_the_function_needs_is_refused_when_missing_even_under_atomic():
    for args, kwargs, name in [
        ([], {"to": "bob"}, "amount"),
        ([5], {}, "to"),
        ([5], {"to": "bob", "currency": "JPY"}, "currency"),
    ]:
        with pytest.raises(InvalidRequest, match=rf"input\.kwargs\.{name}"):
            tasks.transfer.enqueue(*args, **kwargs)
    assert finished(tasks.transfer.enqueue(to="bob", amount=5)).return_value == [5, "bob"]


def a_task_from_code_that_needs_fewer_arguments_is_held():
    other = sluicegate.Service(backend.service.settings.store)

    @other.task(name="shop.tasks.transfer")
    def transfer(args: list, kwargs: dict): ...

    other.blocking.submit(transfer, {"args": [5], "kwargs": {}}, id="fewer")
    for seen in other.blocking.watch("fewer"):
        assert not seen.done
        if seen.waiting and seen.waiting.reason == "code":
            break
    assert "input.kwargs.to: is required" in seen.waiting.detail
    other.blocking.cancel("fewer")
    other.blocking.close()


def a_result_goes_from_ready_to_successful():
    result = tasks.add.using(priority=7).enqueue(1, b=2)
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value
    assert finished(result).return_value == 3
    assert result == tasks.add.get_result(result.id)
    assert (result.args, result.kwargs, result.task.priority) == ([1], {"b": 2}, 7)
    assert (result.attempts, result.errors, result.backend) == (1, [], "default")
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert len(result.id) < 64


def arguments_make_djangos_round_trip():
    size = models.TextChoices("Size", "LARGE")
    text = "東京 \0 %s '"
    result = tasks.echo.enqueue((1, 2), b"x", size.LARGE, {7: 2**70}, ctx=text, args=1.0)
    expected = [[[1, 2], "x", "LARGE", {"7": 2**70}], {"ctx": text, "args": 1.0}]
    assert finished(result).return_value == expected == [result.args, result.kwargs]


def bad_input_is_refused_before_any_commit():
    with transaction.atomic():
        with pytest.raises(TypeError, match="Unsupported type"):
            tasks.echo.enqueue(datetime.now())
        with pytest.raises(TooLarge):
            tasks.echo.enqueue("x" * 20_000_000)
        with pytest.raises(InvalidRequest, match="NaN"):
            tasks.echo.enqueue(float("nan"))
        with pytest.raises(InvalidRequest, match="key: must not be blank"):
            tasks.echo.using(key=" ").enqueue()
        order = Order.objects.create(name="kept")
    assert Order.objects.filter(id=order.id).exists()


def a_bad_declaration_is_refused_where_it_is_made():
    with pytest.raises(InvalidTask, match="not_a_task: retries"):
        task(retries=-1)(tasks.not_a_task)
    with pytest.raises(InvalidTask, match="needs a plain def"):
        task(process=True)(asyncio.sleep)
    with pytest.raises(InvalidTask, match="declared twice"):
        task(retries=1)(tasks.add.func).enqueue(1)
    with pytest.raises(InvalidTask, match="Queue 'post'"):
        tasks.add.using(queue_name="post")
    with pytest.raises(TypeError, match="'retries': give it to @task"):
        tasks.add.using(retries=3)


def a_commit_keeps_the_task():
    with enqueued_signals() as seen, transaction.atomic():
        result = tasks.name_of.enqueue(Order.objects.create(name="tea").id)
        result.refresh()
        assert (result.status, is_stored(result), seen) == ("READY", False, [])
        assert result.enqueued_at is not None
    assert finished(result).return_value == "tea"


def the_enqueued_signal_follows_each_acceptance():
    once = tasks.add.using(id=uuid.uuid4())
    with enqueued_signals() as seen:
        first = finished(once.enqueue(1))
        assert once.enqueue(1).return_value == 1
        with transaction.atomic():
            second = tasks.add.enqueue(2)
    assert seen == [(Backend, first.id), (Backend, second.id)]


def a_rollback_drops_the_task():
    with enqueued_signals() as seen, suppress(RollBack), transaction.atomic():
        result = tasks.add.enqueue(1)
        raise RollBack
    assert seen == []
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def a_savepoint_drops_only_its_own_task():
    with transaction.atomic():
        kept = tasks.add.enqueue(1)
        with suppress(RollBack), transaction.atomic():
            dropped = tasks.add.enqueue(2)
            raise RollBack
        with pytest.raises(TaskResultDoesNotExist):
            dropped.refresh()
    assert (finished(kept).return_value, is_stored(dropped)) == (1, False)


def on_postgresql_the_task_is_part_of_the_commit():
    with suppress(RollBack), transaction.atomic():
        transaction.on_commit(lambda: (_ for _ in ()).throw(RollBack))  # No later callback runs.
        result = tasks.add.enqueue(1)
    assert is_stored(result) == (connection.vendor == "postgresql")


def on_postgresql_a_commit_wakes_the_workers_once_it_is_over():
    if connection.vendor != "postgresql":
        return
    heard = []
    connection.cursor().execute("LISTEN sluicegate")
    connection.connection.add_notify_handler(lambda notice: heard.append(notice.payload))
    with CaptureQueriesContext(connection) as queries, transaction.atomic():
        with suppress(RollBack), transaction.atomic():
            tasks.add.enqueue(1)
            raise RollBack
        tasks.add.enqueue(2)
        tasks.add.enqueue(3)
    connection.close()
    assert [each["sql"] for each in queries[-2:]] == ["COMMIT", "NOTIFY sluicegate"]
    assert heard.count("") == 1  # A node's own notices carry its name.


def a_manual_transaction_is_followed_from_its_first_statement():
    connection.close()
    try:
        with patch.dict(connection.settings_dict, AUTOCOMMIT=False):
            dropped = tasks.add.enqueue(1)
        transaction.rollback()
        kept = tasks.add.enqueue(2)
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    while not is_stored(kept):  # Only a worker's sweep moves it from the outbox.
        finished(tasks.add.enqueue(0))
    assert finished(kept).return_value == 2
    assert not is_stored(dropped)


def submit_takes_djangos_connection():
    submit = backend.service.blocking.submit
    for each in (connection, connections["default"]):
        if connection.vendor == "postgresql":
            with suppress(RollBack), transaction.atomic():
                stored = submit("shop.tasks.add", {"args": [1]}, connection=each).task
                raise RollBack
            assert not is_stored(stored)
        else:
            elsewhere = sluicegate.Service("postgresql://127.0.0.1:1/unused")
            with pytest.raises(TypeError, match="not to sqlite"):
                elsewhere.blocking.submit(elsewhere.task(lambda: 1, name="x"), connection=each)


def async_code_enqueues_and_reads():
    async def main():
        result = await tasks.use_the_async_orm.aenqueue("async")
        await asyncio.to_thread(backend.service.blocking.wait, result.id)
        await result.arefresh()
        return result, await tasks.use_the_async_orm.aget_result(result.id)

    result, again = asyncio.run(main())
    assert result.status == again.status == "SUCCESSFUL"
    assert Order.objects.filter(name="async").count() == 1


def results_are_found_only_by_their_own_task():
    result = tasks.add.enqueue(1)
    with pytest.raises(TaskResultMismatch):
        tasks.echo.get_result(result.id)
    for unknown in ("nothing", "", "a/b", "\0", "x" * 999, 7, None):
        with pytest.raises(TaskResultDoesNotExist):
            backend.get_result(unknown)


def an_error_has_its_class_and_traceback():
    for message in ("no funds", "", "x\nthis.Declined: x", "long " * 500):
        result = finished(tasks.decline.enqueue(message))
        [error] = result.errors
        assert (result.status, error.exception_class) == ("FAILED", tasks.Declined)
        assert "raise Declined(message)" in error.traceback
    assert finished(tasks.add.enqueue(None)).errors[0].exception_class is TypeError
    [error] = finished(tasks.bad_query.enqueue()).errors
    assert issubclass(error.exception_class, django.db.DatabaseError)


def an_error_of_format_2_has_a_class_that_django_can_import():
    stored = backend.service.blocking.get(finished(tasks.decline.enqueue("no funds")).id)
    for name, expected in {"KeyError": KeyError, "Declined": sluicegate.TaskFailed}.items():
        old = dataclasses.replace(stored, error=sluicegate.TaskError(name, "no funds"))
        [error] = sluicegate.django.results.of(tasks.decline, old).errors
        assert (error.exception_class, error.traceback) == (expected, f"{name}: no funds\n")


def a_message_cannot_choose_what_django_imports():
    for message in ("x\nthis.Declined: x" * 150, "this.Declined: " * 900):
        [error] = finished(tasks.decline.enqueue(message)).errors
        assert error.exception_class is tasks.Declined
    assert "this" not in sys.modules


def retries_show_in_the_context_and_the_result():
    result = finished(tasks.third_time.enqueue())
    assert result.return_value == [result.id, "RUNNING", 2, 3]
    assert [each.traceback.splitlines()[-1] for each in result.errors] == [
        "ValueError: attempt 1",
        "ValueError: attempt 2",
    ]
    assert result.attempts == 3
    assert result.started_at < result.last_attempted_at


def finished_work_is_not_retried_for_its_result():
    result = finished(tasks.return_a_model.enqueue())
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert "the result is not JSON" in result.errors[0].traceback


def a_timeout_fails_the_task():
    assert finished(tasks.too_slow.enqueue()).errors[0].exception_class is TimeoutError


def run_after_holds_a_task_back_and_a_cancel_fails_it():
    tomorrow = timezone.now() + timedelta(days=1)
    result = tasks.add.using(run_after=tomorrow).enqueue(1)
    assert backend.get_result(result.id).task.run_after == tomorrow
    assert backend.service.blocking.get(result.id).waiting.reason == "time"
    backend.service.blocking.cancel(result.id)
    assert [each.exception_class for each in finished(result).errors] == [TaskCancelled]
    assert (result.status, result.attempts) == ("FAILED", 0)


@override_settings(USE_TZ=False)
def without_time_zones_times_are_naive_and_local():
    soon = datetime.now() + timedelta(hours=1)
    result = tasks.add.using(run_after=soon).enqueue(1)
    assert backend.service.blocking.get(result.id).run_at == soon.astimezone()
    assert backend.get_result(result.id).task.run_after == soon
    assert timedelta(minutes=50) < soon - result.enqueued_at <= timedelta(hours=1)


def our_options_reach_the_store():
    later = tasks.add.using(run_after=timezone.now() + timedelta(days=1))
    ours = later.using(key="k", group="acme", note="why", meta={"request": "r-1"})
    with transaction.atomic():
        result = ours.enqueue(1)
    stored = backend.service.blocking.get(result.id)
    assert (stored.key, stored.group, stored.note) == ("k", "acme", "why")
    assert stored.meta["request"] == "r-1"
    with transaction.atomic():
        repeat = ours.using(unique=True).enqueue(1)
    assert backend.get_result(repeat.id).id == result.id


def a_worker_runs_only_its_queues():
    from shop.tasks.mail import send

    waiting = [tasks.render.enqueue(), tasks.add.using(queue_name="gpu").enqueue(1)]
    moved = finished(tasks.render.using(queue_name="mail").enqueue())
    assert (moved.return_value, backend.get_result(moved.id).task.queue_name) == (
        "rendered",
        "mail",
    )
    assert finished(send.enqueue()).return_value == "sent"
    for result in map(backend.get_result, [each.id for each in waiting]):
        assert (result.status, result.task.queue_name) == ("READY", "gpu")


def a_limit_or_a_rate_is_not_split_between_queues():
    for each, option in ((tasks.one_at_a_time, "limit"), (tasks.not_too_often, "rate")):
        with pytest.raises(InvalidTask, match=f"has a {option}, .* cannot be sent to 'mail'"):
            each.using(queue_name="mail").enqueue()
        assert finished(each.using(queue_name="default").enqueue()).status == "SUCCESSFUL"


def any_declared_task_is_found():
    from shop.tasks import mail

    [long] = [each for name, each in vars(mail).items() if name.startswith("a_name")]
    assert finished(long.enqueue()).return_value == "ran"
    assert tasks.usually_inline.enqueue().return_value == os.getpid()
    elsewhere = tasks.usually_inline.using(backend="default").enqueue()
    assert finished(elsewhere).return_value != os.getpid()


def a_task_that_the_worker_never_imported_is_named():
    [error] = finished(tasks.enqueue_a_stranger.enqueue()).errors
    assert error.exception_class is InvalidTask
    assert "shop.stranger.stranger was declared after this worker started" in error.traceback


def a_process_uses_the_orm_and_enqueues():
    order = Order.objects.create(name="from afar")
    _, parent, child, has_orders = finished(tasks.in_a_process.enqueue(order.id)).return_value
    assert (parent, has_orders) == (int(os.environ["WORKER"]), True)
    assert finished(backend.get_result(child)).return_value == "from afar"


def a_task_can_wait_for_a_signal():
    result = tasks.wait_for_approval.enqueue()
    assert next(backend.service.blocking.output(result.id)).value == "waiting"
    assert backend.get_result(result.id).status == "RUNNING"
    backend.service.blocking.signal(result.id, "approval", "yes")
    assert (finished(result).return_value, result.attempts) == ("yes", 1)


def the_worker_sends_started_and_then_finished_once_stored():
    for fails, ending in (
        (False, "SUCCESSFUL SUCCESSFUL NoneType"),
        (True, "FAILED FAILED Declined"),
    ):
        gate = tasks.wait_for_approval.enqueue()  # The receiver signals it last of all.
        result = tasks.watched.enqueue(fails, gate=gate.id)
        finished(gate)
        seen = Order.objects.filter(name__startswith=result.id).order_by("id")
        assert [each.name.partition(" ")[2] for each in seen] == [
            "Backend RUNNING RUNNING NoneType",
            f"Backend {ending}",
        ]


def a_task_leaves_no_broken_connection_to_the_next():
    for spoiler in (tasks.leave_a_transaction_open, tasks.break_the_connection):
        for result in [spoiler.enqueue() for _ in range(12)]:
            finished(result)
        after = [tasks.use_the_orm.enqueue("after") for _ in range(12)]
        assert {finished(each).status for each in after} == {"SUCCESSFUL"}
    assert Order.objects.filter(name="after").count() == 24
    assert not Order.objects.filter(name="left open").exists()


def many_tasks_that_use_the_orm_need_few_connections():
    with transaction.atomic():
        results = [tasks.use_the_orm.enqueue("many") for _ in range(250)]
        results += [tasks.use_the_async_orm.enqueue("many") for _ in range(120)]
    assert [each.errors for each in results if finished(each).errors] == []
    assert Order.objects.filter(name="many").count() == 370
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT FROM pg_stat_activity WHERE datname = current_database()")
            assert cursor.rowcount < 40


def a_task_is_a_handler_in_a_tree():
    result = finished(trees.fan_out.enqueue([1, 2]))
    assert result.return_value == [[2, 4], [3, 5], 3, 10]
    children = backend.service.blocking.list(kind=trees.double, parent=result.id).tasks
    found = [trees.double.get_result(each.id) for each in children]
    assert sorted((each.args, each.task.priority) for each in found) == [([1], 9), ([2], 9)]
    assert finished(trees.book.enqueue("trip")).status == "FAILED"
    assert Order.objects.filter(name="trip undone").count() == 1
    assert finished(trees.count_down.enqueue(2)).return_value == "lift off"


def a_task_is_a_handler_to_the_service():
    blocking = backend.service.blocking
    submission = blocking.submit(call(tasks.add.using(key="sum", queue_name="mail"), 1, b=2))
    assert (submission.task.key, submission.task.kind) == ("sum", "shop.tasks.add:mail")
    assert blocking.result(submission, 60) == 3
    blocking.set_schedule("sum", trees.double, 4, cron="@yearly")
    assert blocking.result(blocking.run_schedule("sum"), 60) == 8
    assert blocking.pause(kind=trees.double).paused
    blocking.resume(kind=trees.double)
    with pytest.raises(InvalidRequest, match=r"input\.kwargs\.c"):
        blocking.submit(call(tasks.add, 1, c=2))
    with pytest.raises(InvalidRequest, match="Unsupported type"):
        blocking.submit(tasks.add, datetime.now())
    with pytest.raises(InvalidRequest, match="key: is set on"):
        blocking.set_schedule("keyed", tasks.add.using(key="k"), 1, cron="@yearly")


def a_task_declares_its_signals():
    result = trees.approve.enqueue()
    with pytest.raises(InvalidRequest, match="is not a signal"):
        backend.service.blocking.signal(result.id, "aproval", True)
    backend.service.blocking.signal(result.id, "approval", True)
    assert finished(result).return_value is True
    assert trees.approve in {trees.approve}


def a_template_does_not_run_a_task():
    name = template.Engine().from_string("{{ task.name }}")
    assert name.render(template.Context({"task": trees.leave})) == "leave"


def a_step_inside_atomic_is_refused():
    result = finished(trees.step_in_atomic.enqueue("in atomic"))
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert "ctx.transaction" in result.errors[0].traceback


def a_spawn_inside_atomic_is_refused():
    result = finished(trees.spawn_in_atomic.enqueue())
    assert "spawn it after the block" in result.errors[0].traceback


def on_postgresql_a_transaction_on_atomic_happens_once():
    if connection.vendor == "postgresql":
        for each in (trees.in_a_transaction, trees.async_in_a_transaction):
            assert finished(each.enqueue(each.name)).status == "SUCCESSFUL"
            assert Order.objects.filter(name=each.name).count() == 1


def on_postgresql_a_dropped_connection_harms_no_later_step():
    if connection.vendor == "postgresql":
        for _ in range(3):
            session = finished(trees.use_the_orm_in_a_step.enqueue()).return_value
            connection.cursor().execute("SELECT pg_terminate_backend(%s, 10000)", [session])
        assert finished(trees.retry_a_step.enqueue()).return_value == [2, 0]


def every_ending_is_announced_with_its_exception():
    backend.service.blocking.pause(group="paused")
    cases = {
        "FAILED SystemExit": trees.leave,
        "FAILED TaskFailed Declined": trees.fail_elsewhere,
        "FAILED TaskFailed Expired": trees.leave.using(group="paused", expires=0.01),
        "FAILED NoneType": trees.leave.using(run_after=timezone.now() + timedelta(days=1)),
    }
    for expected, each in cases.items():
        gate = tasks.wait_for_approval.enqueue()
        result = each.using(note=f"tell {gate.id}").enqueue()
        if each.run_after:
            backend.service.blocking.cancel(result.id)
        seen = finished(gate).return_value
        assert all(word in seen for word in expected.split()), seen


def results_name_their_workers():
    name = f"{socket.gethostname()}:{os.environ['WORKER']}"
    assert finished(tasks.add.enqueue(1)).worker_ids == [name]
    assert finished(tasks.third_time.enqueue()).worker_ids == [name] * 3
    assert finished(trees.name_the_workers.enqueue()).return_value == [name]


def djangos_own_decorator_has_our_options():
    keyed = tasks.add.using(key="k")
    assert (keyed.key, keyed.using(priority=1).key, tasks.add.key) == ("k", "k", None)
    if django.VERSION >= (6, 1):  # This added pickling, and options that are passed on.
        assert pickle.loads(pickle.dumps(keyed)) == keyed
        assert django.tasks.task(timeout=5)(tasks.not_a_task).timeout == 5


if __name__ == "__main__":
    for name in sys.stdin:
        try:
            globals()[name.strip()]()
            print("null", flush=True)
        except BaseException as error:
            variables = f"{error.__traceback__.tb_next.tb_frame.f_locals!s:.3000}"
            print(json.dumps(traceback.format_exc() + variables), flush=True)
