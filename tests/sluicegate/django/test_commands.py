"""`manage.py`: migrate, check, test, and `sluicegate work` and `serve`."""

import json
import signal
import uuid

import httpx2
import psycopg
import pytest

from tests.support import postgres
from tests.support.django import Project, new_project, on_postgres, on_sqlite

BACKEND = "sluicegate.django.Backend"
PRELUDE = """
from django.db import transaction
from django.tasks import default_task_backend as backend, task_backends
from shop.tasks import *
def finished(result):
    task_backends[result.backend].service.blocking.wait(result.id, 60)
    result.refresh()
    return result.return_value
"""
ADD_IN_A_TRANSACTION = f"""{PRELUDE}
with transaction.atomic():
    result = add.enqueue(1, 2)
print(finished(result))
"""


@pytest.fixture(params=["sqlite", "postgres"])
def project(request, tmp_path):
    with new_project(request, tmp_path, request.param) as project:
        yield project


@pytest.fixture
def lite(tmp_path):
    return Project(tmp_path, on_sqlite(tmp_path))


def test_migrate_makes_the_store_and_serve_runs_only_declared_tasks(project, tmp_path):
    is_sqlite = "sqlite" in project.database["ENGINE"]
    store = tmp_path / "sluicegate.db" if is_sqlite else project.database["NAME"]
    assert f"{store} is up to date" in project.manage("migrate")
    assert (tmp_path / "sluicegate.db").exists() == is_sqlite

    with project.start("manage.py", "sluicegate", "serve", "--port", "0") as server:
        url = server.expect(r"serving (http://\S+)")[1]
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as http:
            body = {"kind": "shop.tasks.add", "input": {"args": [1], "kwargs": {"b": 2}}}
            odd = {"id": "a", "priority": 5000, "meta": {"django.run_after": "soon"}}
            assert http.post("/tasks?wait=60", json=body | odd).json()["result"] == 3
            for kind in ("shop.tasks.not_a_task", "os.getpid", "shop.stranger.stranger"):
                answer = http.post("/tasks", json={"id": "b", "kind": kind})
                assert (answer.status_code, answer.json()["field"]) == (400, "kind")
        server.signal(signal.SIGTERM)
        assert server.wait() == 0


def test_a_stored_task_that_names_another_function_is_never_run(lite, tmp_path):
    lite.manage("migrate")
    script = f"""{PRELUDE}
from sluicegate import Service
other = Service({str(tmp_path / "sluicegate.db")!r})
other.task(name="shop.tasks.not_a_task")(lambda: None)
stored = other.blocking.submit("shop.tasks.not_a_task", priority=100).task
finished(add.enqueue(1))
print(other.blocking.get(stored.id).waiting.reason, Order.objects.count())
backend.get_result(stored.id)
"""
    with lite.worker():
        output = lite.shell(script, code=1)
    assert output.startswith("node 0\n")
    assert "TaskResultDoesNotExist" in output and "no task of this backend" in output


def test_the_test_runner_leaves_the_real_store_alone(project):
    project.database["CONN_MAX_AGE"] = None  # A connection left open would stop the DROP DATABASE.
    project.manage("migrate")
    for arguments in ([], ["--parallel", "2"]):
        output = project.manage("test", "shop.tests", "--noinput", *arguments)
        assert "Ran 19 tests" in output and "Destroying test database" in output
    counts = "print(len(backend.service.blocking.list().tasks), Order.objects.count())"
    assert project.shell(PRELUDE + counts) == "0 0"


def test_an_enqueue_before_migrate_says_what_to_run(postgres_address, tmp_path):
    project = Project(tmp_path, on_postgres(postgres_address))
    assert "run `manage.py migrate`" in project.shell(ADD_IN_A_TRANSACTION, code=1)


