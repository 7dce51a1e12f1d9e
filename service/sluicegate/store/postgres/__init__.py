"""The store for several machines. `schema` and `staging` work without psycopg."""
