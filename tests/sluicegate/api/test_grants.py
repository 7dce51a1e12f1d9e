"""Grants: what they give, for how long, and where they must not show."""

import asyncio
import base64
import logging
from datetime import datetime
from types import SimpleNamespace

import httpx2
import pytest
from opentelemetry.sdk.trace import TracerProvider

from sluicegate import Access, AccessDenied, Context, InvalidRequest, Service
from sluicegate.client import AsyncClient
from sluicegate.ownership import grants
from tests.support.servers import PLAIN_HTTP, Process, listening
from tests.support.tenants import bearer, create_service, listens, serving, signed_in

START = 1_000_000_000


@pytest.fixture
def clock(monkeypatch):
    """The time by which grants expire. It moves by `step` each time that it is read."""
    clock = SimpleNamespace(now=START, step=0)

    def time():
        clock.now += clock.step
        return clock.now

    monkeypatch.setattr(grants, "time", SimpleNamespace(time=time))
    return clock


@pytest.fixture
def service(address, clock):
    return create_service(address)


@pytest.fixture
async def http(service):
    async with serving(service) as http:
        await service.submit("chat", "hello", id="a", group="acme")
        await listens(service, "a")
        yield http


async def status(http, token, path="/tasks/a"):
    """The status that a grant gets, which is the same in the URL and in a header."""
    in_url = await http.get(path, params={"access_token": token})
    assert (await http.get(path, headers=bearer(token))).status_code == in_url.status_code
    return in_url.status_code


async def test_any_node_of_the_store_takes_a_grant_and_no_other_does(service, http, address):
    async with Service(address).connect() as connection:
        token = await connection.grant(Access(task="a"))
    async with serving(create_service(address, token="s3cret")) as other_node:
        assert await status(http, token) == await status(other_node, token) == 200
    async with serving(create_service(":memory:")) as other_store:
        assert await status(other_store, token) == 401


async def test_a_grant_that_was_changed_is_refused_and_none_shows_its_bounds(service, http):
    token = await service.grant(Access(group="acme"))
    assert b"acme" not in base64.urlsafe_b64decode(token.removeprefix("sgrant_") + "==")
    changed = [token[:n] + "AB"[token[n] == "A"] + token[n + 1 :] for n in (7, 40, len(token) - 1)]
    for each in (*changed, token[:-1], token + "A", "sgrant_", "sgrant_A"):
        assert await status(http, each) == 401
        # A caller who is signed in too does not fall back on that.
        answer = await http.get("/tasks/a", headers=bearer(each) | signed_in())
        assert answer.status_code == 401


async def test_a_grant_lasts_an_hour_unless_it_says_otherwise(service, http, clock):
    short, usual = await service.grant(Access(), expires=10), await service.grant(Access())
    for later, statuses in (9, [200, 200]), (10, [401, 200]), (3600, [401, 401]):
        clock.now = START + later
        assert [await status(http, short), await status(http, usual)] == statuses
    for expires in (0, -1, float("nan"), float("inf"), "soon"):
        with pytest.raises(InvalidRequest, match="expires"):
            await service.grant(Access(), expires=expires)


async def test_streams_and_waits_end_with_their_grant(service, http):
    caller = bearer(await service.grant(Access(group="acme"), expires=0.05))
    body = {"id": "b", "kind": "chat", "input": ""}
    async with asyncio.timeout(30):  # Each would otherwise last for a minute, or for ever.
        output, events, *waits = await asyncio.gather(
            http.get("/tasks/a/output", headers=caller),
            http.get("/tasks/a/events", headers=caller),
            http.get("/tasks/a?wait=60", headers=caller),
            http.get("/tasks/a", headers=caller | {"prefer": "wait=60"}),
            http.post("/tasks?wait=60", json=body, headers=caller),
            http.post("/tasks/a/requests/other?wait=60", headers=caller),
        )
    assert output.status_code == events.status_code == 200 and "event: end" not in output.text
    assert [each.status_code for each in waits] == [200, 200, 202, 202]