@pytest.mark.parametrize(
    "options",
    [
        {"pool": True, "server_side_binding": True, "isolation_level": 4},
        {"options": "-c search_path=public", "connect_timeout": 5, "sslmode": "disable"},
    ],
    ids=["pool", "libpq"],
)
def test_the_databases_options_are_followed(postgres_address, tmp_path, options):
    project = Project(tmp_path, on_postgres(postgres_address))
    project.database["OPTIONS"] = options
    project.manage("migrate")
    with project.worker():
        script = ADD_IN_A_TRANSACTION + "print(backend.service.settings.concurrency)"
        assert project.shell(script) == ("3\n4" if "pool" in options else "3\n10")


def test_a_project_that_has_only_psycopg2_is_told_what_to_install(postgres_address, tmp_path):
    project = Project(tmp_path, on_postgres(postgres_address))
    (project.folder / "psycopg.py").write_text("raise ModuleNotFoundError(name='psycopg')")
    output = project.manage("migrate", code=1)
    assert "install Sluicegate with its [postgres] extra" in output and "Traceback" not in output


def test_the_store_belongs_to_the_assumed_role(postgres_address, tmp_path):
    role = f"shop owner {uuid.uuid4().hex}"
    database = on_postgres(postgres_address, OPTIONS={"assume_role": role})
    postgres.execute(postgres_address, f'CREATE ROLE "{role}" SUPERUSER')
    with psycopg.connect(postgres_address, autocommit=True) as connection:
        try:
            Project(tmp_path, database).manage("migrate")
            owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'sluicegate'"
            assert connection.execute(owners).fetchall() == [(role,)]
        finally:
            connection.execute(f'DROP OWNED BY "{role}" CASCADE; DROP ROLE "{role}"')


def test_addresses_are_built_from_settings_as_people_write_them(lite):
    engine = {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}
    cases = {
        "postgresql:///shop?": {},
        "postgresql://a%40b:p%40ss%2F%23%3F@db:5433/shop?sslmode=require": {
            "USER": "a@b",
            "PASSWORD": "p@ss/#?",
            "HOST": "db",
            "PORT": "5433",
            "OPTIONS": {"sslmode": "require"},
        },
        "postgresql://[::1]/shop?": {"HOST": "::1"},
        "postgresql://u@/shop?host=%2Fcloudsql%2Fp%3Ar%3Ai": {
            "USER": "u",
            "HOST": "/cloudsql/p:r:i",
        },
        "postgresql:///shop?host=a%2Cb&port=5432": {"HOST": "a,b", "PORT": 5432},
        "postgresql://?service=s&passfile=.pass": {
            "NAME": "",
            "OPTIONS": {"service": "s", "passfile": ".pass"},
        },
    }
    lite.configure()
    for index, case in enumerate(cases.values()):
        lite.settings["DATABASES"][f"d{index}"] = engine | case
        lite.settings["TASKS"][f"t{index}"] = {
            "BACKEND": BACKEND,
            "OPTIONS": {"database": f"d{index}"},
        }
    script = "for n in range(6): print(task_backends[f't{n}'].service.settings.store)"
    assert lite.shell(PRELUDE + script).splitlines() == list(cases)


def test_backends_that_share_a_store_keep_their_tasks_apart(lite):
    lite.configure()
    options = {"imports": "shop.stranger", "hooks": ["sluicegate.Hooks"]}
    lite.settings["TASKS"]["reserve"] = {"BACKEND": BACKEND, "QUEUES": [], "OPTIONS": options}
    script = f"""{PRELUDE}
from shop.stranger import stranger
ours = add.using(priority=100).enqueue(1)
print(finished(stranger.using(backend="reserve").enqueue()), add.get_result(ours.id).status)
add.using(backend="reserve", queue_name="any").enqueue(1)
"""
    with lite.worker("--backend", "reserve"):
        output = lite.shell(script, code=1)
    assert output.startswith("found READY\n")
    assert "list the queues in the backend's QUEUES" in output
    assert "try --backend default or reserve" in lite.manage(
        "sluicegate", "work", "--backend", "inline", code=1
    )


