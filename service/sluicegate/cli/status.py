"""The command that says what needs attention."""

import click

from sluicegate.cli import display
from sluicegate.cli.exits import Exit
from sluicegate.cli.remote import Remote, command

_COLOURS = {"critical": "red", "warning": "yellow"}


@command("status")
def status(remote: Remote) -> Exit:
    """Print what needs attention, worst first. The exit code is 1 if anything is critical.

    \b
    Example:
      sluicegate status --json
    """
    found = remote.connect().status()
    if remote.as_json:
        click.echo(display.json_line(found))
    elif not found.concerns:
        click.echo("Everything is in order.")
    else:
        for each in found.concerns:
            severity = click.style(f"{each.severity:8}", fg=_COLOURS[each.severity])
            since = f", since {display.local_time(each.since)}" if each.since else ""
            click.echo(f"{severity}  {display.printable(each.title)}{since}")
            click.echo(f"{'':8}  {display.printable(each.detail)}")
    return Exit.FAILED if found.level == "critical" else Exit.OK
