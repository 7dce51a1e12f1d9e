"""The agent example, over HTTP and in Chromium."""

import asyncio
import importlib
import shutil
import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from weakref import WeakSet

import pytest
from playwright.async_api import expect
from pydantic_ai import ModelHTTPError

from sluicegate import Context
from tests.support.browser import SHARED_LOOP, by_name
from tests.support.outages import Outage, hurry
from tests.support.servers import ROOT, Process, listening

pytestmark = SHARED_LOOP

EXAMPLE = ROOT / "examples" / "agent"
MORE = "Is there anything else that I can do for you today?"
# The example in a process, which stops for good at the place that HOLD names.
HELD = """
import asyncio, os, threading
import scripted, shop
from app import app

write = shop.refund

def refund(*args, **options):
    answer = write(*args, **options)
    if os.environ["HOLD"] == "refund":
        print("written")
        threading.Event().wait()
    return answer

async def pause(word):
    if word.strip() == os.environ["HOLD"]:
        await asyncio.Event().wait()

shop.refund, scripted.pause = refund, pause
"""


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The app's module. Its model stops before the word "else" while `gate` is clear."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.delenv("MODEL", raising=False)
    example = importlib.import_module("app")
    example.gate = asyncio.Event()
    example.gate.set()

    async def pause(word):
        if word == "else ":
            await example.gate.wait()

    example.scripted.pause = pause
    example.service.configure(grace=0)
    yield example
    for name in ("app", "scripted", "shop"):
        del sys.modules[name]


@asynccontextmanager
async def chatting(example, page):
    async with listening(example.app, lifespan="on") as http:
        await page.goto(by_name(http.base_url))
        try:
            yield http
        finally:
            await page.close()  # The server waits for its streams.


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def shows(page, *lines, status="Ready"):
    await expect(page.get_by_role("log").locator("p:visible")).to_have_text(lines)
    await expect(page.get_by_role("status")).to_have_text(status)


def refunds(folder):
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        return db.execute("SELECT tenant, number FROM refunds").fetchall()


def refunding(number, decision):
    return (
        f"refund order {number}",
        "Calling refund",
        f'Allow refund {{"number":{number}}}? {decision}',
    )


ACMES = "my orders", "Calling list_orders", "Order 1: an anvil, $120. Order 2: rocket skates, $75."


async def test_a_refund_and_its_answer_outlast_two_killed_servers(page, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "agent", ignore=shutil.ignore_patterns("*.db*"))
    (folder / "held.py").write_text(HELD)

    def server(port, hold):
        return Process("-m", "uvicorn", "held:app", "--port", port, cwd=folder, HOLD=hold, MODEL="")

    await hurry(page)
    with server(0, "refund") as first:
        url, port = first.expect(r"running on (http://\S+:(\d+))").groups()
        await page.goto(by_name(url))
        await say(page, "refund order 1")
        await page.get_by_role("button", name="Approve").click()
        first.expect("written")
    await expect(page.get_by_role("status")).to_have_text("Reconnecting…")
    with server(port, "else"):
        begun = "Order 1 is refunded. Is there anything"
        await shows(page, *refunding(1, "Approved"), begun, status="Working…")
    await say(page, "refund order 1")
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with server(port, ""):
        await page.get_by_role("button", name="Approve").click()
        whole = *refunding(1, "Approved"), f"Order 1 is refunded. {MORE}"
        whole += *refunding(1, "Approved"), f"Order 1 was already refunded. {MORE}"
        await shows(page, *whole)
        await page.reload()
        await shows(page, *whole)
    assert refunds(folder) == [("acme", 1)]


async def test_an_answer_and_an_approval_go_on_after_a_reload(example, page, tmp_path):
    example.gate.clear()
    async with chatting(example, page):
        await say(page, "my orders")
        for _ in range(2):
            await shows(page, *ACMES[:2], f"{ACMES[2]} Is there anything", status="Working…")
            await page.reload()
        example.gate.set()
        await say(page, "refund order 2")
        await expect(page.get_by_role("status")).to_have_text("Waiting for your approval")
        await page.reload()
        await page.get_by_role("button", name="Deny").click()
        denied = *refunding(2, "Denied"), f"The tool call was denied. {MORE}"
        await shows(page, *ACMES[:2], f"{ACMES[2]} {MORE}", *denied)
    assert refunds(tmp_path) == []


