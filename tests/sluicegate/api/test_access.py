import asyncio
import gc
import logging
import os
import socket
import threading
from functools import partial
from typing import Annotated

import httpx2
import pytest
import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Query, Security
from starlette.middleware.cors import CORSMiddleware
from starlette.testclient import TestClient

from sluicegate import Access, AccessDenied, Service, Unavailable
from sluicegate.cli.listeners import monitoring_only
from sluicegate.client import AsyncClient
from sluicegate.testing import Harness
from tests.support import gated
from tests.support.servers import PLAIN_HTTP, Process, listening, serve

TASK = {"id": "x", "text": "hello"}
OPEN = {"/healthz", "/readyz"}


async def test_with_a_token_every_api_route_but_the_probes_needs_it():
    async with gated.create_service(token="s3cret") as service, listening(service.app) as http:
        document = await http.get("/openapi.json", headers={"authorization": "Bearer s3cret"})
        routes = [
            (method, path.replace("{id}", "x"))
            for path, methods in document.json()["paths"].items()
            for method in methods
            if method != "parameters"
        ]
        assert len(routes) >= 12
        for method, path in [*routes, ("get", "/openapi.json")]:
            status = (await http.request(method, path)).status_code
            assert status == (200 if path in OPEN else 401), path


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Bearer s3cret", 202),
        (b"bearer  s3cret", 202),
        (b"Bearer s3cre", 401),
        (b"Bearer s3crets", 401),
        (b"Bearer s\xe9cret", 401),
        (b"Basic s3cret", 401),
        (b"s3cret", 401),
    ],
)
async def test_only_the_whole_token_opens_the_door(header, status):
    async with gated.create_service(token="s3cret") as service, listening(service.app) as http:
        response = await http.post("/tasks", json=TASK, headers={b"authorization": header})
        assert (response.status_code, len((await service.list()).tasks)) == (status, status == 202)
        assert status == 202 or response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"sec-fetch-site": "cross-site", "origin": "https://other.example"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost:3000"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-origin", "origin": "https://behind.proxy.example"}, 202),
        ({"origin": "http://app.localhost", "host": "app.localhost"}, 202),
        ({"sec-fetch-site": "cross-site", "origin": "https://front.example"}, 202),
        ({}, 202),
    ],
)
@pytest.mark.parametrize("authorize", [None, lambda request: Access()])
async def test_without_a_token_another_site_cannot_write(headers, status, authorize):
    service = gated.create_service(origins=["https://Front.example/"], authorize=authorize)
    async with service, listening(service.app) as http:
        response = await http.post("/tasks", json=TASK, headers=headers)
        assert (response.status_code, len((await service.list()).tasks)) == (status, status == 202)
        allowed = (await http.get("/tasks", headers=headers)).headers
        is_listed = headers.get("origin") == "https://front.example"
        assert ("access-control-allow-origin" in allowed) == is_listed


async def test_the_token_variable_locks_a_mounted_service_too(monkeypatch):
    monkeypatch.setenv("SLUICEGATE_TOKEN", "s3cret")
    async with gated.create_service() as service, listening(service.app) as http:
        assert (await http.get("/tasks")).status_code == 401


def mounted(service):
    host = FastAPI(lifespan=service.lifespan)
    host.mount("/jobs", service.app)
    return host


def arriving(app, **changes):
    """The app behind a server that reports these things about each connection."""

    async def server(scope, receive, send):
        await app(scope | changes, receive, send)

    return server


def by_header(request):
    return Access(can=request.headers["can"]) if "can" in request.headers else None


REMOTE = ("203.0.113.9", 4000)


