"""Brings a worker process's log records to the service's own log handlers.

A worker imports the user's module afresh, so it has the handlers that an import sets up, and none
that the host or the command line added. A record therefore goes to each logger's handlers in the
worker if it has any there, and otherwise to that logger's handlers in the service.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sluicegate.execution.processes.messages import Logged
from sluicegate.models.logs import RecentLogs
from sluicegate.models.tasks import LogEntry

MAX_DEPTH = 8


def levels() -> dict[str, int]:
    """The level of each logger that has its own. The root's name is empty."""
    loggers = logging.root.manager.loggerDict.copy()
    found = {name: level for name, each in loggers.items() if (level := getattr(each, "level", 0))}
    return found | {"": logging.root.level}


def handle(logged: Logged, recent: RecentLogs) -> None:
    """The service's side: gives a record to those handlers that the worker has no match for."""
    with suppress(Exception):  # A broken log filter must not fail the task.
        record = logging.makeLogRecord(logged.record)
        recent.add(record)
        logger = logging.getLogger(record.name)
        if not logged.handled_by and not logged.was_observed:
            logger.handle(record)
            return
        handlers = [
            handler
            for each in _chain(logger)
            if each.name not in logged.handled_by
            for handler in each.handlers
        ]
        if not handlers and not logged.handled_by and logging.lastResort:
            handlers = [logging.lastResort]
        for handler in handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


class Forwarder(logging.Handler):
    """The worker's side: a handler on the root logger. `send` says whether the record went."""

    def __init__(self, send: Callable[[Logged | LogEntry], bool]) -> None:
        super().__init__()
        self._send = send
        # For the records that never reach this handler, such as a logger's that does not propagate.
        self.unforwarded = RecentLogs(send)
        self._levels = {"": logging.WARNING}
        # As the last resort, it also gets the records of a logger that does not propagate.
        self._last_resort, logging.lastResort = logging.lastResort, self
        logging.basicConfig = self.out_of_the_way()(logging.basicConfig)

    def emit(self, record: logging.LogRecord) -> None:
        self.unforwarded.discard(record)
        chain = _chain(logging.getLogger(record.name))
        handled_by = [each.name for each in chain if each.handlers not in ([], [self])]
        was_observed = logging.Logger.callHandlers.__module__ != "logging"
        was_sent = self._send(Logged(_fields(record), handled_by, was_observed))
        fallback = None if was_sent or handled_by else self._last_resort
        if fallback and record.levelno >= fallback.level:
            fallback.handle(record)

    @contextmanager
    def out_of_the_way(self) -> Iterator[None]:
        """Takes this handler off the root logger, around an import or a call of `basicConfig`.

        `basicConfig` does nothing if the root has a handler.
        """
        logging.root.removeHandler(self)
        try:
            yield
        finally:
            logging.root.addHandler(self)

    def follow(self, levels: dict[str, int]) -> None:
        """Takes on the service's levels where they changed, so the worker's own stand elsewhere."""
        logging.root.addHandler(self)  # The last job may have configured logging anew.
        if levels != self._levels:
            for name in levels.keys() | self._levels.keys():
                if levels.get(name) != self._levels.get(name):
                    logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
            self._levels = levels


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """The record as plain values, so that reading it runs none of the user's code."""
    try:
        message = record.getMessage()
    except Exception:
        message = f"{_plain(record.msg)} % {_plain(record.args)}"
    fields = vars(record) | {"msg": message, "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        with suppress(Exception):
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: _plain(value) for name, value in fields.items()}


def _plain(value: Any, depth: int = MAX_DEPTH) -> Any:
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    try:
        if depth and type(value) in (list, tuple):
            return type(value)(_plain(each, depth - 1) for each in value)
        if depth and type(value) is dict:
            return {_plain(key, 0): _plain(each, depth - 1) for key, each in value.items()}
        return f"{value!s}"
    except Exception:
        return object.__repr__(value)
