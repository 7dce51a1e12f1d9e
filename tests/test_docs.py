"""The examples in the README and the manual run as they are written."""

import asyncio
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import asyncpg
import pytest
import sqlalchemy
from fastapi import FastAPI, Request, Response
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from sluicegate import Service, Waiting
from sluicegate.client import Client
from sluicegate.testing import Harness
from tests.support.manual import blocks, commands, run, type_in
from tests.support.servers import ROOT, Process, listening, serve

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [
    *(ROOT / folder / "README.md" for folder in (".", "benchmarks", "verification")),
    ROOT / "CHANGELOG.md",
    *MANUAL,
    *ROOT.glob("examples/*/README.md"),
]


def until(url, task_id, reached):
    """A reader pauses between two commands. This waits for what the pause would bring."""
    with Client(url) as client:
        assert any(map(reached, client.watch(task_id)))


def waits_for(reason):
    return lambda task: task.waiting and task.waiting.reason == reason


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_handler_is_served_and_its_curl_lines_do_what_they_say(tmp_path):
    (tmp_path / "jobs.py").write_text(blocks("README.md")[0])
    with serve("jobs:service", cwd=tmp_path) as server:
        for line in blocks("README.md", "sh")[1].splitlines():
            command, _, promised = line.replace("localhost:8000", server.url).partition("#")
            shell = f"{command} -s -w '\\n%{{http_code}}'"
            body, status = subprocess.check_output(shell, shell=True, text=True).splitlines()
            assert f"{status}, {json.loads(body)['state']}" == promised.strip()
        server.expect("cleaned up")


def test_the_tutorial_from_start_to_end():
    report, mail, yearly, weekly, web, test = blocks("docs/tutorial.md")
    *before_the_crash, after, mailing, tree, approval, trial, curl, testing = blocks(
        "docs/tutorial.md", "console"
    )
    pauses = {
        "sluicegate submit report --input 3000 --id long": lambda task: task.progress,
        "sluicegate submit report --input 3000 --id tough": lambda task: task.progress,
        "sluicegate submit yearly --input '[2, 3]' --id summary": waits_for("signal"),
    }

    def follow(url, *consoles):
        for command, shown in commands(*consoles):
            type_in(command, shown, url)
            if command in pauses:
                until(url, command.split()[-1], pauses.pop(command))

    # Each server ends with SIGKILL.
    jobs = Path("jobs.py")
    jobs.write_text(report)
    with serve("jobs:service") as server:
        follow(server.url, *before_the_crash)
    jobs.write_text(report + mail + yearly)
    with serve("jobs:service") as server:
        until(server.url, "tough", lambda task: task.attempt == 2)
        follow(server.url, after, mailing, tree)
    jobs.write_text(report + mail + yearly + weekly)
    with serve("jobs:service") as server:
        follow(server.url, approval, trial)
    Path("web.py").write_text(web)
    Path("test_jobs.py").write_text(test)
    with Process("-m", "uvicorn", "web:app", "--port", 0) as server:
        follow(server.expect(r"running on (http://\S+)")[1], curl, testing)
    assert not pauses


async def test_the_fastapi_page():
    main, *_ = blocks("docs/fastapi.md")
    page = run(main)
    page.service.configure(capacity=1)
    async with listening(page.app, lifespan="on") as http:
        accepted = await http.post("/reports?pages=3")
        await page.service.wait(accepted.json())
        task = (await http.get(f"/reports/{accepted.json()}")).json()
        assert (accepted.status_code, task["state"], task["result"]) == (
            202,
            "Succeeded",
            "3 pages",
        )
        assert (await http.get("/reports/unknown")).status_code == 404
        await page.service.submit(page.report, 1, delay=3600)
        assert (await http.post("/reports?pages=3")).status_code == 503


@pytest.mark.parametrize(("lifespan", "status"), [("on", 200), ("off", 503)])
async def test_a_starlette_app_needs_the_lifespan(lifespan, status):
    page = run(*blocks("docs/fastapi.md")[:2])
    async with listening(page.starlette_app, lifespan=lifespan) as http:
        assert (await http.get("/jobs/tasks")).status_code == status


