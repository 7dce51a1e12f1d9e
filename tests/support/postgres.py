"""A throwaway PostgreSQL on loopback, from the installed binaries."""

import asyncio
import glob
import os
import random
import shutil
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

ADDRESS_VARIABLE = "SLUICEGATE_TEST_POSTGRES"


def find_binaries():
    """The folder that holds initdb, or None."""
    on_path = shutil.which("initdb")
    found = [on_path] if on_path else sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
    return Path(found[-1]).resolve().parent if found else None


class ThrowawayPostgres:
    """Use as a context manager. `settings` are server settings, such as `fsync="off"`."""

    def __init__(self, **settings):
        self._settings = settings
        self._binaries = find_binaries()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="sluicegate-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self._create()
        # PostgreSQL cannot bind port 0, so it tries ports below the ephemeral range itself.
        for self.port in random.sample(range(20_000, 30_000), 10):
            try:
                self.start()
                return self
            except subprocess.CalledProcessError:
                log = (self._folder / "log").read_text()
        raise RuntimeError(f"PostgreSQL did not start:\n{log}")

    def __exit__(self, *exception):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

    @property
    def address(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self._settings}
        options = " ".join(f"-c {name}={value}" for name, value in settings.items())
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", f"{options} -k ''")

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def save(self, folder):
        """Leaves the server's log there and, if the server is up, a dump of its database."""
        shutil.copy(self._folder / "log", folder / "postgres.log")
        dump = [self._binaries / "pg_dump", "-f", folder / "postgres.sql", self.address]
        subprocess.run([*dump, "--lock-wait-timeout=10s"], check=False)

    def require_password_of(self, role):
        rules = self._folder / "data" / "pg_hba.conf"
        rules.write_text(f"host all {role} 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        self.stop("fast")
        self.start()

    def _create(self):
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")

    def _run(self, program, *arguments):
        subprocess.run(
            [self._binaries / program, "-D", "data", *arguments],
            cwd=self._folder,
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if program == "pg_ctl" else None,
        )


@contextmanager
def fresh_database(server_address, copy_of=None):
    """The address of a new database on that server, which is empty or a copy of another."""
    name = f"sluicegate_test_{uuid.uuid4().hex}"
    template = urlsplit(copy_of).path[1:] if copy_of else "template1"
    execute(server_address, f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield urlsplit(server_address)._replace(path=f"/{name}").geturl()
    finally:
        execute(server_address, f"DROP DATABASE {name} WITH (FORCE)")


def execute(address, sql):
    """Runs SQL to its end, whether or not the caller is on an event loop."""

    async def connect_and_execute():
        connection = await asyncpg.connect(address)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, connect_and_execute()).result()
