"""The shop's own tests, which `manage.py test` runs."""

from datetime import timedelta

from django.db import transaction
from django.tasks import default_task_backend
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings
from django.utils import timezone

from shop import tasks
from shop.models import Order
from shop.tasks import trees
from sluicegate.django.testing import run_tasks

IMMEDIATE = {"default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}}


def refreshed(result):
    result.refresh()
    return result


def names():
    return sorted(Order.objects.values_list("name", flat=True))


class RunsTasks:
    """What holds in a `TestCase` as in a `TransactionTestCase`."""

    def setUp(self):
        self.order = Order.objects.create(name="tea")
        self.from_set_up = tasks.name_of.enqueue(self.order.id)

    def test_1_leaves_a_task(self):
        self.assertEqual(tasks.use_the_orm.enqueue("left over").status, "READY")

    def test_2_runs_only_its_own_tasks_and_those_of_its_set_up(self):
        with run_tasks():
            tasks.use_the_async_orm.enqueue("coffee")
        self.assertEqual(refreshed(self.from_set_up).return_value, "tea")
        self.assertEqual(names(), ["coffee", "tea"])

    def test_retries_take_no_time_and_transactions_are_real(self):
        with run_tasks():
            result = trees.use_transactions.enqueue(self.order.id)
        self.assertEqual((refreshed(result).status, result.attempts), ("SUCCESSFUL", 3))
        self.assertEqual(names(), ["after commit 3", "attempt 3", "tea", "with commit 3"])

    def test_trees_and_delays_run(self):
        with run_tasks():
            later = timezone.now() + timedelta(days=30)
            tree = trees.fan_out.using(run_after=later).enqueue([1, 2])
            unanswered = trees.approve.enqueue()
            trees.book.enqueue("trip")
            trees.in_a_transaction.enqueue("once")
        self.assertEqual(refreshed(tree).return_value, [[2, 4], [3, 5], 3, 10])
        self.assertEqual(refreshed(unanswered).return_value, "nobody answered")
        self.assertEqual(names(), ["once", "tea", "trip undone"])

    def test_time_can_stand_still_for_a_signal(self):
        with run_tasks(skip_time=False):
            result = trees.approve.enqueue()
        with run_tasks():
            default_task_backend.service.blocking.signal(result.id, "approval", True)
        self.assertIs(refreshed(result).return_value, True)

    def test_the_service_has_a_task_once_its_block_has_ended(self):
        once = tasks.use_the_orm.using(key="k", unique=True)
        with run_tasks():
            with transaction.atomic():
                first = once.enqueue("cancelled")
                self.assertEqual(default_task_backend.service.blocking.count(kind=once), 0)
            default_task_backend.service.blocking.cancel(first.id)
            with transaction.atomic():
                second = once.enqueue("coffee")
            self.assertEqual(once.enqueue("repeated").id, second.id)
            with self.assertNumQueries(0):
                default_task_backend.service.blocking.cancel(tasks.use_the_orm.enqueue("no").id)
        self.assertEqual(names(), ["coffee", "tea"])

    async def test_an_async_test(self):
        async with run_tasks():
            result = await tasks.name_of.aenqueue(self.order.id)
        await result.arefresh()
        self.assertEqual(result.return_value, "tea")

        result = await run_tasks()(tasks.name_of.aenqueue)(self.order.id)  # As a decorator.
        await result.arefresh()
        self.assertEqual(result.return_value, "tea")


class WithNoDatabase(SimpleTestCase):
    def test_a_task_is_enqueued(self):
        self.assertEqual(tasks.add.get_result(tasks.add.enqueue(1).id).args, [1])


class InATransaction(RunsTasks, TestCase):
    def test_a_view_enqueues(self):
        result = default_task_backend.get_result(self.client.get("/order").text)
        self.assertEqual((result.status, result.args), ("READY", [1, 2]))

    def test_the_commit_can_be_acted_out(self):
        with run_tasks(), self.captureOnCommitCallbacks(execute=True):
            result = tasks.add.enqueue(1, 2)
        result.refresh()
        self.assertEqual(result.return_value, 3)

    @override_settings(TASKS=IMMEDIATE)
    def test_another_backend_ignores_our_options(self):
        order = Order.objects.create(name="tea")
        result = tasks.name_of.using(key="k", group="acme").enqueue(order.id)
        self.assertEqual(result.return_value, "tea")


class WithAWorker(RunsTasks, TransactionTestCase):
    def test_tasks_run_on_the_test_database(self):
        with run_tasks(), transaction.atomic():
            result = tasks.in_a_process.enqueue(self.order.id)
        result.refresh()
        self.assertEqual(tasks.name_of.get_result(result.return_value[2]).return_value, "tea")
