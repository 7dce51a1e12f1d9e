"""The stores in fixtures/, which the released commits wrote. See write_fixtures.py."""

import gzip
import json
import time
from pathlib import Path

from sluicegate import Service
from sluicegate.store import is_postgres
from sluicegate.store.postgres.routines import versioned
from tests.support import postgres

FIXTURES = Path(__file__).parent / "fixtures"


def read(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())


class OldStore:
    """A copy of a fixture at `address`, with the `answers` that its release gave."""

    def __init__(self, name, address):
        self.address = address
        self.dialect = "postgres" if is_postgres(address) else "sqlite"
        self.answers = json.loads(read(f"{name}.{self.dialect}.json"))
        self.age = time.time() - self.answers["written_at"]
        content = read(f"{name}.{self.dialect}")
        if is_postgres(address):
            postgres.execute(address, content.decode())
        else:
            Path(address).write_bytes(content)

    async def upgrade(self):
        """Also sets PostgreSQL's clock back to when the fixture was written."""
        await Service(self.address).migrate()
        if is_postgres(self.address):
            postgres.execute(
                self.address,
                versioned(
                    f"""CREATE OR REPLACE FUNCTION rules.clock() RETURNS bigint LANGUAGE sql AS
                    'SELECT ((extract(epoch FROM clock_timestamp()) - {self.age}) * 1e6)::bigint'"""
                ),
            )
        return self.address
