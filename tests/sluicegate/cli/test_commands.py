import asyncio
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from sluicegate import Context, Service
from sluicegate.cli import main
from sluicegate.cli.exits import Exit
from sluicegate.client import Client
from tests.support.servers import Process, environment, serve

TARGET = "tests.sluicegate.cli.test_commands:service"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\n\u202eend"
LATER = "3600"
# A test run that was started in the background would pass on its deafness to Ctrl-C.
IN_THE_FOREGROUND = """
import signal, sluicegate.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sluicegate.cli.main()
"""

service = Service(":memory:", grace=0)


@service.task(default=True)
async def echo(value=None):
    return value


@service.task
async def fail(message: str):
    raise ValueError(message)


@service.task
async def hold(message: str, ctx: Context):
    """Reports progress, then waits to be cancelled."""
    ctx.progress(0.5, message)
    await asyncio.Event().wait()


@service.task
async def linger(until: str, ctx: Context):
    """Its cleanup lasts until another task has ended."""
    try:
        await hold("lingering", ctx)
    finally:
        await service.wait(until)


@pytest.fixture(autouse=True)
def no_certificates_to_load(monkeypatch):
    """Each new HTTP client would read the bundle, which takes longer than most of these tests."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)


@pytest.fixture(scope="module")
def url():
    with serve(TARGET, "--token", "secret") as server:
        yield server.url


@pytest.fixture(scope="module")
def client(url):
    with Client(url, token="secret") as client:
        yield client


@pytest.fixture
def variables(url):
    return {"SLUICEGATE_URL": url, "SLUICEGATE_TOKEN": "secret"}


@pytest.fixture
def run(variables):
    def invoke(*arguments, code=0, stdin=None):
        # With colour on, click strips no escape, as on a terminal.
        result = CliRunner().invoke(
            main, list(map(str, arguments)), stdin, variables, catch_exceptions=False, color=True
        )
        assert result.exit_code == code, result.output
        return result

    return invoke


def error_line(result):
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    return line


def uncoloured(text):
    return re.sub(r"\x1b\[(0|3\d)m", "", text)


def start(client, kind, value):
    task_id = client.submit(kind, value).task.id
    return next(task.id for task in client.watch(task_id) if task.progress)


def test_submit_prints_only_the_id_and_passes_every_option(run, client):
    options = ("--note", "n", "--priority", "-2", "--key", "k", "--run-at", "2999-01-01 09:00z")
    result = run("submit", "echo", "--input", '{"a": 1}', *options)
    task = client.get(result.stdout.removesuffix("\n"))
    assert (task.input, task.note, task.priority, task.key) == ({"a": 1}, "n", -2, "k")
    assert task.run_at.isoformat() == "2999-01-01T09:00:00+00:00"
    assert result.stderr == ""


def test_a_repeat_says_so_and_other_work_is_a_conflict(run):
    submit = ("submit", "--id", "twice", "--delay", LATER)
    assert json.loads(run(*submit, "--json").stdout)["accepted"] is True
    assert json.loads(run(*submit, "--json").stdout)["accepted"] is False
    assert run(*submit).stderr == "twice was already there, and is Queued\n"
    assert "another input" in error_line(run(*submit, "--input", 1, code=Exit.CONFLICT))


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("option", "content", "value"),
    [("--input-file", '{\n "é": 1\n}\n', {"é": 1}), ("--text-file", "é\nb\n", "é\nb")],
)
def test_a_file_is_read_however_it_was_saved(run, tmp_path, start, newline, option, content, value):
    data = start + content.replace("\n", newline).encode()
    (tmp_path / "input").write_bytes(data)
    for source in (tmp_path / "input", "-"):
        assert (
            json.loads(run("submit", option, source, "--json", stdin=data).stdout)["input"] == value
        )


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["submit", "--input", "hello"], None, "use --text"),
        (["submit", "--input", "NaN"], None, "input: "),
        (["submit", "--input", "[" * 100_000], None, "nested"),
        (["submit", "--input-file", "-"], "{\n,}", "line 2"),
        (["submit", "--text-file", "-"], "é".encode("utf-16"), "standard input: is not UTF-8"),
        (["submit", "--text-file", "no such\nfile"], None, "No such file"),
        (["submit", "--text", " "], None, "--text: must not be blank"),
        (["submit", "--text", "\udcff"], None, "input: "),
        (["submit", "--text", "a", "--input", "1"], None, "only one of"),
        (["submit", "--run-at", "tomorrow"], None, "--run-at"),
        (["submit", "--run-at", "2030-01-01T09:00"], None, "no UTC offset"),
        (["submit", "--delay", "nan"], None, "delay"),
        (["submit", "Hi there"], None, "the kinds are: echo"),
        (["list", "--state", "asleep"], None, "state: must be one of"),
        (["list", "--kind", "\udcff"], None, "kind: "),
        (["list", "--url", "localhost"], None, "--url must be like"),
        (["list", "--token", "é"], None, "--token must be ASCII"),
        (["list", "--patience", "-1"], None, "--patience must be"),
        (["signal", "a", "go", "yes"], None, "VALUE: is not JSON"),
        (["signal", "a", "go", "1", "--text", "b"], None, "only one of VALUE and --text"),
        (["signal", "a", " "], None, "name: must not be blank"),
        (["cancel", "a", "--wait", "nan"], None, "--wait must be"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(run, arguments, stdin, message):
    assert message in error_line(run(*arguments, stdin=stdin, code=Exit.INVALID))


@pytest.mark.parametrize("command", ["show", "watch", "cancel", "retry", "output", "steps"])
def test_an_unknown_id_has_its_own_exit_code(run, command):
    assert "no task has the id 'nope'" in error_line(run(command, "nope", code=Exit.NOT_FOUND))


def test_a_flag_wins_over_the_environment(run):
    assert "--token" in error_line(run("list", "--token", "wrong", code=Exit.ACCESS_DENIED))


def test_a_service_that_is_away_means_try_later(run):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        result = run("submit", "--url", url, "--patience", 0, code=Exit.TRY_LATER)
    assert f"cannot reach {url}" in error_line(result)


def test_a_lost_answer_gives_the_id_to_submit_again_with(run):
    heard = []

    def hang_up():
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            while not b"".join(heard).endswith(b"}"):
                heard.append(stream.read1())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=hang_up)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        result = run("submit", "--url", url, "--patience", 0, code=Exit.OUTCOME_UNKNOWN)
        server.join()
    sent = json.loads(b"".join(heard).partition(b"\r\n\r\n")[2])
    assert f"--id {sent['id']} " in error_line(result)


def test_following_a_task_exits_with_its_outcome(run, client):
    assert 'result   "hi"' in run("submit", "--text", " hi ", "--watch").stdout
    failed = run("submit", "fail", "--text", "oh", "--id", "f", "--watch", code=Exit.FAILED)
    assert "ValueError: oh" in failed.stdout
    again = run("retry", "f", "--watch", "--json", code=Exit.FAILED)
    assert json.loads(again.stdout)["attempt"] == 2
    client.cancel(client.submit(id="c", delay=3600).task.id)
    assert "Cancelled" in run("watch", "c", code=Exit.CANCELLED).stdout


def test_show_succeeds_for_a_failed_task_and_can_add_its_attempts(run, client):
    task_id = client.wait(client.submit("fail", "oh").task.id).id
    assert "Traceback" not in run("show", task_id).stdout
    assert "raise ValueError(message)" in run("show", task_id, "--attempts").stdout
    shown = json.loads(run("show", task_id, "--attempts", "--json").stdout)
    assert (shown["state"], shown["attempts"][0]["outcome"]) == ("Failed", "failed")


def test_cancel_succeeds_only_once_the_task_is_cancelled(run, client):
    client.submit(id="gate", delay=3600)
    task_id = start(client, "linger", "gate")
    assert "Cancelling" in run("cancel", task_id, "--wait", 0, code=Exit.END_NOT_SEEN).stdout
    run("cancel", "gate")
    assert json.loads(run("cancel", task_id, "--json").stdout)["cleanup"] == "finished"


def test_a_task_that_succeeded_can_be_neither_cancelled_nor_retried(run, client):
    task_id = client.wait(client.submit().task.id).id
    assert "it is Succeeded" in run("cancel", task_id, code=Exit.CONFLICT).stderr
    assert "is Succeeded" in error_line(run("retry", task_id, code=Exit.CONFLICT))


def test_list_reads_on_across_pages_and_says_when_there_is_more(run, client, monkeypatch):
    monkeypatch.setattr("sluicegate.cli.tasks.MAX_PAGE_SIZE", 2)
    ids = [client.submit("hold", "", delay=3600).task.id for _ in range(6)][::-1]
    result = run("list", "--kind", "hold", "--state", "queued", "--limit", 5, "--json")
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == ids[:5]
    assert "--limit" in result.stderr
    result = run("list", "--kind", "hold", "--state", "queued")
    assert [line.split()[-1] for line in result.stdout.splitlines()] == ["ID", *ids]
    assert result.stderr == ""
    assert run("list", "--kind", "none").stdout == ""


def test_what_users_wrote_cannot_steer_the_terminal(run, client):
    task_id = client.submit("fail", ESCAPES, id="a\u202eb", note=ESCAPES, key="\u202e").task.id
    outputs = [
        run("watch", task_id, code=Exit.FAILED),
        run("show", task_id, "--attempts"),
        run("show", task_id, "--attempts", "--json"),
        run("show", ESCAPES, code=Exit.NOT_FOUND),
        run("list"),
        run("submit", "--text", ESCAPES, "--watch"),
        run("submit", "--text-file", ESCAPES, code=Exit.INVALID),
    ]
    for result in outputs:
        assert uncoloured(result.output).replace("\n", "").isprintable(), result.output
    assert json.loads(outputs[2].stdout)["note"] == ESCAPES


def test_watch_prints_each_snapshot_as_json_as_it_comes(client, variables):
    task_id = start(client, "hold", "half")
    with Process("-m", "sluicegate", "watch", task_id, "--json", **variables) as watch:
        watch.expect("Running")
        client.cancel(task_id)
        assert watch.wait() == Exit.CANCELLED
    states = [json.loads(line)["state"] for line in watch.output.splitlines()]
    assert (states[0], states[-1]) == ("Running", "Cancelled")


def test_on_a_terminal_watch_draws_a_bar_and_ctrl_c_leaves_the_task_running(client, variables):
    task_id = start(client, "hold", ESCAPES)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", IN_THE_FOREGROUND, "watch", task_id]
    with subprocess.Popen(command, stderr=terminal, env=environment(**variables)) as watch:
        os.close(terminal)
        drawn = b""
        try:
            while b"end" not in drawn:
                drawn += os.read(screen, 4096)
            watch.send_signal(signal.SIGINT)
            assert watch.wait(60) == Exit.INTERRUPTED
        finally:
            watch.kill()
            os.close(screen)
    assert "█" * 12 + "░" * 12 + r" 50% \u001b]0;title\u0007" in drawn.decode()
    assert b"\n" not in drawn
    assert client.get(task_id).state == "Running"


def test_losing_the_service_while_following_does_not_look_like_a_refusal(run, monkeypatch):
    with serve(TARGET) as server:
        monkeypatch.setattr("sluicegate.cli.display._status", lambda task: server.kill())
        options = ("--id", "a", "--watch", "--url", server.url, "--patience", 0)
        result = run("submit", "hold", "--text", "x", *options, code=Exit.END_NOT_SEEN)
    assert "sluicegate watch a" in result.stderr


def test_serving_does_not_import_the_client():
    with serve("--store", ":memory:", PYTHONPROFILEIMPORTTIME="1") as server:
        assert "sluicegate.cli.tasks" in server.output
        assert "httpx2" not in server.output
