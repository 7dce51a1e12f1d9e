"""The examples of docs/django.md, in a project that `startproject` has just made."""

import re

from tests.support.servers import ROOT, Process

USE = """
from django.contrib.auth.models import User
from django.tasks import default_task_backend
from django.test import Client
from shop.accounts import sign_up, welcome_everyone
from shop.tasks import export_for
for result in (sign_up("Ann"), export_for("acme")):
    default_task_backend.service.blocking.wait(result.id, 60)
    result.refresh()
    print(result.return_value)
blocking = default_task_backend.service.blocking
print(welcome_everyone(), blocking.result(blocking.run_schedule("shop.tasks.export_all"), 60))
client = Client(headers={"host": "localhost"})
print(client.get("/tasks/").url)
client.force_login(User.objects.create(username="admin", is_staff=True, is_superuser=True))
print(client.get(f"/tasks/tasks/{result.id}").json()["group"])
"""
REGISTER = """
    def test_register(self):
        from shop.tasks import User, register
        with run_tasks():
            register.enqueue("Bob")
        self.assertEqual(User.objects.get().username, "Bob")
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
    for name, source in [*files, ("shop/tests.py", REGISTER)]:
        with open(tmp_path / (name if "/" in name else f"mysite/{name}"), "a") as file:
            file.write(source)

    run("manage.py", "migrate")
    assert "No changes detected" in run("manage.py", "makemigrations", "--check")
    assert "Ran 2 tests" in run("manage.py", "test")
    with Process("-m", "uvicorn", "mysite.asgi:application", "--port", "0", cwd=tmp_path) as site:
        site.expect("Application startup complete")
        printed = run("manage.py", "shell", "-v0", "-c", USE).splitlines()
    assert printed == ["Welcome, Ann", "100", "1 30", "/admin/login/?next=/tasks/", "acme"]
