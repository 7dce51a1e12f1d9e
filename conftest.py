"""Options and fixtures that tests/ and verification/ share."""

import asyncio
import functools
import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from sluicegate import Service
from tests.support import postgres

# Django's tasks need Python 3.12. `make compat` runs these tests on the newest Python.
collect_ignore = ["tests/sluicegate/django"] if sys.version_info < (3, 12) else []

# A shell's background job ignores Ctrl-C, and so would the processes to which tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Some services are made on import, so a fixture would be too late to keep them from a real store.
os.environ.pop("SLUICEGATE_STORE", None)

if hasattr(CliRunner(), "mix_stderr"):  # Only click 8.1 mixes the two streams by default.
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)


def pytest_addoption(parser):
    parser.addoption("--claims", action="store_true", help="print each claim and its value")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # Some tests log a lone surrogate, which xdist cannot send to its main process.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each full garbage collection would otherwise walk every test and every imported library."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def postgres_server():
    """The address of a server on which tests may create databases."""
    if address := os.environ.get(postgres.ADDRESS_VARIABLE):
        yield address
    elif postgres.find_binaries():
        with postgres.ThrowawayPostgres(fsync="off", full_page_writes="off") as server:
            yield server.address
    else:
        pytest.skip(f"PostgreSQL is not installed, and {postgres.ADDRESS_VARIABLE} is not set")


@pytest.fixture(scope="session")
def postgres_template(postgres_server):
    """A database with an empty store. Copying it is quicker than making the tables and rules."""
    with postgres.fresh_database(postgres_server) as address, ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, Service(address).migrate()).result()
        yield address


@pytest.fixture
def postgres_store(postgres_server, postgres_template):
    """The address of a database with an empty store."""
    with postgres.fresh_database(postgres_server, copy_of=postgres_template) as address:
        yield address


@pytest.fixture
def postgres_address(postgres_server):
    """The address of an empty database."""
    with postgres.fresh_database(postgres_server) as address:
        yield address


@pytest.fixture
def sqlite_address(tmp_path):
    return str(tmp_path / "tasks.db")


@pytest.fixture(params=["sqlite", "postgres"])
def address(request):
    """An empty store, of each kind in turn."""
    return request.getfixturevalue(
        "sqlite_address" if request.param == "sqlite" else "postgres_store"
    )


@pytest.fixture(autouse=True)
def no_token_from_the_shell(monkeypatch):
    monkeypatch.delenv("SLUICEGATE_TOKEN", raising=False)
