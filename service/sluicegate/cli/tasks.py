"""The commands that submit, read and change single tasks, and that list and count them."""

import shlex
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import click
from msgspec import UNSET, Raw, defstruct, json

from sluicegate.cli import display
from sluicegate.cli.drawing import draw_tree
from sluicegate.cli.exits import Exit, Failure, failure_for
from sluicegate.cli.flags import flags_for, input_flags, pop_value, value_flags
from sluicegate.cli.remote import (
    ENDINGS,
    FOLLOWING_PATIENCE,
    Remote,
    command,
    following,
    id_argument,
    if_in_doubt,
    watch_option,
)
from sluicegate.errors import InvalidRequest, SluicegateError, TaskCancelled, TaskFailed
from sluicegate.models.filters import FILTERS
from sluicegate.models.names import new_id
from sluicegate.models.numbers import MAX_SECONDS
from sluicegate.models.options import json_fields
from sluicegate.models.protocol import CANCEL_WAIT, MAX_CHUNK, MAX_PAGE_SIZE, PAGE_SIZE
from sluicegate.models.submits import SUBMIT_OPTIONS, TaskRequest
from sluicegate.models.tasks import Task, TaskId, TaskState

_PROGRESS_STEP = 10_000

_roots = click.option("--roots", is_flag=True, help="Leave out children and undos.")


@command("submit")
@click.argument("kind", required=False)
@input_flags()
@flags_for(SUBMIT_OPTIONS)
@watch_option
def submit(
    remote: Remote, kind: str | None, id: TaskId | None, watch: bool, **options: Any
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
    value = pop_value(options, "input", "--input")
    chosen = new_id() if id is None else id
    with if_in_doubt(f"the task may be stored; submit it again with --id {shlex.quote(chosen)}"):
        submission = remote.connect().submit(kind, value, id=chosen, **options)
    task = submission.task
    # A duplicate of an id made here is our own resend. With `unique`, the task has another id.
    accepted = submission.accepted or (id is None and task.id == chosen)
    if watch or not (accepted or remote.as_json):
        news = "was accepted" if accepted else f"was already there, and is {display.standing(task)}"
        click.echo(f"{display.printable(task.id)} {news}", err=True)
    return remote.print_submitted(task, accepted=accepted, watch=watch)


@command("submit-all")
@click.argument("file", type=click.File("rb"))
def submit_all(remote: Remote, file: BinaryIO) -> None:
    """Submit a task for each line of FILE, waiting for room, and print how many were new.

    A line is a JSON object with a kind, an input and any of the options of a submit. The FILE -
    is standard input. Half of the service's capacity is left to others.

    \b
    Example:
      echo '{"kind": "countdown", "input": 3, "id": "launch-1"}' | sluicegate submit-all -
    """
    stored = 0

    def progress(count: int) -> None:
        nonlocal stored
        if count // _PROGRESS_STEP > stored // _PROGRESS_STEP:
            click.echo(f"{count:,} are stored", err=True)
        stored = count

    def stopped(failure: Failure) -> Failure:
        where = f"at task {stored + 1:,}; those before it are stored"
        return Failure(f"{failure.message} ({where})", Exit(failure.exit_code))

    try:
        new = remote.connect(FOLLOWING_PATIENCE).submit_all(_read_lines(file), progress=progress)
    except SluicegateError as error:
        raise stopped(failure_for(error)) from None
    except KeyboardInterrupt:
        raise stopped(Failure("interrupted", Exit.INTERRUPTED)) from None
    click.echo(display.json_line({"count": new}) if remote.as_json else new)


def _read_lines(file: BinaryIO) -> Iterator[TaskRequest]:
    fields = [("kind", str | None, None), ("input", Raw, UNSET), *json_fields(SUBMIT_OPTIONS)]
    shape = defstruct("Line", fields, bases=(TaskRequest,), frozen=True, forbid_unknown_fields=True)
    decode = json.Decoder(shape).decode
    for number, line in enumerate(file, start=1):
        if text := line.removeprefix(BOM_UTF8).strip():
            try:
                request = decode(text)
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"line {number:,}: {error}") from None
            yield cast(TaskRequest, request)


