"""Real servers on real ports: a `sluicegate` process, or any app under uvicorn in this process."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import uvicorn

ROOT = Path(__file__).parents[2]
# Nothing here speaks TLS, and loading the certificates would take longer than most tests do.
PLAIN_HTTP = {"timeout": 60, "trust_env": False, "verify": False}


def environment(**variables):
    dropped = ("SLUICEGATE_", "SSL_CERT_")  # With the second, each client loads the certificates.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    return inherited | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | variables


class Process:
    """A Python child whose output, both streams, can be waited for. Killed on leaving."""

    def __init__(self, *arguments, cwd=None, python=sys.executable, **variables):
        self.process = subprocess.Popen(
            [python, *map(str, arguments)],
            cwd=cwd,
            env=environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )
        self.pid = self.process.pid
        self.output = ""
        self._ended = False
        self._printed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)  # with uvicorn's workers, if it has any
        self.wait()

    def printed(self, pattern, timeout=60):
        """Waits until the output matches, and returns the match. None if it has not in time."""
        with self._printed:
            self._printed.wait_for(lambda: re.search(pattern, self.output) or self._ended, timeout)
            return re.search(pattern, self.output)

    def expect(self, pattern, timeout=60):
        found = self.printed(pattern, timeout)
        assert found, f"no {pattern!r} in:\n{self.output}"
        return found

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=60):
        """The exit code, once the process and all that share its output have gone."""
        code = self.process.wait(timeout)
        self._reader.join(timeout)
        return code

    def kill(self):
        self.process.kill()
        self.wait()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                with self._printed:
                    self.output += line
                    self._printed.notify_all()
        with self._printed:
            self._ended = True
            self._printed.notify_all()


@contextmanager
def serve(*arguments, **options):
    """`sluicegate serve` on a free port. The process has a `url` and an `http` client."""
    with Process("-m", "sluicegate", "serve", "--port", "0", *arguments, **options) as server:
        server.url = server.expect(r"serving (http://\S+)")[1]
        with httpx2.Client(base_url=server.url, **PLAIN_HTTP) as server.http:
            yield server


class _EmbeddedServer(uvicorn.Server):
    """Stops without uvicorn's fixed pauses, which would take longer than most tests do."""

    def __init__(self, config):
        super().__init__(config)
        self.listening, self.stopping = asyncio.Event(), asyncio.Event()

    @contextmanager
    def capture_signals(self):
        yield

    async def startup(self, sockets=None):
        try:
            await super().startup(sockets)
        finally:
            self.listening.set()

    async def main_loop(self):
        await self.on_tick(0)  # Sets the default headers.
        await self.stopping.wait()

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        await asyncio.sleep(0)  # A connection that was just accepted registers itself.
        state = self.server_state
        while state.connections or state.tasks:
            for connection in list(state.connections):
                connection.shutdown()
            await asyncio.sleep(0.002)
        await self.lifespan.shutdown()


@asynccontextmanager
async def listening(app, lifespan="off"):
    """Serves an app on this event loop, and gives an HTTP client for it."""
    server = _EmbeddedServer(uvicorn.Config(app, lifespan=lifespan, ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        await server.listening.wait()
        try:
            async with httpx2.AsyncClient(base_url=url, **PLAIN_HTTP) as http:
                yield http
        finally:
            server.stopping.set()
            await serving
