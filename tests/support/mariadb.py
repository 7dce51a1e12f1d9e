"""A throwaway MariaDB on a private socket, from the installed server."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pymysql


def find_server():
    return shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")


@contextmanager
def throwaway_mariadb():
    """Gives an entry of `DATABASES` for an empty database."""
    with tempfile.TemporaryDirectory(prefix="sluicegate-mariadb-") as folder:
        socket = f"{folder}/socket"
        (data := Path(folder, "data")).mkdir()
        options = {
            "datadir": data,
            "socket": socket,
            "tmpdir": folder,
            "user": getpass.getuser(),
            "innodb-log-file-size": "8M",
            "innodb-flush-log-at-trx-commit": 0,
        }
        # With no accounts, the server needs no system tables, and so nothing to install them.
        command = [find_server(), "--no-defaults", "--skip-networking", "--skip-grant-tables"]
        command += [f"--{name}={value}" for name, value in options.items()]
        log = Path(folder, "log")
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
            try:
                with closing(_connect(socket, server, log)) as connection:
                    connection.cursor().execute("CREATE DATABASE shop CHARACTER SET utf8mb4")
                yield {"ENGINE": "django.db.backends.mysql", "NAME": "shop", "HOST": socket}
            finally:
                server.kill()


def _connect(socket, server, log):
    while "ready for connections" not in log.read_text():
        with suppress(subprocess.TimeoutExpired):
            server.wait(0.02)
            raise RuntimeError(f"MariaDB did not start:\n{log.read_text()}")
    return pymysql.connect(unix_socket=socket)