@command("show")
@id_argument
@click.option("--attempts", is_flag=True, help="Show each attempt, with its traceback and logs.")
def show(remote: Remote, task_id: TaskId, attempts: bool) -> None:
    """Show a task as it is now, and draw its tree if it has one.

    If its last attempt did not succeed, this also shows what that attempt logged.

    \b
    Examples:
      sluicegate show launch-1
      sluicegate show launch-1 --attempts --json
    """
    client = remote.connect()
    task = client.get(task_id)
    extra = {"attempts": client.attempts(task_id)} if attempts else {}
    remote.print(task, **extra)
    if not remote.as_json:
        if lines := draw_tree(client, task):
            click.echo("\n".join(["", *lines]))
        for attempt in extra.get("attempts", ()):
            click.echo(f"\n{display.history(attempt)}")
        if not attempts and (task.error or task.state is TaskState.CANCELLED):
            for last in client.attempts(task_id)[-1:]:
                if lines := display.logs(last):
                    click.echo("\n  ".join([f"\nattempt {last.number} logged", *lines]))


@command("result")
@id_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait at most this long.")
def result(remote: Remote, task_id: TaskId, timeout: float | None) -> None:
    """Wait for a task, and print only its result, as JSON.

    Exits with 1 if it failed, 3 if it was cancelled and 9 if the time ran out.

    \b
    Example:
      sluicegate result launch-1 --timeout 60
    """
    _check_seconds("--timeout", timeout or 0)
    try:
        click.echo(display.json_line(remote.connect_to_follow(task_id).result(task_id, timeout)))
    except (TaskFailed, TaskCancelled) as error:
        raise Failure(str(error), ENDINGS[error.task.state]) from None
    except TimeoutError as error:
        raise Failure(str(error), Exit.END_NOT_SEEN) from None


@command("list")
@flags_for(FILTERS)
@_roots
@click.option("--limit", default=PAGE_SIZE, type=click.IntRange(1), help="At most this many.")
def list_tasks(remote: Remote, limit: int, **filters: Any) -> None:
    """List tasks, newest first.

    \b
    Examples:
      sluicegate list --state failed --since 2h
      sluicegate list --kind countdown --limit 1000 --json
    """
    client, cursor = remote.connect(), None
    tasks: list[Task] = []
    while len(tasks) < limit:
        size = min(limit - len(tasks), MAX_PAGE_SIZE)
        page = client.list(cursor=cursor, limit=size, **filters)
        tasks += page.tasks
        if (cursor := page.next_cursor) is None:
            break
    remote.print_all(tasks, display.task_row, "There are no such tasks.")
    if cursor:
        click.echo(f"These are the newest {limit:,}; see --limit.", err=True)


@command("count")
@flags_for(FILTERS)
@_roots
def count(remote: Remote, **filters: Any) -> None:
    """Print how many tasks match.

    \b
    Example:
      sluicegate count --state failed --since 2h
    """
    total = remote.connect().count(**filters)
    click.echo(display.json_line({"count": total}) if remote.as_json else total)


@command("watch")
@id_argument
def watch_task(remote: Remote, task_id: TaskId) -> Exit:
    """Follow a task to its end, with a progress bar and its output.

    Exits with 0 if it succeeded, 1 if it failed and 3 if it was cancelled. With --json, it prints
    every snapshot, and no output.

    \b
    Example:
      sluicegate watch launch-1 && echo "it worked"
    """
    remote.connect().get(task_id)  # A wrong address should fail soon.
    return remote.follow(task_id, each_as_json=remote.as_json)


@command("cancel")
@id_argument
@click.option(
    "--wait", default=CANCEL_WAIT, show_default=True, metavar="SECONDS", help="For its cleanup."
)
def cancel(remote: Remote, task_id: TaskId, wait: float) -> None:
    """Cancel a task, and wait for its cleanup.

    Exits with 0 only if it is Cancelled: 5 if it ended another way, 9 if it is still Cancelling.

    \b
    Example:
      sluicegate cancel launch-1 --wait 120
    """
    _check_seconds("--wait", wait)
    task = remote.connect().cancel(task_id, wait)
    remote.print(task)
    if not task.done:
        raise Failure("the cancel is stored, but the task has not ended yet", Exit.END_NOT_SEEN)
    if task.state is not TaskState.CANCELLED:
        raise Failure(f"the task was not cancelled: it is {task.state}", Exit.CONFLICT)


