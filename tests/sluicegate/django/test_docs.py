"""The examples of docs/django.md, in a project that `startproject` has just made."""

import re

from tests.support.servers import ROOT, Process

USE = """
from django.contrib.auth.models import User
from django.tasks import default_task_backend
from django.test import Client
from shop.accounts import sign_up
from shop.tasks import export_for
for result in (sign_up("Ann"), export_for("acme")):
    default_task_backend.service.blocking.wait(result.id, 60)
    result.refresh()
    print(result.return_value)
client = Client(headers={"host": "localhost"})
print(client.get("/tasks/").url)
client.force_login(User.objects.create(username="admin", is_staff=True, is_superuser=True))
print(client.get(f"/tasks/tasks/{result.id}").json()["group"])
"""


def test_the_django_page(tmp_path):
    def run(*arguments):
        with Process(*arguments, cwd=tmp_path) as command:
            assert command.wait() == 0, command.output
        return command.output

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "shop")
    files = [("settings.py", "INSTALLED_APPS += ['shop']\n")]
    files += re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", (ROOT / "docs/django.md").read_text())
    for name, source in files:
        with open(tmp_path / (name if "/" in name else f"mysite/{name}"), "a") as file:
            file.write(source)

    run("manage.py", "migrate")
    assert "No changes detected" in run("manage.py", "makemigrations", "--check")
    assert "Ran 1 test" in run("manage.py", "test")
    with Process("manage.py", "sluicegate", "work", cwd=tmp_path) as worker:
        worker.expect("shop.tasks.welcome")
        printed = run("manage.py", "shell", "-v0", "-c", USE).splitlines()
    assert printed == ["Welcome, Ann", "100", "/admin/login/?next=/tasks/", "acme"]
