"""The commands that open the store: serve, work, migrate and backup.

Each imports the server only when it runs, so that the other commands work where it cannot.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

DEMO = "sluicegate.demo:service"


def _option(name: str, help: str, **details: Any) -> Callable[[F], F]:
    variable = "SLUICEGATE_" + name.upper().replace("-", "_")
    return click.option(f"--{name}", envvar=variable, show_envvar=True, help=help, **details)


_store = _option("store", "A SQLite file, :memory:, or a postgresql:// address.")
_schema = _option("schema", "The PostgreSQL schema that holds the store.")
_capacity = _option("capacity", "How many tasks may be Queued.", type=int)
_waiting_capacity = _option(
    "waiting-capacity", "How many may wait for a signal or a time.", type=int
)
_concurrency = _option("concurrency", "How many tasks run at once; 0 runs none.", type=int)
_group_capacity = _option("group-capacity", "How much of the capacity one group may use.", type=int)
_group_limit = _option("group-limit", "How many tasks of one group run at once.", type=int)
_queues = _option(
    "queues",
    "Run only these queues' tasks, such as default,gpu.",
    metavar="NAMES",
    multiple=True,
    callback=lambda _, __, names: names or None,
)
_grace = _option("grace", "Seconds for running tasks to finish at shutdown.", type=float)
_reload = _option("reload", "Start again when a Python file in this folder changes.", is_flag=True)
_log_format = _option(
    "log-format",
    "How to write the log.",
    type=click.Choice(["text", "json"], False),
    default="text",
)


@click.command()
@click.argument("target", default=DEMO, metavar="[MODULE:ATTRIBUTE]")
@_option("host", "The address to listen on.", default="127.0.0.1", show_default=True)
@_option("port", "0 picks a free one.", default=8000, type=click.IntRange(0, 65535))
@_store
@_schema
@_capacity
@_group_capacity
@_waiting_capacity
@_concurrency
@_group_limit
@_queues
@_grace
@_reload
@_log_format
@_option("token", "Require this bearer token.")
@_option("allow-open", "Answer other machines with no token.", is_flag=True)
@_option("allow-host", "With no token, a name that the server is reached by.", multiple=True)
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
@_store
@_schema
@_capacity
@_group_capacity
@_waiting_capacity
@_concurrency
@_group_limit
@_queues
@_grace
@_reload
@_log_format
@_option(
    "metrics-port", "Serve /metrics, /healthz and /readyz here.", type=click.IntRange(0, 65535)
)
@_option("metrics-host", "The address for that port.", default="127.0.0.1", show_default=True)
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
@_store
@_schema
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
@_store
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
