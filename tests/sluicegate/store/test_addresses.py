"""A store's address, as people copy it from a provider, a `.env` file or another tool."""

import os
import shutil
import socket
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest

from sluicegate import Service, StoreError
from sluicegate.store import create_store
from sluicegate.store.address import sqlite_path
from sluicegate.store.postgres.address import PostgresAddress
from tests.support import postgres

URL = "postgresql://me:hunter2@127.0.0.1:{port}/db"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve()


async def refusal(address):
    with pytest.raises(StoreError) as refused:
        await Service(address).migrate()
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))
    assert "\n" not in str(refused.value)
    return str(refused.value)


MISTAKES = {
    f'"{URL}"': "in quotes",
    f"'{URL}'": "in quotes",
    f"“{URL}”": "in quotes",
    '"tasks.db"': "in quotes",
    f"DATABASE_URL={URL}": "NAME=",
    f"export DATABASE_URL='{URL}'": "NAME=",
    "SLUICEGATE_STORE=tasks.db": "NAME=",
    "$DATABASE_URL": "not expanded",
    "${DATABASE_URL}": "not expanded",
    f"psql '{URL}'": "psql",
    "jdbc:postgresql://127.0.0.1:{port}/db?password=hunter2": "jdbc:",
    "Server=127.0.0.1;Uid=me;Pwd=hunter2": "list of settings",
    "SERVER=127.0.0.1;UID=me;PWD=hunter2": "list of settings",
    "User ID=me;Password=hunter2": "list of settings",
    "user=me sslpassword=hunter2": "list of settings",
    '{"username": "me", "password": "hunter2"}': "list of settings",
    "me:hunter2@127.0.0.1:{port}/db": "postgresql://",
    "me:hunter2@127.0.0.1": "postgresql://",
    "postgresql//me:hunter2@127.0.0.1": "postgresql://",
    f"url: {URL}": "postgresql://",
    "localhost:{port}": "postgresql://",
    "redis://:hunter2@127.0.0.1:{port}": "postgresql://",
    "file:tasks.db?mode=rwc": "a file's path",
    " ": "is empty",
    "sqlite://tasks.db": "sqlite:///relative.db",
    "sqlite://": ":memory:",
    "sqlite:///tasks.db?key=hunter2": "no options",
    "postgresql://127.0.0.1:{port}/db;user=me;password=hunter2": "not valid",
    "postgresql://127.0.0.1:{port}/db&password=hunter2": "not valid",
    "postgresql://127.0.0.1:{port}/db password=hunter2": "not valid",
    "postgresql://127.0.0.1:{port}/db?user=me;password=hunter2": "not valid",
    f"{URL}?sslaccept=strict": "no option sslaccept",
    f"{URL}?channelbinding=require": "no option channelbinding",
    "postgresql://me:hunter2%00@127.0.0.1:{port}/db": "not valid",
    "postgresql://me:hunter2%ff@127.0.0.1:{port}/db": "not valid",
    "postgresql://me:hunter2 100%@127.0.0.1:{port}/db": "refused",
    f"{URL}?ssl=true&sslmode=disable": "disagree",
    f"{URL}?ssl=verify-full&sslmode=require": "disagree",
    f"{URL}?ssl=yes": "invalid sslmode",
    f"{URL}?sslrootcert=system&sslmode=require": "needs sslmode=verify-full",
}


@pytest.mark.parametrize(("address", "cause"), MISTAKES.items())
async def test_a_mistake_is_named_and_no_password_is_shown_or_written(address, cause, folder):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = str(not_listening.getsockname()[1])
        assert cause in await refusal(address.replace("{port}", port))
    assert os.listdir(folder) == []


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("sqlite:///tasks.db", "tasks.db"),
        ("sqlite+aiosqlite:///./tasks.db", "tasks.db"),
        ("sqlite:///{folder}/my%20tasks.db", "my tasks.db"),
        ("sqlite:///host=a.db", "host=a.db"),
        ("\ufefftasks.db\r\n", "tasks.db"),
        ("env=prod.db", "env=prod.db"),
        ("ann@work's tasks, 12:30.db", "ann@work's tasks, 12:30.db"),
    ],
)
async def test_a_file_can_be_named_in_these_ways(address, name, folder):
    assert await Service(address.format(folder=folder)).migrate() == str(folder / name)
    assert (folder / name).is_file()


async def test_memory_can_be_named_as_a_url():
    assert await Service("sqlite:///:memory:").migrate() == ":memory:"


