"""The commands that open the store: serve, work and migrate."""

import asyncio
import atexit
import contextlib
import gc
import ipaddress
import logging
import multiprocessing
import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import click
import uvicorn
from starlette.types import ASGIApp

from sluicegate import Service, StoreError, Unavailable
from sluicegate.api.access import KnownHostsOnly
from sluicegate.cli.target import DEMO, load_service
from sluicegate.common import forks
from sluicegate.common.streams import flush_streams

log = logging.getLogger("sluicegate")

F = TypeVar("F", bound=Callable[..., Any])

BACKLOG = 2048
REQUEST_PATIENCE = 3  # A stalled client may hold up a shutdown for this many seconds.
EXIT_PATIENCE = 1  # A thread that a handler left running may hold up the exit for this many.


def _option(name: str, help: str, **details: Any) -> Callable[[F], F]:
    variable = "SLUICEGATE_" + name.upper().replace("-", "_")
    return click.option(f"--{name}", envvar=variable, show_envvar=True, help=help, **details)


_target = click.argument("target", default=DEMO, metavar="[MODULE:ATTRIBUTE]")
_store = _option("store", "A SQLite file, :memory:, or a postgresql:// address.")
_capacity = _option("capacity", "How many tasks may be Queued.", type=int)
_waiting_capacity = _option(
    "waiting-capacity", "How many may wait for a signal or a time.", type=int
)
_concurrency = _option("concurrency", "How many tasks run at once; 0 runs none.", type=int)
_grace = _option("grace", "Seconds for running tasks to finish at shutdown.", type=float)


@click.command()
@_target
@_option("host", "The address to listen on.", default="127.0.0.1", show_default=True)
@_option("port", "0 picks a free one.", default=8000, type=click.IntRange(0, 65535))
@_store
@_capacity
@_waiting_capacity
@_concurrency
@_grace
@_option("token", "Require this bearer token.")
@_option("allow-open", "Listen beyond loopback with no token.", is_flag=True)
@_option("allow-host", "With no token, a name that the server is reached by.", multiple=True)
def serve(
    target: str, host: str, port: int, allow_open: bool, allow_host: tuple[str, ...], **flags: Any
) -> None:
    """Serve the HTTP API and the dashboard, and run tasks.

    With no target, it serves demo handlers. Options override the Service's own settings.

    \b
    Examples:
      sluicegate serve
      sluicegate serve myapp:service --store postgresql://db.example/app
      SLUICEGATE_TOKEN=secret sluicegate serve myapp:service --host 0.0.0.0
    """
    service = _configured(target, flags)
    is_open = service.settings.token is None
    with _bind(host, port, loopback_only=is_open and not allow_open) as listener:
        click.get_current_context().call_on_close(forks.withhold(listener.fileno()))
        app: ASGIApp = KnownHostsOnly(service.app, [host, *allow_host]) if is_open else service.app
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=REQUEST_PATIENCE,
        )
        _run_node(_serve(service, _Server(config), listener, target == DEMO))


@click.command()
@click.argument("target", metavar="MODULE:ATTRIBUTE")
@_store
@_capacity
@_waiting_capacity
@_concurrency
@_grace
def work(target: str, **flags: Any) -> None:
    """Run tasks and schedules, with no HTTP server.

    \b
    Example:
      sluicegate work myapp:service --concurrency 20
    """
    _run_node(_work(_configured(target, flags)))


@click.command()
@_target
@_store
def migrate(target: str, store: str | None) -> None:
    """Create or upgrade the store's tables. Starting a service also does.

    \b
    Example:
      sluicegate migrate --store postgresql://db.example/app
    """
    _run(_migrate(_configured(target, {"store": store})))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The service hears them, and `_serve` then stops the server.


@contextlib.asynccontextmanager
async def _until_signalled(service: Service) -> AsyncIterator[str]:
    """Here the service is its own host, so it acts on a signal. Gives the store's address."""
    loop = asyncio.get_running_loop()
    for number in forks.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # While it starts, there is nothing to drain.
    store = await service.migrate()
    async with service:
        for number in forks.STOP_SIGNALS:
            loop.add_signal_handler(number, _stop, service)
        yield store


