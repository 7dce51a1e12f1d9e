import asyncio
import os
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Mount

from sluicegate.store.commands import Admit
from tests.support import gated
from tests.support.commits import Commits
from tests.support.gates import Switchboard
from tests.support.servers import listening


def echo(task_id, **fields):
    return {"id": task_id, "text": "hello"} | fields


@asynccontextmanager
async def serving(**settings):
    async with gated.create_service(**settings) as service, listening(service.app) as http:
        yield service, http


async def test_a_new_task_is_answered_with_its_snapshot_from_registration(http):
    response = await http.post("/tasks", json=echo("x", note="why", priority=2, key="k"))
    task = response.json()
    assert (response.status_code, response.headers["location"]) == (202, "/tasks/x")
    assert task.pop("run_at") == task["accepted_at"] and task.pop("accepted_at").endswith("Z")
    assert task == {
        "id": "x", "kind": "echo", "state": "Queued", "done": False, "input": "hello",
        "note": "why", "result": None, "error": None, "progress": None, "attempt": 0,
        "cleanup": None, "priority": 2, "key": "k", "started_at": None,
        "ended_at": None, "meta": {}, "waiting": {"reason": "worker", "detail": None},
        "parent": None, "is_undo": False, "undo": None, "group": None, "restarts": 0,
        "accepted": True,
    }  # fmt: skip


async def test_the_snapshot_from_registration_is_what_was_stored(address):
    async with serving(store=address, concurrency=0) as (_, http):
        for n, fields in enumerate(
            [
                {},
                {"delay": 60.5},
                {"run_at": "2099-01-01 02:00:00+02:00"},
                {"key": "k"},
                {"key": "k"},
            ]
        ):
            answer = (await http.post("/tasks", json=echo(str(n), **fields))).json()
            assert answer == (await http.get(f"/tasks/{n}")).json() | {"accepted": True}
        tasks = (await http.get("/tasks")).json()["tasks"][::-1]
    assert [task["waiting"]["reason"] for task in tasks] == ["node", "time", "time", "node", "key"]
    assert tasks[2]["run_at"] == "2099-01-01T00:00:00Z"


async def test_a_full_queue_refuses_new_tasks_and_still_knows_old_ones():
    async with serving(capacity=1, concurrency=0) as (_, http):
        await http.post("/tasks", json=echo("first", note="first", delay=60))
        full = await http.post("/tasks", json=echo("second"))
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        assert (await http.get("/tasks/second")).status_code == 404
        again = (await http.post("/tasks", json=echo("first", note="other", priority=9))).json()
        assert (again["accepted"], again["note"], again["priority"]) == (False, "first", 0)
        assert (await http.post("/tasks", json=echo("first", text="other"))).status_code == 409


@pytest.mark.parametrize(
    "asking", [{"params": {"wait": "60"}}, {"headers": {"Prefer": "respond-async, wait=60"}}]
)
async def test_wait_holds_a_submit_or_a_get_until_the_task_is_done(http, asking):
    submitted = await http.post("/tasks", json=echo("x", delay=0.02), **asking)
    assert (submitted.status_code, submitted.json()["result"]) == (202, "hello")
    await http.post("/tasks", json=echo("y", delay=0.02))
    assert (await http.get("/tasks/y", **asking)).json()["done"]


async def test_a_wait_that_runs_out_says_what_is_true(http):
    with Switchboard() as board:
        await http.post("/tasks", json={"id": "x", "kind": "coroutine", "input": board.port})
        line = await asyncio.to_thread(board.answer)
        waited = await http.get("/tasks/x?wait=0.01")
        cancel = await http.post("/tasks/x/cancel?wait=0.01")
        assert (waited.status_code, waited.json()["state"]) == (200, "Running")
        assert (cancel.status_code, cancel.json()["state"]) == (202, "Cancelling")
        await asyncio.to_thread(line.finish_cleanup)
        assert (await http.post("/tasks/x/cancel")).status_code == 200


async def test_a_failed_task_is_a_200_with_attempts_and_can_be_retried(http):
    with Switchboard() as board:
        await http.post("/tasks", json={"id": "x", "kind": "thread", "input": board.port})
        line = await asyncio.to_thread(board.answer)
        assert (await http.post("/tasks/x/retry")).status_code == 409
        line.say("raise")
        await asyncio.to_thread(line.finish_cleanup)
        failed = await http.get("/tasks/x?wait=60")
        assert failed.status_code == 200
        assert failed.json()["error"] == {
            "type": "ValueError",
            "message": "as told",
            "qualified_name": "builtins.ValueError",
        }

        assert (await http.post("/tasks/x/retry")).status_code == 202
        await asyncio.to_thread((await asyncio.to_thread(board.answer)).finish)
        assert (await http.get("/tasks/x?wait=60")).json()["state"] == "Succeeded"
        first, second = (await http.get("/tasks/x/attempts")).json()["attempts"]
        assert ("as told" in first["traceback"], second["outcome"]) == (True, "succeeded")
        assert first["node"] == second["node"] and first["node"].endswith(f":{os.getpid()}")


@pytest.mark.parametrize("task_id", ["nobody", "%00", "%FF", "x" * 300, "%20"])
async def test_an_unknown_task_is_404_on_every_route(address, task_id):
    async with serving(store=address) as (_, http):
        for method, rest in [
            ("GET", ""), ("GET", "?wait=60"), ("GET", "/attempts"), ("GET", "/events"),
            ("POST", "/cancel"), ("POST", "/retry"),
        ]:  # fmt: skip
            problem = (await http.request(method, f"/tasks/{task_id}{rest}")).json()
            assert problem["type"] == "urn:sluicegate:problem:task-not-found"


