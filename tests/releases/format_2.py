"""Has the release of format 2 fill a store with waiting trees, beside every sort of plain task."""

import signal
from urllib.parse import quote

from tests.releases import format_1
from tests.support.releases import eventually, submit

TREES = {"listening": ["listen", "listen"], "sleeping": ["sleep"]}


def fill(released, program, address):
    with released.serve(address, app="trees") as node:
        for id, does in TREES.items():
            submit(node, id, "root", does)
        reasons = ["children", "children", "signal", "signal", "time"]
        eventually(lambda: _assert_waiting(node, reasons))
        assert send_go(node, branches(node, "listening")[0], "before").is_success
        eventually(lambda: _assert_waiting(node, ["children", "children", "signal", "time"]))
        node.signal(signal.SIGTERM)
        assert node.wait() == 0
    format_1.fill(released, program, address)


def branches(node, root):
    """Their ids, oldest first."""
    return [task["id"] for task in node.http.get(f"/tasks?parent={root}").json()["tasks"]][::-1]


def send_go(node, id, value):
    return node.http.post(f"/tasks/{quote(id, safe='')}/signals/go", json=value)


def _assert_waiting(node, reasons):
    tasks = node.http.get("/tasks?state=Running").json()["tasks"]
    assert sorted((task["waiting"] or {}).get("reason", "") for task in tasks) == reasons
