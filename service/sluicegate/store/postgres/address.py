"""A postgresql:// address: what to give libpq, and what is safe to print.

People copy addresses from other tools, whose own options libpq would refuse. Those are translated
or dropped here, and any other option that libpq lacks goes to the server as a setting.
"""

import os
import re
import ssl
from urllib.parse import parse_qsl, urlsplit

from psycopg import ProgrammingError, pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from sluicegate.errors import StoreError

_IS_PORT = re.compile("[0-9]{1,5}").fullmatch
_MALFORMED = (
    "the store's address is not valid: use postgresql://user:password@host:port/database?a=1&b=2,"
    " and percent-encode any @ / ? # [ ] in the password"
)
_LIBPQ_OPTIONS = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
_FILES = {"passfile", "sslcert", "sslcrl", "sslcrldir", "sslkey", "sslrootcert"}
_ENCRYPTED = ("require", "verify-ca", "verify-full")
# We have our own timeouts, number of connections and schema, and need no word of a pooler.
_NOT_NEEDED = (
    *("connect_timeout", "connection_limit", "pool_timeout", "schema"),
    *("pooler", "pgbouncer", "prepared_statement_cache_size", "statement_cache_size"),
)


class PostgresAddress:
    def __init__(self, address: str) -> None:
        try:
            address.encode()  # A byte that is not UTF-8 could not be sent.
            parts = urlsplit(address)
        except ValueError:
            raise StoreError(_MALFORMED) from None
        hosts = parts.netloc.rpartition("@")[2]
        ports = [host.rpartition("]")[2].partition(":")[2] for host in hosts.split(",")]
        pairs = parse_qsl(parts.query.replace("&amp;", "&"))
        # A stray delimiter would move a password into a part that we or the server print.
        if (
            parts.netloc.count("@") > 1
            or "@" in parts.path + parts.query
            or parts.fragment
            or re.search(r"\x00|%00", address)
            or re.search(r"[=;]", hosts + parts.path)
            or not all(_IS_PORT(port) and int(port) < 65536 for port in ports if port)
            or any(re.search(r"(?i)(password|pwd)\s*=", value) for _, value in pairs)
        ):
            raise StoreError(_MALFORMED)

        options = {name.lower(): value for name, value in pairs if name.lower() not in _NOT_NEEDED}
        if database := options.pop("database", None):
            options.setdefault("dbname", database)
        _translate_tls(options)
        _gather_settings(options)
        for name in options.keys() & _FILES:  # libpq reads these anew for each connection.
            options[name] = os.path.abspath(options[name])
        if "," in options.get("host", hosts):  # A silent host must leave time for the next one.
            options["connect_timeout"] = "2"
        options.setdefault("fallback_application_name", "sluicegate")
        options["client_encoding"] = "UTF8"
        # libpq refuses a space or a lone %, which other drivers take as they are.
        place = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", parts.netloc + parts.path).replace(" ", "%20")
        try:
            self.conninfo = make_conninfo("", **options | conninfo_to_dict(f"postgresql://{place}"))
        except (ProgrammingError, UnicodeError):  # libpq's own message may quote the password.
            raise StoreError(_MALFORMED) from None
        self.description = f"postgresql://{hosts}{parts.path}"


def _gather_settings(options: dict[str, str]) -> None:
    for name in sorted(options.keys() - _LIBPQ_OPTIONS):
        # A misspelt protection must be refused before a password is sent without it.
        if re.fullmatch(r"(ssl|tls|channel|gss|require)[a-z_-]*", name):
            raise StoreError(f"libpq has no option {name}: remove it from the store's address")
        setting = re.sub(r"[\\\s]", r"\\\g<0>", f"{name}={options.pop(name)}")
        options["options"] = f"{options.get('options', '')} -c {setting}".lstrip()


def _translate_tls(options: dict[str, str]) -> None:
    for name, off in (("ssl", "disable"), ("requiressl", "prefer")):
        if given := options.pop(name, "").lower():
            mode = {"true": "require", "1": "require", "false": off, "0": off}.get(given, given)
            chosen = options.setdefault("sslmode", mode)
            if chosen != mode and not (mode == "require" and chosen in _ENCRYPTED):
                raise StoreError(f"{name} and sslmode in the store's address disagree: keep one")
    # The OpenSSL in psycopg's wheels does not know where this system keeps its certificates.
    if options.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":
        # Anyone can get a certificate from a public authority, so the name has to be checked.
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise StoreError("sslrootcert=system needs sslmode=verify-full")
        options["sslrootcert"] = _system_certificates()


def _system_certificates() -> str:
    paths = ssl.get_default_verify_paths()
    for path in (paths.cafile, f"{paths.capath}/ca-certificates.crt"):
        if path and os.path.isfile(path):
            return path
    raise StoreError(
        "sslrootcert=system found no file of certificates: name one there, or in SSL_CERT_FILE"
    )
