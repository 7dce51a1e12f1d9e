"""The commands about whole tasks: submit, show, result, list, watch, cancel and retry."""

import shlex
from typing import Any

import click

from sluicegate.cli import display, inputs
from sluicegate.cli.asking import (
    ENDINGS,
    FOLLOWING_PATIENCE,
    Call,
    command,
    id_argument,
    if_in_doubt,
    if_service_has_trees,
    watch_option,
)
from sluicegate.cli.bulk_commands import filter_options, roots_option
from sluicegate.cli.drawing import draw_tree
from sluicegate.cli.exits import Exit, Failure
from sluicegate.errors import TaskCancelled, TaskFailed
from sluicegate.models.names import new_id
from sluicegate.models.numbers import MAX_SECONDS
from sluicegate.models.protocol import CANCEL_WAIT, MAX_PAGE_SIZE, PAGE_SIZE
from sluicegate.models.tasks import Task, TaskId, TaskState


@command("submit")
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
@click.option("--group", help="Whose work it is. Groups take turns.")
@click.option(
    "--debounce",
    type=float,
    metavar="SECONDS",
    help="Wait this long, in place of the unstarted task of its kind and key.",
)
@click.option("--unique", is_flag=True, help="Or keep the unfinished task of its kind and key.")
@click.option(
    "--expires", type=float, metavar="SECONDS", help="Fail unless it starts this soon once due."
)
@click.option(
    "--meta",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda _, __, entries: inputs.read_meta(entries),
    help="A string for the handler and for tools. It may be repeated.",
)
@watch_option
def submit(
    call: Call,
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
      sluicegate submit reindex --text acme --group acme --key acme --debounce 30
    """
    value = inputs.read_input(input=input, text=text, input_file=input_file, text_file=text_file)
    chosen = new_id() if task_id is None else task_id
    with if_in_doubt(f"the task may be stored; submit it again with --id {shlex.quote(chosen)}"):
        submission = call.connect().submit(kind, value, id=chosen, **options)
    task = submission.task
    # An id that was made here is already there only after a lost answer. `unique` gives another.
    accepted = submission.accepted or (task_id is None and task.id == chosen)
    if watch or not (accepted or call.as_json):
        news = "was accepted" if accepted else f"was already there, and is {display.standing(task)}"
        click.echo(f"{display.printable(task.id)} {news}", err=True)
    if watch:
        return call.follow(task.id, accepted=accepted)
    if call.as_json:
        call.print(task, accepted=accepted)
    else:
        click.echo(display.printable(task.id))
    return Exit.OK


@command("show")
@id_argument
@click.option("--attempts", is_flag=True, help="Also show each attempt, with its traceback.")
def show(call: Call, task_id: TaskId, attempts: bool) -> None:
    """Show a task as it is now, and draw its tree if it has one.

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
        with if_service_has_trees():
            if lines := draw_tree(client, task):
                click.echo("\n".join(["", *lines]))
        for attempt in extra.get("attempts", ()):
            click.echo(f"\n{display.history(attempt)}")


@command("result")
@id_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait at most this long.")
def result(call: Call, task_id: TaskId, timeout: float | None) -> None:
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
        raise Failure(str(error), ENDINGS[error.task.state]) from None
    except TimeoutError as error:
        raise Failure(str(error), Exit.END_NOT_SEEN) from None


@command("list")
@filter_options()
@roots_option
@click.option("--limit", default=PAGE_SIZE, type=click.IntRange(1), help="At most this many.")
def list_tasks(call: Call, limit: int, **filters: Any) -> None:
    """List tasks, newest first.

    \b
    Examples:
      sluicegate list --state failed --since 2h
      sluicegate list --kind countdown --limit 1000 --json
    """
    client, cursor = call.connect(), None
    tasks: list[Task] = []
    while len(tasks) < limit:
        size = min(limit - len(tasks), MAX_PAGE_SIZE)
        page = client.list(cursor=cursor, limit=size, **filters)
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


@command("watch")
@id_argument
def watch_task(call: Call, task_id: TaskId) -> Exit:
    """Follow a task to its end, with a progress bar and its output.

    Exits with 0 if it succeeded, 1 if it failed and 3 if it was cancelled. With --json, it prints
    every snapshot, and no output.

    \b
    Example:
      sluicegate watch launch-1 && echo "it worked"
    """
    call.connect().get(task_id)  # a wrong address should fail soon
    return call.follow(task_id, each_as_json=call.as_json)


@command("cancel")
@id_argument
@click.option(
    "--wait", default=CANCEL_WAIT, show_default=True, metavar="SECONDS", help="For its cleanup."
)
def cancel(call: Call, task_id: TaskId, wait: float) -> None:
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


@command("retry")
@id_argument
@watch_option
def retry(call: Call, task_id: TaskId, watch: bool) -> Exit:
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
