"""The client and its commands work on a system that cannot run the server, such as Windows."""

from tests.support.servers import Process, serve

PROGRAM = """
import contextlib, os, sys

sys.modules.update(dict.fromkeys(["fcntl", "resource", "sqlite3", "starlette", "uvicorn"]))
del os.fork, os.register_at_fork

from sluicegate import TaskFailed, TaskRequest
from sluicegate.cli import main
from sluicegate.client import Client

with Client(sys.argv[1]) as client:
    client.submit("count_words", "one two", id="x")
    print("state", client.wait("x").state)
for command in main.commands:
    main([command, "--help"], standalone_mode=False)
with contextlib.suppress(SystemExit):
    main(["list", "--url", sys.argv[1]])

server = ("api.app", "execution", "ownership", "service", "store.postgres", "store.sqlite")
print("loaded", [name for name in server if f"sluicegate.{name}" in sys.modules])
"""


def test_the_client_and_its_commands_load_no_server_code():
    with serve("--store", ":memory:") as server, Process("-c", PROGRAM, server.url) as program:
        assert program.wait() == 0, program.output
    assert "state Succeeded\n" in program.output
    assert program.output.endswith("count_words  x\nloaded []\n")
