"""A figure is kept only if the work behind it was really done."""

import time

PATIENCE = 90
POLL_INTERVAL = 0.004


class CheckFailed(Exception):
    pass


def check(condition, complaint):
    if not condition:
        raise CheckFailed(complaint)


def wait_until(condition, complaint):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        check(time.monotonic() < deadline, complaint)
        time.sleep(POLL_INTERVAL)


def check_synchronous_is_full(connection):
    """The setting belongs to a connection, so each contender's own is asked."""
    settings = [
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("journal_mode", "synchronous")
    ]
    check(settings == ["wal", 2], f"not WAL with synchronous=FULL: {settings}")


def check_synchronous_commit(setting):
    check(setting == "on", f"synchronous_commit is {setting}")
