"""What the tests and the writer of their fixtures both ask of a node."""

from urllib.parse import quote

from sluicegate.store import is_postgres
from tests.support import postgres

HELD = {"fraction": 0.5, "message": "held"}


def branches(node, root):
    """The ids of a task's children, oldest first."""
    return [task["id"] for task in node.http.get(f"/tasks?parent={root}").json()["tasks"]][::-1]


def send(node, id, name, value):
    assert node.http.post(f"/tasks/{quote(id, safe='')}/signals/{name}", json=value).is_success


def statuses(http, routes):
    return {
        f"{method} {path}": http.request(method, path.format(id="good")).status_code
        for method, path in [*routes, ("get", "/")]
        if method != "parameters"
    }


def end_leases(address):
    """Spares the wait for the lease of a node that has been killed."""
    if is_postgres(address):
        postgres.execute(address, "UPDATE sluicegate.nodes SET expires_at = 0")
