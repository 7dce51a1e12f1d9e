"""Runs the Django project in tests/sluicegate/django/project, always in other processes."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from tests.support import mariadb, postgres
from tests.support.servers import ROOT, Process, environment

SOURCE = ROOT / "tests/sluicegate/django/project"


class Project:
    def __init__(self, folder, database, **settings):
        self.folder = shutil.copytree(SOURCE, folder / "project")
        self.database = database
        self.settings = {"DATABASES": {"default": database}, **settings}

    def configure(self, **options):
        self.settings["TASKS"] = {
            "default": {
                "BACKEND": "sluicegate.django.Backend",
                "QUEUES": ["default", "mail", "gpu"],
                "OPTIONS": options,
            },
            "inline": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
        }

    def variables(self, **others):
        return {
            "SETTINGS": json.dumps(self.settings),
            "DJANGO_SETTINGS_MODULE": "settings",
            **others,
        }

    def manage(self, *arguments, code=0):
        """Runs a command to its end, and returns its output."""
        with self.start("manage.py", *arguments) as command:
            assert command.wait(110) == code, command.output
        return command.output

    def shell(self, source, code=0):
        return self.manage("shell", "-v0", "--no-imports", "-c", source, code=code).strip()

    def start(self, *arguments, **variables):
        return Process(*arguments, cwd=self.folder, **self.variables(**variables))

    @contextmanager
    def worker(self, *arguments):
        with self.start("manage.py", "sluicegate", "work", *arguments) as worker:
            worker.expect("Sluicegate is running")
            yield worker

    @contextmanager
    def scenarios(self, worker=None, program="scenarios.py"):
        """Gives a function that runs one of a program's, and returns its traceback or None."""

        def run(name):
            print(name, file=site.stdin, flush=True)
            return json.loads(site.stdout.readline())

        with subprocess.Popen(
            [sys.executable, program],
            cwd=self.folder,
            env=environment(**self.variables(WORKER=str(worker and worker.pid))),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as site:
            try:
                yield run
            finally:
                site.kill()


def on_sqlite(folder):
    options = {"timeout": 60, "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"}
    name = str(folder / "shop.sqlite3")
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": name, "OPTIONS": options}


def on_postgres(address, **others):
    parts = urlsplit(address)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password or "",
        "HOST": parts.hostname,
        "PORT": parts.port,
        **others,
    }


@contextmanager
def new_project(request, folder, vendor, **others):
    if vendor == "sqlite":
        yield Project(folder, on_sqlite(folder) | others)
    elif vendor == "mariadb":
        if not mariadb.find_server():
            pytest.skip("MariaDB is not installed")
        with mariadb.throwaway_mariadb() as database:
            yield Project(folder, database | others, BASE_DIR=str(folder))
    else:
        with postgres.fresh_database(request.getfixturevalue("postgres_server")) as address:
            yield Project(folder, on_postgres(address, **others))
