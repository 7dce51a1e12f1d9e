"""The commands that steer many tasks at once: bulk calls, pauses and limits."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from sluicegate.cli import display
from sluicegate.cli.exits import Exit, Failure
from sluicegate.cli.flags import flag, flags_for, limit_flags, read_limit, together
from sluicegate.cli.remote import Remote, command
from sluicegate.models.filters import FILTERS
from sluicegate.models.limits import LIMIT_OPTIONS, Group, GroupPage, Limits, LimitsPage
from sluicegate.models.quotas import Quota

Page = TypeVar("Page", GroupPage, LimitsPage)

_subject = together(
    flag("kind", "The kind."), flag("group", "Or the group."), flag("quota", "Or the quota.")
)


def _bulk_command(action: str, done: str, help: str) -> click.Command:
    @flags_for(FILTERS, *(name for name in FILTERS if name != "parent"))
    @click.option("--id", "ids", multiple=True, help="Only this task. It may be repeated.")
    @click.option("--dry-run", is_flag=True, help="Only count.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    def run(remote: Remote, ids: tuple[str, ...], dry_run: bool, yes: bool, **filters: Any) -> Exit:
        counted, so_far, is_approved = 0, 0, False

        def confirm(tasks: int) -> bool:
            nonlocal counted, is_approved
            counted = tasks
            is_approved = yes or _ask(f"{action.capitalize()} {_count_of(tasks)}?")
            return is_approved

        def progress(tasks: int) -> None:
            nonlocal so_far
            so_far = tasks
            if tasks < counted:
                click.echo(f"{tasks:,} of {counted:,}", err=True)

        act = getattr(remote.connect(), f"{action}_many")
        try:
            total = act(
                **filters, ids=ids or None, dry_run=dry_run, confirm=confirm, progress=progress
            )
        except KeyboardInterrupt:
            outcome = f"after {_count_of(so_far)} or more" if is_approved else "before any change"
            raise Failure(f"interrupted {outcome}", Exit.INTERRUPTED) from None
        if counted and not is_approved:
            raise Failure("nothing was changed", Exit.FAILED)
        if remote.as_json:
            click.echo(display.json_line({"count": total, "dry_run": dry_run}))
        else:
            click.echo((f"It would {action} {{}}." if dry_run else done).format(_count_of(total)))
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


def _count_of(count: int) -> str:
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

    It counts them, and asks first. A tree with a failed undo is deleted only by its --id.

    \b
    Example:
      sluicegate delete-many --state succeeded --until 1d --yes
    """,
)


@command("pause")
@_subject
def pause(remote: Remote, kind: str | None, group: str | None, quota: str | None) -> None:
    """Let no task of a kind or a group, or step of a quota, start.

    Tasks are still accepted, and those that are running go on. It lasts until resume.

    \b
    Example:
      sluicegate pause --kind countdown
    """
    remote.print_all([remote.connect().pause(**_one_of(kind, group, quota))], _limits_row)


@command("resume")
@_subject
def resume(remote: Remote, kind: str | None, group: str | None, quota: str | None) -> None:
    """End the pause of a kind, a group or a quota.

    \b
    Example:
      sluicegate resume --group acme
    """
    remote.print_all([remote.connect().resume(**_one_of(kind, group, quota))], _limits_row)


@command("set-limits")
@_subject
@limit_flags(LIMIT_OPTIONS)
def set_limits(
    remote: Remote, kind: str | None, group: str | None, quota: str | None, **given: str | None
) -> None:
    """Store limits for a kind, a group or a quota, for every node.

    What is left out stays as it is. The value "default" restores what the code says.

    \b
    Examples:
      sluicegate set-limits --group acme --limit 10 --rate 100/60
      sluicegate set-limits --kind countdown --limit default
    """
    limits = {
        name: read_limit(name, LIMIT_OPTIONS[name], text)
        for name, text in given.items()
        if text is not None
    }
    if not limits:
        *others, last = (f"--{name}" for name in LIMIT_OPTIONS)
        raise Failure(f"give {', '.join(others)} or {last}")
    remote.print_all(
        [remote.connect().set_limits(**_one_of(kind, group, quota), **limits)], _limits_row
    )


@command("limits")
def limits(remote: Remote) -> None:
    """List the pauses and limits that are stored. Those in the code are not among them.

    \b
    Example:
      sluicegate limits --json
    """
    found = [each for page in _pages(remote.connect().limits) for each in page.limits]
    remote.print_all(found, _limits_row, "Nothing is paused, and no limits are stored.")


@command("quotas")
def quotas(remote: Remote) -> None:
    """List the quotas, with their limits and what uses them now.

    \b
    Example:
      sluicegate quotas --json
    """
    remote.print_all([*remote.connect().quotas()], _quota_row, "No node has declared a quota.")


@command("groups")
def groups(remote: Remote) -> None:
    """List the groups that have unfinished tasks, by name.

    \b
    Example:
      sluicegate groups --json
    """
    found = [each for page in _pages(remote.connect().groups) for each in page.groups]
    remote.print_all(found, _group_row, "No group has unfinished tasks.")


def _one_of(kind: str | None, group: str | None, quota: str | None) -> dict[str, Any]:
    if [kind, group, quota].count(None) != 2:
        raise Failure("give either --kind or --group, or else --quota")
    return {"kind": kind, "group": group, "quota": quota}


def _pages(read: Callable[..., Page]) -> Iterator[Page]:
    yield (page := read())
    while page.next_cursor is not None:
        yield (page := read(cursor=page.next_cursor))


def _limits_row(stored: Limits) -> dict[str, str]:
    return {
        "KIND": stored.kind or "",
        "GROUP": stored.group or "",
        "QUOTA": stored.quota or "",
        "PAUSED": "yes" if stored.paused else "no",
        "LIMIT": str(stored.limit or ""),
        "RATE": _rate(stored.rate),
        "CAPACITY": str(stored.capacity or ""),
    }


def _quota_row(quota: Quota) -> dict[str, str]:
    counts = {"RUNNING": quota.running, "WAITING": quota.waiting, "USED": quota.used}
    return {
        "QUOTA": quota.name,
        "PAUSED": "yes" if quota.paused else "held" if quota.held_until else "no",
        "LIMIT": str(quota.limit or ""),
        "RATE": _rate(quota.rate),
    } | {name: f"{count:,}" for name, count in counts.items()}


def _rate(rate: tuple[int, float] | None) -> str:
    return f"{rate[0]}/{rate[1]:.10g}s" if rate else ""


def _group_row(group: Group) -> dict[str, str]:
    counts = {"QUEUED": group.queued, "RUNNING": group.running, "WAITING": group.waiting}
    return {"GROUP": group.name} | {name: f"{count:,}" for name, count in counts.items()}
