"""The commands that open the store: serve, work, migrate and backup.

Each imports the server only when it runs, so that the other commands work where it cannot.
"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from sluicegate.cli.flags import flag, flags_for, together
from sluicegate.models.settings import SETTINGS

DEMO = "sluicegate.demo:service"

_option = partial(flag, has_variable=True)
_settings = partial(flags_for, SETTINGS, has_variable=True, default=None)  # None keeps the code's.
_node_flags = together(
    _settings("store", "schema", "capacity", "group_capacity", "waiting_capacity"),
    _settings("concurrency", "group_limit", "queues", "grace"),
    _settings("max_tasks_per_process", "max_process_memory"),
    _option("reload", "Start again when a Python file in this folder changes.", is_flag=True),
    _option(
        "log_format",
        "How to write the log.",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
    ),
)


@click.command()
@click.argument("target", default=DEMO, metavar="[MODULE:ATTRIBUTE]")
@_option("host", "The address to listen on.", default="127.0.0.1", show_default=True)
@_option("port", "0 picks a free one.", default=8000, type=click.IntRange(0, 65535))
@_node_flags
@_settings("token")
@_option("allow_open", "Answer other machines with no token.", is_flag=True)
@_option("allow_host", "With no token, a name that the server is reached by.", multiple=True)
def serve(
    target: str, host: str, port: int, allow_open: bool, allow_host: tuple[str, ...], **flags: Any
) -> None:
    """Serve the HTTP API and the dashboard, and run tasks.

    With no target, it serves demo handlers from sluicegate-demo.db, or from --store. Options
    override the Service's own settings.

    \b
    Examples:
      sluicegate serve
      sluicegate serve myapp:service --store postgresql://db.example/app
      SLUICEGATE_TOKEN=secret sluicegate serve myapp:service --host 0.0.0.0
    """
    from sluicegate.cli import node

    start = partial(
        node.serve,
        host=host,
        port=port,
        allow_open=allow_open,
        names=allow_host,
        is_demo=target == DEMO,
    )
    node.launch(start, target, **flags)


@click.command()
@click.argument("target", metavar="MODULE:ATTRIBUTE")
@_node_flags
@_option(
    "metrics_port", "Serve /metrics, /healthz and /readyz here.", type=click.IntRange(0, 65535)
)
@_option("metrics_host", "The address for that port.", default="127.0.0.1", show_default=True)
def work(target: str, metrics_host: str, metrics_port: int | None, **flags: Any) -> None:
    """Run tasks and schedules, with no HTTP API.

    \b
    Examples:
      sluicegate work myapp:service --concurrency 20
      sluicegate work myapp:service --queues gpu --concurrency 1
    """
    from sluicegate.cli import node

    node.launch(partial(node.work, host=metrics_host, port=metrics_port), target, **flags)


@click.command()
@click.argument("target", required=False, metavar="[MODULE:ATTRIBUTE]")
@_settings("store", "schema")
def migrate(target: str | None, store: str | None, schema: str | None) -> None:
    """Create or upgrade the store's tables. Starting a service also does.

    \b
    Example:
      sluicegate migrate --store postgresql://db.example/app
    """
    from sluicegate.cli import node

    node.launch(node.migrate, target, store=store, schema=schema)


@click.command()
@click.argument("target", nargs=-1, metavar="[MODULE:ATTRIBUTE]")
@click.argument("file", type=click.Path(path_type=Path))
@_settings("store")
def backup(target: tuple[str, ...], file: Path, store: str | None) -> None:
    """Copy a SQLite store to a new file, while its nodes go on.

    \b
    Examples:
      sluicegate backup myapp:service monday.db
      sluicegate backup --store /data/tasks.db monday.db
    """
    from sluicegate.cli import node

    if len(target) > 1:
        raise click.UsageError("give at most one module, and then the file to write")
    node.launch(partial(node.backup, file=file), target[0] if target else None, store=store)