@command("retry")
@id_argument
@click.option("--from-step", metavar="NAME", help="Forget this record, and all later ones.")
@input_flags()
@watch_option
def retry(remote: Remote, task_id: TaskId, from_step: str | None, watch: bool, **ways: Any) -> Exit:
    """Run a failed, cancelled or held task again, with another input if one is given.

    \b
    Examples:
      sluicegate retry launch-1 --watch
      sluicegate retry report-1 --from-step render --input-file fixed.json
    """
    value = pop_value(ways, "input", "--input")
    task = remote.connect().retry(task_id, from_step=from_step, input=value)
    if watch:
        return remote.follow(task.id)
    remote.print(task)
    return Exit.OK


@command("signal")
@id_argument
@click.argument("name")
@click.argument("value", required=False)
@value_flags("value")
@click.option("--signal-id", help="With the same id, sending again is harmless.")
def signal(remote: Remote, task_id: TaskId, name: str, signal_id: str | None, **ways: Any) -> None:
    """Send a task a value, which its handler receives by NAME.

    VALUE is JSON, and null if it is left out. Exit code 0 means that the signal is stored.

    \b
    Examples:
      sluicegate signal report-1 approval true
      sluicegate signal report-1 comment --text "Looks good"
    """
    given = pop_value(ways, "value", "VALUE")
    chosen = new_id() if signal_id is None else signal_id
    with if_in_doubt(
        f"the signal may be stored; send it again with --signal-id {shlex.quote(chosen)}"
    ):
        is_new = remote.connect().signal(
            task_id, name, None if given is UNSET else given, signal_id=chosen
        )
    accepted = is_new or signal_id is None
    if remote.as_json:
        click.echo(display.json_line({"signal_id": chosen, "accepted": accepted}))
    elif not accepted:
        click.echo("That signal was already there.", err=True)


@command("ask")
@id_argument
@click.argument("name")
@click.argument("value", required=False)
@value_flags("value")
@click.option("--signal-id", help="With the same id, asking again gets the same reply.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait no longer for the reply.")
def ask(
    remote: Remote,
    task_id: TaskId,
    name: str,
    signal_id: str | None,
    timeout: float | None,
    **ways: Any,
) -> None:
    """Send a task a value, and print its handler's reply as JSON.

    VALUE is JSON, and null if it is left out. Exit code 1 means that the task rejected it.

    \b
    Examples:
      sluicegate ask chat-1 say --text "Hello"
    """
    given = pop_value(ways, "value", "VALUE")
    chosen = new_id() if signal_id is None else signal_id
    advice = f"ask again with --signal-id {shlex.quote(chosen)}"
    try:
        with if_in_doubt(f"the request may be stored; {advice}"):
            reply = remote.connect().ask(
                task_id, name, None if given is UNSET else given, signal_id=chosen, timeout=timeout
            )
    except TimeoutError:
        raise Failure(f"the request has no reply yet; {advice}", Exit.END_NOT_SEEN) from None
    click.echo(display.json_line(reply))


@command("output")
@id_argument
@click.option(
    "--after",
    default=0,
    type=click.IntRange(0, MAX_CHUNK),
    metavar="NUMBER",
    help="Start after this chunk.",
)
def output(remote: Remote, task_id: TaskId, after: int) -> None:
    """Print a task's output, a line for each chunk, until the task is done.

    Exits with 0 once it has printed everything, however the task ended.

    \b
    Examples:
      sluicegate output report-1
      sluicegate output report-1 --after 20 --json
    """
    client = remote.connect_to_follow(task_id)
    with following("output", task_id):
        for chunk in client.output(task_id, after):
            click.echo(display.json_line(chunk) if remote.as_json else display.chunk_line(chunk))


@command("steps")
@id_argument
def steps(remote: Remote, task_id: TaskId) -> None:
    """List a task's durable calls, oldest first.

    \b
    Example:
      sluicegate steps report-1 --json
    """
    found = remote.connect().steps(task_id)
    remote.print_all(found, display.step_row, "It has recorded no durable call.")


def _check_seconds(name: str, seconds: float) -> None:
    if not 0 <= seconds <= MAX_SECONDS:
        raise Failure(f"{name} must be from 0 seconds to 100 years")
