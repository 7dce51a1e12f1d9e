"""Keeps the last records that a handler has logged, in case its attempt does not succeed.

The records come from logging's record factory, since a handler on the root logger would silence
`logging.lastResort` and `basicConfig`. The factory sees a record before the app's filters do, and
those may redact it. So a record is read only once its thread logs another, or the run ends.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from sluicegate.models.tasks import LogEntry
from sluicegate.models.text import storable_text

MAX_ENTRIES = 200
MAX_BYTES = 64 * 1024
MAX_MESSAGE = 8000
MAX_NAME = 200

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_FORMATTER = logging.Formatter()


class _Unread(NamedTuple):
    record: logging.LogRecord
    msg: object
    args: object
    early_message: str | None  # Made at once, if the handler could still change an argument.


class RecentLogs:
    """One run's last log records, from any thread. With `send`, they go there and are not kept."""

    def __init__(self, send: Callable[[LogEntry], object] | None = None) -> None:
        self._entries: deque[LogEntry] = deque(maxlen=MAX_ENTRIES)
        self._unread: dict[int, _Unread] = {}  # By thread.
        self.keep = send or self._entries.append

    def add(self, record: logging.LogRecord) -> None:
        msg, args, thread = record.msg, record.args or (), threading.get_ident()
        is_fixed = type(msg) is str and type(args) is tuple and {*map(type, args)} <= _IMMUTABLE
        new = _Unread(record, msg, record.args, None if is_fixed else _message(record))
        self._read(thread)
        self._unread[thread] = new

    def discard(self, record: logging.LogRecord) -> None:
        """Leaves out a record that this thread has just added."""
        thread = threading.get_ident()
        if (unread := self._unread.get(thread)) and unread.record is record:
            self._unread.pop(thread, None)

    def flush(self) -> None:
        for thread in list(self._unread):
            self._read(thread)

    def as_json(self) -> str | None:
        """The newest entries that fit the limits, oldest first."""
        self.flush()
        entries, size = deque[bytes](), len("[")
        in_order = sorted(self._entries.copy(), key=lambda entry: entry.time)
        for entry in map(msgspec.json.encode, reversed(in_order)):
            if (size := size + len(entry) + len(",")) > MAX_BYTES:
                break
            entries.appendleft(entry)
        return f"[{b','.join(entries).decode()}]" if entries else None

    def _read(self, thread: int) -> None:
        if unread := self._unread.pop(thread, None):
            with suppress(Exception):  # A filter may have left anything in the record.
                self.keep(_entry(unread))


def _entry(unread: _Unread) -> LogEntry:
    record = unread.record
    was_edited = record.msg is not unread.msg or record.args is not unread.args
    message = getattr(record, "message", None if was_edited else unread.early_message)
    message = message or _message(record)  # No formatter has set `record.message`.
    trace = record.exc_text
    if record.exc_info and not trace:
        with suppress(Exception):
            trace = _FORMATTER.formatException(record.exc_info)
    text = "\n".join(filter(None, [message, trace, record.stack_info]))
    return LogEntry(
        datetime.fromtimestamp(record.created, UTC),
        storable_text(record.levelname, MAX_NAME),
        storable_text(record.name, MAX_NAME),
        storable_text(text, MAX_MESSAGE),
    )


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception as error:
        template = record.msg if type(record.msg) is str else object.__repr__(record.msg)
        return f"{template} <formatting raised {type(error).__name__}>"
