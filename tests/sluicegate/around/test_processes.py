"""`service.blocking` in real scripts, forks, worker processes and gunicorn."""

import re
import signal
import sqlite3
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest

from sluicegate import Service
from tests.support import hooked
from tests.support.servers import ROOT, Process, serve

SHOP, *SCRIPTS = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/flask.md").read_text())


def run_script(source, *arguments, **options):
    with Process("-W", "error", "-c", textwrap.dedent(source), *arguments, **options) as script:
        assert script.wait() == 0, script.output
    return script.output


def stored_ids(address):
    with closing(Service(address).blocking) as blocking:
        return {task.id for task in blocking.list(limit=200).tasks}


def test_a_script_exits_by_itself_and_leaves_only_its_tasks(tmp_path):
    source = """
        import atexit
        from tests.support.hooked import echo, service
        atexit.register(service.blocking.submit, echo, "x", id="at exit")
        service.blocking.submit(echo, "x", id="a")
        unfinished = service.blocking.watch("a")
        next(unfinished)
    """
    assert run_script(source, cwd=tmp_path) == ""
    assert {each.name for each in (tmp_path / "declared.db-locks").iterdir()} == {"log", "write"}
    assert stored_ids(tmp_path / "declared.db") == {"a", "at exit"}


def test_a_script_can_connect_after_its_main_thread_has_ended(address, tmp_path):
    source = """
        import sys, threading
        from tests.support.hooked import echo, service
        service.configure(store=sys.argv[1])
        def submit():
            threading.main_thread().join()
            service.blocking.submit(echo, "x", id="late")
        threading.Thread(target=submit).start()
    """
    by_name = address.replace("127.0.0.1", "localhost")
    assert run_script(source, by_name, cwd=tmp_path) == ""
    assert stored_ids(address) == {"late"}


def test_under_gevent_a_request_never_sees_the_connections_loop(address, tmp_path):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio, gevent, sys
        from sluicegate import Service
        services = [Service(sys.argv[1]) for _ in range(2)]
        for each in services:
            each.task(name="echo")(lambda: None)
        def request(number):
            services[number % 2].blocking.submit("echo", id=str(number))
            return asyncio._get_running_loop()  # If there is one, Django refuses every query.
        print({each.get() for each in [gevent.spawn(request, number) for number in range(6)]})
    """
    by_name = address.replace("127.0.0.1", "localhost")
    assert stored_ids(address) == set()  # If both made the store, one might say that it waits.
    assert run_script(source, by_name, cwd=tmp_path) == "{None}\n"
    assert stored_ids(address) == set("012345")


def test_ctrl_c_ends_a_script_that_waits(tmp_path):
    source = """
        from tests.support.hooked import echo, service
        for task in service.blocking.watch(service.blocking.submit(echo, "x").task.id):
            print(task.state)
    """
    with Process("-c", textwrap.dedent(source), cwd=tmp_path) as script:
        script.expect("Queued")
        script.signal(signal.SIGINT)
        assert script.wait() == -signal.SIGINT
    assert script.output.endswith("KeyboardInterrupt\n")


def test_a_fork_goes_on_after_its_parent_has_closed_the_store(address, tmp_path):
    source = """
        import os, sys, warnings
        from tests.support.hooked import echo, service
        warnings.filterwarnings("ignore", ".*multi-threaded")
        service.configure(store=sys.argv[1])
        submit = lambda id: service.blocking.submit(echo, "x", id=id)
        (hear_child, tell_parent), (hear_parent, tell_child) = os.pipe(), os.pipe()
        submit("parent 1")
        if os.fork() == 0:
            os.close(tell_child)
            submit("child 1")
            os.close(tell_parent)
            os.read(hear_parent, 1)
            submit("child 2")
            sys.exit()
        os.close(tell_parent)
        os.read(hear_child, 1)
        submit("parent 2")
        service.blocking.close()
        os.close(tell_child)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(source, address, cwd=tmp_path) == ""
    assert stored_ids(address) == {"parent 1", "parent 2", "child 1", "child 2"}


