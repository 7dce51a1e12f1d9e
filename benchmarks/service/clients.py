"""Two ways to ask a server: wrk at full speed, and one timed request at a time."""

import http.client
import json
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from .checks import check

CONNECTIONS = 64
WARM_UP = range(20)  # the numbers of the tasks that go before any measurement


class Load(NamedTuple):
    began: float
    seconds: float
    accepted: list[int]
    others: int  # answers that were not 202, and broken connections


def saturate(url, seconds):
    script = Path(__file__).with_name("submit.lua")
    options = f"--threads 1 --connections {CONNECTIONS} --duration {seconds} --timeout 60"
    command = ["wrk", *options.split(), "--script", script, url, "--", str(WARM_UP.stop)]
    began = time.time()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    load = Load(began, **json.loads(output.splitlines()[-1]))
    check(load.accepted, "nothing was accepted")
    return load


class Client:
    """One connection, kept open. Lighter than httpx, whose own time would show in a latency."""

    def __init__(self, url):
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._connection.close()

    def ask(self, method, path, body=None, *, expect=200):
        self._connection.request(method, path, body)
        response = self._connection.getresponse()
        answer = response.read()
        check(response.status == expect, f"{method} {path} got {response.status}: {answer}")
        return answer

    def submit(self, number, **fields):
        """Returns the time at which it was sent."""
        body = json.dumps({"id": str(number), "text": str(number), **fields}).encode()
        sent = time.time()
        self.ask("POST", "/tasks", body, expect=202)
        return sent


def warm_up(url):
    with Client(url) as client:
        for number in WARM_UP:
            client.submit(number)
