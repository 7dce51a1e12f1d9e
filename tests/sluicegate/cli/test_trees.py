"""The commands, on tasks that make trees."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from sluicegate import Context, Service, call, demo
from sluicegate.cli import drawing, main
from sluicegate.cli.exits import Exit
from sluicegate.client import Client
from sluicegate.testing import Harness
from tests.support.servers import Process, serve

ESCAPES = "\x1b[2J\x9b1m\r\n\u202eend"

service = Service(":memory:", grace=0)
service.configure(linger=0)


@service.task
async def page(number: int):
    if number % 100 == 1:
        raise ValueError(f"page {number} is torn")


@service.task
async def listen(ctx: Context, name: str = "go"):
    await ctx.emit("ready")
    await ctx.emit(value := await ctx.receive(name))
    return value


@service.task
async def greet(ctx: Context):
    await (await ctx.request("name")).reject("who?")
    request = await ctx.request("name")
    await request.reply({"hello": request.value})


@service.task
async def book(ctx: Context, pages: int):
    await ctx.add_undo("shelve", page, 0)
    await ctx.step("count", len, "abc")
    await ctx.map("pages", page, range(pages), return_errors=True)
    await (await ctx.spawn("review", listen)).result()


@service.task
async def torn(ctx: Context, pages: int, report: str = ""):
    if report:
        ctx.progress(0.3, report)
    await ctx.map("pages", page, range(pages), return_errors=True)
    raise ValueError("torn")


@service.task
async def nest(ctx: Context, levels: int):
    for number in range(25):
        await ctx.step(f"step {number}", int)
    for name in "ab":
        await ctx.map(name, [call(nest, levels - 1)] * 2 if levels else [])


@service.task
async def rude(ctx: Context):
    await ctx.emit(ESCAPES)
    await ctx.step("\u202e", str, ESCAPES)
    await ctx.map("\u202e2", page, [1], return_errors=True)
    await ctx.receive("\u202e3")


@pytest.fixture(autouse=True)
def no_certificates_to_load(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)


@pytest.fixture(scope="module")
def url():
    with serve(f"{__name__}:service") as server:
        yield server.url


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def run(url):
    def invoke(*arguments, code=0):
        """What it printed to standard output, without times or colours."""
        arguments = [*map(str, arguments), "--url", url]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False, color=True)
        assert result.exit_code == code, result.output
        return re.sub(r"\x1b\[(0|3\d)m|\d{4}-\S+ \d\d:\S+ *", "", result.stdout)

    return invoke


def until_waiting(client, task_id, detail):
    return next(t for t in client.watch(task_id) if t.waiting and t.waiting.detail == detail)


def start_book(client, task_id, pages):
    client.submit("book", pages, id=task_id)
    until_waiting(client, task_id, "review")
    until_waiting(client, client.steps(task_id)[-1].child, "go")


def tree_in(shown):
    return re.sub(r"\S+(?=  (page|listen)  )|(?<=waiting  )\S+", "ID", shown.split("\n\n")[1])


@pytest.mark.parametrize(
    ("given", "value"),
    [([], None), (["true"], True), (["[1.5, null]"], [1.5, None]), (["--text", "é"], "é")],
)
def test_signal_sends_its_value(run, client, given, value):
    task_id = client.submit("listen", "a/承認").task.id
    assert run("signal", task_id, "a/承認", *given) == ""
    assert client.result(task_id) == value
    run("signal", task_id, "late", code=Exit.CONFLICT)


def test_ask_prints_the_reply_or_says_why_there_is_none(run, client):
    task_id = client.submit("greet").task.id
    run("ask", task_id, "other", "--timeout", 0, code=Exit.END_NOT_SEEN)
    run("ask", task_id, "name", code=Exit.FAILED)
    assert json.loads(run("ask", task_id, "name", "--text", "Ann")) == {"hello": "Ann"}
    run("ask", task_id, "name", code=Exit.CONFLICT)


def test_a_signal_sent_again_says_that_it_was_there(run, client):
    task_id = client.submit("listen").task.id
    answers = [json.loads(run("signal", task_id, "go", "--signal-id", 1, "--json")) for _ in "12"]
    assert [answer["accepted"] for answer in answers] == [True, False]


@pytest.mark.parametrize("command", ["output", "watch"])
def test_output_is_printed_as_it_comes(client, url, command):
    task_id = client.submit("listen").task.id
    with Process("-m", "sluicegate", command, task_id, "--url", url) as process:
        process.expect("ready\n")
        client.signal(task_id, "go", {"a": 1})
        assert process.wait() == 0
    assert process.output.splitlines().count('{"a":1}') == 1


def test_with_json_output_prints_chunks_and_watch_prints_only_tasks(run, client):
    task_id = client.submit("listen").task.id
    client.signal(task_id, "go", 7)
    chunk = json.loads(run("output", task_id, "--after", 1, "--json"))
    assert chunk == {"number": 2, "attempt": 1, "value": 7}
    assert json.loads(run("watch", task_id, "--json"))["result"] == 7


@pytest.mark.parametrize(
    "pages, report, shown",
    [(2, "", "2 of 2 ended"), (2, "3 of 10", "30% 3 of 10"), (0, "3 of 10", "30% 3 of 10")],
)
def test_a_failure_rewords_only_the_services_count_of_children(run, client, pages, report, shown):
    task_id = client.submit("torn", {"pages": pages, "report": report}).task.id
    assert f"progress {shown}\n" in run("watch", task_id, code=Exit.FAILED)
    assert f"progress {shown}\n" in run("show", task_id)


def test_a_tree_is_shown_and_listed_while_it_waits_and_after_its_undo(run, client):
    start_book(client, "small", 2)
    shown = run("show", "small")
    assert "waiting  for its children (review)" in shown
    assert tree_in(shown).splitlines() == [
        "  ├─ undo shelve  registered",
        "  ├─ step count  succeeded  3",
        "  ├─ map pages  failed  2 of 2 ended, 1 Failed",
        "  │  ├─ ID  page  Failed  ValueError: page 1 is torn",
        "  │  └─ ID  page  Succeeded",
        "  └─ spawn review  waiting  ID",
        "     └─ ID  listen  Running, waiting for a signal (go)",
        "        └─ receive go  waiting",
    ]
    assert run("steps", "small").splitlines()[2].split() == ["step", "succeeded", "count", "3"]
    steps = [json.loads(line)["name"] for line in run("steps", "small", "--json").splitlines()]
    assert steps == ["shelve", "count", "pages", "review"]
    rows = [line.split() for line in run("list", "--parent", "small").splitlines()[1:]]
    assert [row[:3] for row in rows[:2]] == [
        ["Running", "listen", "signal"],
        ["Failed", "page", "-"],
    ]
    assert "parent   small" in run("show", rows[0][-1])

    assert "undo     finished" in run("cancel", "small")
    assert tree_in(run("show", "small")).endswith("└─ undos\n     └─ ID  page  Succeeded\n")
    assert re.search(r"Cancelled +book +finished +small", run("list", "--state", "cancelled"))


def test_a_large_map_is_folded_with_its_failures_first(run, client):
    start_book(client, "large", 750)
    lines = tree_in(run("show", "large")).splitlines()
    assert "750 of 750 ended" in lines[2]
    assert all("is torn" in line for line in lines[3:9])
    assert "… 744 more, of which 2 failed" in lines[9]


def test_a_drawing_is_bounded_in_lines_and_requests(run, client, monkeypatch):
    client.result(client.submit("nest", 2, id="deep"))
    asked = []
    for name in ("steps", "list"):
        method = getattr(Client, name)
        monkeypatch.setattr(Client, name, lambda *a, m=method, **k: asked.append(a) or m(*a, **k))
    monkeypatch.setattr(drawing, "MAX_REQUESTS", 20)
    lines = tree_in(run("show", "deep")).splitlines()
    assert (len(asked), len(lines)) == (20, drawing.MAX_LINES + 1)
    assert "7 more calls" in lines[0]
    assert "larger than this" in lines[-1]


def test_what_a_tree_holds_cannot_steer_the_terminal(run, client):
    task_id = client.submit("rude").task.id
    until_waiting(client, task_id, "\u202e3")
    printed = [run("show", task_id), run("steps", task_id), run("steps", task_id, "--json")]
    client.signal(task_id, "\u202e3")
    printed += [run("watch", task_id), run("output", task_id), run("output", task_id, "--json")]
    for text in printed:
        assert "\\u202e" in text
        assert text.replace("\n", "").isprintable()


async def test_the_demo_makes_a_tree_whose_undo_runs_on_a_cancel(monkeypatch):
    monkeypatch.setattr(demo, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    async with Harness(demo.service) as harness:
        done = await harness.run("publish")
        chunks = [chunk.value async for chunk in demo.service.output(done.id)]
        assert (done.result, chunks[-1]) == (7, "published")
        await demo.service.pause(kind="read_page")
        undone = await harness.start("publish")
        await anext(demo.service.output(undone.id))
        assert (await demo.service.cancel(undone.id)).undo == "finished"
