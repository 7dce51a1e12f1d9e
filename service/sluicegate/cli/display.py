"""Tasks as text for a terminal. Whatever a user or a handler wrote goes through `printable`."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click
import msgspec

from sluicegate.models.tasks import Attempt, Chunk, Step, Task, TaskError, TaskState
from sluicegate.models.text import storable_text

BAR_WIDTH = 24
BRIEF_WIDTH = 80
# Controls, line breaks, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSUCCESSFUL = (TaskState.FAILED, TaskState.CANCELLED)
_IS_COUNT = re.compile(r"\d+ of \d+").fullmatch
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
    "paused": "its kind or group to be resumed",
    "group": "its group's limit or rate",
    "children": "its children",
    "signal": "a signal",
    "quota": "a quota",
    "undo": "its undos",
}


def printable(text: str) -> str:
    """One line that cannot steer a terminal. The escapes are JSON's, so JSON keeps its value."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\n", "\\n"))


def json_line(value: object) -> str:
    return printable(msgspec.json.encode(value).decode())


def details(task: Task, steps: Sequence[Step] = ()) -> str:
    """`steps` are needed only where `may_count_children` is true."""
    has_result = task.state is TaskState.SUCCEEDED
    rows = {
        "kind": task.kind,
        "group": task.group,
        "parent": task.parent and task.parent + (" (this is an undo)" if task.is_undo else ""),
        "waiting": _waiting(task),
        "progress": not has_result and _progress(task, steps),
        "input": task.input is not None and json_line(task.input),
        "result": has_result and json_line(task.result),
        "error": _error(task.error),
        "cleanup": not has_result and task.cleanup,
        "undo": task.undo,
        "note": task.note,
        "meta": task.meta and json_line(task.meta),
        "key": task.key,
        "priority": task.priority,
        "attempt": task.attempt,
        "restarts": task.restarts or None,
        "accepted": local_time(task.accepted_at),
        "due": _reason(task) == "time" and local_time(task.run_at),
        "started": local_time(task.started_at),
        "ended": local_time(task.ended_at),
    }
    lines = [f"  {name:9}{printable(str(value))}" for name, value in rows.items() if value]
    return "\n".join([f"{printable(task.id)}  {_state(task.state)}", *lines])


def history(attempt: Attempt) -> str:
    outcome = attempt.outcome or "running"
    heading = f"attempt {attempt.number}  {local_time(attempt.started_at)}  {outcome}"
    lines = (attempt.traceback or _error(attempt.error)).splitlines()
    return "\n  ".join([heading + _retry(attempt), *logs(attempt), *map(printable, lines)])


def logs(attempt: Attempt) -> list[str]:
    """A message's further lines are indented, so none can pose as another record."""
    lines = []
    for entry in attempt.logs:
        first, *others = entry.message.split("\n")
        lines.append(f"{local_time(entry.time)} {entry.level} {entry.logger}: {first}")
        lines += [f"    {line}" for line in others]
    return list(map(printable, lines))


def _retry(attempt: Attempt) -> str:
    if (retry := attempt.retry) is None:
        return ""
    step = f" from {printable(retry.from_step)}" if retry.from_step else ""
    return f"  (retried by hand{step}{' with a new input' if retry.has_new_input else ''})"


def standing(task: Task) -> str:
    """The task's state, and also what it waits for once started, and how its undos ended."""
    waiting = "" if task.state is TaskState.QUEUED else _waiting(task)
    words = [task.state, waiting and f"waiting {waiting}", task.undo and f"undo {task.undo}"]
    return printable(", ".join(filter(None, words)))


def task_line(task: Task) -> str:
    state = click.style(standing(task), fg=_COLOURS.get(task.state))
    parts = [printable(task.id), printable(task.kind), state, _brief(_error(task.error))]
    return "  ".join(filter(None, parts))


def step_line(step: Step) -> str:
    parts = [f"{step.type} {step.name}", step.state, _outcome(step)]
    return printable("  ".join(filter(None, parts)))


def chunk_line(chunk: Chunk) -> str:
    return printable(chunk.value) if isinstance(chunk.value, str) else json_line(chunk.value)


def task_row(task: Task) -> dict[str, str]:
    return {
        "ACCEPTED": local_time(task.accepted_at),
        "STATE": task.state,
        "KIND": task.kind,
        "GROUP": task.group or "",
        "WAITING": _reason(task) or "",
        "UNDO": task.undo or "",
        "ID": task.id,  # The id comes last, as it can be of any width and must be shown whole.
    }


