"""Reads a store's address as people write it.

Whatever is not a PostgreSQL address becomes a file's name, and is printed. So text that looks like
some other way to name a database is refused here, and never repeated, as it may hold a password.
"""

import logging
import os
import re
from urllib.parse import quote, unquote

from sluicegate.errors import StoreError

log = logging.getLogger("sluicegate")

VARIABLE = "SLUICEGATE_STORE"
DEFAULT = "sluicegate.db"
DEFAULT_SCHEMA = "sluicegate"

_POSTGRES = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_SQLITE = re.compile(r"sqlite3?(?:\+\w+)?:", re.IGNORECASE)
_PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"
MAX_PATH = 4096
_RAW = "surrogateescape"  # A path may have bytes that are not UTF-8.

_CHOICES = "give a file's path, :memory: or postgresql://user:password@host:port/database"
_MISTAKES = {
    r"\A\Z": f"is empty: {_CHOICES}",
    r"\A['\"`‘“]": "is in quotes, which became a part of it: remove them",
    r"\A(export\s+)?[A-Z][A-Z0-9_]*\s*=(?![^;]*;)": "starts with NAME=: give only the value",
    r"\A(\$[{(A-Za-z_]|%\w+%|\{\{)": "names a variable that was not expanded: give its value",
    r"\A(psql\s|jdbc:)": "has psql or jdbc: before it: start it with postgresql://",
    r"(?i)(\A|[;\s])(server|data source|database|user|user id|uid|service)\s*="
    r"|(?<![a-z])(password|passwd|pwd|dbname|host)['\"]?\s*=|\A\{": (
        f"is a list of settings: {_CHOICES}"
    ),
    r"(?is)\A[a-z][\w+.-]+:(/|\d+(/|\Z))|\Afile:|://|:.*@|[\r\n]": (
        f"is not one that Sluicegate reads: {_CHOICES}"
    ),
}

# A setting such as `sluicegate.is_news` lasts for one transaction, so all stores can share it.
_AS_IDENTIFIER = re.compile(
    r"(?<!current_setting\(')(?<!set_config\(')\bsluicegate(?=\.|'::regnamespace)"
    r"|(?<=SCHEMA )sluicegate\b"
)


def named_store(given: str | os.PathLike[str] | None) -> str | None:
    """The store that the code names, or else the variable's. None stands for the default."""
    variable = os.environ.get(VARIABLE) or None
    if given is None:
        return variable
    if (address := os.fspath(given)) not in (variable, ":memory:") and variable:
        log.warning(
            "%s and Service(store) name different stores. `sluicegate work` and `serve` use the"
            " first, and other processes the second: leave one out",
            VARIABLE,
        )
    return address


def anchored(address: str, folder: str) -> str:
    """The same store's address, which means the same whatever the current folder is."""
    if is_postgres(address) or (path := sqlite_path(address)) == ":memory:":
        return address
    return "sqlite:///" + quote(os.path.join(folder, os.path.expanduser(path)), errors=_RAW)


def is_postgres(address: str) -> bool:
    return _POSTGRES.match(address.strip(_PADDING)) is not None


def postgres_url(address: str) -> str:
    return _POSTGRES.sub("postgresql://", address.strip(_PADDING), count=1)


def sqlite_path(address: str) -> str:
    """The file's path, or `:memory:`. A `sqlite:///` address is read as SQLAlchemy reads it."""
    address = address.strip(_PADDING)
    if len(address) > MAX_PATH:
        raise StoreError(f"the store's address is over a path's limit of {MAX_PATH:,} characters")
    if scheme := _SQLITE.match(address):
        if found := re.fullmatch(r"///([^?]+)", address[scheme.end() :]):
            return _file_name(unquote(found[1], errors=_RAW))
        raise StoreError(
            "write a SQLite address as sqlite:///relative.db or sqlite:////absolute.db, with no"
            " options; or give the file's path, or :memory:"
        )
    for pattern, cause in _MISTAKES.items():
        if re.search(pattern, address):
            raise StoreError(f"the store's address {cause}")
    return _file_name(address)


def _file_name(path: str) -> str:
    # Python writes the bytes that are not UTF-8 as the surrogates from DC80 to DCFF.
    if found := re.search("[\0\ud800-\udc7f\udd00-\udfff]", path):
        raise StoreError(f"the store's address has U+{ord(found[0]):04X}, which no path can have")
    return path


def in_schema(sql: str, schema: str) -> str:
    """Moves SQL that is written for the schema `sluicegate` to another.

    `Settings` allows no quote, `$`, `%`, `:` or backslash in a schema, so none is escaped.
    """
    return _AS_IDENTIFIER.sub(f'"{schema}"', sql).replace("'sluicegate'", f"'{schema}'")
