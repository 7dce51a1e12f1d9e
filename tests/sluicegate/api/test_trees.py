"""Signals, output, steps and children over HTTP."""

import json
from decimal import Decimal
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sluicegate import Context, Service
from sluicegate.api import streams
from sluicegate.store.constants import UNREAD_SIGNALS
from tests.support.servers import listening
from tests.support.trees import children, run, waiting


@pytest.fixture
async def service():
    service = Service(":memory:", grace=0)
    service.configure(linger=0)

    @service.task
    async def listen(ctx: Context, name: str = "go"):
        return await ctx.receive(name)

    @service.task
    async def price(ctx: Context):
        return str(await ctx.receive("go", Decimal))

    @service.task
    async def talk(ctx: Context):
        await ctx.emit("a\n\nb")
        await ctx.emit(await ctx.receive("go"))

    @service.task
    async def stumble(ctx: Context):
        await ctx.emit(ctx.attempt)
        raise ValueError

    @service.task
    async def parent(ctx: Context):
        await ctx.add_undo("tidy", listen)
        await ctx.step("count", len, "abc")
        await ctx.map("all", listen, ["a", "b"])

    async with service:
        yield service


def parsed(text):
    """The events that a browser would dispatch."""
    blocks = (dict(line.split(": ", 1) for line in b.splitlines()) for b in text.split("\n\n"))
    return [(b.get("event"), b["id"], json.loads(b["data"])) for b in blocks if "data" in b]


@pytest.mark.parametrize("name", ["go", "承認 é", "a/b", "/a//b/", "a?b#c%2F", "x/cancel"])
@pytest.mark.parametrize("safe", ["", "/"])
async def test_a_signal_of_any_name_reaches_its_receive(http, service, name, safe):
    await service.submit("listen", name, id="x")
    response = await http.post(f"/tasks/x/signals/{quote(name, safe)}", json={"ok": [1]})
    assert (response.status_code, response.json()) == (202, {"accepted": True})
    assert await service.result("x") == {"ok": [1]}


@pytest.mark.parametrize(
    ("kind", "body", "result"),
    [
        ("listen", b"", None),
        ("listen", b"\r\n", None),
        ("listen", b'\xef\xbb\xbf[\r\n"\\u0000", null]\n', ["\0", None]),
        ("price", b"12345678901234567.890", "12345678901234567.890"),
    ],
)
async def test_the_body_is_the_value(http, service, kind, body, result):
    await service.submit(kind, id="x")
    assert (await http.post("/tasks/x/signals/go", content=body)).status_code == 202
    assert await service.result("x") == result


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("go", b"yes", "body: is not valid JSON"),
        ("go", b"NaN", "NaN is not a number"),
        ("go", b'"\xff"', "utf-8"),
        ("go", b"[" * 65 + b"]" * 65, "nested"),
        ("", b"", "name: must not be blank"),
        ("a%00b", b"", "name: must not contain"),
        ("go?signal_id=", b"", "signal_id: must not be blank"),
        ("go?id=1", b"", "id: is not one of the parameters"),
    ],
)
async def test_a_bad_signal_is_refused_with_its_cause(http, service, path, body, cause):
    await service.submit("listen", id="x")
    response = await http.post(f"/tasks/x/signals/{path}", content=body)
    assert response.status_code == 400
    assert cause.lower() in response.json()["detail"].lower()


async def test_a_resend_is_harmless_even_after_the_end_and_a_new_signal_is_too_late(http, service):
    await service.submit("listen", id="x")
    assert (await http.post("/tasks/x/signals/go?signal_id=1")).status_code == 202
    await service.wait("x")
    again = await http.post("/tasks/x/signals/go?signal_id=1")
    assert (again.status_code, again.json()) == (200, {"accepted": False})
    late = await http.post("/tasks/x/signals/go?signal_id=2")
    assert (late.status_code, late.json()["type"]) == (409, "urn:sluicegate:problem:task-ended")


async def test_a_full_mailbox_is_429(http, service):
    await service.submit("listen", id="x", delay=3600)
    for _ in range(UNREAD_SIGNALS):
        await service.signal("x", "other")
    full = await http.post("/tasks/x/signals/other")
    assert (full.status_code, full.json()["type"]) == (429, "urn:sluicegate:problem:mailbox-full")


@pytest.mark.parametrize("route", ["POST signals/go", "GET output", "GET steps"])
async def test_an_unknown_task_is_404(http, route):
    method, path = route.split()
    response = await http.request(method, f"/tasks/nope/{path}")
    assert (response.status_code, response.json()["title"]) == (404, "There is no such task")


