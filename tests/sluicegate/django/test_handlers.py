"""How a project's tasks and schedules are found, and run in its ASGI app and its tests."""

import ast
import re
import signal

import httpx2
import pytest

from tests.support.django import Project, new_project, on_sqlite
from tests.support.servers import ROOT

HALF_WAY = """
from django.tasks import default_task_backend, task

@task
def above(): return "above"

service = default_task_backend.service

@task
def below(): return "below"
"""
RESULT = """
from django.tasks import default_task_backend as backend
print(backend.service.blocking.result({}, 60))
"""


@pytest.fixture
def lite(tmp_path):
    return Project(tmp_path, on_sqlite(tmp_path))


def add_to(project, name, source):
    with open(project.folder / name, "a") as file:
        file.write(source)


def test_the_service_can_be_used_half_way_down_a_module_that_the_urlconf_imports(lite):
    add_to(lite, "shop/tasks/half.py", HALF_WAY)
    add_to(lite, "urls.py", "from shop.tasks.half import below\n")
    lite.manage("migrate")
    script = "from shop.tasks.half import service\n"
    script += "sent = service.blocking.submit('shop.tasks.half.below')"
    with lite.worker():  # Its checks import the URLconf first. The shell imports the tasks first.
        assert lite.shell(script + RESULT.format("sent")) == "below"


SCHEDULES = """
from shop.tasks import add
from sluicegate import call
from sluicegate.django import schedule, task

@schedule("0 9 * * *")
@schedule("0 9 * * *", name="berlin", timezone="Europe/Berlin")
@schedule("CRON_TZ=America/Lima 0 9 * * *", name="lima")
@task(priority=5)
def morning(): pass

schedule(every=86_400, name="daily")(call(add, 1, b=2))
"""
SHOW_SCHEDULES = """
from django.tasks import default_task_backend as backend
from shop.tasks import add
from sluicegate.django import schedule
blocking = backend.service.blocking
print(*(f"{each.name}={each.timezone}" for each in blocking.schedules()))
print(blocking.result(blocking.run_schedule("daily"), 60))
for mistake in (lambda: schedule("61 * * * *"), lambda: schedule("@daily")(add.func)):
    try:
        mistake()
    except (TypeError, ValueError) as error:
        print(error)
"""


def test_a_schedule_is_in_the_projects_time_zone_unless_it_says_otherwise(lite):
    add_to(lite, "shop/tasks/timed.py", SCHEDULES)
    lite.manage("migrate")
    with lite.worker():
        zones, result, bad_cron, no_task = lite.shell(SHOW_SCHEDULES).splitlines()
    assert zones.split() == [
        "berlin=Europe/Berlin",
        "daily=UTC",
        "lima=America/Lima",
        "shop.tasks.timed.morning=Asia/Tokyo",
    ]
    assert result == "3"
    assert "61" in bad_cron and "put @schedule above @task" in no_task


UNFIT = """
from sluicegate.django import schedule, task

@task(backend="inline", retries=-1)
def for_another_backend(): pass

@task(limit=1)
def limited(): pass

schedule("@daily")(limited{})
"""


def test_no_task_or_schedule_is_dropped_in_silence(lite):
    module = lite.folder / "shop/tasks/unfit.py"
    module.write_text(UNFIT.format('.using(queue_name="mail")'))
    assert "cannot be sent to 'mail'" in lite.manage("sluicegate", "work", code=1)
    module.write_text(UNFIT.format(""))
    with lite.worker():
        tick = "backend.service.blocking.run_schedule('shop.tasks.unfit.limited')"
        assert lite.shell(RESULT.format(tick)) == "None"


VERSIONED = """
from sluicegate import Context
from sluicegate.django import task

@task
def edited():
    ctx = Context.current().blocking
    return [ctx.step("first", str, {}), ctx.receive("go")]
"""
START = """
from django.tasks import default_task_backend as backend
from shop.tasks.versioned import edited
edited.using(id="t").enqueue()
changes = backend.service.blocking.watch("t")
assert any(task.waiting and task.waiting.reason == "signal" for task in changes)
"""


