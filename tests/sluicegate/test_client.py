import asyncio
import inspect
import math
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx2
import pydantic
import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount

import sluicegate.client
from sluicegate import (
    AccessDenied,
    Context,
    InvalidRequest,
    MailboxFull,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    Service,
    SluicegateError,
    Submission,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    TaskRequest,
    TaskState,
    TooLarge,
    Unavailable,
)
from sluicegate.client import AsyncClient, Client, _clients, _transport
from sluicegate.store.constants import UNREAD_SIGNALS
from tests.support.servers import ROOT, Process, listening, serve

PREFIX = "/my jobs/v1"
LATER = 3600


class InThreads:
    """A `Client` that can be awaited, so that each test runs on both clients."""

    def __init__(self, url, **options):
        self._client = Client(url, **options)

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.to_thread(
            getattr(self._client, name), *args, **kwargs
        )

    def watch(self, id):
        return self._iterate(self._client.watch(id))

    def output(self, id, after=0):
        return self._iterate(self._client.output(id, after))

    async def _iterate(self, items):
        try:
            while item := await asyncio.to_thread(next, items, None):
                yield item
        finally:
            items.close()

    async def aclose(self):
        self._client.close()


class Front:
    """Stands before the service. Each fault in `faults` meets one request."""

    def __init__(self, app):
        self.app = app
        self.faults = []
        self.requests = []

    async def __call__(self, scope, receive, send):
        self.requests.append(scope)
        fault = self.faults.pop(0) if self.faults else None
        await (fault(self.app) if fault else self.app)(scope, receive, send)


def answer(status, **headers):
    """Answers in the service's place."""
    return lambda app: Response(None, status, {k.replace("_", "-"): v for k, v in headers.items()})


def lose_answer(app):
    """Lets the service act, then drops the connection."""

    async def lose(scope, receive, send):
        async def ignore(message): ...

        await app(scope, receive, ignore)
        send.__self__.transport.abort()
        await receive()

    return lose


def bad_gateway(app):
    """Lets the service act, then answers as a proxy that gave up on it."""

    async def replace(scope, receive, send):
        async def ignore(message): ...

        await app(scope, receive, ignore)
        await Response(None, 502)(scope, receive, send)

    return replace


def cut_after_first_event(app):
    async def cut(scope, receive, send):
        async def pass_on(message):
            await send(message)
            if b"data:" in message.get("body", b""):
                await send({"type": "http.response.body", "body": b'data: {"i', "more_body": True})
                send.__self__.transport.close()

        await app(scope, receive, pass_on)

    return cut


@dataclass
class Order:
    item: str
    tags: set[str]


