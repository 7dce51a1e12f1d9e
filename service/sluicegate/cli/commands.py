"""The commands that ask a running service: submit, show, result, list, watch, cancel and retry."""

import functools
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins

from sluicegate.cli import display, inputs
from sluicegate.cli.exits import Exit, Failure, failure_for
from sluicegate.common.ids import new_id
from sluicegate.common.settings import MAX_SECONDS
from sluicegate.errors import OutcomeUnknown, SluicegateError, TaskCancelled, TaskFailed
from sluicegate.ownership.operations import CANCEL_WAIT, MAX_PAGE_SIZE, PAGE_SIZE
from sluicegate.tasks import Task, TaskId, TaskState

if TYPE_CHECKING:
    from sluicegate.client import Client

LOCAL_URL = "http://127.0.0.1:8000"
PATIENCE = 2  # short, as the usual cause is a wrong address or a service that was never started
FOLLOWING_PATIENCE = 60  # long enough for a restart

_ENDINGS = {TaskState.FAILED: Exit.FAILED, TaskState.CANCELLED: Exit.CANCELLED}


@dataclass(frozen=True)
class _Call:
    """The options that these commands share."""

    url: str
    token: str | None
    patience: float | None
    as_json: bool

    def connect(self, default_patience: float = PATIENCE) -> "Client":
        from sluicegate.client import Client  # here, so that `serve` never imports it

        patience = default_patience if self.patience is None else self.patience
        try:
            client = Client(self.url, token=self.token, patience=patience)
        except ValueError as error:
            raise Failure(f"--{error}") from None
        return click.get_current_context().with_resource(client)

    def print(self, task: Task, **extra: object) -> None:
        text = (
            display.json_line(to_builtins(task) | extra) if self.as_json else display.details(task)
        )
        click.echo(text)

    def follow(self, task_id: TaskId, *, each_as_json: bool = False, **extra: object) -> Exit:
        try:
            with display.progress_bar() as draw:
                for task in self.connect(FOLLOWING_PATIENCE).watch(task_id):
                    if not task.done and (each_as_json or not self.as_json):
                        (self.print if each_as_json else draw)(task)
        except SluicegateError as error:  # as a refusal, it would invite a second submit
            raise Failure(
                f"lost sight of the task; see `sluicegate watch {shlex.quote(task_id)}` ({error})",
                Exit.END_NOT_SEEN,
            ) from None
        self.print(task, **extra)
        return _ENDINGS.get(task.state, Exit.OK)


def _command(name: str) -> Callable[[Callable[..., Exit | None]], click.Command]:
    def declare(function: Callable[..., Exit | None]) -> click.Command:
        @functools.wraps(function)
        def run(
            url: str, token: str | None, patience: float | None, as_json: bool, **rest: Any
        ) -> None:
            try:
                sys.exit(int(function(_Call(url, token, patience, as_json), **rest) or Exit.OK))
            except SluicegateError as error:
                raise failure_for(error) from None
            except KeyboardInterrupt:
                raise Failure("interrupted; that cancels no task", Exit.INTERRUPTED) from None

        command = click.command(name)(run)
        command.params += [
            _setting("url", "The service, with its prefix.", default=LOCAL_URL, show_default=True),
            _setting("token", "The service's bearer token."),
            _setting(
                "patience",
                f"Keep trying this long: {PATIENCE}, or {FOLLOWING_PATIENCE} while following.",
                type=float,
                metavar="SECONDS",
            ),
            click.Option(
                ["--json", "as_json"], is_flag=True, help="Print each task as a line of JSON."
            ),
        ]
        return command

    return declare


def _setting(name: str, help: str, **details: Any) -> click.Option:
    variable = f"SLUICEGATE_{name.upper()}"
    return click.Option([f"--{name}"], envvar=variable, show_envvar=True, help=help, **details)


_id = click.argument("task_id", metavar="ID")
_watch = click.option("--watch", is_flag=True, help="Then follow it to its end, as watch does.")


@_command("submit")
@click.argument("kind", required=False)
@click.option(
    "--input", metavar="JSON", help="The input as JSON; several go in an object, by name."
)
@click.option("--text", help="Or a string, with no JSON quoting.")
@click.option("--input-file", metavar="PATH", help="Or JSON from a file; - is standard input.")
@click.option("--text-file", metavar="PATH", help="Or a string from a file.")
@click.option("--id", "task_id", help="With the same id, submitting again is harmless.")
@click.option("--note", help="A remark to keep with the task.")
@click.option("--priority", default=0, help="Higher runs first.")
@click.option("--delay", type=float, metavar="SECONDS", help="Start after this long.")
@click.option(
    "--run-at",
    metavar="TIME",
    callback=lambda _, __, text: inputs.read_time(text),
    help="Or at this time, such as 2030-01-31T09:00Z.",
)
@click.option("--key", help="Tasks that share a key run one at a time, in order.")
@click.option(
    "--meta",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda _, __, entries: inputs.read_meta(entries),
    help="A string for the handler and for tools. It may be repeated.",
)
@_watch
def submit(
    call: _Call,
    kind: str | None,
    task_id: TaskId | None,
    watch: bool,
    input: str | None,
    text: str | None,
    input_file: str | None,
    text_file: str | None,
    **options: Any,
) -> Exit:
    """Submit a task, and print its id.

    With no KIND, it goes to the default handler. Without --watch, exit code 0 means that the task
    is stored, not that it has run.

    \b
    Examples:
      sluicegate submit --text "Hi there" --watch
      sluicegate submit countdown --input 10 --id launch-1
      sluicegate submit report --input-file order.json --delay 60
    """
    value = inputs.read_input(input=input, text=text, input_file=input_file, text_file=text_file)
    chosen = new_id() if task_id is None else task_id
    try:
        submission = call.connect().submit(kind, value, id=chosen, **options)
    except (OutcomeUnknown, KeyboardInterrupt) as error:
        lost = isinstance(error, OutcomeUnknown)
        raise Failure(
            f"the task may be stored; submit it again with --id {shlex.quote(chosen)}"
            f" ({error if lost else 'interrupted'})",
            Exit.OUTCOME_UNKNOWN if lost else Exit.INTERRUPTED,
        ) from None
    task, accepted = submission.task, submission.accepted or task_id is None
    if watch or not (accepted or call.as_json):
        news = "was accepted" if accepted else f"was already there, and is {task.state}"
        click.echo(f"{display.printable(task.id)} {news}", err=True)
    if watch:
        return call.follow(task.id, accepted=accepted)
    if call.as_json:
        call.print(task, accepted=accepted)
    else:
        click.echo(display.printable(task.id))
    return Exit.OK


