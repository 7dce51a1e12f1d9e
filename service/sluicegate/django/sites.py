"""Keeps two sites from sharing a store that neither of them named.

The default store follows from `DATABASES`, so two sites get the same one if they share a PostgreSQL
database and differ only in `search_path`, or if their store files fall in one folder. So the first
site to use a store leaves its name there, and any other is refused.
"""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.db import Error, ProgrammingError, connections
from django.tasks.backends.base import BaseTaskBackend

import sluicegate
from sluicegate import StoreError, Unavailable
from sluicegate.django import options

# A site's name is the schema of its own tables. The store's table keeps the owners as a comment.
_READ = """
    SELECT coalesce(
        (SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE pg_class.oid = to_regclass('django_migrations')), current_schema()
    ), to_regclass(%(table)s) IS NOT NULL, obj_description(to_regclass(%(table)s), 'pg_class')
"""


class Site:
    """This project, as a user of one backend's store."""

    def __init__(self, backend: BaseTaskBackend, service: "sluicegate.Service") -> None:
        self._alias, self._database = backend.alias, options.database(backend)
        self._service = service
        is_named = backend.options.get("store") or options.is_testing()
        self._unchecked = None if is_named else service.settings.store

    def claim(self) -> None:
        """Raises `StoreError` if the store is another site's, or `Unavailable`."""
        if self._unchecked != self._service.settings.store:  # It is checked or named already.
            return
        if connections[self._database].vendor == "postgresql":
            with ThreadPoolExecutor(1) as thread:  # The caller may be async, or in a transaction.
                thread.submit(self._claim_schema).result()
        else:
            self._claim_file()

    async def migrate(self) -> str:
        """Creates or upgrades the store, unless it is another site's. Returns its address."""
        await asyncio.to_thread(self.claim)
        address = await self._service.migrate()
        await asyncio.to_thread(self.claim)
        return address

    async def claim_for_a_worker(self) -> None:
        """Creates a missing store and claims it, since the node would leave it unclaimed."""
        try:
            await asyncio.to_thread(self.claim)
            if self._unchecked == self._service.settings.store:
                await self.migrate()
        except Unavailable as error:  # A node that cannot open its store raises this.
            raise StoreError(str(error)) from error

    def _claim_schema(self) -> None:
        schema = self._service.settings.schema
        table = f'"{schema}".tasks'
        try:
            with own_connection(self._database) as connection, connection.cursor() as cursor:
                cursor.execute(_READ, {"table": table})
                name, has_store, owners = cursor.fetchone()
                advice = f"If this site has moved, run: COMMENT ON TABLE {table} IS NULL"
                if not has_store:
                    return
                if claimed := self._joined(owners, name, f"schema {schema}", "schema", advice):
                    sql = connection.ops.compose_sql(f"COMMENT ON TABLE {table} IS %s", [claimed])
                    with suppress(ProgrammingError):  # The table's owner does it, in `migrate`.
                        cursor.execute(sql)
        except Error as error:
            raise Unavailable(f"cannot reach the database: {error}") from error
        self._unchecked = None

    def _claim_file(self) -> None:
        store = self._service.settings.store
        path = Path(f"{store}-site")
        name = Path(connections[self._database].settings_dict["NAME"]).name
        owners = path.read_text() if path.exists() else None
        advice = f"If this site's database was renamed, delete {path}"
        if claimed := self._joined(owners, name, store, "store", advice):
            with suppress(OSError):  # Opening the store will say what is wrong with its folder.
                path.write_text(claimed)
        self._unchecked = None

    def _joined(
        self, text: str | None, name: str, store: str, option: str, advice: str
    ) -> str | None:
        """The store's owners, by backend alias, with this site added. `None` if it is there."""
        owners: dict[str, str] = json.loads(text) if text and text.startswith("{") else {}
        if self._alias not in owners:
            return json.dumps(owners | {self._alias: name})
        if owners[self._alias] != name:
            raise StoreError(
                f"the store in {store} belongs to the site whose tables are in"
                f" {owners[self._alias]!r}, and this site's are in {name!r}, so each would run the"
                f" other's tasks: give this one its own {option!r} in"
                f" TASKS[{self._alias!r}]['OPTIONS']. {advice}"
            )
        return None


@contextmanager
def own_connection(alias: str) -> Iterator[Any]:
    """Gives a new thread its connection. Tasks and requests may need all of Django's pool."""
    connection = connections[alias]
    # Django's own `copy` is deep, and fails on an option such as an `SSLContext`.
    given = connection.settings_dict
    unpooled = {name: value for name, value in given["OPTIONS"].items() if name != "pool"}
    connection.settings_dict = given | {"OPTIONS": unpooled, "AUTOCOMMIT": True}
    try:
        yield connection
    finally:
        connections.close_all()
