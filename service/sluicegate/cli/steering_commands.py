"""The commands that pause kinds and groups, set their limits, and list both."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from sluicegate.cli.asking import Call, command
from sluicegate.cli.exits import Failure
from sluicegate.models.limits import Group, GroupPage, Limits, LimitsPage

Page = TypeVar("Page", GroupPage, LimitsPage)

_RESTORE = "default"
_RATE = re.compile(r"(\d{1,18}) ?/ ?(?=.)(\d*\.?\d+)? ?([a-z]*)", re.ASCII).fullmatch
_SECONDS_IN = {
    name: seconds
    for seconds, names in (
        (1, ("", "s", "sec", "second", "seconds")),
        (60, ("m", "min", "minute", "minutes")),
        (3600, ("h", "hour", "hours")),
        (86_400, ("d", "day", "days")),
    )
    for name in names
}

_kind = click.option("--kind", help="The kind.")
_group = click.option("--group", help="Or the group.")


@command("pause")
@_kind
@_group
def pause(call: Call, kind: str | None, group: str | None) -> None:
    """Let no task of a kind, or of a group, start on any node.

    Tasks are still accepted, and those that are running go on. It lasts until resume.

    \b
    Example:
      sluicegate pause --kind countdown
    """
    call.print_all([call.connect().pause(**_one_of(kind, group))], _limits_row)


@command("resume")
@_kind
@_group
def resume(call: Call, kind: str | None, group: str | None) -> None:
    """End the pause of a kind or a group.

    \b
    Example:
      sluicegate resume --group acme
    """
    call.print_all([call.connect().resume(**_one_of(kind, group))], _limits_row)


@command("set-limits")
@_kind
@_group
@click.option("--limit", metavar="COUNT", help="How many may run at once.")
@click.option("--rate", metavar="STARTS/SECONDS", help="Such as 100/60, or 100/minute.")
@click.option("--capacity", metavar="COUNT", help="How many tasks a group may queue.")
def set_limits(call: Call, kind: str | None, group: str | None, **given: str | None) -> None:
    """Store limits for a kind or a group, for every node.

    What is left out stays as it is. The value "default" restores what the code says.

    \b
    Examples:
      sluicegate set-limits --group acme --limit 10 --rate 100/60
      sluicegate set-limits --kind countdown --limit default
    """
    limits = {name: _read(name, text) for name, text in given.items() if text is not None}
    if not limits:
        raise Failure("give --limit, --rate or --capacity")
    call.print_all([call.connect().set_limits(**_one_of(kind, group), **limits)], _limits_row)


@command("limits")
def limits(call: Call) -> None:
    """List the pauses and limits that are stored. Those in the code are not among them.

    \b
    Example:
      sluicegate limits --json
    """
    found = [each for page in _pages(call.connect().limits) for each in page.limits]
    call.print_all(found, _limits_row, "Nothing is paused, and no limits are stored.")


@command("groups")
def groups(call: Call) -> None:
    """List the groups that have unfinished tasks, by name.

    \b
    Example:
      sluicegate groups --json
    """
    found = [each for page in _pages(call.connect().groups) for each in page.groups]
    call.print_all(found, _group_row, "No group has unfinished tasks.")


def _one_of(kind: str | None, group: str | None) -> dict[str, Any]:
    if (kind is None) == (group is None):
        raise Failure("give either --kind or --group")
    return {"kind": kind, "group": group}


def _read(name: str, text: str) -> Any:
    if (word := " ".join(text.lower().split())) == _RESTORE:
        return None
    if name != "rate":
        if re.fullmatch("[0-9]{1,18}", word):
            return int(word)
        raise Failure(f"--{name}: {text!r} is not a whole number in digits, or {_RESTORE!r}")
    if (found := _RATE(word)) and found[3] in _SECONDS_IN:
        return int(found[1]), float(found[2] or 1) * _SECONDS_IN[found[3]]
    raise Failure(f"--rate: {text!r} is not a rate such as 100/60 or 100/minute, or {_RESTORE!r}")


def _pages(read: Callable[..., Page]) -> Iterator[Page]:
    yield (page := read())
    while page.next_cursor is not None:
        yield (page := read(cursor=page.next_cursor))


def _limits_row(stored: Limits) -> dict[str, str]:
    return {
        "KIND": stored.kind or "",
        "GROUP": stored.group or "",
        "PAUSED": "yes" if stored.paused else "no",
        "LIMIT": str(stored.limit or ""),
        "RATE": f"{stored.rate[0]}/{stored.rate[1]:.10g}s" if stored.rate else "",
        "CAPACITY": str(stored.capacity or ""),
    }


def _group_row(group: Group) -> dict[str, str]:
    counts = {"QUEUED": group.queued, "RUNNING": group.running, "WAITING": group.waiting}
    return {"GROUP": group.name} | {name: f"{count:,}" for name, count in counts.items()}


COMMANDS = (pause, resume, set_limits, limits, groups)