@pytest.fixture(scope="module")
def tls():
    """A server with a certificate of its own for `localhost`."""
    if not (postgres.find_binaries() and shutil.which("openssl")):
        pytest.skip("this needs PostgreSQL's binaries and openssl")
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = Path(folder, "server.crt"), Path(folder, "server.key")
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        command += " -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        arguments = [*command.split(), "-out", certificate, "-keyout", key]
        subprocess.run(arguments, check=True, capture_output=True)
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            shutil.chown(key, "nobody")
        settings = {"ssl": "on", "ssl_cert_file": certificate, "ssl_key_file": key, "fsync": "off"}
        with postgres.ThrowawayPostgres(**settings) as server:
            server.certificate = certificate
            yield server


async def ask(address, question):
    """What one of the store's own connections answers, and that connection's socket options."""
    store = create_store(address, "one", lambda: None)
    await store.open()
    try:
        [(answer,)] = await store._writer.fetch(question)
        options = (socket.SOL_SOCKET, socket.SO_KEEPALIVE), (socket.IPPROTO_TCP, socket.TCP_KEEPCNT)
        with socket.socket(fileno=os.dup(store._writer._idle[0]._socket)) as wire:
            return answer, [wire.getsockopt(*each) for each in options]
    finally:
        await store.close()


@pytest.mark.parametrize(
    ("options", "is_encrypted"),
    [
        ("ssl=require", True),
        ("ssl=true&sslmode=require&channel_binding=prefer&gssencmode=disable", True),
        ("ssl=false", False),
        ("schema=public&amp;sslMode=disable", False),
    ],
)
async def test_other_tools_ways_to_ask_for_tls_work(tls, options, is_encrypted):
    question = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert (await ask(f"{tls.address}?{options}", question))[0] is is_encrypted


@pytest.mark.parametrize("options", ["ssl=require", "ssl=true", "requiressl=1"])
async def test_a_server_without_tls_is_refused_when_it_is_asked_for(postgres_address, options):
    assert "does not support SSL" in await refusal(f"{postgres_address}?{options}")


async def test_the_systems_certificates_are_used_and_the_name_is_checked(tls, monkeypatch):
    by_number = f"{tls.address}?sslrootcert=system"
    by_name = by_number.replace("127.0.0.1", "localhost")
    assert "certificate verify failed" in await refusal(by_name)
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.certificate))
    assert await Service(by_name).migrate()
    assert "does not match" in await refusal(by_number)


async def test_keepalives_names_and_settings_reach_the_connection(postgres_address):
    options = (
        "keepalives=1&keepalives_idle=30&keepalives_count=3&tcp_user_timeout=9000&pgbouncer=true"
        "&application_name=billing&client_encoding=LATIN1&options=-c%20work_mem%3D7MB"
        "&search_path=a,%20b&pooler=transaction"
    )
    names = "'{application_name, client_encoding, work_mem, search_path}'::text[]"
    question = f"SELECT array_agg(current_setting(name)) FROM unnest({names}) AS name"
    answer = await ask(f"{postgres_address}?{options}", question)
    assert answer == (["billing", "UTF8", "7MB", "a, b"], [1, 3])


async def test_an_option_that_nobody_knows_is_refused_by_name(postgres_address):
    assert 'parameter "pool_size"' in await refusal(f"{postgres_address}?pool_size=5")


async def test_channel_binding_works_and_refuses_a_login_that_is_not_bound(tls, monkeypatch):
    postgres.execute(tls.address, "CREATE ROLE bound SUPERUSER LOGIN PASSWORD 'hunter2'")
    tls.require_password_of("bound")
    address = tls.address.replace("postgres@", "bound:hunter2@")
    options = "?sslmode=require&channel_binding=require"
    assert (await ask(address + options, "SELECT current_user"))[0] == "bound"

    assert "without channel binding" in await refusal(tls.address + options)
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    assert "channel binding" in await refusal(f"{address}?sslmode=disable")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        pytest.param(":" * 10**6, "limit of 4,096 characters", id="colons"),
        pytest.param(f"a{' ' * 10**6}b", "limit of 4,096 characters", id="spaces"),
        pytest.param("tasks\0.db", "U\\+0000", id="null"),
        pytest.param("sqlite:///tasks%00.db", "U\\+0000", id="encoded null"),
        pytest.param("tasks\ud800.db", "U\\+D800", id="surrogate"),
        pytest.param(f"postgresql://db.invalid:{'9' * 5000}/app", "is not valid", id="long port"),
        pytest.param("postgresql://db.invalid/app?options=\udcff", "is not valid", id="not UTF-8"),
    ],
)
def test_an_address_that_nothing_can_have_is_refused_as_it_is_read(address, cause):
    with pytest.raises(StoreError, match=cause):
        PostgresAddress(address) if address.startswith("postgres") else sqlite_path(address)