async def test_a_body_that_comes_after_the_grant_has_expired_is_refused(service, http, clock):
    async def late_body():
        yield b"tr"
        assert await status(http, token) == 200
        clock.now += 3600
        yield b"ue"

    token = await service.grant(Access(task="a"))
    answer = await http.post("/tasks/a/signals/say", content=late_body(), headers=bearer(token))
    assert answer.status_code == 401


async def test_a_grant_covers_no_later_task_with_its_tasks_id(service, http):
    token, early = await service.grant(Access(task="a")), await service.grant(Access(task="b"))
    await service.cancel("a")
    await service.delete_many(ids=["a"])
    for id in "ab":
        await service.submit("chat", "", id=id)
    assert (await status(http, token), await status(http, early, "/tasks/b")) == (404, 200)
    renewed = (await http.post("/grants", json={}, headers=bearer(token))).json()["token"]
    assert await status(http, renewed) == 404


async def test_a_grant_for_a_group_and_anothers_task_gives_nothing(service, http):
    assert await status(http, await service.grant(Access(group="bolt", task="a"))) == 404


async def test_a_grant_cannot_widen_itself(service, http):
    await service.submit("chat", "", id="sibling", group="acme")
    own = Access(group="acme", task="a", kinds={"chat", "quick"}, can={"read", "steer"})
    caller = bearer(await service.grant(own, expires=600))
    for body, refusal in [
        ({"group": "bolt"}, 403),
        ({"kinds": ["chat", "audit"]}, 403),
        ({"can": ["read", "cancel"]}, 403),
        ({"expires": 601}, 403),
        ({"task": "sibling"}, 404),
        *(({name: None}, 400) for name in ("group", "task", "kinds", "can")),
    ]:
        assert (await http.post("/grants", json=body, headers=caller)).status_code == refusal, body

    token = (await http.post("/grants", json={}, headers=caller)).json()["token"]
    paths = "/tasks/a", "/tasks/sibling", "/metrics"
    assert [await status(http, token, path) for path in paths] == [200, 404, 403]
    assert (await http.post("/tasks/a/cancel", headers=bearer(token))).status_code == 403
    token = (await http.post("/grants", json={"can": ["read"]}, headers=caller)).json()["token"]
    assert (await http.post("/grants", json={}, headers=bearer(token))).status_code == 403


@pytest.mark.parametrize("access", [Access(), Access(group="acme")], ids=["all", "scoped"])
async def test_a_grant_cannot_outlast_itself_by_renewal(service, http, clock, access):
    token, clock.step = await service.grant(access, expires=600), 1
    for _ in range(3):
        issued = (await http.post("/grants", json={"task": "a"}, headers=bearer(token))).json()
        assert datetime.fromisoformat(issued["expires_at"]).timestamp() <= START + 600
        token = issued["token"]


async def test_a_caller_who_is_signed_in_may_grant_an_hour_at_most(http):
    for expires, expected in (3600, 200), (3601, 403):
        answer = await http.post("/grants", json={"expires": expires}, headers=signed_in())
        assert answer.status_code == expected


async def test_the_client_makes_a_grant_and_uses_one(service, http):
    url, own = str(http.base_url), await service.grant(Access(group="acme"))
    async with AsyncClient(url, token=own) as client:
        token = await client.grant(Access(task="a", can={"read"}), expires=60)
        with pytest.raises(AccessDenied, match="wider"):
            await client.grant(Access(group="bolt"))
    async with AsyncClient(url, token=token) as client:
        assert (await client.get("a")).input == "hello"
        with pytest.raises(AccessDenied, match="cancel"):
            await client.cancel("a")


# Logs.

HOST = """
from fastapi import FastAPI
from sluicegate import Access, Service

service = Service(":memory:", token="s3cret")
app = FastAPI(lifespan=service.lifespan)
app.mount("/jobs", service.app)


@app.middleware("http")
async def passes_it_on(request, call_next):
    return await call_next(request)


@app.get("/token")
async def token():
    return await service.grant(Access())
"""


