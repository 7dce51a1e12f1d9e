import json

import pytest
from click.testing import CliRunner

from sluicegate import TaskRequest
from sluicegate.cli import main
from sluicegate.cli.exits import Exit
from sluicegate.client import Client
from tests.support.servers import serve


@pytest.fixture(scope="module")
def url():
    with serve("tests.sluicegate.cli.test_commands:service") as server:
        yield server.url


@pytest.fixture
def run(url, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)

    def invoke(line, code=0, stdin=None):
        result = CliRunner().invoke(
            main, line.split(), stdin, {"SLUICEGATE_URL": url}, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    return invoke


def test_a_bulk_command_acts_only_once_it_has_been_told_to(run, url):
    with Client(url) as client:
        client.submit_many([TaskRequest("echo", n, f"a{n}", delay=3600) for n in range(3)])
    cancel = "cancel-many --id-prefix a --since 2h"
    assert run(f"{cancel} --dry-run").stdout == "It would cancel 3 tasks.\n"
    assert "Cancel 3 tasks? [y/N]" in run(cancel, Exit.FAILED, "\n").stderr
    assert "--yes" in run(cancel, Exit.INVALID, "").stderr
    assert run("count --waiting time --roots").stdout == "3\n"

    assert run(cancel, stdin="Y\n").stdout.startswith("Stored the cancel of 3 tasks.")
    assert run(cancel).stdout.startswith("Stored the cancel of 0 tasks.")
    assert run("retry-many --id a0 -y").stdout == "Queued 1 task again.\n"
    deleted = run("delete-many --state cancelled --until 2999-01-01T00:00z --yes --json")
    assert json.loads(deleted.stdout) == {"count": 2, "dry_run": False}
    assert json.loads(run("list --id-prefix a --json").stdout)["id"] == "a0"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("delete-many --yes", "give at least one"),
        ("list --since yesterday", "such as 90m"),
        ("count --until 2030-01-01", "no UTC offset"),
    ],
)
def test_a_bad_filter_names_its_cause(run, line, cause):
    assert cause in run(line, Exit.INVALID).stderr


def test_submit_all_takes_a_task_from_each_line_and_says_where_it_stopped(run):
    lines = [
        '\ufeff{"kind": "echo", "input": 1, "id": "line-1", "run_at": "2020-01-01T00:00:00Z"}',
        "",
        '{"kind": "echo", "input": 2, "id": "line-2", "delay": 0.001, "group": 7}',
    ]
    stopped = run("submit-all -", Exit.INVALID, "\r\n".join([*lines, '{"colour": "red"}'])).stderr
    assert "line 4: " in stopped and "colour" in stopped and "at task 3" in stopped
    lines.append('{"kind": "echo", "input": 3}')
    assert run("submit-all -", stdin="\n".join(lines)).stdout == "1\n"
    conflict = '{"kind": "echo", "input": 4, "id": "line-1"}'
    assert "at task 1" in run("submit-all -", Exit.CONFLICT, conflict).stderr
