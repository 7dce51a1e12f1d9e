"""Tasks as text for a terminal. Whatever a user or a handler wrote goes through `printable`."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click
import msgspec

from sluicegate.tasks import Attempt, Task, TaskError, TaskState

BAR_WIDTH = 24
# Controls, line breaks, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    TaskState.RUNNING: "cyan",
    TaskState.CANCELLING: "yellow",
    TaskState.SUCCEEDED: "green",
    TaskState.FAILED: "red",
    TaskState.CANCELLED: "yellow",
}
_WAITING_FOR = {
    "time": "its time",
    "key": "an earlier task with its key",
    "limit": "its kind's limit",
    "rate": "its kind's rate",
    "node": "a node that has its kind",
    "worker": "a free worker",
}


def printable(text: str) -> str:
    """One line that cannot steer a terminal. The escapes are JSON's, so JSON keeps its value."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\n", "\\n"))


def json_line(value: object) -> str:
    return printable(msgspec.json.encode(value).decode())


def details(task: Task) -> str:
    has_result = task.state is TaskState.SUCCEEDED
    rows = {
        "kind": task.kind,
        "waiting": task.waiting_for and f"for {_WAITING_FOR[task.waiting_for]}",
        "progress": not has_result and _progress(task),
        "input": task.input is not None and json_line(task.input),
        "result": has_result and json_line(task.result),
        "error": _error(task.error),
        "cleanup": not has_result and task.cleanup,
        "note": task.note,
        "meta": task.meta and json_line(task.meta),
        "key": task.key,
        "priority": task.priority,
        "attempt": task.attempt,
        "accepted": _time(task.accepted_at),
        "due": task.waiting_for == "time" and _time(task.run_at),
        "started": _time(task.started_at),
        "ended": _time(task.ended_at),
    }
    lines = [f"  {name:9}{printable(str(value))}" for name, value in rows.items() if value]
    return "\n".join([f"{printable(task.id)}  {_state(task)}", *lines])


def history(attempt: Attempt) -> str:
    heading = (
        f"attempt {attempt.number}  {_time(attempt.started_at)}  {attempt.outcome or 'running'}"
    )
    lines = (attempt.traceback or _error(attempt.error)).splitlines()
    return "\n  ".join([heading, *map(printable, lines)])


def table(tasks: Sequence[Task]) -> str:
    width = max(len("KIND"), *(len(printable(task.kind)) for task in tasks))
    # The id comes last, as only it can be of any width, and it must be whole to be of use.
    rows = (
        f"{_time(task.accepted_at)}  {_state(task, 10)}  {printable(task.kind):{width}}"
        f"  {printable(task.id)}"
        for task in tasks
    )
    return "\n".join([f"{'ACCEPTED':19}  {'STATE':10}  {'KIND':{width}}  ID", *rows])


@contextmanager
def progress_bar() -> Iterator[Callable[[Task], None]]:
    """Shows snapshots on standard error: in place on a terminal, and otherwise a line for each."""
    if not sys.stderr.isatty():
        yield lambda task: click.echo(_status(task), err=True)
        return

    def draw(line: str) -> None:
        # Wrapping is off while it draws, so that the terminal cuts a long line to fit.
        click.echo(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h", nl=False, err=True)

    try:
        yield lambda task: draw(_status(task))
    finally:
        draw("")


def _status(task: Task) -> str:
    if task.waiting_for:
        return f"{_state(task, 10)}  waiting for {_WAITING_FOR[task.waiting_for]}"
    if task.progress is None:
        return _state(task)
    bar = "█" * int(task.progress.fraction * BAR_WIDTH)
    return f"{_state(task, 10)}  {bar:░<{BAR_WIDTH}} {printable(_progress(task))}"


def _progress(task: Task) -> str:
    if task.progress is None:
        return ""
    percent = int(round(task.progress.fraction * 100, 6))  # 99.9% is not yet 100%
    return f"{percent}% {task.progress.message or ''}".rstrip()


def _state(task: Task, width: int = 0) -> str:
    return click.style(task.state.ljust(width), fg=_COLOURS.get(task.state))


def _error(error: TaskError | None) -> str:
    return f"{error.type}: {error.message}" if error else ""


def _time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""
