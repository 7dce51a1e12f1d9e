"""One place in the cluster, filled by one `sluicegate serve` process after another."""

import asyncio
import re
import resource
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from verification.campaign.history import Fault
from verification.campaign.work import NODE_TIMEOUT

# A handler's traceback is indented. One from "<string>" is multiprocessing's, in a worker whose
# node was killed while it spawned. Any other is the service's own.
_OWN_ERROR = re.compile(
    r'^Traceback.*\n(?!  File "<string>")|^.*(CRITICAL|never retrieved|never awaited).*', re.M
)
# uvicorn logs a request that it cancels at the end of a stop. Its caller has had a 503.
_CUT_SHORT = re.compile(r"^Traceback.*\n(  .*\n)+.*timeout graceful shutdown exceeded$", re.M)
_SERVING = r"serving http://\S+:(?P<port>\d+)\n|Error: cannot (open|use) "
_UPGRADING = r"|(?P<upgrade>upgrading \S+, step (2|1 of 1)\b)"

# A worker process costs several times as much to start as a node, so most starts leave them out.
STARTS_PER_ONE_WITH_PROCESSES = 8


class Node:
    def __init__(self, place, history, folder, forks, arguments, variables, proxy=None):
        self.place = place
        self.proxy = proxy
        self.forks = forks
        self.runs_processes = False
        self.has_served_todays_code = False
        self.dies_in_upgrade = False  # If it is the one to upgrade the store, it is killed once.
        self.is_struck = False
        self.is_listening = asyncio.Event()
        self._port = None
        self._history = history
        self._folder = folder
        self._arguments = arguments
        self._variables = variables
        self._starts = 0
        self._server = None

    @property
    def name(self):
        return f"{self.place}{self._starts}"

    @property
    def pid(self):
        return self._server.pid

    async def start(self, *, with_processes=False):
        """Like a supervisor, it tries again for as long as the store is out."""
        forks = self.forks
        is_their_turn = self._starts % STARTS_PER_ONE_WITH_PROCESSES == 0
        self.runs_processes = with_processes or is_their_turn or not forks.is_current
        arguments = ("serve", forks.app, "--port", 0, *self._arguments)
        arguments += () if self.runs_processes else ("--queues", "default")
        async with asyncio.timeout(90):
            while True:
                self._starts += 1
                variables = self._variables | {"CAMPAIGN_NODE": self.name}
                server = self._server = await forks.start(arguments, self._folder, variables)
                said = await server.expect(_SERVING + _UPGRADING * self.dies_in_upgrade)
                if said["port"]:
                    break
                if said.lastgroup == "upgrade":
                    self.dies_in_upgrade = False
                    await self.kill("kill in the upgrade")
                else:
                    await self._bury(expected_code=1)
                    await asyncio.sleep(0.1)
        self._port = int(said["port"])
        self.has_served_todays_code = forks.is_current
        if forks.is_current:
            self._history.hooked_since = min(self._history.hooked_since, time.monotonic())
        self.is_listening.set()

    async def connect(self):
        """Waits out a restart, as a port that has been given up may soon be somebody else's."""
        await self.is_listening.wait()
        port = self._port
        try:
            return await asyncio.open_connection("127.0.0.1", port)
        except ConnectionRefusedError:
            if port == self._port:
                self.is_listening.clear()
            raise

    def strike(self):
        """Sends the SIGKILL, so that several nodes can die together. `kill` must follow."""
        self.is_struck = True
        self.is_listening.clear()
        self._server.signal(signal.SIGKILL)

    async def kill(self, fault="kill"):
        if self._server:
            with self.suffering(fault):
                self.strike()
                await self._bury(expected_code=-signal.SIGKILL)

    async def terminate(self):
        if self._server:
            with self.suffering("terminate"):
                self._server.signal(signal.SIGTERM)
                await self._bury(expected_code=0)

    async def warm_keeper(self):
        """Returns once the node's keeper, if it has one, has imported its driver.

        On a loaded machine that can take longer, from its start, than the campaign's short
        NODE_TIMEOUT.
        """
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.NoSuchProcess):
                while "keeper_process" in " ".join(child.cmdline()):
                    if child.status() != psutil.STATUS_SLEEPING:
                        await asyncio.sleep(0.05)
                    elif any("libpq" in each.path for each in child.memory_maps()):
                        return
                    else:
                        with self.frozen():
                            await asyncio.sleep(NODE_TIMEOUT / 5)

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
        pid = self.pid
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
        code = await server.wait()
        self._server, self.is_struck = None, False
        self.is_listening.clear()
        with (self._folder / f"{self.place}.log").open("a") as log:
            log.write(f"--- {self.name}, process {server.pid}\n{server.output}")
        if code != expected_code:
            self._history.mishaps.append(f"{self.name} exited with {code}")
        if error := _OWN_ERROR.search(_CUT_SHORT.sub("", server.output)):
            self._history.mishaps.append(f"{self.name} logged {error[0].strip()!r}")
