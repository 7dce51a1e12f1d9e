import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.releases.format_1 import fill
from tests.support import postgres
from tests.support.releases import FORMAT_1_COMMIT, Release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The last release that wrote format 1."""
    return Release.from_commit(FORMAT_1_COMMIT, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def shared_old_program(released):
    with released.program() as program:
        yield program


@pytest.fixture(scope="session")
def filled_sqlite(released, shared_old_program, tmp_path_factory):
    path = tmp_path_factory.mktemp("format-1") / "tasks.db"
    fill(released, shared_old_program, str(path))
    return path


@pytest.fixture(scope="session")
def filled_postgres(released, shared_old_program, postgres_server):
    with postgres.fresh_database(postgres_server) as address:
        fill(released, shared_old_program, address)
        shared_old_program.call("connect", postgres_server)  # A template must have no sessions.
        yield address


@pytest.fixture
def old_sqlite(filled_sqlite, tmp_path):
    return str(Path(shutil.copytree(filled_sqlite.parent, tmp_path / "copy"), filled_sqlite.name))


@pytest.fixture
def old_postgres(filled_postgres, postgres_server, postgres_address):
    template, copy = (urlsplit(each).path[1:] for each in (filled_postgres, postgres_address))
    postgres.execute(postgres_server, f"DROP DATABASE {copy}")
    postgres.execute(postgres_server, f"CREATE DATABASE {copy} TEMPLATE {template}")
    return postgres_address


@pytest.fixture(params=["sqlite", "postgres"])
def old_store(request):
    """A copy of a store that the released code filled, of each kind in turn."""
    return request.getfixturevalue(f"old_{request.param}")