def test_forks_in_the_middle_of_commits_all_work(tmp_path):
    source = """
        import os, signal, threading, warnings
        from tests.support.hooked import echo, service
        warnings.filterwarnings("ignore", ".*multi-threaded")
        service.configure(capacity=1_000_000)
        service.blocking.list()
        done = threading.Event()
        def flood():
            while not done.is_set():
                service.blocking.get(service.blocking.submit(echo, "x").task.id)
        threads = [threading.Thread(target=flood, daemon=True) for _ in range(2)]
        [each.start() for each in threads]
        for number in range(10):
            if os.fork() == 0:
                signal.alarm(30)
                service.blocking.submit(echo, "x", id=f"child {number}")
                os._exit(0)
            assert os.wait()[1] == 0
        done.set()
        [each.join() for each in threads]
        print(sum(service.blocking.get(f"child {number}").input == "x" for number in range(10)))
    """
    assert run_script(source, cwd=tmp_path) == "10\n"
    with closing(sqlite3.connect(tmp_path / "declared.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_workers_and_forks_use_the_store_that_the_command_line_gave(address, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    store = address.removeprefix(f"{tmp_path}/")
    with serve("tests.support.hooked:service", "--store", store, cwd=tmp_path) as server:

        def result(kind, **body):
            task = server.http.post("/tasks?wait=60", json={"id": kind, "kind": kind} | body).json()
            return task["error"] or task["result"]

        assert result("submits", input=str(elsewhere)) == "from a process"
        assert result("connects") == "from a loop"
        assert result("forks") == ["a", "b"]
        assert result("is_inside_hook") is True
    assert list(elsewhere.iterdir()) == []
    assert stored_ids(tmp_path / "declared.db") == {"neighbour"}


async def test_a_worker_cannot_reach_a_store_in_memory_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    service = Service("declared.db")  # No module holds this one, so its store tells its copy.
    service.task(process=True)(hooked.connects)
    service.configure(store=":memory:")
    async with service:
        task = await service.wait((await service.submit(hooked.connects)).task.id)
    assert task.error.type == "StoreError" and "only through its running node" in task.error.message
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("script", SCRIPTS, ids=["blocking", "connect"])
def test_the_manuals_scripts_print_what_they_say(script, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    with Process("-m", "sluicegate", "work", "shop:service", cwd=tmp_path):
        assert run_script(script, cwd=tmp_path).splitlines() == re.findall("  # (.*)", script)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--preload", "--preload --worker-class=gevent"])
def test_the_manuals_flask_app_under_gunicorn(address, flags, tmp_path):
    # With --preload, the last line connects before the fork. Workers are replaced as they go.
    source = SHOP.replace('"shop.db"', repr(address)) + "service.blocking.list()\n"
    (tmp_path / "shop.py").write_text(source)
    flags = [
        *flags.split(),
        "--bind=127.0.0.1:0",
        "--workers=2",
        "--threads=4",
        "--max-requests=25",
    ]
    with (
        Process("-m", "gunicorn", "shop:app", *flags, cwd=tmp_path, HOME=str(tmp_path)) as gunicorn,
        httpx2.Client(headers={"connection": "close"}, timeout=60, trust_env=False) as http,
    ):
        url = gunicorn.expect(r"Listening at: (http://\S+)")[1] + "/reports"
        with ThreadPoolExecutor(8) as threads:
            ids = list(threads.map(lambda n: http.post(f"{url}/{n}").json()["id"], range(60)))
        assert http.get(f"{url}/{ids[-1]}").json() == {"state": "Queued", "result": None}
        assert http.get(f"{url}/nothing").status_code == 404
        with (
            Process("-m", "sluicegate", "work", "shop:service", cwd=tmp_path),
            closing(Service(address).blocking) as blocking,
        ):
            assert [blocking.result(id, 60) for id in ids] == [f"{n} pages" for n in range(60)]
        assert http.get(f"{url}/{ids[7]}").json() == {"state": "Succeeded", "result": "7 pages"}
        gunicorn.signal(signal.SIGTERM)
        assert gunicorn.wait() == 0
    assert "Traceback" not in gunicorn.output and "SIGKILL" not in gunicorn.output
