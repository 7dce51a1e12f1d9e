"""A postgresql:// address: what to give the driver, and what is safe to print."""

from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from sluicegate.errors import StoreError

_MALFORMED = (
    "the store's address is not valid: use postgresql://user:password@host:port/database,"
    " and percent-encode any @ / ? # [ ] in the password"
)


class PostgresAddress:
    def __init__(self, address: str) -> None:
        try:
            parts = urlsplit(address)
        except ValueError:
            raise StoreError(_MALFORMED) from None
        options = dict(parse_qsl(parts.query))
        hosts = parts.netloc.rpartition("@")[2]
        ports = [host.rpartition("]")[2].partition(":")[2] for host in hosts.split(",")]
        # A stray delimiter in the password would move the rest of it into a part that we print.
        if (
            parts.netloc.count("@") > 1
            or "@" in parts.path + parts.query
            or parts.fragment
            or not all(port.isdecimal() and int(port) < 65536 for port in ports if port)
        ):
            raise StoreError(_MALFORMED)

        options.pop("connect_timeout", None)  # libpq's; we keep to a few seconds anyway
        pooler = options.pop("pooler", None)
        if pooler not in (None, "transaction"):
            raise StoreError("the only pooler option is pooler=transaction")
        self.behind_pooler = pooler is not None
        self.dsn = f"postgresql://{parts.netloc}{parts.path}?{urlencode(options, quote_via=quote)}"
        self.description = f"postgresql://{hosts}{parts.path}"
