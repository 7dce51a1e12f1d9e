"""`Tracing`, with the real OpenTelemetry SDK."""

import asyncio
import json
import os
import re
import signal
from contextlib import suppress

import asyncpg
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging
from opentelemetry.trace import SpanKind, StatusCode

from sluicegate import Context, QueueFull, TaskConflict, TaskRequest
from sluicegate.errors import InvalidCall
from sluicegate.otel import Tracing
from sluicegate.store.commands import Admit, Spawn
from sluicegate.testing import Harness
from tests.support import gated
from tests.support.commits import Commits
from tests.support.gates import Gate
from tests.support.servers import ROOT, listening, serve

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{SPAN}-01"


class Traced:
    def __init__(self):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = provider.get_tracer("app").start_as_current_span
        self.service = gated.create_service(hooks=[Tracing(provider)])

    def spans(self, prefix=""):
        return [
            each for each in self._exporter.get_finished_spans() if each.name.startswith(prefix)
        ]

    def outcomes(self):
        """Each `send` span's task, and its error."""
        outcomes = []
        for span in sorted(self.spans("send"), key=lambda span: span.start_time):
            error = span.attributes.get("error.type", "").removeprefix("sluicegate.errors.")
            assert span.status.status_code is (StatusCode.ERROR if error else StatusCode.UNSET)
            outcomes.append((span.attributes["messaging.message.id"], error))
        return outcomes

    def paths(self):
        """Each span's name, after those of its ancestors."""
        by_id = {each.context.span_id: each for each in self.spans()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return set(map(path, by_id.values()))


@pytest.fixture
def traced():
    return Traced()


async def test_a_task_has_two_linked_spans_as_the_conventions_name_them(traced):
    async with Harness(traced.service) as harness:
        await harness.run("echo", "x", id="a")
    send, process = traced.spans()
    assert (send.name, send.kind) == ("send echo", SpanKind.PRODUCER)
    assert (process.name, process.kind) == ("process echo", SpanKind.CONSUMER)
    assert process.parent.span_id == process.links[0].context.span_id == send.context.span_id
    types = messaging.MessagingOperationTypeValues
    for span, operation in (send, types.SEND), (process, types.PROCESS):
        assert {
            messaging.MESSAGING_SYSTEM: "sluicegate",
            messaging.MESSAGING_OPERATION_NAME: operation.value,
            messaging.MESSAGING_OPERATION_TYPE: operation.value,
            messaging.MESSAGING_DESTINATION_NAME: "echo",
            messaging.MESSAGING_MESSAGE_ID: "a",
        }.items() <= span.attributes.items()


async def test_a_tree_is_one_trace_and_a_wait_is_no_error(traced):
    service = traced.service

    @service.task
    def branch(ctx: Context) -> None:
        ctx.blocking.map("leaves", gated.echo, ["a", "b"])

    @service.task
    async def root(ctx: Context) -> None:
        await (await ctx.spawn("branch", branch)).result()
        await ctx.delay("later", 60)

    async with Harness(service) as harness:
        with traced.span("request"):
            await harness.run(root)
    names = ["request"] + [
        f"{verb} {kind}" for kind in ("root", "branch", "echo") for verb in ("send", "process")
    ]
    assert traced.paths() == {" > ".join(names[: end + 1]) for end in range(len(names))}
    assert len(traced.spans("send")) == 4
    assert {each.status.status_code for each in traced.spans()} == {StatusCode.UNSET}
    *waits, _ = traced.spans("process root")
    assert {each.attributes["messaging.sluicegate.stop_reason"] for each in waits} == {"wait"}


async def test_failures_timeouts_and_undos_are_in_the_trace(traced):
    @traced.service.task(retries=1, timeout=1)
    async def flaky(ctx: Context) -> None:
        if ctx.attempt == 2:
            await Gate().hold()
        await ctx.add_undo("undo", gated.echo, "x")
        raise KeyError("no")

    async with Harness(traced.service) as harness:
        await harness.run(flaky)
    assert [
        (each.attributes["error.type"], each.status.status_code, each.events[0].name)
        for each in traced.spans("process flaky")
    ] == [(name, StatusCode.ERROR, "exception") for name in ("KeyError", "Timeout")]
    assert "send flaky > process echo" in traced.paths()


@pytest.mark.parametrize(
    ("headers", "meta", "is_carried"),
    [
        ({"Traceparent": TRACEPARENT, "tracestate": "vendor=1"}, {}, True),
        ({}, {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}, True),
        ({"traceparent": "nonsense"}, {}, False),
        ({"traceparent": f"00-{'0' * 32}-{SPAN}-01"}, {}, False),
        ({"traceparent": TRACEPARENT}, {"full": "x" * 4080}, False),
    ],
)
async def test_an_http_submit_carries_its_trace_and_is_never_refused_for_it(
    traced, headers, meta, is_carried
):
    async with traced.service as service, listening(service.app) as http:
        body = {"input": "x", "meta": meta}
        await http.post("/tasks", json=body | {"id": "a"}, headers=headers)
        await http.post("/batches", json={"tasks": [body | {"id": "b"}]}, headers=headers)
        assert [await service.result(id) for id in "ab"] == ["x", "x"]
    assert len(traced.spans()) == 4
    for span in traced.spans():
        assert (span.context.trace_id == int(TRACE, 16)) is is_carried
        assert span.context.trace_state.get("vendor") == ("1" if is_carried else None)


BATCH = [("a", "x"), ("a", "x"), ("a", "other"), ("b", "x")]
OUTCOMES = [("a", ""), ("a", ""), ("a", "TaskConflict"), ("b", "QueueFull")]


@pytest.mark.parametrize(
    "way", ["submit", "submit_many", "blocking", "blocking_many", "tasks", "batches"]
)
async def test_each_refused_submit_has_its_own_error(traced, way):
    traced.service.configure(capacity=1, concurrency=0)
    requests = [TaskRequest("echo", input, id=id) for id, input in BATCH]
    bodies = [{"id": id, "input": input} for id, input in BATCH]
    async with traced.service as service, listening(service.app) as http:
        if way == "submit_many":
            await service.submit_many(requests)
        elif way == "blocking_many":
            await asyncio.to_thread(service.blocking.submit_many, requests)
        elif way == "batches":
            await http.post("/batches", json={"tasks": bodies})
        for body in bodies:
            with suppress(QueueFull, TaskConflict):
                if way == "submit":
                    await service.submit("echo", **body)
                elif way == "blocking":
                    await asyncio.to_thread(service.blocking.submit, "echo", **body)
                elif way == "tasks":
                    await http.post("/tasks", json=body)
    assert traced.outcomes() == OUTCOMES


async def test_a_refusal_in_a_callers_transaction_has_its_error(traced, postgres_address):
    traced.service.configure(store=postgres_address, capacity=1)
    await traced.service.migrate()
    connection = await asyncpg.connect(postgres_address)
    try:
        for id, input in BATCH:
            with suppress(QueueFull, TaskConflict):
                await traced.service.submit("echo", input, id=id, connection=connection)
    finally:
        await connection.close()
    assert traced.outcomes() == OUTCOMES


async def test_a_send_span_lasts_until_its_commit_has_ended(traced):
    @traced.service.task
    async def root(ctx: Context) -> None:
        await ctx.spawn("child", gated.echo, "x")

    async with traced.service as service:
        commits = Commits(service)
        admitting, spawning = commits.hold(Admit), commits.hold(Spawn)
        submitting = asyncio.create_task(service.submit(root, id="a"))
        for gate, name in (admitting, "send root"), (spawning, "send echo"):
            await gate.reached()
            assert traced.spans(name) == []
            gate.open()
        await service.result(await submitting)
    assert [error for _, error in traced.outcomes()] == ["", ""]


async def test_a_child_that_the_store_refuses_has_the_error(traced):
    @traced.service.task
    async def deeper(ctx: Context) -> None:
        with suppress(InvalidCall):
            await ctx.spawn("child", deeper)

    async with Harness(traced.service) as harness:
        await harness.run(deeper)
    assert [error for _, error in traced.outcomes()] == [""] * 32 + ["InvalidCall"]


def test_a_process_handlers_spans_are_exported_before_its_worker_is_killed(tmp_path):
    with serve("tests.support.traced:service", SPANS=str(tmp_path / "spans")) as server:
        body, headers = {"id": "a", "kind": "parent"}, {"traceparent": TRACEPARENT}
        assert server.http.post("/tasks?wait=60", json=body, headers=headers).json()["done"]
        server.signal(signal.SIGTERM)
        server.wait()
    spans = list(map(json.loads, (tmp_path / "spans").read_text().splitlines()))
    names = {each["context"]["span_id"]: each["name"] for each in spans} | {f"0x{SPAN}": "caller"}
    assert {each["context"]["trace_id"] for each in spans} == {f"0x{TRACE}"}
    assert {(names[each["parent_id"]], each["name"]) for each in spans} == {
        ("caller", "send parent"),
        ("send parent", "process parent"),
        ("process parent", "own"),
        ("send parent", "send child"),
        ("send child", "process child"),
    }


async def test_the_manuals_example_works_with_no_sdk_set_up():
    page = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/hooks.md").read_text())[1], page)
    page["service"].task(process=True)(os.getpid)
    async with Harness(page["service"]) as harness:
        task = await harness.run(os.getpid)
    assert (task.state, task.meta) == ("Succeeded", {})