async def test_a_wrong_route_or_method_is_a_problem_document(http):
    missing, wrong = await http.get("/no/where"), await http.delete("/tasks/x")
    assert (missing.json()["status"], wrong.json()["status"]) == (404, 405)
    assert "GET" in wrong.headers["allow"] and "GET" in wrong.json()["detail"]


async def test_a_batch_has_an_outcome_for_each_task(address):
    async with serving(store=address, capacity=3, concurrency=0) as (_, http):
        await http.post("/tasks", json=echo("old"))
        tasks = [echo("a"), echo("a"), echo("a", text="b"), echo("old"), 7, echo("b"), echo("c")]
        outcomes = (await http.post("/batches", json={"tasks": tasks})).json()["outcomes"]
    assert [each["status"] for each in outcomes] == [202, 200, 409, 200, 400, 202, 429]
    assert (outcomes[0]["task"]["id"], outcomes[4]["problem"]["field"]) == ("a", "body")


async def test_a_batch_is_one_commit_of_up_to_a_thousand(http, service):
    tasks = [echo(str(n)) for n in range(1001)]
    assert (await http.post("/batches", json={"tasks": tasks})).json()["field"] == "tasks"
    assert (await http.post("/batches", json={"tasks": []})).json() == {"outcomes": []}
    outcomes = (await http.post("/batches", json={"tasks": tasks[:1000]})).json()["outcomes"]
    assert (len(outcomes), len({each["task"]["accepted_at"] for each in outcomes})) == (1000, 1)


async def test_the_list_filters_pages_and_can_leave_payloads_out(http):
    for name in "abc":
        await http.post("/tasks", json=echo(name, delay=60))
    await http.post("/tasks/b/cancel")
    query = {"state": "queued", "kind": "echo", "limit": 1}
    first = (await http.get("/tasks", params=query)).json()
    query |= {"cursor": first["next_cursor"], "payloads": "false"}
    second = (await http.get("/tasks", params=query)).json()
    assert (first["tasks"][0]["id"], first["tasks"][0]["input"]) == ("c", "hello")
    assert (second["tasks"][0]["id"], second["next_cursor"]) == ("a", None)
    assert "input" not in second["tasks"][0]


async def test_metrics_and_the_overview_count_what_happened(http):
    await http.post("/tasks?wait=60", json=echo("done"))
    await http.post("/tasks", json=echo("later", delay=60))
    await http.post("/tasks", json=echo("done", text="other"))
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families((await http.get("/metrics")).text)
        for sample in family.samples
    }
    assert samples["sluicegate_tasks", "echo", "Queued"] == 1
    assert samples["sluicegate_oldest_queued_seconds", "echo"] == 0
    assert samples["sluicegate_attempt_seconds_count", "echo", "succeeded"] == 1
    assert samples["sluicegate_refusals_total", "task-conflict"] == 1
    overview = (await http.get("/overview")).json()
    assert (overview["counts"]["Succeeded"], len(overview["nodes"])) == (1, 1)


async def test_a_stopping_service_is_alive_but_not_ready_and_releases_waits(http, service):
    assert (await http.get("/readyz")).status_code == 200
    await http.post("/tasks", json=echo("later", delay=600))
    waiting = asyncio.create_task(http.get("/tasks/later?wait=600"))
    service._node.begin_stop()
    assert (await waiting).json()["state"] == "Queued"
    refused = await http.post("/tasks", json=echo("x"))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert [(await http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]


async def test_a_submit_that_the_server_gives_up_on_has_an_unknown_outcome(service):
    requests = []

    async def app(scope, receive, send):
        requests.append(asyncio.current_task())
        await service.app(scope, receive, send)

    commit = Commits(service).hold(Admit)
    async with listening(app) as http:
        posting = asyncio.create_task(http.post("/tasks", json=echo("a")))
        await commit.reached()
        requests[0].cancel()  # Uvicorn does this once its patience at a shutdown is over.
        answer = await posting
        commit.open()
        assert answer.status_code == 503
        assert answer.json()["type"].endswith("outcome-unknown")
        assert (await service.wait("a")).state == "Succeeded"


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
async def test_it_works_mounted_under_a_prefix(framework):
    service = gated.create_service()
    host = framework(lifespan=service.lifespan)
    host.mount("/api/v1/работы", service.app)
    async with listening(host, lifespan="on") as http:
        location = (await http.post("/api/v1/работы/tasks", json=echo("x"))).headers["location"]
        assert (await http.get(f"{location}?wait=60")).json()["result"] == "hello"


async def test_a_mounted_service_that_was_never_started_says_how_to_start_it():
    host = Starlette(routes=[Mount("/jobs", gated.create_service().app)])
    async with listening(host, lifespan="on") as http:
        response = await http.post("/jobs/tasks", json=echo("x"))
    assert response.status_code == 503
    assert "lifespan=service.lifespan" in response.json()["detail"]


async def test_middleware_on_the_services_own_app_sees_submissions(service):
    service.app.add_middleware(TrustedHostMiddleware, allowed_hosts=["app.example"])
    async with listening(service.app) as http:
        assert (await http.post("/tasks", json=echo("x"))).text == "Invalid host header"
