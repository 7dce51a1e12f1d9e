"""The ports that `serve` and `work` listen on, and the servers behind them."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence

import click
import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from sluicegate.api import local
from sluicegate.runtime import forks

BACKLOG = 2048
REQUEST_PATIENCE = 3  # A stalled client may hold up a shutdown for this many seconds.
MONITORING_PATHS = ("/metrics", "/healthz", "/readyz")


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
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
        super().__init__(config)
        self.listener = listener

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The service handles signals, and the server stops after it.


@contextlib.contextmanager
def listening(host: str, port: int, *, loopback_only: bool) -> Iterator[socket.socket]:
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
    with listener, contextlib.ExitStack() as stack:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stack.callback(forks.withhold(listener.fileno()))
        yield listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reached_by(app: ASGIApp, host: str, names: Sequence[str], *, is_open: bool) -> ASGIApp:
    """The app with the local-only rule lifted as far as the flags say. A token still applies."""
    named = [*names] if local.is_local_name(host.strip("[]")) else [host, *names]
    return local.exempting(app, named, addresses=is_open) if named or is_open else app


def monitoring_only(app: ASGIApp, host: str, listener: socket.socket) -> ASGIApp:
    """The app's metrics and probes, with no way to read or change a task."""
    if is_loopback(listener):
        app = reached_by(app, host, (), is_open=False)
    else:  # Whoever chose that address wants a scraper on another machine to reach it.
        app = local.exempting(app, None)
    refusal = PlainTextResponse(f"This port serves only {', '.join(MONITORING_PATHS)}.\n", 404)

    async def monitoring(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"] in MONITORING_PATHS else refusal)(scope, receive, send)

    return monitoring