@pytest.mark.parametrize(
    ("scope", "headers", "is_local"),
    [
        ({}, {}, True),
        ({"client": ("::1", 4000)}, {"host": "[::1]:8000"}, True),
        ({"client": ("::ffff:127.0.0.1", 4000)}, {"host": "LOCALHOST.:8000"}, True),
        ({}, {"host": "0.0.0.0:8000"}, True),
        ({"http_version": "1.0"}, {}, True),
        ({"client": None, "server": None}, {}, True),  # a Unix socket under hypercorn
        ({"client": None, "server": ("/", "t")}, {}, True),  # and under gunicorn
        ({"client": REMOTE}, {}, False),
        ({"client": REMOTE}, {"host": "testserver", "user-agent": "testclient"}, False),
        ({"client": ("::ffff:203.0.113.9", 123)}, {"host": "localhost"}, False),
        ({"client": None}, {}, False),  # a TCP peer that has already hung up
        ({"http_version": "1.0"}, {"connection": "close"}, False),  # a bare proxy_pass in nginx
        ({}, {"host": "shop.example"}, False),
        ({}, {"host": "203.0.113.9"}, False),
        ({}, {"host": "localhost.shop.example"}, False),
        ({}, {"host": "testserver"}, False),
        # uvicorn makes each of these three the peer.
        ({}, {"x-forwarded-for": "127.0.0.1"}, False),
        ({}, {"x-forwarded-for": "127.0.0.1:123"}, False),
        ({}, {"x-forwarded-for": "testclient"}, False),
        ({}, {"forwarded": "for=203.0.113.9"}, False),
        ({}, {"x-real-ip": "203.0.113.9"}, False),
        ({}, {"x-forwarded-proto": "https"}, False),
    ],
)
async def test_by_default_only_a_caller_on_this_machine_is_answered(
    service, scope, headers, is_local
):
    async with listening(arriving(mounted(service), **scope)) as http:
        http.headers.update(headers)
        answer = await http.post("/jobs/tasks", json=TASK)
        assert (answer.status_code, await service.count()) == ((202, 1) if is_local else (403, 0))
        assert is_local or all(word in answer.text for word in ("token=", "authorize="))
        for path in ("tasks", "metrics", "openapi.json"):
            assert (await http.get(f"/jobs/{path}")).status_code == (200 if is_local else 403)
        for path in ("healthz", "readyz", "", "dashboard/api.js"):
            assert (await http.get(f"/jobs/{path}")).status_code == 200


