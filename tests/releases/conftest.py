import shutil
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.releases import format_1, format_2
from tests.support import postgres
from tests.support.releases import FORMAT_1_COMMIT, FORMAT_2_COMMIT, Release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The last release that wrote format 1."""
    return Release.from_commit(FORMAT_1_COMMIT, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def shared_old_program(released):
    with released.program() as program:
        yield program


@pytest.fixture(scope="session")
def released_2(tmp_path_factory):
    """The last release that wrote format 2."""
    return Release.from_commit(FORMAT_2_COMMIT, tmp_path_factory.mktemp("released-2"))


@pytest.fixture(scope="session")
def program_2(released_2):
    with released_2.program() as program:
        yield program


@pytest.fixture(scope="session")
def fill(released, shared_old_program, released_2, program_2):
    return {
        1: partial(format_1.fill, released, shared_old_program),
        2: partial(format_2.fill, released_2, program_2),
    }


@pytest.fixture(scope="session")
def filled_sqlite(fill, tmp_path_factory):
    @cache
    def of_format(format):
        path = tmp_path_factory.mktemp(f"format-{format}") / "tasks.db"
        fill[format](str(path))
        return path

    return of_format


@pytest.fixture(scope="session")
def filled_postgres(fill, postgres_server):
    @cache
    def of_format(format):
        address = databases.enter_context(postgres.fresh_database(postgres_server))
        fill[format](address)
        return address

    with ExitStack() as databases:
        yield of_format


@pytest.fixture
def format():
    """The format of the old stores below. A module or a test may choose another."""
    return 1


@pytest.fixture
def old_sqlite(filled_sqlite, format, tmp_path):
    filled = filled_sqlite(format)
    return str(Path(shutil.copytree(filled.parent, tmp_path / "copy"), filled.name))


@pytest.fixture
def old_postgres(filled_postgres, format, postgres_server, postgres_address):
    filled = filled_postgres(format)
    template, copy = (urlsplit(each).path[1:] for each in (filled, postgres_address))
    postgres.execute(postgres_server, f"DROP DATABASE {copy}")
    postgres.execute(postgres_server, f"CREATE DATABASE {copy} TEMPLATE {template}")
    return postgres_address


@pytest.fixture(params=["sqlite", "postgres"])
def old_store(request, format):
    """A copy of a store that released code filled, of each kind in turn."""
    return request.getfixturevalue(f"old_{request.param}")
