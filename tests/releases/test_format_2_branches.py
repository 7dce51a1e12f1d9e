"""Format 2 stored no order of outcomes and no timeouts. Its waiting branches still go on."""

import signal

from tests.support.releases import TODAY, eventually, ready, submit, task_when


def serving(release, address):
    target = "tests.releases.branching:service"
    return release.python("-m", "sluicegate", "serve", target, "--port=0", "--store", address)


def send(node, id, name):
    assert node.http.post(f"/tasks/{id}/signals/{name}", json=name).is_success


def parked_for(node, id, *names):
    def look():
        waiting = node.http.get(f"/tasks/{id}").json().get("waiting")
        assert waiting and waiting["detail"] in names

    eventually(look)


def test_a_gather_and_a_timeout_go_on_after_the_upgrade(released_2, address):
    with serving(released_2, address) as old, ready(old):
        submit(old, "both", "both")
        submit(old, "in-time", "both_in_time", 86_400)
        submit(old, "late", "both_in_time", 1)
        for id in ("both", "in-time"):
            send(old, id, "buyer")
            parked_for(old, id, "seller")
        parked_for(old, "late", "buyer", "seller")
        old.signal(signal.SIGTERM)
        old.wait()
    with serving(TODAY, address) as new, ready(new):
        for id in ("both", "in-time"):
            send(new, id, "seller")
            task_when(new, id, attempt=1, result=[[old.pid, "buyer"], [old.pid, "seller"]])
        send(new, "late", "buyer")  # Its timeout has no deadline until this first wake.
        task_when(new, "late", result="too late")