async def test_the_fastapi_page_shares_a_client_and_the_access_page_uses_the_hosts_sign_in():
    class ByCookie(AuthenticationBackend):
        async def authenticate(self, connection):
            if name := connection.cookies.get("user"):
                user = SimpleUser(name)
                user.is_operator, user.tenant = name == "operator", "acme"
                return AuthCredentials(), user

    page = run(*blocks("docs/fastapi.md"))
    page.service.configure(authorize=run(blocks("docs/access.md")[0]).who)
    page.app.mount("/jobs", page.service.app)
    page.app.add_middleware(AuthenticationMiddleware, backend=ByCookie())
    async with page.lifespan(page.app), listening(page.app) as http:
        assert (await http.get("/jobs/tasks")).status_code == 401
        for name, statuses in {"operator": [200, 200], "customer": [200, 403]}.items():
            http.headers["cookie"] = f"user={name}"
            answers = [await http.get(f"/jobs/{path}") for path in ("tasks", "limits")]
            assert [each.status_code for each in answers] == statuses
        assert not page.service.state.http.is_closed
    assert page.service.state.http.is_closed


async def test_the_background_tasks_example():
    page = run(blocks("docs/celery.md")[0])
    async with listening(page.app, lifespan="on") as http:
        assert await page.service.result((await http.post("/users?to=Ann")).json()) == "Hello, Ann"


@pytest.fixture
async def recipes(monkeypatch):
    """The recipes' module. Its partner is its own app, which first gives any scripted `answers`."""
    monkeypatch.setenv("WEBHOOK_SECRET", "shared")
    monkeypatch.setenv("no_proxy", "*")
    page = run(*blocks("docs/recipes.md")[:-1], answers=[], received=[])
    partner = FastAPI()
    partner.get("/addresses")(lambda postcode: {"postcode": postcode})
    partner.mount("/", page.app)

    @partner.middleware("http")
    async def scripted(request: Request, answer):
        page.received.append(request.headers)
        return page.answers.pop(0) if page.answers else await answer(request)

    async with listening(partner) as page.http:
        monkeypatch.setenv("PARTNER_URL", str(page.http.base_url))
        async with Harness(page.service) as page.harness:
            yield page


async def test_a_webhook_is_retried_under_one_id_and_received_once(recipes):
    recipes.answers += [Response(status_code=500)]
    sent = await recipes.harness.finish((await recipes.on_paid(7)).task)
    assert (sent.result, sent.attempt) == (202, 2)
    assert [each["event-id"] for each in recipes.received] == ["paid-7", "paid-7"]
    assert await recipes.service.result("received-paid-7") == "order 7 is paid"

    headers = {name: recipes.received[-1][name] for name in ("event-id", "sent-at", "signature")}
    again = await recipes.http.post("/webhooks", content='{"paid": 7}', headers=headers)
    assert (again.status_code, await recipes.service.count(kind="handle_event")) == (202, 1)


async def test_a_webhook_is_given_up_when_it_is_gone_or_after_five_hours(recipes):
    recipes.answers += [Response(status_code=410), *(Response(status_code=500) for _ in range(13))]
    gone, down = [await recipes.harness.finish((await recipes.on_paid(n)).task) for n in (1, 2)]
    assert [(gone.state, gone.attempt), (down.state, down.attempt)] == [
        ("Failed", 1),
        ("Failed", 13),
    ]
    assert 4.4 < (down.ended_at - down.accepted_at).total_seconds() / 3600 < 5.6


async def test_a_webhook_that_is_unsigned_changed_or_old_is_refused(recipes):
    def signed(sent_at, body):
        return {"event-id": "a", "sent-at": sent_at, "signature": recipes.sign("a", sent_at, body)}

    for headers in ({}, signed(str(int(time.time())), b"[]"), signed("0", b"{}")):
        answer = await recipes.http.post("/webhooks", content=b"{}", headers=headers)
        assert answer.status_code == 401
    assert await recipes.service.count() == 0


async def test_a_rate_limited_call_waits_as_it_is_asked_and_uses_no_retry(recipes):
    recipes.answers += [Response(None, 429, {"retry-after": "600"}) for _ in range(6)]
    recipes.answers += [Response(None, 429, {"retry-after": "Fri, 31 Dec 1999 23:59:59 GMT"})]
    task = await recipes.harness.run(recipes.look_up, "N1 9GU")
    [call] = await recipes.service.steps(task.id)
    assert (task.result, call.tries) == ({"postcode": "N1 9GU"}, 8)
    assert (task.ended_at - task.accepted_at).total_seconds() >= 6 * 600 + 60
    recipes.answers += [Response(status_code=404)]
    task = await recipes.harness.run(recipes.look_up, "nowhere")
    assert (task.error.message, task.attempt) == ("the partner answered 404", 1)


