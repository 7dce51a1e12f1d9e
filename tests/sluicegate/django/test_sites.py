"""A new site: its first `migrate`, a neighbour, a second database, and its admin."""

import pytest

from tests.support import postgres
from tests.support.django import Project, new_project, on_postgres, on_sqlite

DATA_MIGRATION = """
from django.db import migrations
from shop.tasks import add

def enqueue(apps, editor):
    add.using(id="plain").enqueue(1)
    add.using(id="unique", key="k", unique=True).enqueue(2)

class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(enqueue)]
"""
STORED = """
from django.tasks import default_task_backend
print(*sorted(each.id for each in default_task_backend.service.blocking.list().tasks))
"""
NEIGHBOUR = """
from django.core.management import call_command
from django.tasks import default_task_backend as backend
from django.test import RequestFactory
from shop.tasks import add
from sluicegate import Access
from sluicegate.django import gateway
import asyncio

def dashboard():
    request = RequestFactory().get("/tasks", headers={"host": "127.0.0.1"})
    raise Exception(gateway.answer(backend, request, "tasks", Access()).text)

service = backend.service
for use in (
    lambda: call_command("migrate"),
    lambda: add.enqueue(1),
    lambda: asyncio.run(service.__aenter__()),
    dashboard,
):
    try:
        use()
    except Exception as error:
        print(error)
"""
WITH_THE_ADMIN = {
    "settings.py": """
INSTALLED_APPS += ["django.contrib.admin", "django.contrib.messages"]
MIDDLEWARE += ["django.contrib.messages.middleware.MessageMiddleware"]
STATIC_URL = "static/"
TEMPLATES = [{
    "BACKEND": "django.template.backends.django.DjangoTemplates",
    "APP_DIRS": True,
    "OPTIONS": {"context_processors": [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
        "django.contrib.messages.context_processors.messages",
    ]},
}]
""",
    "urls.py": "from django.contrib import admin; urlpatterns += [path('admin/', admin.site.urls)]",
}
ADMIN = """
import io
from django.core.management import call_command
from django.contrib.auth.models import Permission, User
from django.test import Client

call_command("migrate", verbosity=0, skip_checks=False)
call_command("dumpdata", stdout=io.StringIO())
for name in ("superuser", "view_task", "steer_task", "change_user"):
    user = User.objects.create(username=name, is_staff=True, is_superuser=name == "superuser")
    user.user_permissions.set(Permission.objects.filter(codename=name))
    (client := Client()).force_login(user)
    link = "/admin/sluicegate/task/"
    page = client.get(link, follow=True)
    print(name, link in client.get("/admin/").text, page.request["PATH_INFO"], page.status_code)
"""


@pytest.mark.parametrize("vendor", ["sqlite", "mariadb", "postgres"])
def test_a_data_migration_enqueues_on_a_new_database(request, tmp_path, vendor):
    with new_project(request, tmp_path, vendor) as project:
        (project.folder / "shop/migrations/0002_enqueue.py").write_text(DATA_MIGRATION)
        project.manage("migrate")
        assert project.shell(STORED) == "plain unique"


def test_a_site_that_is_apart_by_search_path_needs_its_own_store(postgres_address, tmp_path):
    def site(name):
        postgres.execute(postgres_address, f"CREATE SCHEMA {name}")
        options = {"options": f"-c search_path={name}"}
        return Project(tmp_path / name, on_postgres(postgres_address, OPTIONS=options))

    production, staging = site("production"), site("staging")
    production.shell(
        "from django.core.management import call_command; call_command('migrate');"
        "from shop.tasks import add; add.using(id='live').enqueue(1)"
    )
    refusal = "belongs to the site whose tables are in 'production'"
    assert staging.shell(NEIGHBOUR).count(refusal) == 4
    staging.configure(schema="staging_tasks")
    staging.manage("migrate")
    assert (production.shell(STORED), staging.shell(STORED)) == ("live", "")


def test_a_second_sqlite_database_in_a_folder_needs_its_own_store(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path))
    project.manage("migrate")
    project.database["NAME"] = str(tmp_path / "staging.sqlite3")
    assert project.shell(NEIGHBOUR).count("give this one its own 'store'") == 4


def test_the_admin_links_to_the_dashboard_for_those_who_may_open_it(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path))
    for name, source in WITH_THE_ADMIN.items():
        with open(project.folder / name, "a") as file:
            file.write(source)
    assert project.shell(ADMIN).splitlines() == [
        "superuser True /staff/tasks/ 200",
        "view_task True /staff/tasks/ 200",
        "steer_task True /staff/tasks/ 200",
        "change_user False /staff/tasks/ 403",
    ]


MIGRATE_BOTH = """
from django.core.management import call_command
for alias in ("default", "other"):
    call_command("migrate", database=alias, verbosity=0)
"""
SECOND_DATABASE = """
from django.db import transaction
from shop.tasks import add

def enqueue(id, backend="default"):
    try:
        add.using(id=id, backend=backend).enqueue(1)
    except transaction.TransactionManagementError:
        print("refused", id)

with transaction.atomic("other"):
    enqueue("alone")
    enqueue("followed", "other")
    transaction.on_commit(lambda: enqueue("after-other"), using="other")
    with transaction.atomic():  # ATOMIC_REQUESTS nests them so.
        enqueue("inside")
        transaction.on_commit(lambda: enqueue("after-default"))
"""


def test_a_transaction_on_a_database_that_the_backend_does_not_follow_is_refused(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path))
    project.settings["DATABASES"]["other"] = project.database | {"NAME": str(tmp_path / "other")}
    project.configure()
    backends = project.settings["TASKS"]
    backends["other"] = backends["default"] | {"OPTIONS": {"database": "other"}}
    assert project.shell(MIGRATE_BOTH + SECOND_DATABASE + STORED).splitlines() == [
        "refused alone",
        "after-default after-other followed inside",
    ]


WHILE_THE_DASHBOARD_ANSWERS = """
from unittest.mock import patch
from django.contrib.auth.models import User
from django.db import connections
from django.http import HttpResponse
from django.test import Client

def answer(*_):
    return HttpResponse(str([each.connection for each in connections.all()]))

(client := Client()).force_login(User.objects.create_superuser("ann"))
with patch("sluicegate.django.gateway.answer", answer):
    print(client.get("/staff/tasks/").text)
"""


def test_the_dashboard_holds_no_transaction_or_connection_while_it_answers(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path) | {"ATOMIC_REQUESTS": True})
    project.settings["DATABASES"]["other"] = project.database | {"NAME": str(tmp_path / "other")}
    assert project.shell(MIGRATE_BOTH + WHILE_THE_DASHBOARD_ANSWERS) == "[None, None]"
