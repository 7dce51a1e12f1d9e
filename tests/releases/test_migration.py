"""A store that the released code wrote is upgraded with nothing lost or changed."""

import re
import signal
import sqlite3
import uuid
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import asyncpg
import psycopg
import pytest

from sluicegate import Service, StoreError, TaskState
from sluicegate.models.filters import Filter
from sluicegate.models.tasks import TaskDraft
from sluicegate.schedules.schedule import Schedule
from sluicegate.store import create_store, formats
from sluicegate.store.commands import Define
from sluicegate.store.rows import decoded
from tests.releases import app, program
from tests.releases.answers import as_json, as_known_to, with_todays_waits
from tests.releases.calls import branches, send
from tests.support import postgres
from tests.support.error_types import assert_each_type_is_found
from tests.support.releases import TODAY, submit, task_when
from tests.support.stores import StoreNode, new

each_format = pytest.mark.parametrize("format", [1, 2])
on_postgres = pytest.mark.parametrize("dialect", ["postgres"])


@asynccontextmanager
async def opened(address):
    store = create_store(address, "reader", lambda: None, app.clock)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


async def assert_same_answers(address, old):
    async with opened(address) as store:
        tasks = await store.get(list(old["tasks"]))
        # The newest tasks may be staged, and format 1 left those out of its lists and counts.
        staged = sorted(each.seq for id, each in tasks.items() if id.startswith("staged"))
        pages = [
            await store.page(Filter(state, kind=kind), min([before, *staged]), limit, "all")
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
    answers = as_json(answers)
    old = with_todays_waits(old | {"pages": [each["page"] for each in old["pages"]]})
    if staged:
        old["counts"] = sorted([*old["counts"], ["confirm", "Queued", len(staged)]])
    # This one had a schedule's key. Callers' keys are now apart, so it waits for that no longer.
    for task in (*old["tasks"].values(), *(t for page in old["pages"] for t in page["tasks"])):
        if task["id"] == "squatter":
            task["waiting"]["reason"] = "worker"
    for part, expected in old.items():
        assert as_known_to(expected, answers[part]) == expected


async def assert_same_trees(address, old):
    read = with_todays_waits(old)
    reasons = {task["waiting"]["reason"] for task in read["tasks"].values() if task["waiting"]}
    assert reasons >= {"children", "signal", "time", "key"}
    assert as_known_to(read, as_json(await program.read_trees(address))) == read


async def test_every_answer_of_format_1_is_the_same_after_the_upgrade(restore, dialect):
    old = restore(1)
    tasks = old.answers["read"]["tasks"]
    assert {task["state"] for task in tasks.values()} == set(TaskState)
    assert {task["waiting_for"] for task in tasks.values()} >= {"time", "key", "rate", "limit"}
    assert ("staged" in tasks) == (dialect == "postgres")
    await assert_same_answers(await old.upgrade(), old.answers["read"])


async def test_every_answer_of_format_2_is_the_same_after_the_upgrade(restore):
    old = restore(2)
    await assert_same_trees(await old.upgrade(), old.answers["read"])

    async with app.create_service(old.address).connect() as service:
        assert (await service.get("alias")).id == "original"
        schedules = {each.name: each for each in await service.schedules()}
        assert schedules["yearly"].catch_up is None


async def test_a_schedules_unfinished_run_still_holds_up_its_next(restore):
    async with opened(await restore(1).upgrade()) as store:
        schedule = Schedule.checked("tick", TaskDraft("tick", "null"), every=60).to_set()
        await store.commit([Define([schedule])])
        [row] = await store.schedules_named(["tick"])
        assert row.unfinished.startswith("tick@")


async def test_the_work_then_runs_in_the_right_order(restore, dialect):
    with TODAY.serve(await restore(1).upgrade(), "--concurrency=1", app="scheduled") as node:
        task_when(node, "low", done=True)
        listed = node.http.get("/tasks?limit=100").json()["tasks"]
        attempts = node.http.get("/tasks/running/attempts").json()["attempts"]
        task_when(node, "rated_3", waiting={"reason": "rate", "detail": None})
    ticks = [task["id"] for task in listed if task["kind"] == "tick"]
    tasks = {task["id"]: task for task in listed}

    expected = ["urgent_running", "high", "staged", ticks[-1], "retried", "running", "behind"]
    expected += ["limited", "plain", "squatter", "staged_behind", "low"]
    expected = [id for id in expected if dialect == "postgres" or not id.startswith("staged")]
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
    assert {id: tasks[id]["waiting"]["reason"] for id in waits} == waits


async def test_waiting_trees_go_on_from_where_they_were(restore):
    with TODAY.serve(await restore(2).upgrade(), app="trees") as node:
        send(node, branches(node, "listening")[1], "go", "after")
        first, second = task_when(node, "listening", state="Succeeded")["result"]
        assert (first[1], second[1]) == ("before", "after")
        assert first[0] == second[0] != node.pid  # The old node's step did not run again.
        assert node.http.get("/tasks/listening/output").text.count("begun") == 1

        node.http.post("/tasks/sleeping/cancel")
        task_when(node, "sleeping", state="Cancelled", undo="finished")
        task_when(node, "running", state="Succeeded", attempt=2)


async def test_a_gather_and_a_timeout_go_on_though_format_2_stored_no_order_or_deadline(restore):
    old = restore(2, "branches")
    pid = old.answers["pid"]
    with TODAY.serve(await old.upgrade(), app="branching") as node:
        send(node, "late", "buyer", "buyer")  # Its timeout has no deadline until this first wake.
        for id in ("both", "in-time"):
            send(node, id, "seller", "seller")
            task_when(node, id, attempt=1, result=[[pid, "buyer"], [pid, "seller"]])
        task_when(node, "late", result="too late")


async def test_a_receive_knows_its_signal_so_that_it_can_give_it_back(restore, dialect):
    address = await restore(2).upgrade()
    connect = psycopg.connect if dialect == "postgres" else sqlite3.connect
    schema = "sluicegate" if dialect == "postgres" else "main"
    with closing(connect(address)) as connection:
        linked = connection.execute(
            f"SELECT records.value FROM {schema}.records JOIN {schema}.signals USING (seq, name)"
            " WHERE signal = signals.number"
        )
        assert linked.fetchall() == [('"before"',)]


@each_format
async def test_an_old_error_of_any_type_is_found(restore, format):
    service = Service(await restore(format, "errors").upgrade(), concurrency=0)
    service.configure(clock=app.clock)
    async with service:
        await assert_each_type_is_found(service)


async def test_the_sequence_numbers_of_pruned_tasks_are_not_used_again(restore):
    old = restore(1, "pruned")
    async with opened(old.address) as store:
        await StoreNode(store).add(new("next"))
        assert (await store.get(["next"]))["next"].seq > old.answers["newest"]


@each_format
async def test_a_kill_at_any_step_loses_nothing(restore, dialect, format):
    old = restore(format)
    steps = formats.migration(dialect, format)
    assert len(steps) > 1
    for step in range(1, len(steps) + 1):
        with TODAY.python("-m", "tests.releases.migrator", old.address, step) as migrator:
            assert migrator.wait() == -signal.SIGKILL, migrator.output
    assert_same = assert_same_answers if format == 1 else assert_same_trees
    await assert_same(await old.upgrade(), old.answers["read"])


@each_format
async def test_an_upgrade_shows_its_progress(restore, caplog, format):
    await restore(format).upgrade()
    shown = re.findall(r"upgrading \S+, step (\d+) of (\d+): \w+", caplog.text)
    assert len(shown) > 1
    assert shown == [(str(step + 1), str(len(shown))) for step in range(len(shown))]


# Columns are compared without their order.
LAYOUTS = {
    "sqlite": """
        SELECT name, sql FROM sqlite_master WHERE type <> 'table'
        UNION SELECT tables.name, json_array(
            columns.name, columns.type, "notnull", dflt_value, pk, sql LIKE '%WITHOUT ROWID',
            sql LIKE '%AUTOINCREMENT%'
        ) FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns""",
    "postgres": """
        SELECT concat_ws(' ', table_name, column_name, udt_name, collation_name, is_nullable,
            column_default, is_identity)
        FROM information_schema.columns WHERE table_schema = 'sluicegate'
        UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'sluicegate'
        UNION SELECT concat_ws(' ', relname, reloptions, relreplident) FROM pg_class
        WHERE relnamespace = 'sluicegate'::regnamespace
        UNION SELECT pg_get_constraintdef(oid) FROM pg_constraint
        WHERE connamespace = 'sluicegate'::regnamespace
        UNION SELECT proname || prosrc FROM pg_proc
        WHERE pronamespace = 'sluicegate'::regnamespace AND prokind = 'f'
        UNION SELECT typname FROM pg_type WHERE typnamespace = 'sluicegate'::regnamespace""",
}


async def layout(dialect, address):
    await Service(address).migrate()
    connect = psycopg.connect if dialect == "postgres" else sqlite3.connect
    with closing(connect(address)) as connection:
        return {" ".join(str(row).split()) for row in connection.execute(LAYOUTS[dialect])}


@each_format
async def test_an_upgraded_store_has_the_schema_of_a_new_one(
    restore, format, dialect, request, tmp_path
):
    old, new = restore(format).address, str(tmp_path / "new.db")
    if dialect == "postgres":  # In a publication, a table with no key refuses updates.
        postgres.execute(old, "CREATE PUBLICATION everything FOR ALL TABLES")
        new = request.getfixturevalue("postgres_store")
    upgraded = await layout(dialect, old)
    assert upgraded == await layout(dialect, new)
    assert any("live_ready" in each for each in upgraded)


@on_postgres
@each_format
async def test_a_role_with_the_documented_grants_works_after_the_upgrade(restore, format):
    old, role = restore(format), f"role_{uuid.uuid4().hex}"
    postgres.execute(
        old.address,
        f"""CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA sluicegate TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA sluicegate TO {role}""",
    )
    parts = urlsplit(old.address)
    limited = parts._replace(netloc=f"{role}:test@{parts.netloc.rpartition('@')[2]}").geturl()
    try:
        with pytest.raises(StoreError, match="run `sluicegate migrate` as the owner"):
            await Service(limited).migrate()
        await old.upgrade()
        connection = await asyncpg.connect(limited)
        await app.create_service(limited).submit("echo", 1, id="mine", connection=connection)
        await connection.close()
        with TODAY.serve(limited) as node:
            submit(node, "by_new_node", "fail")
            task_when(node, "by_new_node", state="Failed")
            task_when(node, "mine", state="Succeeded")
            for path in ("/tasks", "/overview", "/tasks/failed/attempts"):
                assert node.http.get(path).status_code == 200
    finally:
        postgres.execute(old.address, f"DROP OWNED BY {role}; DROP ROLE {role}")
