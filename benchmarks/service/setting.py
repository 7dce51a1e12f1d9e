"""The machine and the versions that a run was made on."""

import os
import platform
import re
import sqlite3
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.support.postgres import find_binaries

from .stores import POSTGRES, POSTGRES_SETTINGS

PACKAGES = ["sluicegate", "starlette", "uvicorn", "uvloop", "httptools", "asyncpg", "psycopg"]
PEER_PACKAGES = ["huey", "dbos", "pgqueuer", "procrastinate"]


def file_system():
    """The type of the one that will hold the stores."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def describe(size, engines):
    setting = {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores,"
        f" {_processor()}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {file_system()}",
        "load before": round(os.getloadavg()[0], 2),
        "rounds": f"{size.rounds} of {size.seconds} s",
        "Python": platform.python_version(),
        "wrk": _version_of("wrk"),
        "SQLite": sqlite3.sqlite_version,
    }
    if POSTGRES in engines:
        options = ", ".join(f"{name}={value}" for name, value in POSTGRES_SETTINGS.items())
        setting[POSTGRES] = f"{_version_of(find_binaries() / 'postgres')} ({options})"
    return setting | {name: version(name) for name in PACKAGES + PEER_PACKAGES}


def _processor():
    details = Path("/proc/cpuinfo")
    found = details.exists() and re.search(r"model name\s*: (.+)", details.read_text())
    return found[1] if found else platform.processor()


def _version_of(program):
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return re.search(r"\d+(\.\d+)+", output)[0]