def _stop(service: Service) -> None:
    with contextlib.suppress(Unavailable):  # It has stopped already.
        service.stop()


async def _serve(
    service: Service, server: uvicorn.Server, listener: socket.socket, is_demo: bool
) -> None:
    async with _until_signalled(service) as store:
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: _stop(service))
        _print_welcome(service, store, listener, is_demo)
        try:
            await service.stopped()  # Until then, clients can still read and cancel.
        finally:
            server.should_exit = True
            await serving


async def _work(service: Service) -> None:
    async with _until_signalled(service) as store:
        click.echo(f"Sluicegate is running {', '.join(service.kinds)}\n  store  {store}")
        await service.stopped()


async def _migrate(service: Service) -> None:
    click.echo(f"{await service.migrate()} is up to date")


def _configured(target: str, flags: dict[str, Any]) -> Service:
    _tune_interpreter()  # This comes first, so that the user's module can overrule it.
    service = load_service(target)
    try:
        service.configure(**{name: value for name, value in flags.items() if value is not None})
    except ValueError as error:
        setting, _, cause = str(error).partition(" ")
        raise click.ClickException(f"--{setting.replace('_', '-')} {cause}") from None
    return service


def _tune_interpreter() -> None:
    # Requests and tasks live for a commit. The default, 700, would go over each of them many times.
    gc.set_threshold(20_000)
    # The loop and SQLite's thread pass the GIL many times a commit; by default each may wait 5 ms.
    sys.setswitchinterval(0.0002)


def _bind(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise click.ClickException(
                f"on {host}, anyone who can reach this machine could run tasks:"
                " set --token, or pass --allow-open"
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise click.ClickException(f"cannot listen on {host}:{port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _print_welcome(service: Service, store: str, listener: socket.socket, is_demo: bool) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if is_demo:
        example = f"'{url}/tasks?wait=5' -d " + shlex.quote('{"id": "first", "text": "Hi there"}')
    else:
        example = f"{url}/tasks"
    token = ' -H "Authorization: Bearer $SLUICEGATE_TOKEN"' if service.settings.token else ""
    click.echo(
        f"Sluicegate is serving {url}\n"
        f"  store  {store}\n"
        f"  kinds  {', '.join(service.kinds)}\n"
        f"  try    curl{token} {example}"
    )


def _run(main: Coroutine[None, None, None]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        import uvloop

        loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    except ImportError:
        loop = asyncio.new_event_loop()
    # asyncio.run would wait for ever for a handler that ignores its cancellation.
    task = loop.create_task(main)
    escaped: SystemExit | None = None
    while not task.done():
        try:
            loop.run_until_complete(asyncio.wait([task]))
        except SystemExit as error:  # It came from a callback, or from a task that is no handler's.
            if task.done():
                raise
            log.critical("sys.exit() was called on the event loop", exc_info=error)
            escaped = error
            task.cancel()  # The service then drains, as it does for a signal.
    if escaped:
        raise click.ClickException(f"stopped, because {escaped!r} was raised on the event loop")
    try:
        task.result()
    except (StoreError, Unavailable) as error:
        raise click.ClickException(str(error)) from None


def _run_node(main: Coroutine[None, None, None]) -> None:
    code = 1
    try:
        _run(main)
        code = 0
    finally:
        timer = threading.Timer(EXIT_PATIENCE, _exit_without_waiting, [code])
        timer.daemon = True
        timer.start()


def _exit_without_waiting(code: int) -> None:
    """Python waits at exit for the threads and processes that a handler has left running."""
    for child in multiprocessing.active_children():
        child.kill()
    main = threading.main_thread()
    awaited = [each for each in threading.enumerate() if not each.daemon and each is not main]
    if awaited:
        time.sleep(0.2)  # Those that waited for the children end now, and then Python exits itself.
    if names := sorted(each.name for each in awaited if each.is_alive()):
        log.warning("exiting without waiting for these threads: %r", names)
        atexit._run_exitfuncs()
        flush_streams()
        os._exit(code)
