"""The command that makes a grant."""

from typing import Any

import click

from sluicegate.cli import display
from sluicegate.cli.exits import Failure
from sluicegate.cli.flags import flags_for
from sluicegate.cli.remote import Remote, command
from sluicegate.models.access import ACCESS_OPTIONS, EXPIRES, Access


@command("grant")
@flags_for(ACCESS_OPTIONS, default=None)
@flags_for({"expires": EXPIRES})
def grant(remote: Remote, expires: float | None, **given: Any) -> None:
    """Print a token that gives some of your own access, for a time.

    \b
    Examples:
      sluicegate grant --group acme --can read,submit
      sluicegate grant --task order-7 --can signal --expires 86400
    """
    bounds = {
        name: ",".join(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value is not None
    }
    try:
        access = Access(**bounds)
    except ValueError as error:
        raise Failure(str(error)) from None
    token = remote.connect().grant(access, expires=expires)
    click.echo(display.json_line({"token": token}) if remote.as_json else token)
