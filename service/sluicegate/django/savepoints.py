"""Lets a worker's threads work inside a test's open transaction, as if it had committed.

A `TestCase` never commits, so no other connection can see its rows. Each thread therefore gets a
Django connection of its own over the test's database session. That connection is in autocommit as
far as Django knows, and its transactions are savepoints. So `atomic` and `on_commit` do in a task
what they do in production, and the test's rollback still removes everything.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any
from unittest.mock import patch

from django.db import connections

_NAME = "sluicegate"


@contextmanager
def shared_with_new_threads() -> Iterator[None]:
    """For the block, a thread that first uses a database joins this thread's transaction on it."""
    sessions = {
        each.alias: (each.connection, threading.RLock())
        for each in connections.all(initialized_only=True)
        if each.in_atomic_block
    }
    create = connections.create_connection
    joined: list[tuple[Any, type]] = []

    def create_connection(alias: str) -> Any:
        connection: Any = create(alias)
        if alias in sessions:
            joined.append((connection, plain := type(connection)))
            connection.__class__ = type(plain.__name__, (_InSavepoints, plain), {})
            connection.join(*sessions[alias])
        return connection

    try:
        with patch.object(connections, "create_connection", create_connection):
            yield
    finally:
        for connection, plain in joined:  # Its thread may outlive the test.
            connection.leave()
            connection.__class__ = plain


class _InSavepoints:
    """A mixin for `DatabaseWrapper`. Threads take turns, by statement or by transaction."""

    connection: Any
    execute_wrappers: list[Any]
    wrap_database_errors: Any
    vendor: str
    autocommit: bool
    run_on_commit: list[Any]
    run_and_clear_commit_hooks: Callable[[], None]

    def join(self, session: Any, turn: threading.RLock) -> None:
        self.connection, self.autocommit = session, True
        self._turn = turn
        self._has_savepoint = self._has_committed = False
        self.execute_wrappers.append(self._execute)

    def leave(self) -> None:
        self.connection = None
        self.execute_wrappers.remove(self._execute)

    def set_autocommit(self, autocommit: bool, *_: Any, **__: Any) -> None:
        self.autocommit = autocommit
        if autocommit and self._has_committed:
            self._has_committed = False
            self.run_and_clear_commit_hooks()

    def commit(self) -> None:
        self._end(is_kept=True)
        self._has_committed = True

    def rollback(self) -> None:
        self._end(is_kept=False)
        self.needs_rollback, self.run_on_commit = False, []

    def close(self) -> None:
        self.rollback()
        self.autocommit = True

    def _execute(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        with self._turn:
            if not self.autocommit:
                self._begin()
            elif self.vendor == "postgresql":  # There, an error would spoil the test's transaction.
                with self.connection.transaction():
                    return execute(*arguments)
            return execute(*arguments)

    def _begin(self) -> None:
        if not self._has_savepoint:
            self._send(f"SAVEPOINT {_NAME}")
            self._has_savepoint = self._turn.acquire()

    def _end(self, *, is_kept: bool) -> None:
        if self._has_savepoint:
            if not is_kept:
                self._send(f"ROLLBACK TO SAVEPOINT {_NAME}")
            self._send(f"RELEASE SAVEPOINT {_NAME}")
            self._has_savepoint = False
            self._turn.release()

    def _send(self, statement: str) -> None:
        with self.wrap_database_errors, closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
