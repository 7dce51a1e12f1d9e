"""A real `EventSource` outlasts an outage, while other callers are told of it."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import pytest
from starlette.exceptions import HTTPException

from sluicegate import Context, Service, Unavailable
from sluicegate.client import AsyncClient
from tests.support.browser import SHARED_LOOP, browser, page  # noqa: F401
from tests.support.gates import Gate
from tests.support.postgres import execute
from tests.support.servers import listening

pytestmark = SHARED_LOOP

FOLLOW = """() => {
  window.seen = { states: [], chunks: [], ended: false };
  const events = new EventSource("/tasks/x/events"), output = new EventSource("/tasks/x/output");
  events.onmessage = ({ data }) => seen.states.push(JSON.parse(data).state);
  output.onmessage = ({ data }) => seen.chunks.push(JSON.parse(data).value);
  output.addEventListener("end", () => (seen.ended = true));
}"""


def create_service(address, gate, **settings):
    service = Service(address, **settings)

    @service.task
    async def count(ctx: Context) -> None:
        for number in range(4):
            await ctx.emit(number)
            if number == 1:
                await gate.hold()

    return service


@contextmanager
def store_away(service, server):
    """PostgreSQL refuses connections. For SQLite, the driver is told that its file is lost."""
    if server is None:
        service._node.store._file.lost_because = "it is away"
        yield
        service._node.store._file.lost_because = None
        return
    name = urlsplit(service.settings.store).path[1:]
    execute(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    execute(
        server, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname='{name}'"
    )
    try:
        yield
    finally:
        execute(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@asynccontextmanager
async def both_streams_retry(page):  # noqa: F811
    async with (
        page.expect_response(lambda each: is_retry(each, "/events")),
        page.expect_response(lambda each: is_retry(each, "/output")),
    ):
        yield


def is_retry(response, path):
    return response.url.endswith(path) and response.headers.get("connection") == "close"


async def test_a_browser_resumes_after_a_restart_and_an_outage(page, address, request):  # noqa: F811
    server = request.getfixturevalue("postgres_server") if "://" in address else None
    gate = Gate()
    web = create_service(address, gate, concurrency=0)
    async with (
        create_service(address, gate, node_timeout=120) as worker,
        listening(web.app) as http,
    ):
        await worker.submit("count", id="x")
        await gate.reached()
        await page.goto(f"{http.base_url}/healthz")
        async with both_streams_retry(page):  # The node has yet to start.
            await page.evaluate(FOLLOW)
        async with web:
            await page.wait_for_function("seen.chunks.length == 2 && seen.states.length")
        async with web:
            with store_away(web, server):
                async with both_streams_retry(page):
                    pass
            gate.open()
            await page.wait_for_function("seen.ended && seen.states.includes('Succeeded')")
        assert await page.evaluate("seen.chunks") == [0, 1, 2, 3]


@pytest.mark.parametrize("stream", ["events", "output"])
async def test_every_other_caller_is_told_that_the_service_is_unavailable(stream):
    as_a_browser = {"accept": "text/event-stream"}
    service = Service(":memory:")
    async with listening(service.app) as http:
        for accept in ("*/*", "application/json", "application/json, text/event-stream"):
            answer = await http.get(f"/tasks/x/{stream}", headers={"accept": accept})
            assert (answer.status_code, answer.json()["status"]) == (503, 503)
        assert (await http.post("/tasks", headers=as_a_browser)).status_code == 503
        async with AsyncClient(str(http.base_url), patience=0) as client:
            with pytest.raises(Unavailable, match="not running"):
                await asyncio.wait_for(
                    anext((client.watch if stream == "events" else client.output)("x")), 60
                )
        async with service:
            assert (await http.get(f"/tasks/x/{stream}", headers=as_a_browser)).status_code == 404


@pytest.mark.parametrize(
    ("error", "status", "for_a_browser"),
    [
        (ConnectionError("private"), 500, 200),
        (HTTPException(503), 503, 200),
        (HTTPException(429), 429, 200),
        (HTTPException(401), 401, 401),
    ],
)
async def test_a_browser_keeps_trying_while_the_sign_in_is_away(
    error, status, for_a_browser, caplog
):
    async def who(request):
        raise error

    async with Service(":memory:", authorize=who) as service, listening(service.app) as http:
        assert (await http.get("/tasks/x/events")).status_code == status
        answer = await http.get("/tasks/x/events", headers={"accept": "text/event-stream"})
    assert answer.status_code == for_a_browser and "private" not in answer.text
    assert answer.text.endswith("retry: 1000\n") == (for_a_browser == 200)
    caplog.clear()