def step_row(step: Step) -> dict[str, str]:
    return {
        "STARTED": local_time(step.started_at),
        "TYPE": step.type,
        "STATE": step.state,
        "NAME": step.name,
        "OUTCOME": _outcome(step),
    }


def table(rows: Sequence[dict[str, str]]) -> str:
    """Each row has its cells by heading. A column with nothing in it is left out."""
    columns = []
    for heading in rows[0]:
        if any(row[heading] for row in rows):
            cells = [heading, *(_cell(row[heading]) for row in rows)]
            widths = [len(click.unstyle(cell)) for cell in cells]
            widest = max(widths)
            columns.append([c + " " * (widest - w) for c, w in zip(cells, widths, strict=True)])
    return "\n".join("  ".join(line).rstrip(" ") for line in zip(*columns, strict=True))


def _cell(text: str) -> str:
    return _state(text) if isinstance(text, TaskState) else printable(text) or "-"


@contextmanager
def progress_bar() -> Iterator[Callable[[Task | Chunk], None]]:
    """Shows snapshots on standard error: in place on a terminal, and otherwise a line for each.

    Chunks go to standard output, above the bar.
    """
    is_terminal, bar = sys.stderr.isatty(), ""

    def redraw(line: str) -> None:
        if is_terminal:
            # Wrapping is off while it draws, so that the terminal cuts a long line to fit.
            click.echo(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h", nl=False, err=True)

    def draw(item: Task | Chunk) -> None:
        nonlocal bar
        if isinstance(item, Chunk):
            redraw("")
            click.echo(chunk_line(item))
        else:
            bar = _status(item)
            if not is_terminal:
                click.echo(bar, err=True)
        redraw(bar)

    try:
        yield draw
    finally:
        redraw("")


def _reason(task: Task) -> str | None:
    return task.waiting.reason if task.waiting else None


def _waiting(task: Task) -> str:
    if not (reason := _reason(task)):
        return ""
    detail = task.waiting and task.waiting.detail
    return f"for {_WAITING_FOR.get(reason, reason)}" + (f" ({detail})" if detail else "")


def _outcome(step: Step) -> str:
    if step.type == "map":
        states = step.child_states or {}
        others = [f"{states[each]:,} {each}" for each in _UNSUCCESSFUL if each in states]
        return ", ".join([f"{step.children_ended or 0:,} of {step.children or 0:,} ended", *others])
    if step.child:
        return printable(step.child)
    parts = []
    if step.tries and (step.tries > 1 or not step.ended_at):
        parts.append(f"{step.tries:,} {'try' if step.tries == 1 else 'tries'}")
    if step.deadline and not step.ended_at:
        parts.append(f"until {local_time(step.deadline)}")
    if step.error:
        parts.append(_brief(_error(step.error)))
    elif step.result is not None:
        parts.append(_brief(json_line(step.result)))
    return ", ".join(parts)


def _brief(text: str) -> str:
    return printable(storable_text(text, BRIEF_WIDTH))


def _status(task: Task) -> str:
    waiting = printable(_waiting(task))
    if task.progress is None:
        return f"{_state(task.state, 10)}  waiting {waiting}" if waiting else _state(task.state)
    bar = "█" * int(task.progress.fraction * BAR_WIDTH)
    line = f"{_state(task.state, 10)}  {bar:░<{BAR_WIDTH}} {printable(_progress(task))}"
    return f"{line}, waiting {waiting}" if waiting else line


def may_count_children(task: Task) -> bool:
    """Whether the task did not succeed, and its progress has the form of the service's count."""
    message = task.progress.message if task.progress else None
    return task.state in _UNSUCCESSFUL and bool(_IS_COUNT(message or ""))


def _count_of_children(steps: Sequence[Step]) -> str | None:
    """The progress message that the service gives a task whose handler reports none."""
    maps = [step for step in steps if step.type == "map"]
    total = sum(step.children or 0 for step in maps)
    return f"{sum(step.children_ended or 0 for step in maps)} of {total}" if total else None


def _progress(task: Task, steps: Sequence[Step] = ()) -> str:
    if task.progress is None:
        return ""
    if may_count_children(task) and task.progress.message == _count_of_children(steps):
        return f"{task.progress.message} ended"  # "100%" would read as success.
    percent = int(round(task.progress.fraction * 100, 6))  # Rounded down: 99.9% is not 100%.
    return f"{percent}% {task.progress.message or ''}".rstrip()


def _state(state: TaskState, width: int = 0) -> str:
    return click.style(state.ljust(width), fg=_COLOURS.get(state))


def _error(error: TaskError | None) -> str:
    return f"{error.type}: {error.message}" if error else ""


def local_time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""
