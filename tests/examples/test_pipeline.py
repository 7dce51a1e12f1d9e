"""The pipeline example, in Chromium and under a real uvicorn that is killed."""

import asyncio
import importlib.util
import random
import re
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from playwright.async_api import expect

from sluicegate import Waiting
from sluicegate.client import AsyncClient
from tests.support.browser import SHARED_LOOP, by_name
from tests.support.gates import Gate, until
from tests.support.outages import Outage, hurry
from tests.support.servers import PLAIN_HTTP, ROOT, Process, listening

pytestmark = SHARED_LOOP

EXAMPLE = ROOT / "examples" / "pipeline"
TEXT = "\ufeffПервая  страница\r\n\r\n<b>second</b>\r\npage\r\n\r\n\r\n\r\n三"


def load(name, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, EXAMPLE / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@asynccontextmanager
async def uploaded(page, folder, monkeypatch):
    """Gives the gate that stands in for the reader's slowness. Its first answer is a 503."""
    monkeypatch.chdir(folder)
    documents, reader = load("documents", monkeypatch), Gate()

    class Chance(random.Random):
        def random(self):
            return reader.arrivals > 3

    class Time:
        async def sleep(seconds):
            await reader.hold()

    documents.asyncio, documents.random = Time, Chance()
    async with listening(load("app", monkeypatch).app, lifespan="on") as http:
        await page.goto(by_name(http.base_url))
        file = {"name": "document.txt", "mimeType": "text/plain", "buffer": TEXT.encode()}
        await page.get_by_label("Document").set_input_files(file)
        await expect(page.get_by_role("status")).to_have_text("Pages read: 0 of 3")
        assert len(list(Path("pages").glob("*/*.txt"))) == 3
        reader.http = http
        try:
            yield reader
        finally:
            reader.open()
            await page.goto("about:blank")


async def test_a_document_is_read_approved_and_published(page, tmp_path, monkeypatch):
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        reader.open()
        await expect(page.get_by_role("status")).to_have_text("Waiting for approval")
        await page.reload()
        await expect(page.get_by_role("heading", level=2)).to_have_text("document.txt")
        await page.get_by_role("button", name="Approve").click()
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Download the text").click()
        saved = (await (await download.value).path()).read_text()
        lines = ["Split into 3 pages", "Read 5 words", "Published"]
        await expect(page.get_by_role("listitem")).to_have_text(lines)
    assert saved == "Первая страница\n\n<b>second</b> page\n\n三"
    assert reader.arrivals > 3 and list(Path("pages").iterdir()) == []


@pytest.mark.parametrize(
    ("button", "status"), [("Cancel", "Cancelled"), ("Reject", "Failed: it was rejected")]
)
async def test_its_pages_are_gone_when_it_is_said_to_be_over(
    page, tmp_path, monkeypatch, button, status
):
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        if button == "Reject":
            reader.open()
        await page.get_by_role("button", name=button).click()
        await expect(page.get_by_role("status")).to_have_text(
            f"{status}; its pages have been removed"
        )
        assert list(Path("pages").iterdir()) == []


async def test_its_streams_and_a_decision_outlast_outages(page, tmp_path, monkeypatch):
    status = page.get_by_role("status")
    await hurry(page)
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        async with Outage(page, "**/jobs/**", 502):
            await page.reload()
            await expect(status).to_have_text("Reconnecting…")
            reader.open()
        async with Outage(page, "**/signals/**", None):
            await page.get_by_role("button", name="Approve").click()
            await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
            await expect(page.get_by_role("button", name="Reject")).to_be_disabled()
        await expect(status).to_have_text("Ready")
        await expect(page.get_by_role("listitem")).to_have_count(3)

        await page.evaluate("location.hash = 'pruned'")
        await expect(status).to_have_text("There is no such document")
        await expect(page.get_by_role("link", name="Download the text")).to_be_hidden()

        async with Outage(page, "**/tasks", 413):
            file = {"name": "large.txt", "mimeType": "text/plain", "buffer": b"text"}
            await page.get_by_label("Document").set_input_files(file)
            await expect(page.get_by_role("alert")).to_have_text("The server answered 413")


async def choose(page, text, encoding="utf-8"):
    file = {"name": "document.txt", "mimeType": "text/plain", "buffer": text.encode(encoding)}
    await page.get_by_label("Document").set_input_files(file)


async def test_a_rejected_document_is_retried_and_then_approved(page, tmp_path, monkeypatch):
    status = page.get_by_role("status")
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        reader.open()
        await page.get_by_role("button", name="Reject").click()
        await expect(status).to_contain_text("it was rejected")
        await sys.modules["app"].service.retry("ada~" + page.url.partition("#")[2])
        await page.evaluate("dispatchEvent(new Event('focus'))")
        await page.get_by_role("button", name="Approve").click()
        await expect(status).to_have_text("Ready")


async def test_a_customer_has_only_its_own_documents(page, tmp_path, monkeypatch):
    status, customer = page.get_by_role("status"), page.get_by_label("Customer")
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        reader.open()
        await page.get_by_role("button", name="Approve").click()
        path = await page.get_by_role("link", name="Download the text").get_attribute("href")
        for name, expected in ("ada", 200), ("bob", 404), ("", 401), ("%00", 401):
            answer = await reader.http.get(f"/{path}", headers={"cookie": f"customer={name}"})
            assert answer.status_code == expected

        bob = {"cookie": "customer=bob"}
        theft = {"id": "x", "kind": "process", "input": path.removeprefix("published/")}
        answer = await reader.http.post("/jobs/tasks?wait=30", json=theft, headers=bob)
        assert answer.json()["error"]["type"] == "FileNotFoundError"
        theft = {"id": "y", "kind": "delete_pages", "input": "ada~1"}
        assert (await reader.http.post("/jobs/tasks", json=theft, headers=bob)).status_code == 403

        await customer.fill("Bäckerei; Müller")
        await customer.blur()
        await expect(status).to_have_text("There is no such document")
        await page.reload()
        await expect(customer).to_have_value("Bäckerei; Müller")
        await expect(status).to_have_text("There is no such document")


async def test_a_document_of_nearly_a_mebibyte_works(page, tmp_path, monkeypatch):
    async with uploaded(page, tmp_path, monkeypatch) as reader:
        reader.open()
        monkeypatch.setattr(sys.modules["documents"], "MAX_PAGES", 5)
        for text in ('"' * 990_000, '"\n\n' * 329_999 + '"""'):
            async with page.expect_event("framenavigated"):
                await choose(page, text)
            await page.get_by_role("button", name="Approve").click()
            async with page.expect_download() as download:
                await page.get_by_role("link", name="Download the text").click()
            assert (await (await download.value).path()).read_bytes() == text.encode()
        await choose(page, "x" * (2**20 + 1))
        await expect(page.get_by_role("alert")).to_have_text("A document may be up to 1 MiB")
        await choose(page, "é", "latin-1")
        await expect(page.get_by_role("alert")).to_contain_text("not UTF-8")


async def test_one_page_is_not_stuck_behind_three_big_customers(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started, may_end = asyncio.Queue(), asyncio.Semaphore(0)

    async def recognise(document: str, number: int) -> int:
        started.put_nowait(document)
        await may_end.acquire()
        return 1

    load("documents", monkeypatch).recognise = recognise
    example = load("app", monkeypatch)
    example.service.configure(grace=0)
    async with listening(example.app, lifespan="on") as http:
        crowd = load("crowd", monkeypatch)
        for customer in crowd.CUSTOMERS:
            document = await asyncio.to_thread(crowd.send, str(http.base_url), customer)
            await until(example.service, document, waiting=Waiting("children", "read"))
        for _ in range(4):
            await started.get()
        await page.goto(by_name(http.base_url))
        await choose(page, "one page")
        await expect(page.get_by_role("status")).to_have_text("Pages read: 0 of 1")
        groups = (await example.service.groups()).groups
        assert sum(each.queued for each in groups if each.name != "ada") == 59

        order = []
        for _ in range(4):
            may_end.release()
            order.append(await started.get())
        assert "ada~" + page.url.partition("#")[2] in order
        await page.goto("about:blank")


async def test_a_paused_customer_fills_only_its_own_share(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load("documents", monkeypatch)
    example, alert = load("app", monkeypatch), page.get_by_role("alert")
    example.service.configure(grace=0)
    async with listening(example.app, lifespan="on") as http:
        await example.service.pause(group="ada")
        for _ in range(4):
            await example.service.submit("process", "text", group="ada")
        await page.goto(by_name(http.base_url))
        await choose(page, "fifth")
        await expect(page.get_by_role("status")).to_have_text("Paused")
        await choose(page, "sixth")
        await expect(alert).to_have_text("the group 'ada' is at its capacity of 5")
        await page.get_by_label("Customer").fill(" ")
        await choose(page, "nobody's")
        await expect(alert).to_contain_text("Type a customer's name")
        await page.get_by_label("Customer").fill("Bäckerei Müller")
        await choose(page, "")
        await expect(page.get_by_role("status")).to_have_text("Waiting for approval")
        await page.goto("about:blank")


async def test_it_goes_on_after_a_kill(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.db*"))
    for is_first in (True, False):
        command = "-m", "uvicorn", "app:app", "--port", "0"
        with Process(*command, cwd=folder, SLUICEGATE_TOKEN="s3cret") as server:
            url = (await asyncio.to_thread(server.expect, r"running on (http://\S+)"))[1]
            async with (
                httpx2.AsyncClient(cookies={"customer": "ada"}, **PLAIN_HTTP) as http,
                AsyncClient(f"{url}/jobs", token="s3cret") as client,
            ):
                if is_first:
                    upload = (await http.post(f"{url}/uploads", content="one\n\ntwo")).json()
                    await client.submit("process", upload, id="x", group="ada")
                    async for task in client.watch("x"):
                        if task.waiting == Waiting("signal", "approval"):
                            break
                    read = (await client.list(parent="x")).tasks
                    continue
                await client.signal("x", "approval", True)
                output = [chunk.value async for chunk in client.output("x")]
                assert (await client.list(parent="x")).tasks == read
    assert output == ["Split into 2 pages", "Read 2 words", "Published"]


async def test_the_plumbing_is_as_short_as_the_readme_says():
    lines = (EXAMPLE / "app.py").read_text().splitlines()
    plumbing = [line for line in lines if re.match(r"\S*service|app.*service", line)]
    assert f"{len(plumbing)} lines of plumbing" in (EXAMPLE / "README.md").read_text()
