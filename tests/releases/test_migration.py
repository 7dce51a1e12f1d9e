"""A store that the released code wrote is upgraded with nothing lost or changed."""

import hashlib
import re
import signal
import uuid
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import msgspec
import pytest

from sluicegate import TaskState
from sluicegate.models.filters import Filter
from sluicegate.models.tasks import TaskDraft
from sluicegate.schedules.schedule import Schedule
from sluicegate.store import create_store, formats, is_postgres
from sluicegate.store.commands import Define
from sluicegate.store.rows import decoded
from tests.releases.answers import as_known_to
from tests.support import postgres
from tests.support.releases import TODAY, submit, task_when
from tests.support.stores import StoreNode, new


@asynccontextmanager
async def opened(address):
    store = create_store(address, "reader", lambda: None)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


async def assert_same_answers(address, old):
    async with opened(address) as store:
        tasks = await store.get(list(old["tasks"]))
        pages = [
            await store.page(Filter(state, kind=kind), before, limit, "all")
            for state, kind, before, limit in (each["asked"] for each in old["pages"])
        ]
        answers = {
            "tasks": {id: decoded(stored.task) for id, stored in tasks.items()},
            "attempts": {id: await store.attempts(id) for id in tasks},
            "pages": [
                {"tasks": list(map(decoded, page.tasks)), "next_cursor": page.next_cursor}
                for page in pages
            ],
            "counts": sorted((await store.summary()).counts),
        }
    answers = msgspec.json.decode(msgspec.json.encode(answers))
    old = old | {"pages": [each["page"] for each in old["pages"]]}
    # This one had a schedule's key. Callers' keys are now apart, so it waits for that no longer.
    for task in (*old["tasks"].values(), *(t for page in old["pages"] for t in page["tasks"])):
        if task["id"] == "squatter":
            task["waiting_for"] = "worker"
    for part, expected in old.items():
        assert as_known_to(expected, answers[part]) == expected


async def test_every_answer_is_the_same_after_the_upgrade(old_store, shared_old_program):
    old = shared_old_program.call("read_format_1", old_store)
    assert {task["state"] for task in old["tasks"].values()} == set(TaskState)
    assert {task["waiting_for"] for task in old["tasks"].values()} >= {
        "time",
        "key",
        "rate",
        "limit",
    }
    assert ("staged" in old["tasks"]) == is_postgres(old_store)
    await assert_same_answers(old_store, old)


async def test_a_schedules_unfinished_run_still_holds_up_its_next(old_store):
    async with opened(old_store) as store:
        schedule = Schedule.checked("tick", TaskDraft("tick", "null"), every=60).to_set()
        await store.commit([Define([schedule])])
        [row] = await store.schedules_named(["tick"])
        assert row.unfinished.startswith("tick@")


def test_the_work_then_runs_in_the_right_order(old_store):
    with TODAY.serve(old_store, "--concurrency=1", app="scheduled") as node:
        task_when(node, "low", done=True)
        listed = node.http.get("/tasks?limit=100").json()["tasks"]
        attempts = node.http.get("/tasks/running/attempts").json()["attempts"]
        task_when(node, "rated_3", waiting_for="rate")
    ticks = [task["id"] for task in listed if task["kind"] == "tick"]
    tasks = {task["id"]: task for task in listed}

    expected = ["urgent_running", "high", "staged", ticks[-1], "retried", "running", "behind"]
    expected += ["limited", "plain", "squatter", "staged_behind", "low"]
    expected = [id for id in expected if is_postgres(old_store) or not id.startswith("staged")]
    # The schedule's task was submitted as its node started, so it is about the oldest.
    assert sorted(expected, key=lambda id: tasks[id]["started_at"]) == expected
    assert all(tasks[id]["done"] for id in expected)
    assert [attempt["outcome"] for attempt in attempts] == ["crashed", "succeeded"]
    assert tasks["cancelling"]["state"] == "Cancelled"
    assert tasks["unrepeatable"]["error"]["type"] == "Crashed"
    waits = {
        **dict.fromkeys(["backing_off", "delayed"], "time"),
        **dict.fromkeys(["behind_backoff", "behind_delayed"], "key"),
    }
    assert {id: tasks[id]["waiting_for"] for id in waits} == waits


async def test_the_sequence_numbers_of_pruned_tasks_are_not_used_again(address, shared_old_program):
    newest = shared_old_program.call("prune_the_newest_of_format_1", address)
    async with opened(address) as store:
        await StoreNode(store).add(new("next"))
        assert (await store.get(["next"]))["next"].seq > newest


async def test_a_kill_at_any_step_loses_nothing(old_store, shared_old_program):
    old = shared_old_program.call("read_format_1", old_store)
    steps = formats.steps_from("postgres" if is_postgres(old_store) else "sqlite", 1)
    assert len(steps) > 1
    for step in range(1, len(steps) + 1):
        with TODAY.python("-m", "tests.releases.migrator", old_store, step, "SIGKILL") as migrator:
            assert migrator.wait() == -signal.SIGKILL, migrator.output
        assert shared_old_program.call("read_format_1", old_store) == old
    await assert_same_answers(old_store, old)


def test_an_upgrade_shows_its_progress(old_store):
    with TODAY.python("-m", "sluicegate", "migrate", "--store", old_store) as migrator:
        assert migrator.wait() == 0
    shown = re.findall(r"upgrading \S+, step (\d+) of (\d+): \w+", migrator.output)
    assert len(shown) > 1
    assert shown == [(str(step + 1), str(len(shown))) for step in range(len(shown))]


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
def test_the_released_migration_never_changes(released, dialect):
    then = released.package / "store/migrations" / dialect / "001_tasks.sql"
    now = TODAY.package / "store" / dialect / "migrations/001_tasks.sql"
    assert hashlib.sha256(now.read_bytes()).digest() == hashlib.sha256(then.read_bytes()).digest()


@pytest.fixture
def limited_address(old_postgres):
    """The old store, as a role that has only the grants that the manual lists."""
    role = f"role_{uuid.uuid4().hex}"
    postgres.execute(
        old_postgres,
        f"""CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA sluicegate TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA sluicegate TO {role}""",
    )
    parts = urlsplit(old_postgres)
    yield parts._replace(netloc=f"{role}:test@{parts.netloc.rpartition('@')[2]}").geturl()
    postgres.execute(old_postgres, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("format", [1, 2])
async def test_a_role_with_the_documented_grants_works_after_the_upgrade(
    old_postgres, limited_address, program_2
):
    with TODAY.node(limited_address) as node:
        assert node.wait() == 1
        assert "run `sluicegate migrate` as the owner" in node.output
    async with opened(old_postgres):
        pass
    program_2.call("connect", limited_address)
    answers = [program_2.call("stage", "by_old_program") for _ in range(2)]
    assert [answer["accepted"] for answer in answers] == [True, False]
    with TODAY.serve(limited_address) as node:
        submit(node, "by_new_node", "fail")
        task_when(node, "by_new_node", state="Failed")
        task_when(node, "by_old_program", state="Succeeded")
        for path in ("/tasks", "/overview", "/tasks/failed/attempts"):
            assert node.http.get(path).status_code == 200