async def test_a_unix_socket_is_local_unless_a_proxy_is_behind_it(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's whole path may be too long.
    config = uvicorn.Config(service.app, lifespan="off", ws="none", log_config=None)
    config.load()
    state = uvicorn.server.ServerState()
    protocol = partial(config.http_protocol_class, config, state, {})
    transport = httpx2.AsyncHTTPTransport(uds="api.sock", verify=False)
    async with (
        await asyncio.get_running_loop().create_unix_server(protocol, "api.sock"),
        httpx2.AsyncClient(transport=transport) as http,
    ):
        assert (await http.get("http://localhost/tasks")).status_code == 200
        assert (await http.get("http://shop.example/tasks")).status_code == 403


# The oldest Starlette's TestClient leaves the streams of its lifespan open.
@pytest.mark.filterwarnings("ignore:Unclosed <MemoryObject:ResourceWarning")
def test_starlettes_test_client_is_local():
    with TestClient(mounted(gated.create_service())) as http:
        assert http.post("/jobs/tasks", json=TASK).status_code == 202
    del http
    gc.collect()


async def test_httpxs_asgi_transport_is_local_unless_it_plays_a_remote_caller(service):
    for options, status in [({}, 200), ({"client": REMOTE}, 403)]:
        transport = httpx2.ASGITransport(mounted(service), **options)
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as http:
            assert (await http.get("/jobs/tasks")).status_code == status


@pytest.mark.parametrize(
    ("flags", "statuses"),
    [
        ([], [403, 403, 403]),
        (["--allow-host", "jobs.example"], [403, 200, 403]),
        (["--allow-open"], [200, 403, 403]),
    ],
)
def test_serve_answers_through_a_proxy_only_as_far_as_its_flags_say(flags, statuses):
    with serve("--store", ":memory:", *flags) as server:
        assert statuses == [
            server.http.get("/tasks", headers={"host": host, "via": "1.1 proxy"}).status_code
            for host in ("127.0.0.1:8000", "jobs.example", "rebound.example")
        ]


def test_a_workers_metrics_port_is_local_only_while_it_is_on_loopback():
    command = "-m sluicegate work tests.support.gated:service --metrics-port 0"
    with Process(*command.split()) as worker, httpx2.Client(**PLAIN_HTTP) as http:
        url = worker.expect(r"http://\S+/metrics")[0]
        assert http.get(url).status_code == 200
        assert http.get(url, headers={"host": "rebound.example"}).status_code == 403


async def test_a_metrics_port_beyond_loopback_answers_a_remote_scraper(service):
    with socket.socket() as unbound:  # Its address is 0.0.0.0, and nothing can connect to it.
        app = monitoring_only(service.app, "0.0.0.0", unbound)
    async with listening(arriving(app, client=REMOTE)) as http:
        http.headers["host"] = "worker-1.example"
        assert [(await http.get(path)).status_code for path in ("/metrics", "/tasks")] == [200, 404]


async def test_configure_reaches_an_app_that_is_already_mounted():
    service = gated.create_service()
    preflight = {"origin": "https://front.example", "access-control-request-method": "POST"}
    async with listening(mounted(service)) as http:
        assert "security" not in (await http.get("/jobs/openapi.json")).json()
        service.configure(token="s3cret")
        assert (await http.post("/jobs/tasks", json=TASK)).status_code == 401
        service.configure(token=None, authorize=by_header)
        assert (await http.get("/jobs/tasks")).status_code == 401
        assert "security" in (await http.get("/jobs/openapi.json", headers={"can": "read"})).json()
        for origin, status in [("https://front.example", 200), ("https://other.example", 400)]:
            service.configure(origins=[origin])
            assert (await http.options("/jobs/tasks", headers=preflight)).status_code == status


NEEDS = {
    "read": "list get attempts watch output steps count overviewSteps overviewViewer",
    "submit": "submit submitMany submitAll overviewForm",
    "signal": "signal ask overviewSignals",
    "cancel": "cancel",
    "steer": "retry retryMany cancelMany deleteMany schedules setSchedule removeSchedule"
    " pauseSchedule resumeSchedule runSchedule pause resume limits setLimits groups overview"
    " overviewHistory overviewFailures overviewHoldups overviewGroups status metrics grant quotas",
    "any": "openapi",
    "nothing": "alive ready",
}


async def test_every_route_takes_exactly_its_own_permission():
    needs = {name: need for need, names in NEEDS.items() for name in names.split()}
    everything = Access().can
    async with gated.create_service(authorize=by_header) as service, listening(service.app) as http:
        paths = (await http.get("/openapi.json", headers={"can": "read"})).json()["paths"]
        for route in service.app.routes:
            if route.path in ("/", "/dashboard/{name:path}"):
                continue
            for method in route.methods:
                operation = paths[route.path_format][method.replace("HEAD", "GET").lower()]
                need = needs[operation["operationId"]]
                assert operation.get("x-permission") == (need if need in everything else None)
                ask = partial(http.request, method, route.path_format.format(id="x", name="x"))
                assert (await ask()).status_code == (200 if need == "nothing" else 401)
                for can in [*({each} for each in everything), everything - {need}]:
                    status = (await ask(headers={"can": ",".join(can)})).status_code
                    assert (status == 403) == (need in everything - can), (route.path, can)
                    assert status != 401 and status < 500


async def test_without_read_no_write_reveals_a_task():
    service = gated.create_service(authorize=by_header)

    @service.task
    async def reset(link: str):
        logging.getLogger("app").warning("a log line")
        raise ValueError(link)

    async with service, listening(service.app) as http:
        private = {"note": "private", "meta": {"a": "private"}, "group": "private"}
        await service.submit("echo", "private", id="held", key="k", delay=3600, **private)
        await service.submit("echo", "private", id="done", **private)
        await service.submit(reset, "private", id="failed")
        assert [(await service.wait(id)).done for id in ("done", "failed")] == [True, True]
        repeat, unique = {"id": "done", "text": "private"}, TASK | {"key": "k", "unique": True}
        for can, path, body, status in [
            ("submit", "/tasks", repeat, 200),
            ("submit", "/tasks", unique, 200),
            ("submit", "/batches", {"tasks": [repeat, unique]}, 200),
            ("submit", "/tasks?wait=5", TASK | {"id": "waited"}, 403),
            ("cancel", "/tasks/done/cancel", None, 200),
            ("cancel", "/tasks/failed/cancel", None, 200),
            ("steer", "/tasks/failed/retry", None, 202),
        ]:
            answer = await http.post(path, json=body, headers={"can": can})
            assert (answer.status_code, "private" in answer.text) == (status, False), path
        assert await service.count() == 3
        answer = await http.post("/tasks", json=repeat, headers={"can": "submit read"})
        assert answer.json()["result"] == "private"
        for can in ("read", "read steer"):
            answer = await http.get("/tasks/failed/attempts", headers={"can": can})
            assert ("Traceback" in answer.text) == ("a log line" in answer.text) == ("steer" in can)


async def test_the_token_may_do_everything_and_authorize_decides_for_the_rest():
    def who(request):
        is_user = request.headers.get("authorization") == "Bearer users-own"
        return Access(can={"read"}) if is_user else None

    service = gated.create_service(token="s3cret", authorize=who)
    async with service, listening(arriving(service.app, client=REMOTE)) as http:
        for token, statuses in [
            ("s3cret", [200, 200]),
            ("users-own", [200, 403]),
            ("x", [401] * 2),
        ]:
            http.headers["authorization"] = f"Bearer {token}"
            assert [
                (await http.get(path)).status_code for path in ("/tasks", "/limits")
            ] == statuses


@pytest.mark.parametrize(
    ("outcome", "status", "words"),
    [
        (None, 401, "sign in"),
        (True, 500, "authorize function failed"),
        (Access, 500, "authorize function failed"),
        ({"can": ["submit"]}, 500, "authorize function failed"),
        (KeyError("private"), 500, "authorize function failed"),
        (HTTPException(202), 500, "authorize function failed"),
        (AccessDenied("no plan"), 403, "no plan"),
        (HTTPException(401, "expired", {"WWW-Authenticate": "Basic"}), 401, "expired"),
        (HTTPException(303, "log in", {"Location": "/login"}), 303, "log in"),
    ],
)
async def test_nothing_but_an_access_lets_a_caller_in(outcome, status, words, caplog):
    async def who(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async with gated.create_service(authorize=who) as service, listening(service.app) as http:
        answer = await http.post("/tasks", json=TASK)
        assert (answer.status_code, await service.count()) == (status, 0)
    assert words in answer.json()["detail"] and "private" not in answer.text
    assert ("authorize failed" in caplog.text) == (status == 500)
    for name, value in (getattr(outcome, "headers", None) or {}).items():
        assert answer.headers[name] == value
    caplog.clear()


def signed_in():
    raise HTTPException(401)


User = Annotated[str, Depends(signed_in)]


def by_default(request, user=Depends(signed_in)): ...  # noqa: B008
def by_scopes(request, *, user=Security(signed_in)): ...  # noqa: B008
def by_annotation(user: User): ...
def by_string(request: "NotImported", user: "User | None" = None): ...  # noqa: F821
def by_api_key(key: Annotated[str, Header()]): ...
def by_query(request, key=Query()): ...  # noqa: B008


@pytest.mark.parametrize(
    "who", [by_default, by_scopes, by_annotation, by_string, by_api_key, by_query]
)
def test_an_authorize_that_counts_on_fastapis_injection_is_refused(who):
    with pytest.raises(TypeError, match=r"authorize's parameter '(user|key)' uses \w+\(\)"):
        Service(authorize=who)
    service = Service()
    with pytest.raises(TypeError, match="from the request"):
        service.configure(authorize=partial(who))
    assert service.settings.authorize is None


@pytest.mark.parametrize(
    ("settings", "scope", "headers", "is_told"),
    [
        ({}, {}, {}, True),
        ({}, {"client": REMOTE}, {}, False),
        ({"token": "s3cret"}, {}, {}, False),
        ({"token": "s3cret"}, {"client": REMOTE}, {"authorization": "Bearer s3cret"}, True),
        ({"authorize": by_header}, {}, {}, False),
    ],
)
async def test_the_open_probe_tells_no_stranger_about_the_store(
    sqlite_address, settings, scope, headers, is_told
):
    service = gated.create_service(sqlite_address, **settings)
    async with service, listening(arriving(service.app, **scope)) as http:
        os.unlink(sqlite_address)
        with pytest.raises(Unavailable):
            await service.stopped()
        answer = await http.get("/readyz", headers=headers)
    assert (answer.status_code, "was deleted" in answer.text) == (503, is_told)
    assert is_told or "needs a restart" in answer.text


async def test_no_shared_cache_may_keep_a_task(service):
    await service.submit("echo", "private", id="invoice.pdf")  # A CDN goes by the extension.
    async with listening(service.app) as http:
        for path in ("/tasks/invoice.pdf", "/tasks"):
            assert (await http.get(path)).headers["cache-control"] == "no-store"


async def test_a_plain_authorize_does_not_block_the_loop():
    entered, release = threading.Event(), threading.Event()

    def who(request):
        entered.set()
        return Access() if release.wait(30) else None

    async with gated.create_service(authorize=who) as service, listening(service.app) as http:
        held = asyncio.create_task(http.get("/tasks"))
        await asyncio.to_thread(entered.wait)
        assert (await http.get("/healthz")).status_code == 200
        release.set()
        assert (await held).status_code == 200


async def test_authorize_may_be_an_object_that_reads_the_body_and_the_host_apps_state():
    class Who:
        async def __call__(self, request):
            await request.body()
            return request.app.state.access

    async with gated.create_service(authorize=Who()) as service:
        host = mounted(service)
        host.state.access = Access()
        async with listening(host) as http:
            assert (await http.post("/jobs/tasks", json=TASK)).json()["input"] == "hello"
            assert (await http.get("/jobs/tasks/x?wait=30")).json()["result"] == "hello"
            assert (await http.post("/jobs/tasks", content=b" " * (2**20 + 1))).status_code == 413


async def test_a_host_that_allows_every_origin_does_not_open_the_api_to_them(service):
    async with listening(CORSMiddleware(service.app, allow_origins=["*"])) as http:
        link = {"sec-fetch-site": "cross-site"}
        assert (await http.get("/tasks", headers=link)).status_code == 200
        script = link | {"origin": "https://other.example"}
        assert (await http.get("/tasks", headers=script)).status_code == 403


async def test_the_client_says_why_it_was_refused():
    def who(request):
        return {"Bearer a": Access(can="submit"), "Bearer b": None}[
            request.headers["authorization"]
        ]

    async with gated.create_service(authorize=who) as service, listening(service.app) as http:
        connect = partial(AsyncClient, str(http.base_url), patience=0)
        async with connect(token="a") as client:
            assert (await client.submit("echo", "hi", id="x")).accepted
            with pytest.raises(AccessDenied, match="needs the 'read' permission"):
                await client.get("x")
        for token, error, words in [
            ("b", AccessDenied, "sign in"),
            ("c", Unavailable, "authorize"),
        ]:
            async with connect(token=token) as client:
                with pytest.raises(error, match=words):
                    await client.submit("echo", "hi")


async def test_an_authorize_that_cannot_be_pickled_does_not_stop_a_process_handler():
    service = gated.create_service(authorize=lambda request: None)
    service.task(name="pid", process=True)(own_pid)
    async with Harness(service) as harness:
        assert (await harness.run("pid")).result not in (None, os.getpid())


def own_pid() -> int:
    return os.getpid()


def test_access_takes_permissions_as_people_write_them_and_refuses_others():
    assert Access(can="read, cancel") == Access(can=["cancel", "read"]) != Access()
    assert Access(can=()).can == frozenset()
    with pytest.raises(ValueError, match="not 'write'"):
        Access(can={"read", "write"})
    with pytest.raises(TypeError, match="not a dict"):
        Access(can={"steer": False})
    with pytest.raises(ValueError, match="authorize must be a function"):
        gated.create_service(authorize=Access())