async def test_neither_tenant_has_the_others_chat_or_orders(example, page):
    async with chatting(example, page) as http:
        await say(page, "refund order 3")  # It is Globex's.
        await expect(page.get_by_role("status")).to_have_text("Waiting for your approval")
        acme, globex = {"cookie": "tenant=acme"}, {"cookie": "tenant=globex"}
        task = f"/jobs/tasks/{(await http.post('/chat', headers=acme)).json()}"
        for path in ("", "/output", "/events", "/steps"):
            assert (await http.get(task + path, headers=globex)).status_code == 404
        for path, body in [("/cancel", None), ("/signals/say", {"id": "1", "text": "hello"})]:
            assert (await http.post(task + path, json=body, headers=globex)).status_code == 404
        assert (await http.get("/jobs/tasks", headers=globex)).json()["tasks"] == []
        made_up = {"id": "1", "kind": "chat", "input": []}
        assert (await http.post("/jobs/tasks", json=made_up, headers=acme)).status_code == 403
        assert [(await http.get(task)).status_code, (await http.post("/chat")).status_code] == [
            401
        ] * 2

        await page.get_by_label("Tenant").select_option("Globex")
        await shows(page)
        await say(page, "my orders")
        its_own = f"Order 1: a hammock, $60. Order 3: a desk lamp, $25. {MORE}"
        await shows(page, *ACMES[:2], its_own)
        await page.get_by_label("Tenant").select_option("Acme")
        await page.get_by_role("button", name="Approve").click()
        await shows(page, *refunding(3, "Approved"), f"You have no order 3. {MORE}")


async def test_one_tenants_tokens_make_the_other_wait(example, page):
    async with chatting(example, page):
        await say(page, "my orders")
        await shows(page, *ACMES[:2], f"{ACMES[2]} {MORE}")
        (quota,) = await example.service.quotas()
        await example.service.set_limits(quota="model", rate=(quota.used, 3600))
        await page.get_by_label("Tenant").select_option("Globex")
        await shows(page)
        await say(page, "hello")
        await shows(page, "hello", status="Waiting for the shared token quota…")
        await example.service.set_limits(quota="model", rate=(20_000, 60))
        await shows(page, "hello", f"You said: hello {example.scripted.HELP}")


async def test_markup_stays_text_and_a_resent_message_is_answered_once(example, page):
    markup = "<img src=x onerror=alert(1)><b>&amp;</b>"
    await hurry(page)
    async with chatting(example, page):
        async with Outage(page, "**/signals/say*", 502):
            await say(page, markup)
            await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await shows(page, markup, f"You said: {markup} {example.scripted.HELP}")
        await expect(page.get_by_role("log").locator("img, b")).to_have_count(0)


async def test_a_chat_outlasts_a_failed_answer_and_its_restarts(example, page, monkeypatch):
    seen, respond = [], example.scripted.respond

    def watched(messages, info):
        seen.append(len(messages))
        if len(seen) == 2:
            raise ModelHTTPError(400, "scripted")
        return respond(messages, info)

    example.scripted.model.stream_function = watched
    asked = WeakSet()  # Each run of the handler has one turn, and then restarts.
    is_due = property(lambda ctx: ctx in asked or asked.add(ctx))
    monkeypatch.setattr(Context, "should_restart", is_due)
    async with chatting(example, page):
        for text in ("one", "two", "three"):
            await say(page, text)
        one, three = (f"You said: {text} {example.scripted.HELP}" for text in ("one", "three"))
        await shows(
            page, "one", one, "two", "The agent could not answer. Try again.", "three", three
        )
        assert (await example.service.list()).tasks[0].restarts >= 2
    assert seen == [1, 3, 3]


async def test_a_new_chat_stops_the_answer_and_frees_its_quota(example, page):
    example.gate.clear()
    async with chatting(example, page):
        await say(page, "my orders")
        await expect(page.get_by_role("log")).to_contain_text("anything")
        await page.get_by_role("button", name="New chat").click()
        await shows(page)
        assert [quota.running for quota in await example.service.quotas()] == [0]


async def test_the_plumbing_is_as_short_as_the_readme_says():
    _, part, _ = (EXAMPLE / "app.py").read_text().split("# The plumbing")
    lines = [line for line in part.splitlines()[1:] if line]
    assert f"{len(lines)} lines of plumbing" in (EXAMPLE / "README.md").read_text()
    assert len(lines) < 10
