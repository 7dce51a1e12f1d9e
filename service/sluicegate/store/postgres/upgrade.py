"""Brings a database to this code's format, and installs this code's rules beside any others.

All of it is one transaction, so a kill loses nothing.
"""

import hashlib
import re
from typing import Any

import asyncpg

from sluicegate.errors import StoreError
from sluicegate.store import constants, formats
from sluicegate.store.commands import ORDER
from sluicegate.store.formats import MustWait

_UPGRADE_LOCK = int.from_bytes(b"sluicega")

# Plans are kept for as long as a connection lasts, and a queue's statistics are always out of date.
# These settings leave the planner only the index lookups that the statements were written for.
_PLANNER = """
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET enable_sort = off SET enable_memoize = off SET jit = off
    SET plan_cache_mode = force_generic_plan
"""
_CALL_EACH_RULE = "".join(
    f"WHEN '{rule}' THEN result := rules.{rule}(me, body, now);\n"
    for rule in (command.__struct_config__.tag for command in ORDER)
)
_SCRIPTS = {
    f"{folder}/{name}": script
    for folder in ("rules", "queries")
    for name, script in formats.scripts(
        "postgres", folder, PLANNER=_PLANNER, CALL_EACH_RULE=_CALL_EACH_RULE
    ).items()
}
_VERSION = hashlib.sha256("".join(_SCRIPTS.values()).encode()).hexdigest()[:8]

# It is well below PostgreSQL's deadlock_timeout. So when an upgrade and a caller's transaction wait
# for each other, the upgrade gives way before the server would abort the caller.
_LIMIT_LOCK_WAITS = "SET LOCAL lock_timeout = '200ms'"

# Programs with no node call `stage` in their own transactions. From here on it first waits for any
# upgrade, so that it never begins under one format and goes on under another.
_MAKE_STAGE_WAIT = """
    ALTER FUNCTION sluicegate.stage RENAME TO stage_format_1;
    CREATE FUNCTION sluicegate.stage(submission text, capacity bigint) RETURNS text
    LANGUAGE plpgsql AS $$ BEGIN
        LOCK TABLE sluicegate.migrations IN ACCESS SHARE MODE;
        RETURN sluicegate.stage_format_1(submission, capacity);
    END $$
"""
_REFUSE_FORMAT_1_NODES = """
    CREATE OR REPLACE PROCEDURE sluicegate.commit_batch(me text, batch jsonb, OUT receipt json)
    LANGUAGE plpgsql AS $$ BEGIN
        RAISE 'it has been upgraded, and this node is too old for it: upgrade Sluicegate';
    END $$
"""
# Whoever could use the tasks can use the new tables and views too.
_COPY_GRANTS = """
    SELECT format(
        'GRANT %s ON ALL TABLES IN SCHEMA sluicegate TO %s', string_agg(privilege_type, ', '),
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    )
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    WHERE oid = 'sluicegate.tasks'::regclass AND grantee::regrole::text <> quote_ident(current_user)
    GROUP BY grantee
"""


def versioned(sql: str) -> str:
    """Gives each `rules.NAME` the name that it is installed under."""
    return re.sub(r"\brules\.(\w+)", rf"sluicegate.\1_{_VERSION}", sql)


async def upgrade(connection: Any, name: str) -> None:
    if connection.get_server_version().major < 14:
        raise StoreError(f"{name} is older than PostgreSQL 14")
    if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{name} cannot hold every id: its encoding must be UTF8")
    try:
        # With nothing to do, a role that may not create anything can still run the service.
        while not await _is_up_to_date(connection, name):
            async with connection.transaction(isolation="read_committed"):
                await _advance(connection, name)
    except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
        raise MustWait("an open transaction is using it, or another node is upgrading it") from None
    except asyncpg.InsufficientPrivilegeError as error:
        raise StoreError(
            f"cannot use {name}: {error}; run `sluicegate migrate` as the owner of its tables"
        ) from None


async def _is_up_to_date(connection: Any, name: str) -> bool:
    async with connection.transaction(isolation="read_committed"):
        await connection.execute(_LIMIT_LOCK_WAITS)
        return await _read_format(connection, name) >= constants.FORMAT and await _has_routine(
            connection, "rules.commit"
        )


async def _advance(connection: Any, name: str) -> None:
    """Does the next thing that needs a transaction of its own."""
    await connection.execute(
        f"""SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL statement_timeout = 0;
        {_LIMIT_LOCK_WAITS}; SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})"""
    )
    format = await _read_format(connection, name)
    if format == 1 and not await _has_routine(connection, "sluicegate.stage_format_1"):
        await connection.execute(_MAKE_STAGE_WAIT)
        return
    if format < constants.FORMAT:
        await _migrate(connection, name, format)
    if not await _has_routine(connection, "rules.commit"):
        await _install_rules(connection, format)


async def _install_rules(connection: Any, format: int) -> None:
    scripts = dict(_SCRIPTS)
    if format > constants.FORMAT:  # All releases share these functions, so the later one's stay.
        del scripts["rules/stage"]
    await connection.execute(versioned("".join(scripts.values())))
    for (grant,) in await connection.fetch(_COPY_GRANTS):
        await connection.execute(grant)


async def _migrate(connection: Any, name: str, format: int) -> None:
    if format == 0:
        await _create_schema(connection)
    else:
        # Commits take this lock too, so none holds a table that we need, and no old node can join.
        await connection.execute(
            "SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0)"
        )
    if format == 1 and await connection.fetch(
        "SELECT FROM sluicegate.nodes WHERE expires_at >= sluicegate.clock()"
    ):
        raise MustWait(formats.OLD_NODES_ARE_RUNNING)
    await connection.execute("LOCK TABLE sluicegate.migrations")
    steps = formats.steps_from("postgres", format)
    for index, step in enumerate(steps):
        if format:
            formats.show_progress(name, steps, index)
        await connection.execute(step.sql)
    if format == 0:
        await connection.execute(_MAKE_STAGE_WAIT)
    if format <= 1:
        await connection.execute(_REFUSE_FORMAT_1_NODES)
    await connection.execute(
        "INSERT INTO sluicegate.migrations SELECT generate_series($1::int + 1, $2)",
        format,
        constants.FORMAT,
    )


async def _create_schema(connection: Any) -> None:
    # IF NOT EXISTS would need the right to create schemas even where one was made for us.
    if not await connection.fetch("SELECT FROM pg_namespace WHERE nspname = 'sluicegate'"):
        await connection.execute("CREATE SCHEMA sluicegate")
    await connection.execute("CREATE TABLE sluicegate.migrations (version integer PRIMARY KEY)")


async def _read_format(connection: Any, name: str) -> int:
    """The store's format, which is 0 if there is none. Refuses one that this code may not use."""
    tables = await connection.fetchval(
        "SELECT array(SELECT tablename::text FROM pg_tables WHERE schemaname = 'sluicegate')"
    )
    if not tables:
        return 0
    if "migrations" not in tables:
        raise StoreError(f"the schema sluicegate in {name} is another program's")
    format: int = await connection.fetchval("SELECT max(version) FROM sluicegate.migrations")
    if format > constants.FORMAT:
        oldest_code = await connection.fetchval("SELECT oldest_code FROM sluicegate.store")
        formats.check_usable(name, format, oldest_code)
    return format


async def _has_routine(connection: Any, name: str) -> bool:
    return bool(
        await connection.fetch(
            "SELECT FROM pg_proc WHERE pronamespace = 'sluicegate'::regnamespace AND proname = $1",
            versioned(name).removeprefix("sluicegate."),
        )
    )
