"""Our SQL is written for the schema `sluicegate`, and is moved to a store's own before it runs."""

import re

# A setting such as `sluicegate.is_news` lasts for one transaction, so all stores can share it.
_AS_IDENTIFIER = re.compile(
    r"(?<!current_setting\(')(?<!set_config\(')\bsluicegate(?=\.|'::regnamespace)"
    r"|(?<=SCHEMA )sluicegate\b"
)


def in_schema(sql: str, schema: str) -> str:
    """`Settings` allows no quote, `$`, `%`, `:` or backslash in a schema, so none is escaped."""
    return _AS_IDENTIFIER.sub(f'"{schema}"', sql).replace("'sluicegate'", f"'{schema}'")
