"""A store that the release of format 2 wrote is upgraded whole, and its trees go on."""

import psycopg
import pytest

from sluicegate import Service
from sluicegate.store.postgres.upgrade import VERSION
from tests.releases.answers import as_known_to
from tests.releases.format_2 import branches, send_go
from tests.support import postgres
from tests.support.releases import TODAY, task_when


@pytest.fixture
def format():
    return 2


def test_every_answer_is_the_same_after_the_upgrade(old_store, program_2):
    old = program_2.call("read_trees", old_store)
    reasons = {task["waiting"]["reason"] for task in old["tasks"].values() if task["waiting"]}
    assert reasons >= {"children", "signal", "time", "key"}
    with TODAY.program() as program:
        assert as_known_to(old, program.call("read_trees", old_store)) == old


def test_waiting_trees_go_on_from_where_they_were(old_store):
    with TODAY.serve(old_store, app="trees") as node:
        assert send_go(node, branches(node, "listening")[1], "after").is_success
        first, second = task_when(node, "listening", state="Succeeded")["result"]
        assert (first[1], second[1]) == ("before", "after")
        assert first[0] == second[0] != node.pid  # The old node's step did not run again.
        assert node.http.get("/tasks/listening/output").text.count("begun") == 1

        node.http.post("/tasks/sleeping/cancel")
        task_when(node, "sleeping", state="Cancelled", undo="finished")
        task_when(node, "running", state="Succeeded", attempt=2)


def layout(address):
    with psycopg.connect(address) as connection:
        return connection.execute(
            """SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default)
            FROM information_schema.columns WHERE table_schema = 'sluicegate'
            UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'sluicegate'
            UNION SELECT proname FROM pg_proc
            WHERE pronamespace = 'sluicegate'::regnamespace AND prokind = 'f'
            UNION SELECT typname FROM pg_type WHERE typnamespace = 'sluicegate'::regnamespace
            ORDER BY 1"""
        ).fetchall()


@pytest.mark.parametrize("format", [1, 2])
async def test_an_upgraded_store_is_like_a_new_one_even_in_a_publication(
    old_postgres, postgres_server
):
    postgres.execute(old_postgres, "CREATE PUBLICATION everything FOR ALL TABLES")
    await Service(old_postgres).migrate()
    with postgres.fresh_database(postgres_server) as fresh:
        await Service(fresh).migrate()
        assert layout(old_postgres) == layout(fresh)
        assert (f"apply_{VERSION}",) in layout(fresh)
