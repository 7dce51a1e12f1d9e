"""The process that keeps a busy PostgreSQL node's lease."""

import math
import os
import select
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from sluicegate.store.postgres.address import PostgresAddress
from sluicegate.store.postgres.connection import TIMEOUT, Connection
from sluicegate.store.postgres.keeper import Keeper
from sluicegate.store.postgres.keeper_process import TIME

PATIENCE = 20


@contextmanager
def keeping(address, timeout, statement="SELECT %s = 'node'"):
    keeper = Keeper(address, statement, "node")
    keeper.note_heartbeat(timeout)
    try:
        yield keeper
    finally:
        keeper.stop()


def is_readable(source):
    return bool(select.select([source], [], [], PATIENCE)[0])


def test_the_keeper_holds_none_of_the_hosts_descriptors():
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)  # As gunicorn does with its listening sockets.
    with keeping("", 600):
        os.close(writing)
        assert is_readable(reading)
    os.close(reading)


def test_the_keeper_ends_with_its_node_while_it_waits_for_an_answer(postgres_address):
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = %s"
    with (
        psycopg.connect(postgres_address, autocommit=True) as connection,
        keeping(postgres_address, 3, "SELECT pg_sleep(600), %s") as keeper,
    ):
        while not connection.execute(waiting, [connection.info.dbname]).rowcount:
            time.sleep(0.01)
        keeper._socket.shutdown(socket.SHUT_WR)
        assert is_readable(keeper._socket)
        assert keeper._socket.recv(1) == b""


def test_the_keeper_tries_again_when_no_answer_comes(postgres_address):
    statement = "SELECT CASE nextval('tries') WHEN 1 THEN pg_sleep(600) IS NULL ELSE %s <> '' END"
    with psycopg.connect(postgres_address, autocommit=True) as connection:
        connection.execute("CREATE SEQUENCE tries")
    with keeping(postgres_address, 1, statement) as keeper:
        assert is_readable(keeper._socket)
        assert keeper.vouched_at() > -math.inf


def test_the_keeper_finds_psycopg_where_its_node_did(postgres_address, monkeypatch):
    packages = str(Path(psycopg.__file__).parents[1])
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each != packages])
    with keeping(postgres_address, 1) as keeper:
        assert is_readable(keeper._socket)
        assert keeper.vouched_at() > -math.inf


def test_many_short_stalls_leave_room_for_the_news_of_a_long_one():
    keeper = Keeper("", "", "node")
    keeper._socket, theirs = socket.socketpair()
    with keeper._socket, theirs:
        keeper._socket.setblocking(False)
        for stall in range(2000):
            with suppress(BlockingIOError):
                theirs.send(TIME.pack(stall), socket.MSG_DONTWAIT)
            keeper.note_heartbeat(12)
        assert keeper.vouched_at() == stall


def test_the_files_of_an_address_are_found_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = PostgresAddress("postgresql://db/app?sslrootcert=ca.pem&passfile=/etc/pgpass")
    options = psycopg.conninfo.conninfo_to_dict(address.conninfo)
    assert (options["sslrootcert"], options["passfile"]) == (f"{tmp_path}/ca.pem", "/etc/pgpass")


async def test_a_silent_first_host_leaves_time_for_the_second(postgres_address):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        both = postgres_address.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        connection = await Connection.open(PostgresAddress(both).conninfo, TIMEOUT)
    assert await connection.fetch("SELECT 1") == [(1,)]
    connection.close()