async def test_output_comes_as_it_is_emitted_then_end_and_then_204(http, service):
    await service.submit("talk", id="x")
    text = ""
    async with http.stream("GET", "/tasks/x/output") as response:
        async for part in response.aiter_text():
            if "data" in (text := text + part):
                await service.signal("x", "go", [2], signal_id="once")
    assert parsed(text) == [
        (None, "1", {"number": 1, "attempt": 1, "value": "a\n\nb"}),
        (None, "2", {"number": 2, "attempt": 1, "value": [2]}),
        ("end", "end-2", {}),
    ]
    reconnect = await http.get("/tasks/x/output", headers={"last-event-id": "end-2"})
    assert reconnect.status_code == 204


@pytest.mark.parametrize(
    ("query", "last", "ids"),
    [
        ("?after=1", "", ["2", "end-2"]),
        ("?after=0", "1", ["2", "end-2"]),
        ("", "2", ["end-2"]),
        ("", "end-1", ["2", "end-2"]),
    ],
)
async def test_output_resumes_also_past_a_retry_by_hand(http, service, query, last, ids):
    await run(service, "stumble", id="x")
    await service.retry("x")
    await service.wait("x")
    response = await http.get(f"/tasks/x/output{query}", headers={"last-event-id": last})
    assert [id for _, id, _ in parsed(response.text)] == ids


@pytest.mark.parametrize(
    ("after", "last", "field"),
    [("-1", "", "after"), ("a", "", "after"), (2**40, "", "after"), ("", "live", "Last-Event-ID")],
)
async def test_a_bad_place_is_refused_before_the_stream_opens(http, service, after, last, field):
    await service.submit("talk", id="x")
    response = await http.get(f"/tasks/x/output?after={after}", headers={"last-event-id": last})
    assert (response.status_code, response.json()["field"]) == (400, field)


async def test_quiet_output_is_kept_alive_and_a_stop_is_not_the_end(http, service, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_INTERVAL", 0.01)
    await service.submit("listen", id="x")
    lines = []
    async with http.stream("GET", "/tasks/x/output") as response:
        async for line in response.aiter_lines():
            lines.append(line)
            if len(lines) == 4:
                service.stop()
    assert set(lines) == {": keep-alive", ""}


async def test_output_counts_as_a_wait(http, service, monkeypatch):
    monkeypatch.setattr(streams.OpenRequests, "is_full", lambda requests: requests._open >= 1)
    await service.submit("talk", id="x")
    async with http.stream("GET", "/tasks/x/output") as first:
        lines = first.aiter_lines()
        await anext(lines)
        assert (await http.get("/tasks/x/output")).status_code == 503
        await lines.aclose()


async def test_steps_and_children_are_listed_and_an_undo_cannot_be_cancelled(http, service):
    await service.submit("parent", id="x")
    await waiting(service, "x", "children")
    steps = (await http.get("/tasks/x/steps")).json()["steps"]
    assert [(s["name"], s["state"], s["result"], s["children"]) for s in steps] == [
        ("tidy", "registered", None, None),
        ("count", "succeeded", 3, None),
        ("all", "waiting", None, 2),
    ]
    tasks = (await http.get("/tasks?parent=x")).json()["tasks"]
    assert [(task["input"], task["parent"]) for task in tasks] == [("b", "x"), ("a", "x")]

    await http.post("/tasks/x/cancel?wait=0")
    await waiting(service, "x", "undo")
    undo = (await children(service, "x"))[-1]
    refused = await http.post(f"/tasks/{undo.id}/cancel")
    assert (refused.status_code, undo.is_undo) == (400, True)


async def test_counts_show_waiting_tasks_apart_and_a_tree_takes_one_place(address):
    service = Service(address, grace=0, capacity=5, waiting_capacity=7)
    service.configure(linger=0)

    @service.task
    async def listen(ctx: Context):
        await ctx.receive("go")

    @service.task
    async def parent(ctx: Context):
        await ctx.map("all", "listen", [None] * 3, delay=3600)

    async with service, listening(service.app) as http:
        for kind, reason in [("listen", "signal"), ("parent", "children")]:
            await service.submit(kind, id=kind)
            await waiting(service, kind, reason)
        await service.poll(until_idle=True)
        overview, metrics = (await http.get("/overview")).json(), (await http.get("/metrics")).text
    assert (overview["counts"]["Queued"], overview["counts"]["Running"]) == (3, 2)
    assert [overview["waiting"], *(kind["waiting"] for kind in overview["kinds"])] == [2, 1, 1]
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    assert samples["sluicegate_waiting_tasks", "parent"] == 1
    assert samples["sluicegate_tasks", "parent", "Running"] == 1
    bounds = {"capacity": 5, "capacity_used": 1, "waiting_capacity": 7, "waiting_capacity_used": 1}
    for name, value in bounds.items():
        assert overview[name] == samples[f"sluicegate_{name}",] == value