class Person(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


def make_service(**options):
    service = Service(":memory:", token="secret", grace=0, **options)
    gates = service.state
    gates.started, gates.go_on, gates.finish = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @service.task(default=True)
    async def echo(value=None):
        return value

    @service.task
    async def buy(order: Order):
        return order.item

    @service.task
    async def fail():
        raise ValueError("as asked")

    @service.task
    async def slow(ctx: Context):
        gates.started.set()
        try:
            await gates.go_on.wait()
            ctx.progress(0.5, "half")
        finally:
            await gates.finish.wait()
        return "done"

    @service.task
    async def relay(ctx: Context, name: str = "go"):
        await ctx.emit("ready")
        await ctx.emit(value := await ctx.receive(name))
        return await ctx.map("copies", echo, [value, value])

    return service


@pytest.fixture(autouse=True)
def no_certificates_to_load(monkeypatch):
    """Each new HTTP client would read the bundle, which takes longer than most of these tests."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)


@pytest.fixture(params=[AsyncClient, InThreads], ids=["async", "blocking"])
def connect(request):
    return lambda url, **options: aclosing(request.param(url, **{"token": "secret"} | options))


@pytest.fixture
def world(connect):
    """A service with a token, mounted under a prefix on a real port, and a client of it."""

    @asynccontextmanager
    async def enter(capacity=100, **options):
        service = make_service(capacity=capacity)
        front = Front(Starlette(routes=[Mount(PREFIX, service.app)]))
        async with listening(front) as http, service:
            url = str(http.base_url).rstrip("/") + PREFIX
            try:
                async with connect(url, **options) as client:
                    yield SimpleNamespace(
                        client=client, service=service, front=front, url=url, gates=service.state
                    )
            finally:
                service.state.finish.set()

    return enter


@pytest.fixture
async def w(world):
    async with world() as entered:
        yield entered


@pytest.fixture
def pauses(monkeypatch):
    """Every pause that a client takes. Its clock moves on, and no real time passes."""
    taken = []

    async def sleep(transport, seconds):
        taken.append(seconds)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(taken))
    for transport in (_transport.AsyncTransport, _transport.BlockingTransport):
        monkeypatch.setattr(transport, "sleep", sleep)
    for module in (_clients, _transport):
        monkeypatch.setattr(module, "time", clock)
    return taken


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound, so that it is ours, and not listening
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_only_the_two_clients_are_exported():
    assert sluicegate.client.__all__ == ["AsyncClient", "Client"]


@pytest.mark.parametrize("client", [Client, AsyncClient])
@pytest.mark.parametrize(
    "name",
    [
        *("submit", "submit_many", "get", "wait", "cancel", "retry", "attempts", "list"),
        *("signal", "output", "steps", "pause", "resume", "set_limits", "limits", "groups"),
        "ask",
    ],
)
def test_the_arguments_are_those_of_the_service(client, name):
    def defaults(owner):
        parameters = inspect.signature(getattr(owner, name)).parameters.values()
        return [
            (each.name, each.kind, None if each.name == "kind" else each.default)
            for each in parameters
            if each.name != "connection"
        ]

    assert defaults(client) == defaults(Service)


async def test_a_task_goes_from_submit_to_result(w):
    submission = await w.client.submit(input={"a": [1, None]})
    assert (submission.accepted, submission.task.state) == (True, TaskState.QUEUED)
    task = await w.client.wait(submission.task.id)
    assert task.result == {"a": [1, None]}
    assert task == await w.client.get(task.id) == await w.service.get(task.id)


async def test_every_option_reaches_the_task(w):
    moment = datetime(2999, 1, 1, tzinfo=UTC)
    await w.client.submit("echo", 1, id="a", note="n", priority=-3, run_at=moment, key="k")
    task = await w.service.get("a")
    assert (task.input, task.note, task.priority, task.run_at, task.key) == (
        1,
        "n",
        -3,
        moment,
        "k",
    )
    task = (await w.client.submit(delay=LATER)).task
    assert (task.run_at - task.accepted_at).total_seconds() == LATER


@pytest.mark.parametrize(
    "value", [Order("tea", set("abcdefgh")), Person(fullName="Ada"), None, 2**70, "\x00é"]
)
async def test_an_input_makes_the_same_draft_as_in_process(w, value):
    assert (await w.service.submit("echo", value, id="a")).accepted
    assert not (await w.client.submit("echo", value, id="a")).accepted


async def test_any_id_reaches_its_own_task(w):
    for id in ["a b", "a?wait=1", "#x", "%2F", "%", "...", "a\\b", "+;:@&", "日本語😀", "é" * 200]:
        await w.client.submit("fail", id=id)
        assert (await w.client.wait(id)).id == id
        assert [task.id async for task in w.client.watch(id)] == [id]
        assert (await w.client.cancel(id)).id == id
        assert len(await w.client.attempts(id)) == 1
        assert (await w.client.retry(id)).id == id


@pytest.mark.parametrize("id", ["missing", "", "..", "a/attempts", "a\n/", "\ud800"])
async def test_an_id_that_no_task_has_is_not_found(w, id):
    await w.client.submit(id="a")
    for name in ("get", "wait", "cancel", "retry", "attempts", "steps"):
        with pytest.raises(TaskNotFound):
            await getattr(w.client, name)(id)
    with pytest.raises(TaskNotFound):
        await anext(w.client.watch(id))
    with pytest.raises(TaskNotFound):
        await anext(w.client.output(id))
    with pytest.raises(TaskNotFound):
        await w.client.signal(id, "go")


async def test_an_invalid_submit_is_refused_as_the_service_refuses_it(w):
    for kind, value, options in [
        ("unknown", 1, {}),
        ("buy", {"item": 1, "tags": []}, {}),
        ("echo", math.nan, {}),
        ("echo", object(), {}),
        ("echo", "x" * 2**21, {}),
        ("echo", 1, {"id": ""}),
        ("echo", 1, {"note": "\ud800"}),
        ("echo", 1, {"delay": math.inf}),
        ("echo", 1, {"run_at": datetime(2030, 1, 1)}),
        (print, 1, {}),
    ]:
        with pytest.raises(InvalidRequest) as theirs:
            await w.service.submit(kind, value, **options)
        with pytest.raises(InvalidRequest) as ours:
            await w.client.submit(kind, value, **options)
        assert (ours.type, ours.value.field) == (theirs.type, theirs.value.field)
    assert (await w.service.list()).tasks == []


async def test_an_id_that_belongs_to_other_work_is_a_conflict(w):
    await w.client.submit(input=1, id="a")
    with pytest.raises(TaskConflict):
        await w.client.submit(input=2, id="a")


async def test_a_batch_has_an_answer_for_each_task_in_order(world):
    async with world(capacity=2) as w:
        answers = await w.client.submit_many(
            [
                TaskRequest(None, 1, "a", delay=LATER),
                TaskRequest("echo", math.nan),
                TaskRequest("echo", 1, "a"),
                TaskRequest("echo", 2, "a"),
                TaskRequest("unknown"),
                TaskRequest("echo", delay=LATER),
                TaskRequest("echo"),
            ]
        )
        assert [a.accepted if isinstance(a, Submission) else type(a) for a in answers] == [
            *(True, InvalidRequest, False, TaskConflict, InvalidRequest, True, QueueFull)
        ]
        assert await w.client.submit_many([]) == []


async def test_a_batch_over_a_limit_is_not_sent(w):
    with pytest.raises(InvalidRequest, match="1,001 tasks"):
        await w.client.submit_many([TaskRequest("echo")] * 1001)
    with pytest.raises(TooLarge):
        await w.client.submit_many([TaskRequest("echo", "x" * 600_000)] * 2)
    assert w.front.requests == []


async def test_list_filters_and_pages(w):
    for id in "abc":
        await w.client.submit(id=id, delay=LATER)
    await w.client.wait((await w.client.submit("fail", id="d")).task.id)
    first = await w.client.list(state=TaskState.QUEUED, limit=2)
    second = await w.client.list(state="queued", cursor=first.next_cursor)
    assert [task.id for task in first.tasks + second.tasks] == ["c", "b", "a"]
    assert await w.client.list(kind="fail") == await w.service.list(kind="fail")
    with pytest.raises(InvalidRequest, match="state"):
        await w.client.list(state="asleep")


async def test_retry_runs_a_failed_task_again_and_no_other(w):
    await w.client.submit("fail", id="a")
    assert (await w.client.wait("a")).error.message == "as asked"
    await w.client.retry("a")
    await w.client.wait("a")
    assert [attempt.outcome for attempt in await w.client.attempts("a")] == ["failed", "failed"]
    await w.client.submit(id="b")
    with pytest.raises(NotRetryable):
        await w.client.retry("b")


async def test_a_wait_that_runs_out_raises_and_the_task_goes_on(w):
    await w.client.submit(id="a", delay=LATER)
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError, match="'a' is still Queued"):
            await w.client.wait("a", timeout)
    with pytest.raises(ValueError, match="timeout"):
        await w.client.wait("a", -1)


async def test_a_wait_outlasts_any_one_request(w, pauses, monkeypatch):
    def open_the_gates(app):
        w.gates.go_on.set()
        w.gates.finish.set()
        return app

    monkeypatch.setattr(_transport, "MAX_LONG_POLL", 0.005)
    await w.client.submit("slow", id="a")
    w.front.faults += [None, lose_answer, answer(503), None, open_the_gates]
    assert (await w.client.wait("a")).result == "done"
    assert min(pauses) > 0


async def test_a_cancel_is_cancelling_until_the_cleanup_has_run(w):
    await w.client.submit("slow", id="a")
    await w.gates.started.wait()
    assert (await w.client.cancel("a", wait=0)).state is TaskState.CANCELLING
    w.gates.finish.set()
    task = await w.client.cancel("a", wait=None)
    assert (task.state, task.cleanup) == (TaskState.CANCELLED, "finished")


async def test_a_stored_cancel_is_not_reported_as_a_refusal(w, pauses, monkeypatch):
    monkeypatch.setattr(_transport, "MAX_LONG_POLL", 0.005)
    await w.client.submit("slow", id="a")
    await w.gates.started.wait()
    w.front.faults += [None, answer(503, retry_after="3600")]
    assert (await w.client.cancel("a")).state is TaskState.CANCELLING
    assert not w.front.faults


async def test_a_cancel_with_no_wait_is_still_repeated_if_lost(w, pauses):
    await w.client.submit(id="a", delay=LATER)
    w.front.faults.append(answer(502))
    assert (await w.client.cancel("a", wait=0)).state is TaskState.CANCELLED


async def test_watch_reconnects_and_repeats_no_snapshot(w, pauses):
    def go_on(app):
        w.gates.go_on.set()
        return app

    await w.client.submit("slow", id="a")
    await w.gates.started.wait()
    w.front.faults += [cut_after_first_event, answer(503), cut_after_first_event, go_on]
    seen = []
    async for task in w.client.watch("a"):
        seen.append((task.state, task.progress and task.progress.message))
        if task.progress:
            w.gates.finish.set()
    assert seen == [("Running", None), ("Running", "half"), ("Succeeded", "half")]


async def test_watch_carries_the_largest_task(w):
    await w.client.submit(input="x" * 1_000_000, id="a")
    assert len([task async for task in w.client.watch("a")][-1].result) == 1_000_000


async def test_leaving_a_watch_closes_its_connection(w):
    ended = asyncio.Event()

    def note_the_end(app):
        async def noting(scope, receive, send):
            await app(scope, receive, send)
            ended.set()

        return noting

    await w.client.submit(id="a", delay=LATER)
    w.front.faults.append(note_the_end)
    async with aclosing(w.client.watch("a")) as snapshots:
        await anext(snapshots)
    await ended.wait()


async def test_watch_gives_up_on_streams_that_say_nothing(w, pauses):
    w.front.faults += [answer(200, content_type="text/event-stream")] * 100
    with pytest.raises(Unavailable, match="the stream ended"):
        await anext(w.client.watch("a"))


async def test_a_tree_reads_the_same_as_in_process(w):
    await w.client.submit("relay", id="a")
    assert await w.client.signal("a", "go", Person(fullName="Ada"))
    assert await w.client.result("a") == [{"fullName": "Ada"}] * 2
    for after, count in enumerate([2, 1, 0]):
        chunks = [chunk async for chunk in w.client.output("a", after)]
        assert chunks == [chunk async for chunk in w.service.output("a", after)]
        assert len(chunks) == count
    assert await w.client.steps("a") == await w.service.steps("a") != []
    assert await w.client.list(parent="a") == await w.service.list(parent="a")
    assert len((await w.client.list(parent="a")).tasks) == 2
    with pytest.raises(TaskEnded):
        await w.client.signal("a", "go")
    with pytest.raises(InvalidRequest, match="after"):
        await anext(w.client.output("a", -1))


async def test_any_signal_name_reaches_its_own_receive(w):
    for name in [".", "..", "../cancel", "/a//b/", "a?b#c", "%2F", "承認 😀"]:
        task_id = (await w.client.submit("relay", name)).task.id
        await w.client.signal(task_id, name, name)
        assert await w.client.result(task_id) == [name, name]


async def test_a_signal_whose_answer_was_lost_is_stored_once(w, pauses):
    await w.client.submit("relay", id="a", delay=LATER)
    for _ in range(UNREAD_SIGNALS - 2):
        await w.service.signal("a", "go")
    w.front.faults += [lose_answer, bad_gateway]
    assert await w.client.signal("a", "go")
    assert [await w.client.signal("a", "go", signal_id="last") for _ in "12"] == [True, False]
    with pytest.raises(MailboxFull):
        await w.client.signal("a", "go")


async def test_a_signal_in_doubt_names_the_id_to_send_again_with(world):
    async with world(patience=0) as w:
        await w.client.submit("relay", id="a")
        w.front.faults.append(lose_answer)
        with pytest.raises(OutcomeUnknown) as raised:
            await w.client.signal("a", "go")
        assert not await w.client.signal("a", "go", signal_id=raised.value.ids[0])


async def test_output_resumes_and_neither_repeats_nor_skips_a_chunk(w, pauses):
    reconnected = asyncio.Event()

    async def signal_later():
        await reconnected.wait()
        await w.service.signal("a", "go", "went")

    await w.client.submit("relay", id="a")
    w.front.faults += [cut_after_first_event, answer(503), lambda app: reconnected.set() or app]
    sending = asyncio.create_task(signal_later())
    assert [chunk.value async for chunk in w.client.output("a")] == ["ready", "went"]
    await sending


async def test_quiet_output_outlasts_any_number_of_dropped_streams(w, pauses):
    quiet = Response(": keep-alive\n\n", media_type="text/event-stream")
    await w.client.submit(id="a")
    w.front.faults += [lambda app: quiet] * 130
    assert [chunk async for chunk in w.client.output("a")] == []
    assert sum(pauses) > 30


async def test_fields_values_and_events_of_a_later_release_are_passed_over(w):
    now = "2030-01-01T00:00:00Z"
    step = {"name": "s", "type": "vote", "state": "tied", "started_at": now, "new": 1}
    task = {"id": "a", "kind": "k", "state": "Running", "accepted_at": now, "run_at": now}
    task |= {"waiting": {"reason": "tide", "new": 1}, "undo": "partly", "new": 1}
    events = (
        "event: new\ndata: ?\n\n"
        'id: 1\ndata: {"number": 1, "attempt": 1, "value": 7, "new": 1}\n\n'
        "event: end\ndata: {}\n\n"
    )
    w.front.faults += [
        lambda app: JSONResponse({"steps": [step], "new": 1}),
        lambda app: JSONResponse({"tasks": [task], "new": 1}),
        lambda app: JSONResponse({"attempts": [], "new": 1}),
        lambda app: Response(events, media_type="text/event-stream"),
    ]
    assert [(each.type, each.state) for each in await w.client.steps("a")] == [("vote", "tied")]
    [listed] = (await w.client.list()).tasks
    assert (listed.waiting.reason, listed.undo) == ("tide", "partly")
    assert await w.client.attempts("a") == []
    assert [chunk.value async for chunk in w.client.output("a")] == [7]


@pytest.mark.parametrize("fault", [lose_answer, bad_gateway])
async def test_a_lost_answer_makes_one_task(w, pauses, fault):
    w.front.faults += [fault, fault]
    submission = await w.client.submit(input=1)
    assert submission.accepted
    assert [task.id for task in (await w.service.list()).tasks] == [submission.task.id]
    assert len(w.front.requests) == 3


async def test_a_silent_try_is_repeated(world, pauses):
    async def stay_silent(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass

    async with world(timeout=0.2) as w:
        w.front.faults.append(lambda app: stay_silent)
        assert (await w.client.submit()).accepted


@pytest.mark.parametrize("refusal", [answer(429, retry_after="3600"), answer(401), answer(404)])
async def test_a_refusal_after_a_lost_answer_is_an_unknown_outcome_with_the_id(w, pauses, refusal):
    w.front.faults += [lose_answer, refusal]
    with pytest.raises(OutcomeUnknown) as raised:
        await w.client.submit(input=1)
    assert (await w.service.get(*raised.value.ids)).input == 1


async def test_a_conflict_is_certain_even_after_a_lost_answer(w, pauses):
    await w.client.submit(input=1, id="a")
    w.front.faults.append(lose_answer)
    with pytest.raises(TaskConflict):
        await w.client.submit(input=2, id="a")


async def test_a_batch_with_a_lost_answer_names_its_ids(world):
    async with world(patience=0) as w:
        w.front.faults.append(lose_answer)
        with pytest.raises(OutcomeUnknown) as raised:
            await w.client.submit_many([TaskRequest("echo", 1), TaskRequest("echo", 2, "b")])
        assert [(await w.service.get(id)).input for id in raised.value.ids] == [1, 2]


async def test_a_repeated_batch_stores_each_task_once_and_doubts_its_refusals(world, pauses):
    async with world(capacity=1) as w:
        w.front.faults.append(lose_answer)
        stored, refused = await w.client.submit_many(
            [TaskRequest("echo", delay=LATER), TaskRequest("echo", id="b")]
        )
        assert stored.accepted
        assert (type(refused), refused.ids) == (OutcomeUnknown, ("b",))
        assert len((await w.service.list()).tasks) == 1


@pytest.mark.parametrize("fault", [lose_answer, bad_gateway])
async def test_a_retry_is_never_repeated_once_it_may_have_arrived(w, pauses, fault):
    await w.service.wait((await w.service.submit("fail", id="a")).task.id)
    w.front.faults += [answer(429), fault]
    with pytest.raises(OutcomeUnknown):
        await w.client.retry("a")
    assert len(w.front.requests) == 2
    assert (await w.service.wait("a")).attempt == 2


async def test_a_full_queue_is_asked_again_as_told_until_patience_ends(world, pauses):
    async with world(capacity=1, patience=20) as w:
        await w.client.submit(delay=LATER)
        with pytest.raises(QueueFull):
            await w.client.submit()
    assert min(pauses) >= 1
    assert 10 <= sum(pauses) <= 20


async def test_retry_after_is_honoured_unless_it_is_beyond_patience(w, pauses):
    w.front.faults += [answer(429, retry_after="7"), answer(429, retry_after="soon")]
    assert (await w.client.submit()).accepted
    assert pauses[0] >= 7 > pauses[1]
    w.front.faults.append(answer(429, retry_after="31"))
    with pytest.raises(Unavailable):
        await w.client.submit()
    assert len(pauses) == 2


async def test_a_service_that_was_never_reached_has_stored_nothing(connect, closed_port, pauses):
    async with connect(f"http://me:hunter2@127.0.0.1:{closed_port}", patience=20) as client:
        with pytest.raises(Unavailable, match="cannot reach") as raised:
            await client.submit()
    assert raised.type is Unavailable
    assert "hunter2" not in str(raised.value)
    assert 10 <= sum(pauses) <= 20


async def test_a_timeout_bounds_the_patience_of_a_wait(connect, closed_port, pauses):
    async with connect(f"http://127.0.0.1:{closed_port}") as client:
        with pytest.raises(Unavailable):
            await client.wait("a", timeout=2)
    assert sum(pauses) <= 2


async def test_a_lost_read_is_not_an_unknown_outcome(world):
    async with world(patience=0) as w:
        w.front.faults.append(lose_answer)
        with pytest.raises(Unavailable) as raised:
            await w.client.list()
        assert raised.type is Unavailable


@pytest.mark.parametrize("token", [None, "wrong"])
async def test_a_wrong_token_is_denied_at_once(world, token):
    async with world(token=token) as w:
        with pytest.raises(AccessDenied):
            await w.client.submit()
        assert len(w.front.requests) == 1


async def test_an_address_and_token_as_pasted_work(w, connect):
    async with connect(f" {w.url}/?x=1#tasks\n", token="secret\r\n") as client:
        assert (await client.submit()).accepted


async def test_a_wrong_address_is_not_a_missing_task(w, connect):
    w.front.faults += [lambda app: HTMLResponse("<h1>Sign in</h1>")] * 2
    for url in (w.url, w.url + "/tasks", w.url.removesuffix(PREFIX)):
        async with connect(url + "/x") as client:
            with pytest.raises(SluicegateError, match="check the URL"):
                await client.get("a")
            with pytest.raises(SluicegateError, match="check the URL"):
                await anext(client.watch("a"))


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:8000"},
        {"url": "http://"},
        {"url": "http://localhost:99999"},
        {"url": "http://localhost:port"},
        {"token": "a\nb"},
        {"patience": -1},
        {"timeout": 0},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
        Client(**{"url": "http://localhost"} | options)


async def test_your_own_http_client_is_used_and_left_open(w):
    async with httpx2.AsyncClient(headers={"authorization": "Bearer secret"}) as http:
        async with AsyncClient(w.url, http=http) as client:
            assert (await client.submit()).accepted
        assert not http.is_closed


def test_threads_may_share_a_client():
    with serve("--store", ":memory:") as server, Client(server.url) as client:

        def count(words):
            return client.wait(client.submit(input="a " * words).task.id).result["words"]

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(count, range(40))) == list(range(40))


def test_a_watch_and_a_submit_outlast_a_restart(sqlite_address):
    with serve("--store", sqlite_address) as first, Client(first.url) as client:
        client.submit(input="later", id="a", delay=LATER)
        snapshots = client.watch("a")
        assert next(snapshots).state is TaskState.QUEUED
        first.kill()
        with ThreadPoolExecutor() as pool:
            rest, submission = pool.submit(list, snapshots), pool.submit(client.submit, input="b")
            with serve("--store", sqlite_address, "--port", httpx2.URL(first.url).port):
                assert submission.result().accepted
                client.cancel("a")
                assert rest.result()[-1].state is TaskState.CANCELLED


def test_the_examples_in_the_manual_print_what_they_say():
    manual = (ROOT / "docs/client.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    with serve("--store", ":memory:") as server:
        program = program.replace("http://127.0.0.1:8000", server.url)
        with Process("-W", "error", "-c", program) as run:
            assert run.wait() == 0, run.output
    assert run.output.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)
