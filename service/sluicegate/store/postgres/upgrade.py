"""Brings a database to this code's format, and installs this code's rules beside any others.

All of it is one transaction, so a kill loses nothing.
"""

import hashlib
import re
import zlib

from psycopg import errors

from sluicegate.errors import StoreError
from sluicegate.store import constants, formats
from sluicegate.store.address import DEFAULT_SCHEMA
from sluicegate.store.commands import ORDER
from sluicegate.store.formats import MustWait
from sluicegate.store.postgres.connection import Connection, Rows, why
from sluicegate.store.postgres.schema import in_schema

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
VERSION = hashlib.sha256("".join(_SCRIPTS.values()).encode()).hexdigest()[:8]

# The timeout is well below deadlock_timeout. So when an upgrade and a caller's transaction wait
# for each other, the upgrade gives way before the server would abort the caller.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '200ms'"

# No rule of an earlier format is right for the new tables. A process that still calls one fails,
# and the procedure that it commits through is left in place to say why.
_RETIRE_RULES = """
    WITH routine AS (SELECT * FROM pg_proc WHERE pronamespace = 'sluicegate'::regnamespace),
    relation AS (
        SELECT * FROM pg_class
        WHERE relnamespace = 'sluicegate'::regnamespace AND relname ~ '_[0-9a-f]{8}$'
    )
    SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ') || ' CASCADE' FROM routine
    WHERE prokind = 'f' AND proname ~ '_[0-9a-f]{8}$|^stage(_task|_format_1)?$' HAVING count(*) > 0
    UNION ALL
    SELECT format(
        'DROP %s IF EXISTS %s CASCADE', CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TYPE' END,
        oid::regclass
    ) FROM relation WHERE relkind IN ('v', 'c')
    UNION ALL
    SELECT format(
        $sql$ CREATE OR REPLACE PROCEDURE sluicegate.%I(%s) LANGUAGE plpgsql AS $$ BEGIN
            RAISE 'it has been upgraded, and this node is too old for it: upgrade Sluicegate';
        END $$ $sql$,
        proname, pg_get_function_arguments(oid)
    ) FROM routine WHERE prokind = 'p' AND proname ~ '^commit_(batch|[0-9a-f]{8})$'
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


def versioned(sql: str, schema: str = DEFAULT_SCHEMA) -> str:
    """Gives each `rules.NAME` and `sluicegate.NAME` the name that it is installed under."""
    return in_schema(re.sub(r"\brules\.(\w+)", rf"sluicegate.\1_{VERSION}", sql), schema)


async def upgrade(connection: Connection, schema: str, name: str) -> None:
    """After a failure the caller must close the connection, which rolls everything back."""
    if connection.info.server_version < 140_000:
        raise StoreError(f"{name} is older than PostgreSQL 14")
    if connection.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{name} cannot hold every id: its encoding must be UTF8")
    try:
        await _Upgrade(connection, schema, name).run()
    except (errors.LockNotAvailable, errors.DeadlockDetected):
        raise MustWait("an open transaction is using it, or another node is upgrading it") from None
    except errors.InsufficientPrivilege as error:
        raise StoreError(
            f"cannot use {name}: {why(error)}; run `sluicegate migrate` as the owner of its tables"
        ) from None


class _Upgrade:
    def __init__(self, connection: Connection, schema: str, name: str) -> None:
        self._connection = connection
        self._schema = schema
        self._name = name

    async def run(self) -> None:
        await self._fetch(_BEGIN)
        # With nothing to do, a role that may not create anything can still run the service.
        if await self._read_format() < constants.FORMAT or not await self._has_rules():
            # The look above locked a table, which would hold up whoever is upgrading already.
            await self._fetch(
                f"""COMMIT; {_BEGIN}; SET LOCAL idle_in_transaction_session_timeout = '60s';
                SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({self._lock()})"""
            )
            if (format := await self._read_format()) < constants.FORMAT:
                await self._migrate(format)
            if not await self._has_rules():
                await self._fetch("".join(_SCRIPTS.values()))
                await self._run_each(_COPY_GRANTS)
        await self._fetch("COMMIT")

    def _lock(self) -> int:
        """Each schema has its own. The default schema's is the one that every release takes."""
        own, default = zlib.crc32(self._schema.encode()), zlib.crc32(DEFAULT_SCHEMA.encode())
        return int.from_bytes(b"sluicega") ^ own ^ default

    async def _migrate(self, format: int) -> None:
        await (self._shut_out_old_code() if format else self._create_schema())
        steps = formats.steps_from("postgres", format)
        for index, step in enumerate(steps):
            if format:
                formats.show_progress(self._name, steps, index)
            await self._fetch(step.sql)
        if not format:  # The first migration makes these, and nobody is left to call them.
            await self._fetch("DROP ROUTINE sluicegate.stage, sluicegate.commit_batch")
        await self._fetch(
            "INSERT INTO sluicegate.migrations SELECT generate_series($1::int + 1, $2)",
            format,
            constants.FORMAT,
        )

    async def _shut_out_old_code(self) -> None:
        # Commits take this lock too, so none holds a table that we need, and no old node can join.
        await self._fetch(
            "SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0)"
        )
        if await self._fetch(
            """SELECT id FROM sluicegate.nodes
            WHERE expires_at >= extract(epoch FROM clock_timestamp()) * 1000000"""
        ):
            raise MustWait(formats.OLD_NODES_ARE_RUNNING)
        # A transaction that has staged a task holds one of these, and has to end first.
        await self._fetch("LOCK TABLE sluicegate.migrations, sluicegate.tasks")
        # Any node that is left has died. With this timeout, even a fresh lease has run out.
        await self._fetch("UPDATE sluicegate.nodes SET timeout = -1, expires_at = 0")
        await self._run_each(_RETIRE_RULES)

    async def _create_schema(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where one was made for us.
        if not await self._fetch("SELECT oid FROM pg_namespace WHERE nspname = 'sluicegate'"):
            await self._fetch("CREATE SCHEMA sluicegate")
        await self._fetch("CREATE TABLE sluicegate.migrations (version integer PRIMARY KEY)")

    async def _read_format(self) -> int:
        """The store's format, which is 0 if there is none. Refuses a later one."""
        tables = await self._fetch(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'sluicegate'"
        )
        if not tables:
            return 0
        if not {"migrations", "tasks", "nodes"} <= {table for (table,) in tables}:
            raise StoreError(f"the schema {self._schema} in {self._name} is another program's")
        [(format,)] = await self._fetch("SELECT max(version) FROM sluicegate.migrations")
        formats.check_usable(self._name, format, oldest_code=format)
        return int(format)

    async def _has_rules(self) -> bool:
        return bool(
            await self._fetch(
                """SELECT oid FROM pg_proc
                WHERE pronamespace = 'sluicegate'::regnamespace AND proname = $1""",
                f"commit_{VERSION}",
            )
        )

    async def _run_each(self, query: str) -> None:
        """Runs the statements that a query gives, which already have their true names."""
        for (statement,) in await self._fetch(query):
            await self._connection.fetch(statement)

    async def _fetch(self, sql: str, *arguments: object) -> Rows:
        return await self._connection.fetch(versioned(sql, self._schema), *arguments)
