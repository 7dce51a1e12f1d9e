"""The port in docs/celery.md, in a project that `startproject` has just made."""

import re

from tests.support.servers import ROOT, Process

TROUBLE = """
import os, time
from django.dispatch import receiver
from django.tasks.signals import task_started

def send_mail(subject, text, sender, to):
    if Context.current().attempt == 1:
        raise ConnectionError

@task(process=True, timeout=0.2)
def stuck():
    time.sleep(600)

@receiver(task_started)
def show(task_result, **_):
    print(f"{task_result.task.name} in {os.getpid()}", flush=True)
"""
USE = """
from django.contrib.auth.models import User
from django.tasks import default_task_backend as backend
from shop import accounts, tasks
blocking = backend.service.blocking
def ended(id):
    blocking.wait(id, 60)
    return backend.get_result(id)

ann, bob = (User.objects.create(username=name, email="a@example.com") for name in ("ann", "bob"))
[weekly] = blocking.schedules()
root = ended(blocking.run_schedule(weekly.name).task.id)
sent = ended(blocking.list(kind=tasks.send).tasks[0].id)
print(weekly.timezone, root.status, sent.attempts, repr(sent.args[1]))
print(ended(tasks.stuck.enqueue().id).errors[0].exception_class.__name__)
print(blocking.get(accounts.remind(ann).id).waiting.reason)
blocking.pause(kind=tasks.render)
print(accounts.backfill(), blocking.count(kind=tasks.render, state="Queued"))
"""


def test_a_celery_project_is_ported(tmp_path):
    def run(*arguments):
        with Process(*arguments, cwd=tmp_path) as command:
            assert command.wait() == 0, command.output
        return command.output

    def add(name, source):
        with open(tmp_path / (name if "/" in name else f"mysite/{name}"), "a") as file:
            file.write(source)

    run("-m", "django", "startproject", "mysite", ".")
    (tmp_path / "shop").mkdir()
    add("shop/__init__.py", "")
    add("settings.py", "INSTALLED_APPS += ['shop']\nTIME_ZONE = 'Asia/Tokyo'\n")
    page = (ROOT / "docs/celery.md").read_text()
    for name, source in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", page):
        add(name, source)
    assert "Ran 1 test" in run("manage.py", "test")

    add("shop/tasks.py", TROUBLE)
    add("settings.py", "TASKS['default']['OPTIONS']['max_tasks_per_process'] = 1\n")
    run("manage.py", "migrate")
    with Process("manage.py", "sluicegate", "work", cwd=tmp_path) as worker:
        worker.expect("Sluicegate is running")
        printed = run("manage.py", "shell", "-v0", "-c", USE).splitlines()
    assert printed == ["Asia/Tokyo SUCCESSFUL 2 'ann, bob'", "TimeoutError", "time", "2 2"]
    assert len(set(re.findall(r"render in (\d+)", worker.output)) - {str(worker.pid)}) == 2