@_command("show")
@_id
@click.option("--attempts", is_flag=True, help="Also show each attempt, with its traceback.")
def show(call: _Call, task_id: TaskId, attempts: bool) -> None:
    """Show a task as it is now.

    \b
    Examples:
      sluicegate show launch-1
      sluicegate show launch-1 --attempts --json
    """
    client = call.connect()
    task = client.get(task_id)
    extra = {"attempts": client.attempts(task_id)} if attempts else {}
    call.print(task, **extra)
    if not call.as_json:
        for attempt in extra.get("attempts", ()):
            click.echo(f"\n{display.history(attempt)}")


@_command("result")
@_id
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait at most this long.")
def result(call: _Call, task_id: TaskId, timeout: float | None) -> None:
    """Wait for a task, and print only its result, as JSON.

    Exits with 1 if it failed, 3 if it was cancelled and 9 if the time ran out.

    \b
    Example:
      sluicegate result launch-1 --timeout 60
    """
    if timeout is not None and not 0 <= timeout <= MAX_SECONDS:
        raise Failure("--timeout must be from 0 seconds to 100 years")
    call.connect().get(task_id)  # A wrong address should fail soon.
    try:
        click.echo(display.json_line(call.connect(FOLLOWING_PATIENCE).result(task_id, timeout)))
    except (TaskFailed, TaskCancelled) as error:
        raise Failure(str(error), _ENDINGS[error.task.state]) from None
    except TimeoutError as error:
        raise Failure(str(error), Exit.END_NOT_SEEN) from None


@_command("list")
@click.option("--state", help=f"Only one of {', '.join(TaskState)}.")
@click.option("--kind", help="Only this kind.")
@click.option("--limit", default=PAGE_SIZE, type=click.IntRange(1), help="At most this many.")
def list_tasks(call: _Call, state: str | None, kind: str | None, limit: int) -> None:
    """List tasks, newest first.

    \b
    Examples:
      sluicegate list --state failed
      sluicegate list --kind countdown --limit 1000 --json
    """
    client, cursor = call.connect(), None
    tasks: list[Task] = []
    while len(tasks) < limit:
        size = min(limit - len(tasks), MAX_PAGE_SIZE)
        page = client.list(state=state, kind=kind, cursor=cursor, limit=size)
        tasks += page.tasks
        if (cursor := page.next_cursor) is None:
            break
    if call.as_json:
        for task in tasks:
            call.print(task)
    elif tasks:
        click.echo(display.table(tasks))
    else:
        click.echo("There are no such tasks.", err=True)
    if cursor:
        click.echo(f"These are the newest {limit:,}; see --limit.", err=True)


@_command("watch")
@_id
def watch_task(call: _Call, task_id: TaskId) -> Exit:
    """Follow a task to its end, with a progress bar.

    Exits with 0 if it succeeded, 1 if it failed and 3 if it was cancelled. With --json, it prints
    every snapshot.

    \b
    Example:
      sluicegate watch launch-1 && echo "it worked"
    """
    call.connect().get(task_id)  # a wrong address should fail soon
    return call.follow(task_id, each_as_json=call.as_json)


@_command("cancel")
@_id
@click.option(
    "--wait", default=CANCEL_WAIT, show_default=True, metavar="SECONDS", help="For its cleanup."
)
def cancel(call: _Call, task_id: TaskId, wait: float) -> None:
    """Cancel a task, and wait for its cleanup.

    Exits with 0 only if it is Cancelled: 5 if it ended another way, 9 if it is still Cancelling.

    \b
    Example:
      sluicegate cancel launch-1 --wait 120
    """
    if not 0 <= wait <= MAX_SECONDS:
        raise Failure("--wait must be from 0 seconds to 100 years")
    task = call.connect().cancel(task_id, wait)
    call.print(task)
    if not task.done:
        raise Failure("the cancel is stored, but the task has not ended yet", Exit.END_NOT_SEEN)
    if task.state is not TaskState.CANCELLED:
        raise Failure(f"the task was not cancelled: it is {task.state}", Exit.CONFLICT)


@_command("retry")
@_id
@_watch
def retry(call: _Call, task_id: TaskId, watch: bool) -> Exit:
    """Run a failed or cancelled task again.

    \b
    Example:
      sluicegate retry launch-1 --watch
    """
    task = call.connect().retry(task_id)
    if watch:
        return call.follow(task.id)
    call.print(task)
    return Exit.OK


COMMANDS = (submit, show, result, list_tasks, watch_task, cancel, retry)
