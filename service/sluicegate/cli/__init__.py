"""The `sluicegate` command."""

import click

from sluicegate.cli import (
    bulk_commands,
    commands,
    running,
    schedule_commands,
    steering_commands,
    tree_commands,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="sluicegate", prog_name="sluicegate")
def main() -> None:
    """A durable, bounded task service.

    \b
    Examples:
      sluicegate serve                              serve the demo handlers
      sluicegate serve myapp:service                serve your own
      sluicegate submit --text "Hi there" --watch   submit a task, and follow it
      sluicegate list --state failed                see what went wrong
    """


main.add_command(running.serve)
main.add_command(running.work)
main.add_command(running.migrate)
main.add_command(running.backup)
for command in (
    *commands.COMMANDS,
    *bulk_commands.COMMANDS,
    *tree_commands.COMMANDS,
    *schedule_commands.COMMANDS,
    *steering_commands.COMMANDS,
):
    main.add_command(command)