def test_higher_priorities_run_first(lite):
    lite.manage("migrate")
    script = "print([use_the_orm.using(priority=n).enqueue(str(n)) for n in (-100, 0, 100)][0].id)"
    last = lite.shell(PRELUDE + script)
    with lite.worker("--concurrency", "1"):
        names = "[each.name for each in Order.objects.order_by('id')]"
        output = lite.shell(f"{PRELUDE}finished(backend.get_result({last!r})); print({names})")
    assert output == "['100', '0', '-100']"


def test_the_workers_options_reach_it(lite, tmp_path):
    store = tmp_path / "other.db"
    with lite.worker("--reload", "--log-format", "json", "--store", store) as worker:
        worker.expect(r"other\.db")
        (lite.folder / "shop/tasks/new.py").write_text(
            "from django.tasks import task\n@task\ndef fresh(): pass\n"
        )
        worker.expect(r"shop\.tasks\.new\.fresh")
    assert "reloading" in json.loads(worker.expect(r"\{.*reloading.*")[0])["message"]


def test_under_debug_a_worker_logs_each_line_once_and_as_json(lite):
    lite.settings["DEBUG"] = True
    with lite.worker("--log-format", "json") as worker:
        lite.shell(PRELUDE + "add.enqueue(1)")
        worker.expect(r"\{.*state=SUCCESSFUL.*\n")
    messages = [json.loads(line)["message"] for line in worker.output.splitlines()]
    assert sum("state=SUCCESSFUL" in each for each in messages) == 1


def test_the_checks_name_what_is_wrong(lite):
    assert "no issues" in lite.manage("check")
    lite.configure(concurency=5)
    lite.settings["INSTALLED_APPS"] = ["django.contrib.auth", "django.contrib.contenttypes", "shop"]
    mistakes = {
        "concurrency must be": {"concurrency": -1},
        "no worker could reach :memory:": {"store": ":memory:"},
        "'other' is not in DATABASES": {"database": "other"},
        "No module named 'nowhere'": {"hooks": ["nowhere.Hook"]},
        "there is no module 'shop.nothing'": {"imports": ["shop.nothing"]},
    }
    for index, options in enumerate(mistakes.values()):
        lite.settings["TASKS"][f"t{index}"] = {"BACKEND": BACKEND, "OPTIONS": options}
    lite.settings["TASKS"]["pg"] = {"BACKEND": BACKEND, "OPTIONS": {"store": "postgresql:///x"}}
    with open(lite.folder / "shop/models.py", "a") as models:  # The import registers the checks.
        models.write("import django.tasks, sys; sys.modules['psycopg'] = None")
    output = lite.manage("check", code=1)
    for expected in (
        "sluicegate.E001",
        "'concurency' is not an option",
        "needs psycopg",
        *mistakes,
    ):
        assert expected in output


def test_a_fault_in_the_dashboard_is_logged(lite):
    script = """
from types import SimpleNamespace
from django.test import RequestFactory
from sluicegate.django import views
from sluicegate.ownership.operations import Operations
import logging, queue
from logging.handlers import QueueHandler
logging.getLogger("sluicegate").addHandler(QueueHandler(records := queue.Queue()))
Operations.attempts = lambda *_: 1 / 0
request = RequestFactory().get("/tasks/a/attempts")
request.user = SimpleNamespace(is_active=True, is_staff=True, has_perm=bool)
print(views.dashboard(request, "tasks/a/attempts").status_code, records.get(timeout=20).message)
"""
    output = lite.shell(script)
    assert output.startswith("500 the dashboard failed to answer '/tasks/a/attempts'")
    assert output.endswith("ZeroDivisionError: division by zero")


def test_migrate_enqueues_and_processes_follow_the_schema_option(postgres_address, tmp_path):
    project = Project(tmp_path, on_postgres(postgres_address))
    project.configure(schema="staging")
    project.manage("migrate")
    with project.worker() as worker, project.scenarios(worker) as run:
        assert run("a_process_uses_the_orm_and_enqueues") is None
        assert project.shell(ADD_IN_A_TRANSACTION) == "3"
    with psycopg.connect(postgres_address) as connection:
        found = connection.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'tasks'")
        assert found.fetchall() == [("staging",)]
