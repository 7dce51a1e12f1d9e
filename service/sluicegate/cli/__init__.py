"""The `sluicegate` command."""

import click

from sluicegate.cli import grants, running, schedules, status, steering, tasks


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="sluicegate", prog_name="sluicegate")
def main() -> None:
    """A durable, bounded task service.

    \b
    Examples:
      sluicegate serve                              serve the demo handlers
      sluicegate serve myapp:service                serve your own
      sluicegate submit --text "Hi there" --watch   submit a task, and follow it
      sluicegate status                             see what needs attention
    """


for module in (running, tasks, schedules, steering, status, grants):
    for each in vars(module).values():
        if isinstance(each, click.Command):
            main.add_command(each)
