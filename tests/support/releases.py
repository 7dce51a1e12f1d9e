"""Runs a release of Sluicegate as real processes: today's code, or a copy of other code."""

import io
import json
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tests.support.servers import ROOT, Process, environment

FORMAT_1_COMMIT = "26c18bd"
FORMAT_2_COMMIT = "c7a65ec"


class Release:
    def __init__(self, root):
        self.package = Path(root, "service", "sluicegate")
        folders = (Path(root, "service"), Path(root, "channel"), ROOT)
        self._path = ":".join(map(str, folders))

    @classmethod
    def from_commit(cls, commit, folder):
        archive = subprocess.check_output(
            ["git", "archive", commit, "service", "channel"], cwd=ROOT
        )
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extraction_filter = lambda member, _: member
            files.extractall(folder)
        return cls(folder)

    def python(self, *arguments):
        return Process(*arguments, PYTHONPATH=self._path)

    def node(self, address, *flags, app="service"):
        """`sluicegate serve`, which may not be ready yet: see `ready`."""
        target = f"tests.releases.app:{app}"
        return self.python(
            "-m", "sluicegate", "serve", target, "--port=0", "--store", address, *flags
        )

    @contextmanager
    def serve(self, address, *flags, **options):
        with self.node(address, *flags, **options) as node, ready(node):
            yield node

    @contextmanager
    def program(self):
        """A process that has this release imported, and calls what the test asks it to."""
        with subprocess.Popen(
            [sys.executable, "-m", "tests.releases.program"],
            env=environment(PYTHONPATH=self._path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                program = Program(process)
                assert Path(program.call("package")) == self.package
                yield program
            finally:
                process.kill()


TODAY = Release(ROOT)


class Program:
    def __init__(self, process):
        self._process = process
        self._unanswered = 0

    def call(self, function, *arguments, **options):
        self.send(function, *arguments, **options)
        return self.receive()

    def send(self, function, *arguments, **options):
        print(json.dumps([function, arguments, options]), file=self._process.stdin, flush=True)
        self._unanswered += 1

    def receive(self):
        """The answer to the last call. A test that failed may have left earlier ones unread."""
        while self._unanswered:
            answer = json.loads(self._process.stdout.readline())
            self._unanswered -= 1
        assert "traceback" not in answer, answer["traceback"]
        return answer["value"]


@contextmanager
def ready(node):
    """Waits until the node serves, and gives it a `url` and an `http` client."""
    node.url = node.expect(r"serving (http://\S+)")[1]
    with httpx2.Client(base_url=node.url, timeout=60, trust_env=False, verify=False) as node.http:
        yield node


def submit(node, id, kind, input=None, **options):
    answer = node.http.post("/tasks", json={"id": id, "kind": kind, "input": input, **options})
    assert answer.status_code == 202, answer.text


def task_when(node, id, **fields):
    """The task once it has these values."""

    def look():
        task = node.http.get(f"/tasks/{id}").json()
        assert {name: task.get(name) for name in fields} == fields
        return task

    return eventually(look)


def eventually(look, seconds=30):
    """Calls `look` until its assertions hold, for a state that no event announces."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(AssertionError):
            return look()
        time.sleep(0.01)
    return look()
