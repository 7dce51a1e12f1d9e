"""Whether the caller is inside a transaction that an enqueue has to follow."""

import traceback
from typing import Any

from django.db import connections, transaction

from sluicegate.django.test_runs import is_testing


def is_in_transaction(connection: Any) -> bool:
    """A `TestCase`'s own transaction does not count, as the code under test has not opened it."""
    if connection.in_atomic_block:
        return not (is_testing() and _is_only_the_tests(connection))
    # `get_autocommit` would open a closed connection, and a test may forbid even the attempt.
    is_open = connection.connection is not None
    return not (connection.autocommit if is_open else connection.settings_dict["AUTOCOMMIT"])


def refuse_another_databases(followed: Any) -> None:
    """Raises if the caller's only transaction is on a database that the backend does not follow.

    The task could start before that commits, and would outlive its rollback.
    """
    for other in connections.all(initialized_only=True):
        if other.in_atomic_block and is_in_transaction(other) and not _is_on_commit(followed):
            raise transaction.TransactionManagementError(
                f"an enqueue cannot be part of this transaction on {other.alias!r}, as its backend"
                f" follows {followed.alias!r}: enqueue to a backend whose OPTIONS['database'] is"
                f" {other.alias!r}, or from transaction.on_commit(..., using={other.alias!r})"
            )


def _is_on_commit(connection: Any) -> bool:
    """`ATOMIC_REQUESTS` runs one database's callbacks inside the next database's transaction."""
    runner = type(connection).run_and_clear_commit_hooks.__code__
    return any(
        frame.f_code is runner and frame.f_locals["self"] is connection
        for frame, _ in traceback.walk_stack(None)
    )


def _is_only_the_tests(connection: Any) -> bool:
    """Django allows a durable block inside a test's own, and inside no other. This sends no SQL."""
    try:
        with transaction.atomic(connection.alias, savepoint=False, durable=True):
            return True
    except RuntimeError:
        return False
