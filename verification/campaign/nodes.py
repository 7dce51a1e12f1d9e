"""One place in the cluster, filled by one `sluicegate serve` process after another."""

import asyncio
import re
import resource
import signal
import time
from contextlib import contextmanager

from tests.support.servers import Process
from verification.campaign.history import Fault

# A handler's traceback is indented. One from "<string>" is multiprocessing's, in a worker whose
# node was killed while it spawned. Any other is the service's own.
_OWN_ERROR = re.compile(
    r'^Traceback.*\n(?!  File "<string>")|^.*(CRITICAL|never retrieved|never awaited).*', re.M
)


class Node:
    def __init__(self, place, history, folder, arguments, variables, proxy=None):
        self.place = place
        self.proxy = proxy
        self._port = None
        self._is_listening = asyncio.Event()
        self._history = history
        self._folder = folder
        self._arguments = arguments
        self._variables = variables
        self._starts = 0
        self._server = None

    @property
    def name(self):
        return f"{self.place}{self._starts}"

    async def start(self):
        """Like a supervisor, it tries again for as long as the store is out."""
        async with asyncio.timeout(90):
            while True:
                self._starts += 1
                server = self._server = Process(
                    *("-m", "sluicegate", "serve", "verification.campaign.app", "--port", 0),
                    *self._arguments,
                    cwd=self._folder,
                    CAMPAIGN_NODE=self.name,
                    **self._variables,
                )
                said = await asyncio.to_thread(
                    server.expect, r"serving http://\S+:(\d+)\n|Error: cannot (open|use) "
                )
                if said[1]:
                    break
                await self._bury(expected_code=1)
        self._port = int(said[1])
        self._is_listening.set()

    async def connect(self):
        """Waits out a restart, as a port that has been given up may soon be somebody else's."""
        await self._is_listening.wait()
        port = self._port
        try:
            return await asyncio.open_connection("127.0.0.1", port)
        except ConnectionRefusedError:
            if port == self._port:
                self._is_listening.clear()
            raise

    async def kill(self):
        if self._server:
            with self.suffering("kill"):
                self._is_listening.clear()
                self._server.signal(signal.SIGKILL)
                await self._bury(expected_code=-signal.SIGKILL)

    async def terminate(self):
        if self._server:
            with self.suffering("terminate"):
                self._server.signal(signal.SIGTERM)
                await self._bury(expected_code=0)

    @contextmanager
    def frozen(self):
        server = self._server
        with self.suffering("freeze"):
            server.signal(signal.SIGSTOP)
            try:
                yield
            finally:
                server.signal(signal.SIGCONT)

    @contextmanager
    def starved(self, file_size):
        """No file can be written past this size. A write that crosses it is torn."""
        pid = self._server.pid
        usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        with self.suffering("starve"):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (file_size, usual[1]))
            try:
                yield
            finally:
                if self._server:
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)

    @contextmanager
    def suffering(self, fault):
        name, began = self.name, time.monotonic()
        yield
        self._history.faults.append(Fault(fault, name, began, time.monotonic()))

    async def _bury(self, expected_code):
        server = self._server
        code = await asyncio.to_thread(server.wait)
        self._server = None
        self._is_listening.clear()
        with (self._folder / f"{self.place}.log").open("a") as log:
            log.write(f"--- {self.name}, process {server.pid}\n{server.output}")
        if code != expected_code:
            self._history.mishaps.append(f"{self.name} exited with {code}")
        if error := _OWN_ERROR.search(server.output):
            self._history.mishaps.append(f"{self.name} logged {error[0].strip()!r}")
