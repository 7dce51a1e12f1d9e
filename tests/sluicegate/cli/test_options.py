"""--reload, --metrics-port and --log-format, on real processes."""

import json
import os
import signal
from datetime import datetime

import httpx2
import pytest

from tests.sluicegate.cli.test_running import GATED, stored
from tests.support.gates import Switchboard
from tests.support.servers import Process, serve

APP = """
from tests.support import gated
service = gated.create_service(grace=600)

@service.task
async def {kind}(): ...
"""
LOGGING = """
import logging, warnings
import sluicegate

logging.basicConfig(level=logging.INFO)
service = sluicegate.Service(":memory:")

@service.task
async def fails():
    warnings.warn("an old way")
    raise ValueError("first line\\nsecond line")

@service.task
def talks():
    extra = {"order": 7, "odd": object(), "level": "forged"}
    logging.getLogger("shop").info("naïve %s", "\\x1b[2J\\udcff", extra=extra)
"""


def work(*arguments, **options):
    return Process("-m", "sluicegate", "work", *arguments, **options)


def save_until_noticed(node, path, text):
    """The watcher starts beside the first child, and does not say when it is ready."""
    reloads = node.output.count("reloading")
    while node.output.count("reloading") == reloads and node.process.poll() is None:
        path.write_text(text)
        node.printed(rf"(?s)(reloading.*){{{reloads + 1}}}", timeout=5)


def test_a_reload_cleans_up_and_runs_the_task_again_with_the_new_code(tmp_path, sqlite_address):
    app = tmp_path / "app.py"
    app.write_text(APP.format(kind="before"))
    options = ("app", "--store", sqlite_address, "--reload")
    with Switchboard() as board, serve(*options, cwd=tmp_path) as server:
        server.http.post("/tasks", json={"id": "x", "kind": "coroutine", "input": board.port})
        first = board.answer()
        save_until_noticed(server, app, APP.format(kind="afterwards"))
        first.finish_cleanup()
        second = board.answer()
        server.expect("kinds .*afterwards")
        assert "reloading, as 'app.py' changed" in server.output

        os.killpg(server.pid, signal.SIGINT)
        assert second.hear() == "cleaning"
        os.kill(second.pid, signal.SIGINT)  # The reloader sends this too, but perhaps not yet.
        second.say("go")
        assert server.wait() == 0
    assert stored(sqlite_address) == ("Queued", [("shutdown", "finished")] * 2)


def test_the_reloader_outlives_a_syntax_error_and_sigterm_stops_its_child(tmp_path):
    app = tmp_path / "app.py"
    app.write_text("def (")
    with work("app", cwd=tmp_path, SLUICEGATE_RELOAD="1") as node:
        node.expect("cannot import app: SyntaxError")
        save_until_noticed(node, app, APP.format(kind="mended"))
        node.expect("is running .*mended")
        node.signal(signal.SIGTERM)
        assert (node.wait(), "stopped: 0 drained" in node.output) == (0, True)


def test_the_metrics_port_shows_the_attempts_and_no_task(sqlite_address):
    with (
        work(GATED, "--store", sqlite_address, "--metrics-port", 0) as node,
        serve(GATED, "--store", sqlite_address, "--concurrency", 0) as server,
        httpx2.Client(base_url=node.expect(r"metrics +(\S+)/metrics")[1], trust_env=False) as http,
    ):
        assert server.http.post("/tasks?wait=60", json={"id": "x", "text": "hi"}).json()["done"]
        count = 'sluicegate_attempt_seconds_count{kind="echo",outcome="succeeded"} 1.0'
        assert count in http.get("/metrics").text
        paths = {"/healthz": 200, "/readyz": 200, "/": 404, "/tasks": 404, "/tasks/x": 404}
        assert {path: http.get(path).status_code for path in paths} == paths
        assert http.post("/tasks", json={"id": "y", "text": "hi"}).status_code == 404
        assert http.get("/metrics", headers={"host": "rebound.example"}).status_code == 403
        node.signal(signal.SIGTERM)
        assert node.wait() == 0


def test_work_refuses_to_idle_because_the_code_keeps_tasks_out_of_the_web_process(tmp_path):
    (tmp_path / "app.py").write_text(APP.format(kind="a").replace("grace=600", "concurrency=0"))
    with work("app:service", cwd=tmp_path) as node:
        node.expect("would run no task.*--concurrency")
        assert node.wait() == 1
    with work("app:service", "--concurrency", 0, cwd=tmp_path) as node:
        node.expect("Sluicegate is running")


def test_with_a_token_the_metrics_need_it_and_the_probes_do_not():
    with (
        work(GATED, SLUICEGATE_METRICS_PORT="0", SLUICEGATE_TOKEN="t0ken") as node,
        httpx2.Client(base_url=node.expect(r"metrics +(\S+)/metrics")[1], trust_env=False) as http,
    ):
        assert [http.get(path).status_code for path in ("/metrics", "/readyz")] == [401, 200]
        assert http.get("/metrics", headers={"authorization": "Bearer t0ken"}).status_code == 200


def test_with_json_every_line_is_one_record(tmp_path):
    (tmp_path / "app.py").write_text(LOGGING)
    command = ("-m", "sluicegate", "serve", "app", "--port", 0, "--log-format", "json")
    with Process(*command, cwd=tmp_path) as server:
        url = server.expect(r"serving (http://[\d.:]+)")[1]
        for kind in ("fails", "talks"):
            httpx2.post(f"{url}/tasks?wait=60", json={"id": kind, "kind": kind}, trust_env=False)
        server.signal(signal.SIGTERM)
        assert server.wait() == 0
    records = [json.loads(line) for line in server.output.splitlines()]
    assert all(datetime.fromisoformat(each["time"]).tzinfo for each in records)
    assert (records[0]["store"], records[0]["kinds"]) == (":memory:", "fails, talks")
    assert any("an old way" in each["message"] for each in records)
    [failure] = [each for each in records if each["level"] == "ERROR"]
    assert "ValueError: first line\nsecond line" in failure["exc_info"]
    [theirs] = [each for each in records if each["logger"] == "shop"]
    fields = ("message", "level", "order", "sluicegate_id", "sluicegate_attempt")
    assert [theirs[name] for name in fields] == ["naïve \x1b[2J\udcff", "INFO", 7, "talks", 1]


@pytest.mark.parametrize("arguments", [["nowhere"], [GATED, "--store", "no/folder/x.db"]])
def test_with_json_a_failure_to_start_is_a_record_too(arguments):
    with work(*arguments, SLUICEGATE_LOG_FORMAT="JSON") as node:
        assert node.wait() == 1
    assert json.loads(node.output)["level"] == "CRITICAL"
