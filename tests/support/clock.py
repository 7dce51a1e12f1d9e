"""A store's clock that stands still until the test moves it."""

from datetime import datetime
from fractions import Fraction

from sluicegate.models.time import to_micros, to_timestamp
from sluicegate.store import create_store, is_postgres
from sluicegate.store.postgres.routines import versioned
from tests.support import postgres


class Clock:
    def __init__(self, address, start="2030-01-01T00:00:00Z"):
        self._address = address
        self.now = to_timestamp(datetime.fromisoformat(start))

    async def install(self):
        if is_postgres(self._address):
            store = create_store(self._address, "migrator", lambda: None)
            await store.open()
            await store.close()
            postgres.execute(
                self._address,
                f"""CREATE TABLE clock AS SELECT {self.now}::bigint AS now;
                CREATE OR REPLACE FUNCTION {versioned("rules.clock")}() RETURNS bigint LANGUAGE sql
                AS 'SELECT now FROM public.clock'""",
            )
        return self

    def seconds(self):
        return Fraction(self.now, 1_000_000)

    def create_store(self, address, node, on_change):
        return create_store(address, node, on_change, self.seconds)

    def advance(self, seconds):
        self.now += to_micros(seconds)
        if is_postgres(self._address):
            postgres.execute(self._address, f"UPDATE clock SET now = {self.now}")
