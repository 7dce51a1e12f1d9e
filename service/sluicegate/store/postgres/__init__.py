"""The store for several machines. Only `driver` and `upgrade` need asyncpg."""
