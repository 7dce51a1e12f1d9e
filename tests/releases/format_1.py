"""Has the released code fill a store with every sort of task, and then kills its node."""

from sluicegate.store import is_postgres
from tests.support import postgres
from tests.support.releases import eventually, submit, task_when

HELD = {"fraction": 0.5, "message": "held"}
WORKERS = 6  # The held tasks take them all, so that the tasks after them stay Queued.


def fill(released, program, address):
    with released.serve(address, f"--concurrency={WORKERS}", app="scheduled") as node:
        _add_ended_tasks(node)
        _add_running_tasks(node)
        _add_queued_tasks(node)
    if is_postgres(address):
        end_leases(address)
        program.call("connect", address)
        # They have a kind of their own. Format 1 listed a task that no node had counted yet only
        # if others of its kind were Queued, and format 2 never does.
        program.call("stage", "staged", kind="confirm", priority=3)
        program.call("stage", "staged_behind", kind="confirm", key="k")
        program.call("stage", "staged_later", kind="confirm", delay=3600)
        program.call("disconnect")  # A database that is to be copied must have no sessions.


def end_leases(address, seconds=0):
    """Spares a test the wait for the lease of a node that it has killed or frozen."""
    if is_postgres(address):
        ends_at = f"(extract(epoch FROM now()) + {seconds}) * 1000000"
        postgres.execute(address, f"UPDATE sluicegate.nodes SET expires_at = {ends_at}")


def _add_ended_tasks(node):
    submit(node, "succeeded", "echo", {"é": [1, 2.5, "\0", 2**62]}, note="a note", key="used")
    submit(node, "failed", "fail_twice", priority=-3)
    submit(node, "backing_off", "back_off", key="slow")
    submit(node, "cancelled", "echo", delay=3600)
    node.http.post("/tasks/cancelled/cancel")
    for id in ("rated_1", "rated_2", "rated_3"):
        submit(node, id, "rated")
    for id in ("succeeded", "failed", "rated_2"):
        task_when(node, id, done=True)
    task_when(node, "backing_off", state="Queued", attempt=1)
    submit(node, "retried", "fail", key="again")
    task_when(node, "retried", done=True)


def _add_running_tasks(node):
    def find_tick():
        ticks = node.http.get("/tasks?kind=tick").json()["tasks"]
        assert ticks
        return ticks[0]["id"]

    submit(node, "running", "hold", key="k")
    submit(node, "cancelling", "hold")
    submit(node, "unrepeatable", "once")
    submit(node, "limited", "limited")
    submit(node, "urgent_running", "hold", priority=9)
    for id in (eventually(find_tick), "running", "cancelling", "unrepeatable", "limited"):
        task_when(node, id, progress=HELD)
    task_when(node, "urgent_running", progress=HELD)
    assert node.http.post("/tasks/cancelling/cancel?wait=0").json()["state"] == "Cancelling"


def _add_queued_tasks(node):
    assert node.http.post("/tasks/retried/retry").json()["state"] == "Queued"
    submit(node, "low", "echo", priority=-1)
    submit(node, "plain", "echo")
    submit(node, "behind", "echo", key="k", priority=7)
    submit(node, "high", "pid", priority=5)
    submit(node, "delayed", "echo", delay=3600, key="late")
    submit(node, "behind_delayed", "echo", key="late")
    submit(node, "behind_and_delayed", "echo", key="late", delay=3600)
    submit(node, "behind_backoff", "echo", key="slow")
    submit(node, "over_limit", "limited", priority=-9)
    submit(node, "squatter", "echo", key="schedule:tick")
