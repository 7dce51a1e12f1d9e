"""Brings a database to this code's format, and installs this code's rules beside any others.

The whole upgrade is one transaction, so a kill loses nothing.

A release drops the sets of rules that no node uses, except the newest, which the outgoing release's
web processes may still be calling.
"""

import zlib

from psycopg import errors

from sluicegate.errors import StoreError
from sluicegate.store import constants, formats
from sluicegate.store.address import DEFAULT_SCHEMA
from sluicegate.store.formats import MustWait
from sluicegate.store.postgres.connection import Connection, Rows, why
from sluicegate.store.postgres.routines import SCRIPT, VERSION, versioned

# The timeout is well below deadlock_timeout. So when an upgrade and a caller's transaction wait
# for each other, the upgrade gives way before the server would abort the caller.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '200ms'"

# Drops the functions, views and types whose names match a pattern.
_DROP_RULES = """
    SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') || ' CASCADE' FROM pg_proc
    WHERE pronamespace = 'sluicegate'::regnamespace AND proname ~ $1 HAVING count(*) > 0
    UNION ALL
    SELECT format(
        'DROP %s IF EXISTS %s CASCADE', CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TYPE' END,
        oid::regclass
    ) FROM pg_class
    WHERE relnamespace = 'sluicegate'::regnamespace AND relkind IN ('v', 'c') AND relname ~ $1
"""
# No rule of an earlier format is right for the new tables. A process that still calls one fails,
# and the procedure that it commits through is replaced by one that says why.
_OLD_RULES = "^(?!commit_).*_[0-9a-f]{8}$|^stage(_|$)"
_REFUSE_OLD_COMMITS = """
    SELECT format(
        $sql$ CREATE OR REPLACE PROCEDURE sluicegate.%I(%s) LANGUAGE plpgsql AS $$ BEGIN
            RAISE 'it has been upgraded, and this node is too old for it: upgrade Sluicegate';
        END $$ $sql$,
        proname, pg_get_function_arguments(oid)
    ) FROM pg_proc
    WHERE pronamespace = 'sluicegate'::regnamespace AND prokind = 'p' AND proname ~ '^commit_'
"""
# The versions of the rules that no node uses. The newest is spared, because a process that only
# submits has no row in `nodes`, and the outgoing release's may still be running.
_UNUSED_VERSIONS = """
    SELECT version FROM (
        SELECT right(proname, 8) AS version FROM pg_proc
        WHERE pronamespace = 'sluicegate'::regnamespace AND proname ~ '^apply_[0-9a-f]{8}$'
        ORDER BY oid DESC OFFSET 1
    ) AS installed WHERE NOT EXISTS (SELECT FROM sluicegate.nodes WHERE rules = version)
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
# Payloads are written under the store's lock, where the default compression would take most of the
# time. A server can be built without lz4, so schema.sql cannot ask for it.
_USE_LZ4 = """
    SELECT format('ALTER TABLE %s ALTER %I SET COMPRESSION lz4', attrelid::regclass, attname)
    FROM pg_attribute JOIN pg_class ON oid = attrelid, pg_settings
    WHERE relnamespace = 'sluicegate'::regnamespace AND relkind = 'r'
        AND attname IN ('input', 'first_input', 'result', 'value', 'reply', 'snapshot')
        AND name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)
"""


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
                await self._install_rules()
        await self._fetch("COMMIT")

    def _lock(self) -> int:
        """Each schema has its own. The default schema's is the one that every release takes."""
        own, default = zlib.crc32(self._schema.encode()), zlib.crc32(DEFAULT_SCHEMA.encode())
        return int.from_bytes(b"sluicega") ^ own ^ default

    async def _migrate(self, format: int) -> None:
        if format:
            await self._shut_out_old_code()
            steps = formats.migration("postgres", format)
            for index, step in enumerate(steps):
                formats.show_progress(self._name, steps, index)
                await self._fetch(step.sql)
        else:
            await self._create_store()
        await self._run_each(_USE_LZ4)
        await self._fetch("INSERT INTO sluicegate.migrations VALUES ($1)", constants.FORMAT)

    async def _install_rules(self) -> None:
        for (version,) in await self._fetch(_UNUSED_VERSIONS):
            await self._run_each(_DROP_RULES, f"_{version}$")
        await self._fetch(SCRIPT)
        await self._run_each(_COPY_GRANTS)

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
        await self._run_each(_DROP_RULES, _OLD_RULES)
        await self._run_each(_REFUSE_OLD_COMMITS)

    async def _create_store(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where one was made for us.
        if not await self._fetch("SELECT oid FROM pg_namespace WHERE nspname = 'sluicegate'"):
            await self._fetch("CREATE SCHEMA sluicegate")
        await self._fetch(formats.schema("postgres"))

    async def _read_format(self) -> int:
        """The store's format, which is 0 if there is none. Refuses a later one."""
        tables = await self._fetch(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'sluicegate'"
        )
        if not tables:
            return 0
        if not {"migrations", "tasks", "starts"} <= {table for (table,) in tables}:
            raise StoreError(f"the schema {self._schema} in {self._name} is another program's")
        [(format,)] = await self._fetch("SELECT max(version) FROM sluicegate.migrations")
        formats.refuse_later_format(self._name, format)
        return int(format)

    async def _has_rules(self) -> bool:
        return bool(
            await self._fetch(
                """SELECT oid FROM pg_proc
                WHERE pronamespace = 'sluicegate'::regnamespace AND proname = $1""",
                f"commit_{VERSION}",
            )
        )

    async def _run_each(self, query: str, *arguments: object) -> None:
        """Runs the statements that a query gives, which already have their true names."""
        for (statement,) in await self._fetch(query, *arguments):
            await self._connection.fetch(statement)

    async def _fetch(self, sql: str, *arguments: object) -> Rows:
        return await self._connection.fetch(versioned(sql, self._schema), *arguments)
