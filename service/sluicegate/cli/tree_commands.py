"""The commands about a task's durable calls: signal, output and steps."""

import shlex

import click
from msgspec import UNSET

from sluicegate.cli import display, inputs
from sluicegate.cli.asking import (
    FOLLOWING_PATIENCE,
    Call,
    command,
    following,
    id_argument,
    if_in_doubt,
)
from sluicegate.models.names import new_id
from sluicegate.models.protocol import MAX_CHUNK
from sluicegate.models.tasks import TaskId


@command("signal")
@id_argument
@click.argument("name")
@click.argument("value", required=False)
@click.option("--text", help="In place of VALUE, a string with no JSON quoting.")
@click.option("--value-file", metavar="PATH", help="Or JSON from a file; - is standard input.")
@click.option("--text-file", metavar="PATH", help="Or a string from a file.")
@click.option("--signal-id", help="With the same id, sending again is harmless.")
def signal(
    call: Call,
    task_id: TaskId,
    name: str,
    value: str | None,
    signal_id: str | None,
    **sources: str | None,
) -> None:
    """Send a task a value, which its handler receives by NAME.

    VALUE is JSON, and null if it is left out. Exit code 0 means that the signal is stored.

    \b
    Examples:
      sluicegate signal report-1 approval true
      sluicegate signal report-1 comment --text "Looks good"
    """
    given = inputs.read_input(VALUE=value, **sources)
    chosen = new_id() if signal_id is None else signal_id
    with if_in_doubt(
        f"the signal may be stored; send it again with --signal-id {shlex.quote(chosen)}"
    ):
        is_new = call.connect().signal(
            task_id, name, None if given is UNSET else given, signal_id=chosen
        )
    accepted = is_new or signal_id is None
    if call.as_json:
        click.echo(display.json_line({"signal_id": chosen, "accepted": accepted}))
    elif not accepted:
        click.echo("That signal was already there.", err=True)


@command("output")
@id_argument
@click.option(
    "--after",
    default=0,
    type=click.IntRange(0, MAX_CHUNK),
    metavar="NUMBER",
    help="Start after this chunk.",
)
def output(call: Call, task_id: TaskId, after: int) -> None:
    """Print a task's output, a line for each chunk, until the task is done.

    Exits with 0 once it has printed everything, however the task ended.

    \b
    Examples:
      sluicegate output report-1
      sluicegate output report-1 --after 20 --json
    """
    call.connect().get(task_id)  # A wrong address should fail soon.
    with following("output", task_id):
        for chunk in call.connect(FOLLOWING_PATIENCE).output(task_id, after):
            click.echo(display.json_line(chunk) if call.as_json else display.chunk_line(chunk))


@command("steps")
@id_argument
def steps(call: Call, task_id: TaskId) -> None:
    """List a task's durable calls, oldest first.

    \b
    Example:
      sluicegate steps report-1 --json
    """
    found = call.connect().steps(task_id)
    if call.as_json:
        for step in found:
            click.echo(display.json_line(step))
    elif found:
        click.echo(display.step_table(found))
    else:
        click.echo("It has recorded no durable call.", err=True)


COMMANDS = (signal, output, steps)