async def test_the_quotas_page():
    page = run(*blocks("docs/quotas.md"))
    replies = [SimpleNamespace(status=429), SimpleNamespace(status=200, tokens=70, text="Short.")]
    page.service.state.model = SimpleNamespace(complete=AsyncMock(side_effect=replies))
    async with Harness(page.service) as harness:
        assert (await harness.run(page.summarise, "Long.")).result == "Short."
        assert (await page.service.quotas())[0].used == 1004 + 70
    Path("jobs.py").write_text(blocks("docs/quotas.md")[0])
    with serve("jobs:service") as server:
        for command, shown in commands(*blocks("docs/quotas.md", "console")):
            type_in(command, shown, server.url)


def test_the_handler_page_prints_what_it_says():
    source = "\n".join(blocks("docs/handlers.md"))
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", source)


async def test_the_testing_page():
    page = run(*blocks("docs/testing.md"))
    tests = [test for name, test in vars(page).items() if name.startswith("test_")]
    assert len(tests) == 4
    for test in tests:
        await test()


@pytest.mark.parametrize("page", ["docs/http.md", "docs/client.md"])
def test_the_commands_for_the_demo_print_what_they_show(page):
    with serve("--store", ":memory:") as server:
        for command, shown in commands(*blocks(page, "console")):
            type_in(command, shown, server.url)


async def test_the_running_page(tmp_path):
    page, closed = run(*blocks("docs/running.md")), []
    answers = {"ann": [BlockingIOError(), 7], "nobody": [LookupError()]}

    class Mail:
        async def send(self, to):
            if isinstance(answer := answers[to].pop(0), Exception):
                raise answer
            return answer

        async def close(self):
            closed.append(self)

    page.service.state.connect = lambda: asyncio.sleep(0, Mail())
    page.service.state.move = lambda account: asyncio.sleep(0)
    async with Harness(page.service) as harness:
        assert (await harness.run(page.send, "ann")).result == 7
        assert (await harness.run(page.send, "nobody")).error.message == "nobody has no mailbox"
        assert (await harness.run(page.move, ["a", "b"])).state == "Succeeded"
    assert len(closed) == 3
    (tmp_path / "notes").mkdir()
    page.compress("notes")
    assert (tmp_path / "notes.tar.gz").exists()


async def test_the_tree_page():
    page = run(*blocks("docs/trees.md"))
    async with Harness(page.service, replay=True) as harness:
        task = await harness.until_signal(await harness.start(page.publish, "a|b"), "approval")
        await page.approve(task.id)
        assert (await harness.finish(task)).result == "A B"
        assert await page.read_output(task.id) == [{"pages": 2}]
        task = await harness.run(page.publish, "c|d")
    assert (task.error.type, task.undo, list(page.files)) == ("TimeoutError", "finished", ["a|b"])


def test_the_tree_is_drawn_as_its_page_shows():
    Path("jobs.py").write_text(blocks("docs/trees.md")[0])
    *start, show = commands(*blocks("docs/trees.md", "console"))
    with serve("jobs:service") as server:
        for command, shown in start:
            type_in(command, shown, server.url)
        until(server.url, "book", waits_for("time"))
        type_in(*show, server.url)


async def test_the_scheduling_pages_order():
    page = run(*blocks("docs/scheduling.md"))
    page.service.configure(concurrency=1)
    async with Harness(page.service) as harness:
        await page.service.pause(kind="notify")
        await page.on_sign_up()
        await page.service.resume(kind="notify")
        await harness.drain()
        newest_first = (await page.service.list()).tasks
        assert len(newest_first) == 3
        assert sorted(newest_first, key=lambda task: task.started_at) == newest_first

        await page.service.pause(kind="post")
        first, second = [(await page.on_payment("acme", amount)).task for amount in (1, 2)]
        assert (await page.service.get(second.id)).waiting == Waiting("key", first.id)


async def test_the_scheduling_page():
    page = run(*blocks("docs/scheduling.md"))
    page.service.configure(queues=["default"])
    async with Harness(page.service) as harness:
        assert (await harness.run("call_partner", 1)).state == "Succeeded"
        assert (await harness.run("upscale", "a.png")).state == "Succeeded"
        first, last = [(await page.on_edit("acme")).task for _ in "12"]
        click = await page.on_click("acme")
        assert (click.accepted, click.task.id) == (False, last.id)
        assert (await harness.finish(first)).error.type == "Superseded"
        assert ((await harness.finish(last)).started_at - last.accepted_at).total_seconds() >= 30

        await page.service.pause(kind="send_code")
        assert (await harness.finish((await page.on_sign_in("1")).task)).error.type == "Expired"
        with pytest.raises(RuntimeError, match="until its kind or group is resumed"):
            await harness.run("send_code", "2")


