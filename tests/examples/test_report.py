"""The report example, over HTTP and in Chromium."""

import asyncio
import csv
import importlib.util
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from playwright.async_api import expect

from sluicegate import Access
from tests.support.browser import SHARED_LOOP, by_name
from tests.support.outages import Outage, hurry
from tests.support.servers import ROOT, Process, listening

pytestmark = SHARED_LOOP

EXAMPLE = ROOT / "examples" / "report"
ORDER = {"id": "r-1", "kind": "report", "input": {"year": 2025}}


@asynccontextmanager
async def example_held_in_april(folder, monkeypatch, password=""):
    """Gives a client, and the gate that stands in for April's slow query."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("REPORT_PASSWORD", password)
    spec = importlib.util.spec_from_file_location("report_example", EXAMPLE / "app.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    april = asyncio.Event()

    async def sales_in(year, month):
        if month == "April":
            await april.wait()
        return year

    example.sales_in = sales_in
    if not password:  # The browser poses as another machine.
        example.service.configure(authorize=lambda request: Access())
    async with listening(example.app, lifespan="on") as http:
        try:
            yield http, april
        finally:
            april.set()


async def follow_until(http, is_reached):
    async with http.stream("GET", "/jobs/tasks/r-1/events") as response:
        async for line in response.aiter_lines():
            if line.startswith("data:") and is_reached(task := json.loads(line[5:])):
                return task
    raise AssertionError("the stream ended first")


def files():
    return [path.suffix for path in Path("reports").iterdir()]


async def test_it_runs_as_its_readme_says(tmp_path):
    folder = shutil.copytree(
        EXAMPLE, tmp_path / "report", ignore=shutil.ignore_patterns("reports*")
    )
    with Process("-m", "uvicorn", "app:app", "--port", "0", cwd=folder) as server:
        url = server.expect(r"running on (http://\S+)")[1]
        async with httpx2.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            assert "<h1>Sales report</h1>" in (await http.get("/")).text
            assert (await http.post("/jobs/tasks", json=ORDER)).status_code == 202
            await follow_until(http, lambda task: task["progress"] and task["progress"]["fraction"])


async def test_the_result_is_the_address_of_the_whole_report(tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, april):
        april.set()
        task = (await http.post("/jobs/tasks?wait=50", json=ORDER)).json()
        rows = list(csv.reader((await http.get(task["result"])).text.splitlines()))
    assert files() == [".csv"]
    assert (len(rows), rows[0][0], rows[-1][0]) == (12, "January", "December")


async def test_the_draft_is_gone_when_the_cancel_answers(tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, _):
        await http.post("/jobs/tasks", json=ORDER)
        in_april = {"fraction": 0.25, "message": "Adding up April"}
        await follow_until(http, lambda task: task["progress"] == in_april)
        assert files() == [".part"]

        task = (await http.post("/jobs/tasks/r-1/cancel")).json()
        assert (task["state"], task["cleanup"], files()) == ("Cancelled", "finished", [])


async def test_with_a_password_it_gives_what_the_page_needs_and_no_more(tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch, "secret") as (http, _):
        for auth, status in [(None, 401), (("ann", "guess"), 401), (("ann", "secret"), 202)]:
            answer = await http.post("/jobs/tasks", json=ORDER, auth=auth)
            assert answer.status_code == status
            assert status == 202 or answer.headers["www-authenticate"] == "Basic"
        assert (await http.get("/jobs/limits", auth=auth)).status_code == 403


async def test_a_bad_order_is_refused_by_name(tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, _):
        response = await http.post("/jobs/tasks", json=ORDER | {"input": {"year": 25}})
        assert response.status_code == 400
        assert "year" in response.json()["detail"]


async def test_the_page_follows_a_report_across_a_reload(page, tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, april):
        await page.goto(by_name(http.base_url))
        await page.get_by_label("Year").fill("2031")
        await page.get_by_role("button", name="Build").click()
        await expect(page.get_by_role("status")).to_have_text("Adding up April")
        await page.reload()
        await expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
        await expect(page.get_by_label("Year")).to_have_value("2031")
        assert not await page.evaluate("isSecureContext")

        april.set()
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Download the report for 2031").click()
        saved = await (await download.value).path()
        assert saved.read_text().splitlines()[-1] == "December,2031"


async def test_the_page_cancels_a_report(page, tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, _):
        await page.goto(by_name(http.base_url))
        await page.get_by_role("button", name="Build").click()
        await expect(page.get_by_role("status")).to_have_text("Adding up April")
        await page.get_by_role("button", name="Cancel").click()
        await expect(page.get_by_role("status")).to_have_text("Cancelled; the draft is gone")
        assert files() == []

        await page.get_by_role("link", name="All tasks").click()
        await expect(page.get_by_role("main")).to_contain_text("Cleanup finished")


@pytest.mark.parametrize("answer", [502, None], ids=["from a proxy", "no answer"])
async def test_an_order_a_stream_and_a_cancel_outlast_outages(page, tmp_path, monkeypatch, answer):
    status, alert = page.get_by_role("status"), page.get_by_role("alert")
    await hurry(page)
    async with example_held_in_april(tmp_path, monkeypatch) as (http, _):
        await page.goto(by_name(http.base_url))
        async with Outage(page, "**/events", answer):
            async with Outage(page, "**/tasks", answer, is_delivered=True):
                await page.get_by_role("button", name="Build").click()
                await expect(alert).to_contain_text("cannot be reached")
            await expect(status).to_have_text("Reconnecting…")
        await expect(status).to_have_text("Adding up April")

        async with Outage(page, "**/cancel", answer):
            await page.get_by_role("button", name="Cancel").click()
            await expect(alert).to_contain_text("cannot be reached")
        await expect(status).to_have_text("Cancelled; the draft is gone")
        await expect(alert).to_be_empty()
        assert len((await http.get("/jobs/tasks")).json()["tasks"]) == 1


async def test_the_page_shows_the_report_that_its_address_names(page, tmp_path, monkeypatch):
    async with example_held_in_april(tmp_path, monkeypatch) as (http, april):
        april.set()
        await page.goto(f"{by_name(http.base_url)}/#pruned")
        await expect(page.get_by_role("status")).to_have_text("There is no such report")
        for year in ("2031", "2032"):
            await page.get_by_label("Year").fill(year)
            await page.get_by_role("button", name="Build").click()
            await expect(page.get_by_role("link", name=f"report for {year}")).to_be_visible()
        await page.go_back()
        await expect(page.get_by_role("link", name="report for 2031")).to_be_visible()
        await expect(page.get_by_label("Year")).to_have_value("2031")


async def test_the_sluicegate_part_is_as_short_as_the_readme_says():
    _, part, _ = (EXAMPLE / "app.py").read_text().split("# The sluicegate part")
    lines = [line for line in part.splitlines()[1:] if line]
    assert f"takes {len(lines)} lines" in (EXAMPLE / "README.md").read_text()
    assert len(lines) < 14  # the import is one more
