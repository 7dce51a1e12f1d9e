"""The commands about all the tasks that match a filter: count, and the three bulk calls."""

import re
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

import click

from sluicegate.cli import display
from sluicegate.cli.asking import Call, command
from sluicegate.cli.exits import Exit, Failure
from sluicegate.models.filters import FILTERS, WAITING_REASONS
from sluicegate.models.numbers import MAX_SECONDS
from sluicegate.models.tasks import TaskState

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_HINTS = {
    "state": f" One of {', '.join(TaskState)}.",
    "waiting": f" One of {', '.join(WAITING_REASONS)}.",
    "since": " Such as 2030-01-31T09:00Z, or 90m, 2h or 7d ago.",
}

roots_option = click.option("--roots", is_flag=True, help="Leave out children and undos.")


def filter_options(*, without: str = "") -> Callable[[F], F]:
    def add(function: F) -> F:
        for name in reversed([name for name in FILTERS if name != without]):
            function = click.option(
                f"--{name.replace('_', '-')}",
                metavar="TIME" if name in ("since", "until") else None,
                callback=_read_moment if name in ("since", "until") else None,
                help=FILTERS[name].help + _HINTS.get(name, ""),
            )(function)
        return function

    return add


def _read_moment(_: object, option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])(?: ago)?", text.strip()):
        return timedelta(seconds=min(float(ago[1]) * _UNITS[ago[2]], MAX_SECONDS))
    try:
        return datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise Failure(
            f"--{option.name}: {text!r} is neither a time such as 2030-01-31T09:00+01:00,"
            " nor a while ago such as 90m, 2h or 7d"
        ) from None


@command("count")
@filter_options()
@roots_option
def count(call: Call, **filters: Any) -> None:
    """Print how many tasks match.

    \b
    Example:
      sluicegate count --state failed --since 2h
    """
    total = call.connect().count(**filters)
    click.echo(display.json_line({"count": total}) if call.as_json else total)


def _bulk_command(action: str, done: str, help: str) -> click.Command:
    @filter_options(without="parent")
    @click.option("--id", "ids", multiple=True, help="Only this task. It may be repeated.")
    @click.option("--dry-run", is_flag=True, help="Only count.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    def run(call: Call, ids: tuple[str, ...], dry_run: bool, yes: bool, **filters: Any) -> Exit:
        counted, so_far, is_approved = 0, 0, False

        def confirm(tasks: int) -> bool:
            nonlocal counted, is_approved
            counted = tasks
            is_approved = yes or _ask(f"{action.capitalize()} {_tasks(tasks)}?")
            return is_approved

        def progress(tasks: int) -> None:
            nonlocal so_far
            so_far = tasks
            if tasks < counted:
                click.echo(f"{tasks:,} of {counted:,}", err=True)

        act = getattr(call.connect(), f"{action}_many")
        try:
            total = act(
                **filters, ids=ids or None, dry_run=dry_run, confirm=confirm, progress=progress
            )
        except KeyboardInterrupt:
            outcome = f"after {_tasks(so_far)} or more" if is_approved else "before any change"
            raise Failure(f"interrupted {outcome}", Exit.INTERRUPTED) from None
        if counted and not is_approved:
            raise Failure("nothing was changed", Exit.FAILED)
        if call.as_json:
            click.echo(display.json_line({"count": total, "dry_run": dry_run}))
        else:
            click.echo((f"It would {action} {{}}." if dry_run else done).format(_tasks(total)))
        if total < counted:
            click.echo(f"{counted - total:,} more had changed since they were counted.", err=True)
        return Exit.OK

    run.__doc__ = help
    return command(f"{action}-many")(run)


def _ask(question: str) -> bool:
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    if not (answer := sys.stdin.readline()):
        click.echo(err=True)
        raise Failure("there was no answer, so nothing was changed; in a script, pass --yes")
    return answer.strip().lower() in ("y", "yes")


def _tasks(count: int) -> str:
    return f"{count:,} task{'s' * (count != 1)}"


retry_many = _bulk_command(
    "retry",
    "Queued {} again.",
    """Run the failed and cancelled roots that match again.

    It counts them, and asks first. Superseded tasks are skipped.

    \b
    Example:
      sluicegate retry-many --kind send --error KeyError --since 2h
    """,
)
cancel_many = _bulk_command(
    "cancel",
    "Stored the cancel of {}. Any that had started are Cancelling until they have cleaned up.",
    """Cancel the queued and running roots that match.

    It counts them, and asks first. It does not wait for their cleanup.

    \b
    Example:
      sluicegate cancel-many --group acme --state queued
    """,
)
delete_many = _bulk_command(
    "delete",
    "Deleted {}.",
    """Delete the ended roots that match, each with its tree.

    It counts them, and asks first.

    \b
    Example:
      sluicegate delete-many --state succeeded --until 1d --yes
    """,
)

COMMANDS = (count, retry_many, cancel_many, delete_many)