async def test_the_steering_page_reopens_a_kind():
    service = Service(":memory:")
    service.task(name="send")(lambda: None)
    async with service:
        await service.pause(kind="send")
        stored = await run(*blocks("docs/steering.md")).reopen_slowly(service)
    assert (stored.paused, stored.limit, stored.rate) == (False, 2, (100, 60))


def test_the_steering_pages_pauses_and_limits_print_what_they_show():
    Path("jobs.py").write_text(blocks("README.md")[0] + "service.task(name='send')(lambda: None)")
    with serve("jobs:service") as server:
        for command, shown in commands(*blocks("docs/steering.md", "console")[:2]):
            type_in(command, shown, server.url)


async def test_the_groups_page():
    page = run(*blocks("docs/groups.md"))
    async with page.service as service:
        assert await page.upload("acme", 2) == ["page 0 of acme", "page 1 of acme"]
        await page.upgrade("acme")
        await service.set_limits(group="acme", capacity=1)
        await service.pause(group="acme")
        answers = [await page.try_upload(each) for each in ("acme", "acme", "globex")]
        assert answers == ["Accepted", "You have too much queued", "Accepted"]


async def test_groups_start_in_the_order_that_their_page_shows():
    service, started = Service(":memory:", concurrency=1), []
    service.task(name="note")(lambda label: started.append(label))
    [shown] = blocks("docs/groups.md", "text")
    async with Harness(service) as harness:
        await service.pause(kind="note")
        for label in sorted(shown.split()):
            await service.submit("note", label, group=label[0])
        await service.resume(kind="note")
        await harness.drain()
    assert started == shown.split()


async def test_the_schedules_page():
    page = run(*blocks("docs/schedules.md"))
    async with page.service as service:
        await page.save_preferences("acme", 9, "Asia/Tokyo")
        [acme, *declared] = await service.schedules()
        assert (acme.name, acme.next_at.hour) == ("digest:acme", 0)
        assert [each.name for each in declared] == ["refresh_prices", "tidy_up", "us_prices"]
        assert await page.send_one_now("acme") == "sent to acme"
        await page.save_preferences("acme", None, "Asia/Tokyo")
        assert await service.schedules(group="acme") == []


def test_the_schedules_pages_commands_print_what_they_show():
    Path("jobs.py").write_text("\n".join(blocks("docs/schedules.md")))
    with serve("jobs:service") as server:
        for command, shown in commands(*blocks("docs/schedules.md", "console")):
            type_in(command, shown, server.url)


async def test_the_transaction_example(postgres_address):
    service, connection = Service(postgres_address), await asyncpg.connect(postgres_address)
    service.task(name="confirm")(lambda order_id: order_id)
    await connection.execute("CREATE TABLE orders (id integer)")
    async with service:
        await run(*blocks("docs/stores.md")).place_order(service, connection, 7)
        assert (await service.wait("confirm-7")).result == 7
    await connection.close()


@pytest.mark.parametrize("stage", range(3))
async def test_each_stage_of_the_conversation_answers(stage, monkeypatch):
    monkeypatch.setattr("sluicegate.ownership.journal.LONG_RECORDS", 4)
    first, *_ = stages = blocks("docs/conversations.md")
    start, end = first.index("@service.task"), first.index("async def say")
    page = run(first[:start] + stages[stage] + first[end:] if stage else first)
    engine = sqlalchemy.create_engine("sqlite:///shop.db")
    sqlalchemy.Table(
        "charges", tables := sqlalchemy.MetaData(), sqlalchemy.Column("id", sqlalchemy.Text)
    )
    tables.create_all(engine)
    if stage == 2:
        page.Session.configure(bind=engine)
    async with Harness(page.service, replay=True):
        for turn in "abcda":
            assert await page.say("ann", turn, turn) == f"You said: {turn}"
        assert bool((await page.service.get("chat-ann")).restarts) == bool(stage)
    with engine.connect() as connection:
        assert len(connection.exec_driver_sql("SELECT * FROM charges").all()) == 4 * (stage == 2)
    engine.dispose()


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text())
    assert {ROOT / "docs" / each for each in ["README.md", *listed]} == set(MANUAL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_target(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_repair_page():
    Path("jobs.py").write_text(blocks("docs/repair.md")[0])
    with serve("jobs:service") as server:
        for command, shown in commands(*blocks("docs/repair.md", "console")):
            type_in(command, shown, server.url)
            until(server.url, "o-1", lambda task: task.done)
        history = "...\nattempt 2  ...  succeeded  (retried by hand from ship with a new input)"
        type_in("sluicegate show o-1 --attempts", history, server.url)