def test_no_grant_reaches_the_log_of_a_real_uvicorn(tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    with Process("-m", "uvicorn", "host:app", "--port", "0", cwd=tmp_path) as server:
        url = server.expect(r"running on (http://\S+)")[1]
        with httpx2.Client(base_url=url, **PLAIN_HTTP) as http:
            token = http.get("/token").json()
            for path, expected in [
                ("/jobs/tasks?access_token=T", 200),
                ("/jobs/tasks?limit=1&access_token=T&access_token=T", 200),
                ("/jobs/tasks?acces_token=T", 401),
                ("/jobs/nonsuch?access_token=T", 404),
                ("/elsewhere?access_token=T", 404),
            ]:
                answer = http.get(path.replace("=T", f"={token}"))
                assert answer.status_code == expected and token not in answer.text
            upgrade = {
                "connection": "upgrade",
                "upgrade": "websocket",
                "sec-websocket-version": "13",
            }
            upgrade["sec-websocket-key"] = base64.b64encode(bytes(16)).decode()
            http.get(f"/jobs/tasks?access_token={token}", headers=upgrade)
        # uvicorn closes a connection whose upgrade it refused, so this request takes a new one.
        httpx2.get(f"{url}/last", **PLAIN_HTTP)
        server.expect("/last")
    assert server.output.count("REDACTED") == 7 and token not in server.output


@pytest.mark.parametrize("logger", ["gunicorn.access", "hypercorn.access", "uvicorn.error"])
def test_a_log_line_is_redacted_however_it_is_formatted(logger, caplog):
    assert Service(":memory:").app
    url = "/tasks?access_token=sgrant_a-B_1&limit=1"
    with caplog.at_level(logging.INFO, logger):
        for arguments in ("GET %(r)s", {"r": url}), ("GET %s", url), (f"GET {url}",):
            logging.getLogger(logger).info(*arguments)
    assert caplog.messages == ["GET /tasks?access_token=REDACTED&limit=1"] * 3


async def test_a_hosts_span_and_scope_keep_no_grant():
    tracer, service = TracerProvider().get_tracer("host"), create_service(":memory:")
    seen = []

    async def host(scope, receive, send):
        attributes = {"url.query": scope["query_string"].decode()}
        with tracer.start_as_current_span("request", attributes=attributes) as span:
            seen.extend([span, scope])
            await service.app(scope, receive, send)

    async with service, listening(host) as http:
        token = await service.grant(Access())
        assert (await http.get(f"/tasks?access_token={token}")).status_code == 200
    span, scope = seen
    assert span.attributes["url.query"] == scope["query_string"].decode() == "access_token=REDACTED"


# Callbacks.


async def test_a_provider_sends_a_signal_with_only_a_url(service):
    urls = asyncio.Queue()

    @service.task
    async def transcribe(ctx: Context) -> list:
        token = await service.grant(Access(task=ctx.id, can={"signal"}))
        url = f"/tasks/{ctx.id}/signals/say?access_token={token}"
        await ctx.step("order", order, url)
        return [await ctx.receive("say", dict), url]

    async def order(url):
        urls.put_nowait(url)

    async with serving(service) as http:
        await service.submit("chat", "", id="other")
        await service.submit(transcribe, id="t")
        url = await urls.get()
        await listens(service, "t")
        token = url.partition("=")[2]
        assert token not in (await http.get("/tasks/t/steps", headers=signed_in())).text
        assert await status(http, token, "/tasks/t") == 403
        assert (await http.post(url.replace("/t/", "/other/"))).status_code == 404

        own = {"authorization": "Basic dTpw", "origin": "https://provider.example"}
        answer = await http.post(f"{url}&job=7", json={"text": "hi"}, headers=own)
        assert answer.status_code == 202
        assert await service.result("t") == [{"text": "hi"}, url]


def grants_in_a_process(ctx: Context) -> str:
    return Service(ctx.meta["store"]).blocking.grant(Access(task="a"))


async def test_a_handler_in_a_process_makes_a_grant(service, address):
    service.task(process=True)(grants_in_a_process)
    async with serving(service) as http:
        await service.submit("chat", "", id="a")
        token = await service.result(
            await service.submit(grants_in_a_process, meta={"store": address})
        )
        assert await status(http, token) == 200


async def test_a_handler_that_wakes_gets_the_same_grant_again(service, clock):
    tokens = []

    @service.task
    def in_a_thread(ctx: Context) -> None:
        tokens.append(service.blocking.grant(Access(task=ctx.id)))
        ctx.blocking.receive("say")

    clock.step = 1
    async with service:
        await service.submit(in_a_thread, id="t")
        await listens(service, "t")
    async with service:
        await service.signal("t", "say", None)
        await service.result("t")
    assert len(tokens) == 2 and len(set(tokens)) == 1


FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
BINARY = bytes(range(256)) + b"\r\n\n\r--\r\n"
BODIES = [
    ({"content": b'{"a": 1}', "headers": {"content-type": FORM}}, {"a": 1}),
    ({"data": {"a": ["1", "2"], "é": "ü +", "e": ""}}, {"a": ["1", "2"], "é": "ü +", "e": ""}),
    ({"content": b"a=%E9", "headers": {"content-type": f"{FORM}; charset=latin-1"}}, {"a": "é"}),
    ({"content": "<a>é</a>".encode(), "headers": {"content-type": "text/xml"}}, "<a>é</a>"),
    ({"content": b"done"}, "done"),
    ({}, None),
    (
        {"data": {"é": "ü\r\n\n", "e": ""}, "files": {"f": ("ü.bin", BINARY, "audio/wav")}},
        {
            "é": "ü\r\n\n",
            "e": "",
            "f": {
                "filename": "ü.bin",
                "type": "audio/wav",
                "base64": base64.b64encode(BINARY).decode(),
            },
        },
    ),
    (
        {"files": {"f": ("a.eml", b"To: a\nSubject:  b\n\nc\n", "message/rfc822")}},
        {
            "f": {
                "filename": "a.eml",
                "type": "message/rfc822",
                "base64": base64.b64encode(b"To: a\nSubject:  b\n\nc\n").decode(),
            }
        },
    ),
]
BAD_BODIES = [
    (b"{", "application/json"),
    (b"\xff\xfe\x00", "application/octet-stream"),
    (b"a=%FF", FORM),
    (b"a&" * 1001, FORM),
    (b"a", "text/plain; charset=nonsuch"),
    (b"\\ud800", "text/plain; charset=unicode_escape"),
    (b"a-", "text/plain; charset=punycode"),
    (b"a", "multipart/form-data"),
    (b"a--b", MULTIPART),
    (b"--b\r\nContent-Disposition: a; name*0*=x; name*=y\r\n\r\n\r\n--b--", MULTIPART),
    (b'--b\r\nContent-Disposition: a; name="' + b";" * 99 + b"\r\n\r\n\r\n--b--", MULTIPART),
    (b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\ncut', MULTIPART),
    (b"--b\r\n\r\n\r\n" * 1001 + b"--b--", MULTIPART),
    (b"--b\r\nContent-Type: " + b"(" * 50_000 + b"\r\n\r\n\r\n--b--", MULTIPART),
]


@pytest.mark.parametrize(("request_", "value"), BODIES)
async def test_a_callbacks_body_need_not_be_json(request_, value):
    async with serving(service := create_service(":memory:")) as http:
        await service.submit("chat", "", id="a")
        params = {"access_token": await service.grant(Access(task="a", can={"signal"}))}
        answer = await http.post("/tasks/a/signals/say", params=params, **request_)
        assert answer.status_code == 202, answer.text
        assert await service.result("a") == value


@pytest.mark.parametrize(("body", "type"), BAD_BODIES, ids=range(len(BAD_BODIES)))
async def test_a_callbacks_body_that_cannot_be_read_is_refused(body, type):
    async with serving(service := create_service(":memory:")) as http:
        await service.submit("chat", "", id="a")
        url = "/tasks/a/signals/say?access_token=" + await service.grant(Access(task="a"))
        answer = await http.post(url, content=body, headers={"content-type": type})
        assert answer.status_code == 400, answer.text
