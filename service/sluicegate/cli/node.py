"""Runs a node as a whole process: its event loop, its signals, its server and its exit."""

import asyncio
import atexit
import contextlib
import gc
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from sluicegate import Service, StoreError, Unavailable
from sluicegate.cli import listeners, reloading
from sluicegate.cli.logs import LOGS, TextLog
from sluicegate.cli.target import load_service
from sluicegate.runtime import forks
from sluicegate.runtime.streams import flush_streams
from sluicegate.store import address
from sluicegate.store.sqlite.backup import back_up

log = logging.getLogger("sluicegate")

EXIT_PATIENCE = 1  # A thread that a handler left running may hold up the exit for this long.


def launch(
    start: Callable[[Service, TextLog], None],
    target: str | None,
    *,
    reload: bool = False,
    log_format: str = "text",
    **settings: Any,
) -> None:
    """Calls `start` with the target's service, once that has the settings that are not None."""
    output = LOGS[log_format]
    if reload:
        settings["grace"] = settings["grace"] or 0
        if not reloading.is_child():
            output.start()
            return reloading.supervise(settings["grace"])
    try:
        spares_store = _is_demo(target) and _ignore_store_variable(settings)
        service = _configured(target, settings)
        output.start()
        if spares_store:
            log.warning("the demo ignores %s; to use that store, pass --store", address.VARIABLE)
        start(service, output)
    except click.ClickException as error:
        raise output.failure(error) from None


def serve(
    service: Service,
    output: TextLog,
    *,
    host: str,
    port: int,
    allow_open: bool,
    names: Sequence[str],
    is_demo: bool,
) -> None:
    is_open = service.settings.token is None and service.settings.authorize is None
    app = listeners.reached_by(service.app, host, names, is_open=allow_open)
    with listeners.listening(host, port, loopback_only=is_open and not allow_open) as listener:
        url = listeners.url_of(listener)

        def announce(store: str) -> None:
            kinds, example = ", ".join(service.kinds), _example(url, is_open, is_demo)
            details = {"store": store, "kinds": kinds, "try": example}
            output.announce(f"Sluicegate is serving {url}", details)

        _run_node(_until_stopped(service, announce, listeners.Server(app, listener)))


def work(service: Service, output: TextLog, *, host: str, port: int | None) -> None:
    if not service.settings.concurrency and click.get_current_context().params["concurrency"] != 0:
        raise click.ClickException(
            "the service has concurrency=0, so this worker would run no task: pass --concurrency"
        )
    server = None
    details: dict[str, str] = {}

    def announce(store: str) -> None:
        headline = f"Sluicegate is running {', '.join(service.kinds_to_run)}"
        output.announce(headline, {"store": store, **details})

    with contextlib.ExitStack() as stack:
        if port is not None:
            listener = stack.enter_context(listeners.listening(host, port, loopback_only=False))
            app = listeners.monitoring_only(service.app, host, listener)
            server = listeners.Server(app, listener)
            details["metrics"] = f"{listeners.url_of(listener)}/metrics"
        _run_node(_until_stopped(service, announce, server))


def migrate(service: Service, output: TextLog) -> None:
    async def main() -> None:
        click.echo(f"{await service.migrate()} is up to date")

    _run(main())


def backup(service: Service, output: TextLog, *, file: Path) -> None:
    settings = service.settings
    if address.is_postgres(settings.store):
        raise click.ClickException(
            "this command copies a SQLite store;"
            f" for PostgreSQL, use pg_dump --schema {settings.schema}"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The partial file is then removed.
    try:
        path = address.sqlite_path(address.anchored(settings.store, settings.folder))
        click.echo(f"{back_up(path, file)} is backed up in {click.format_filename(file)}")
    except StoreError as error:
        raise click.ClickException(str(error)) from None


async def _until_stopped(
    service: Service, announce: Callable[[str], None], server: listeners.Server | None
) -> None:
    """Here the service is its own host, so it acts on a signal."""
    for number in forks.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # While it starts, there is nothing to drain.
    # A node that runs no tasks must not create the default store, as migrating would.
    store = await service.migrate() if service.settings.concurrency else None
    async with service, _serving(service, server) if server else contextlib.nullcontext():
        store = store or await service.migrate()
        _stop_on_signals(service)
        announce(store)
        await service.stopped()  # Until then, clients can still read and cancel.


@contextlib.asynccontextmanager
async def _serving(service: Service, server: listeners.Server) -> AsyncIterator[None]:
    serving = asyncio.create_task(server.serve([server.listener]))
    serving.add_done_callback(lambda _: _stop(service))
    try:
        yield
    finally:
        server.should_exit = True
        await serving


def _stop_on_signals(service: Service) -> None:
    has_heard = False

    def hear() -> None:
        nonlocal has_heard
        # The reloader follows a Ctrl-C with a signal of its own. That must not cut cleanup short.
        if not (has_heard and reloading.is_child()):
            _stop(service)
        has_heard = True

    for number in forks.STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, hear)


def _stop(service: Service) -> None:
    with contextlib.suppress(Unavailable):  # It has stopped already.
        service.stop()


def _is_demo(target: str | None) -> bool:
    return target is not None and target.strip().partition(":")[0] == "sluicegate.demo"


def _ignore_store_variable(flags: dict[str, Any]) -> bool:
    """The variable names a real app's store. Returns whether it would have been used."""
    os.environ.pop(address.VARIABLE, None)
    if click.get_current_context().get_parameter_source("store") is ParameterSource.ENVIRONMENT:
        flags["store"] = None
        return True
    return False


def _configured(target: str | None, flags: dict[str, Any]) -> Service:
    _tune_interpreter()  # This comes first, so that the user's module can overrule it.
    service = Service() if target is None else load_service(target)
    try:
        service.configure(**{name: value for name, value in flags.items() if value is not None})
    except ValueError as error:
        setting, _, cause = str(error).partition(" ")
        raise click.ClickException(f"--{setting.replace('_', '-')} {cause}") from None
    try:
        _ = service.kinds_to_run  # A misspelt queue is refused before the store is opened.
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    return service


def _tune_interpreter() -> None:
    # Requests and tasks live for a commit. The default, 700, would go over each of them many times.
    gc.set_threshold(20_000)
    # The loop and SQLite's thread pass the GIL many times a commit; by default each may wait 5 ms.
    sys.setswitchinterval(0.0002)


def _example(url: str, is_open: bool, is_demo: bool) -> str:
    token = "" if is_open else ' -H "Authorization: Bearer $SLUICEGATE_TOKEN"'
    if not is_demo:
        return f"curl{token} {url}/tasks"
    body = shlex.quote('{"id": "first", "text": "Hi there"}')
    return f"curl{token} '{url}/tasks?wait=5' -d {body}"


def _run(main: Coroutine[None, None, None]) -> None:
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