def test_a_task_that_is_edited_while_it_waits_is_of_another_version(lite):
    module = lite.folder / "shop/tasks/versioned.py"
    module.write_text(VERSIONED.format(1))
    lite.manage("migrate")
    with lite.worker() as worker:
        lite.shell(START)
        worker.signal(signal.SIGTERM)
        worker.wait()
    module.write_text(VERSIONED.format(200))
    with lite.worker():
        go = "backend.service.blocking.signal('t', 'go', 5) and 't'"
        assert lite.shell(RESULT.format(go)) == "['1', 5]"


ASGI = """
from sluicegate.django.asgi import get_asgi_application
application = get_asgi_application()
"""


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_the_asgi_app_runs_tasks_until_it_stops(request, tmp_path, vendor):
    with new_project(request, tmp_path, vendor, ATOMIC_REQUESTS=True) as project:
        add_to(project, "container.py", ASGI)
        project.manage("migrate")
        with project.start("-m", "uvicorn", "container:application", "--port", "0") as server:
            url = server.expect(r"running on (http://\S+)")[1]
            task_id = httpx2.get(f"{url}/order", trust_env=False, timeout=60).text
            script = f"print(backend.get_result({task_id!r}).worker_ids[0].split(':')[-1])"
            printed = project.shell(RESULT.format(repr(task_id)) + script)
            assert printed.split() == ["3", str(server.pid)]
            server.signal(signal.SIGTERM)
            server.expect("Application shutdown complete")
        assert "no task will run here" not in server.output


def test_a_server_with_no_lifespan_is_told_that_no_task_runs(lite):
    add_to(lite, "container.py", ASGI)
    arguments = ("container:application", "--port", "0", "--lifespan", "off")
    with lite.start("-m", "uvicorn", *arguments) as server:
        url = server.expect(r"running on (http://\S+)")[1]
        assert httpx2.get(f"{url}/nowhere", trust_env=False, timeout=60).status_code == 404
        server.expect("no task will run here")


WITH_PYTEST = """
import pytest
from django.tasks import default_task_backend as backend
from shop.models import Order
from shop.tasks import name_of, trees, use_the_orm
from sluicegate.django.testing import run_tasks

@pytest.fixture
def result(db):
    return name_of.enqueue(Order.objects.create(name="tea").id)

def test_in_a_transaction(result):
    with run_tasks():
        tree = trees.fan_out.enqueue([1])
    result.refresh()
    tree.refresh()
    assert (result.return_value, tree.return_value[0], Order.objects.count()) == ("tea", [2], 1)

@pytest.mark.django_db(transaction=True)
def test_with_commits():
    use_the_orm.enqueue("before")
    with run_tasks():
        use_the_orm.enqueue("inside")
    assert sorted(each.name for each in Order.objects.all()) == ["before", "inside"]

def test_leaves_a_task():
    use_the_orm.enqueue("left over")

def test_with_no_database():
    with run_tasks():
        result = trees.double.enqueue(2)
    assert backend.get_result(result.id).return_value == 4
    assert backend.service.blocking.count() == 1
"""


def test_run_tasks_works_with_pytest_django(lite):
    add_to(lite, "test_shop.py", WITH_PYTEST)
    arguments = ("-m", "pytest", "-p", "pytest_django.plugin", "test_shop.py")
    with lite.start(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") as tests:
        assert tests.wait(110) == 0, tests.output
    assert "4 passed" in tests.output


WITH_AN_OUTBOX = """
import django.test
from django.core import mail
from sluicegate.django import options
mail.send_mail("s", "b", "a@example.com", ["b@example.com"])
print(len(mail.outbox), options.is_testing())
"""


def test_a_site_that_keeps_its_mail_in_memory_is_not_taken_for_a_test(lite):
    lite.settings["EMAIL_BACKEND"] = "django.core.mail.backends.locmem.EmailBackend"
    assert lite.shell(WITH_AN_OUTBOX).endswith("1 False")


def test_no_private_name_of_djangos_is_used():
    used, own = set(), {"_current_frames", "_make"}  # These two are Python's.
    for path in ROOT.glob("service/sluicegate/django/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(attr=name, ctx=ast.Store(), value=ast.Name(id="self"))
                ):
                    own.add(name)
                case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(str(name)):
                    used.add(name)
    assert not {name for name in used - own if re.fullmatch(r"_[a-zA-Z]\w*", name)}
