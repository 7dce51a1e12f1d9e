"""Runs a node as a whole process: finds its service, and owns its loop, signals and exit."""

import asyncio
import atexit
import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from click.core import ParameterSource

from sluicegate import Service, StoreError, Unavailable
from sluicegate.cli import listeners
from sluicegate.cli.logs import LOGS, TextLog
from sluicegate.runtime import forks
from sluicegate.runtime.streams import flush_streams
from sluicegate.store import address
from sluicegate.store.sqlite.backup import back_up

log = logging.getLogger("sluicegate")

EXIT_PATIENCE = 1  # A thread that a handler left running may hold up the exit for this long.
RELOAD_PATIENCE = 10  # After its grace, a reloaded child has this many seconds before it is killed.

_RELOADED = "_SLUICEGATE_RELOADED"  # The reloader sets this variable for its child.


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
        if not _is_reloaded():
            output.start()
            return _supervise(settings["grace"])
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
    """Runs the service, and the server if there is one, until a signal has drained it."""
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
    was_signalled = False

    def on_signal() -> None:
        nonlocal was_signalled
        # The reloader follows a Ctrl-C with a signal of its own. That must not cut cleanup short.
        if not (was_signalled and _is_reloaded()):
            _stop(service)
        was_signalled = True

    for number in forks.STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)


def _stop(service: Service) -> None:
    with contextlib.suppress(Unavailable):  # The service has stopped already.
        service.stop()


def _is_demo(target: str | None) -> bool:
    return target is not None and target.strip().partition(":")[0] == "sluicegate.demo"


def _ignore_store_variable(flags: dict[str, Any]) -> bool:
    """Keeps the demo out of the real store that SLUICEGATE_STORE names. True if it was set."""
    os.environ.pop(address.VARIABLE, None)
    if click.get_current_context().get_parameter_source("store") is ParameterSource.ENVIRONMENT:
        flags["store"] = None
        return True
    return False


def _configured(target: str | None, flags: dict[str, Any]) -> Service:
    _tune_interpreter()  # Before the import, so that the user's module can overrule it.
    service = Service() if target is None else _load_service(target)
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


def _load_service(target: str) -> Service:
    """`module:attribute`, or only the module if it has one Service. A file's path also works."""
    if "=" in target or "://" in target:  # The message leaves it out: it may hold a password.
        raise click.ClickException("that is not a module; give a store's address with --store")
    module_name, _, attribute = target.strip().partition(":")
    module = _import(module_name.removeprefix("./").removesuffix(".py").replace(os.sep, "."))
    services = {name: value for name, value in vars(module).items() if isinstance(value, Service)}
    if attribute in services:
        return services[attribute]
    if not attribute and len(set(services.values())) == 1:
        return next(iter(services.values()))
    if not services:
        raise click.ClickException(f"{module.__name__} has no Service")
    choices = " or ".join(f"{module.__name__}:{name}" for name in services)
    raise click.ClickException(f"{target!r} is not a Service; try {choices}")


def _import(name: str) -> ModuleType:
    if not name or name.startswith("."):
        raise click.ClickException(
            "name the module as seen from the current folder, such as app:service"
        )
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise click.ClickException(f"there is no module {name!r} in {os.getcwd()}") from None
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.name == "<module>"]
        where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise click.ClickException(
            f"cannot import {name}: {type(error).__name__}: {error}{where}"
        ) from None


def _is_reloaded() -> bool:
    return _RELOADED in os.environ


def _supervise(grace: float) -> None:
    """Runs the same command line in a child, and again whenever a Python file changes."""
    import watchfiles

    os.environ[_RELOADED] = "1"
    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    watchfiles.run_process(
        os.getcwd(),
        target=shlex.join([sys.executable, *sys.orig_argv[1:]]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=_log_reload,
        sigint_timeout=int(grace) + RELOAD_PATIENCE,
        ignore_permission_denied=True,
    )


def _log_reload(changes: Iterable[tuple[object, str]]) -> None:
    first, *others = sorted({os.path.relpath(path) for _, path in changes})
    log.info("reloading, as %r%s changed", first, f" and {len(others)} more" if others else "")


def _tune_interpreter() -> None:
    # A request lives until its commit. At the default of 700, the collector would visit it often.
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
        except SystemExit as error:  # A callback, or a task outside any handler, raised it.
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
        time.sleep(0.2)  # Threads that waited for the children end now, and Python may exit.
    if names := sorted(each.name for each in awaited if each.is_alive()):
        log.warning("exiting without waiting for these threads: %r", names)
        atexit._run_exitfuncs()
        flush_streams()
        os._exit(code)
