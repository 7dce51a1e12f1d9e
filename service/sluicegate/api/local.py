"""Tells a caller on this machine from any other, for a service with no token and no `authorize`.

A loopback peer is not enough. A proxy on this machine connects from loopback for remote callers,
and so does a browser, for a site that has pointed its own name at 127.0.0.1 (DNS rebinding).
"""

from collections.abc import Collection
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

_EXEMPT = "sluicegate.exempt"  # A key of the scope, which no request can set.
_FORWARDING_HEADERS = frozenset(
    b"forwarded via x-forwarded x-forwarded-for x-forwarded-host x-forwarded-port"
    b" x-forwarded-prefix x-forwarded-proto x-forwarded-protocol x-forwarded-scheme"
    b" x-forwarded-server x-forwarded-ssl x-original-forwarded-for x-real-ip x-client-ip"
    b" x-cluster-client-ip x-envoy-external-address cf-connecting-ip fastly-client-ip"
    b" fly-client-ip true-client-ip".split()
)
# Starlette's TestClient and httpx's ASGITransport report these peers, with any Host. A real caller
# cannot pose as either: "testclient" is no address, and only root can connect from port 123.
_TEST_CLIENT = "testclient"
_ASGI_TRANSPORT = ("127.0.0.1", 123)


def why_not_local(scope: Scope, headers: dict[bytes, bytes]) -> str | None:
    """What shows that a request may come from another machine, or None if nothing does."""
    if _EXEMPT in scope:
        return None
    # Forwarding comes first, because uvicorn replaces the peer with what X-Forwarded-For claims.
    if not _FORWARDING_HEADERS.isdisjoint(headers):
        return f"has a proxy's {min(_FORWARDING_HEADERS.intersection(headers)).decode()} header"
    # A bare `proxy_pass` in nginx may leave no other trace. HTTP/1.0 closes without being asked to.
    if scope.get("http_version") == "1.0" and headers.get(b"connection") == b"close":
        return "is HTTP/1.0 with `Connection: close`, as from nginx"
    address, port = scope.get("client") or ("", 0)
    if address == _TEST_CLIENT or (address, port) == _ASGI_TRANSPORT:
        return None
    if not (_is_loopback(address) if address else _is_unix_socket(scope)):
        return "comes from another machine"
    if not _is_local_host(host := headers.get(b"host", b"localhost")):
        return f"is for the host {host.decode('latin-1')!r:.100}"
    return None


def exempting(app: ASGIApp, names: Collection[str] | None, *, addresses: bool = False) -> ASGIApp:
    """The app, open to any caller that asks for one of these hosts, or for any host with None.

    `addresses` adds `localhost` and every IP address, as no site can rebind those.
    """
    known = {_name_in(each.encode()) for each in names or ()} - {""}

    @lru_cache(maxsize=64)
    def is_exempt(host: bytes) -> bool:
        name = _name_in(host)
        return name in known or (addresses and (_is_local_host(host) or bool(_address(name))))

    async def exempt(scope: Scope, receive: Receive, send: Send) -> None:
        if names is None or is_exempt(dict(scope["headers"]).get(b"host", b"")):
            scope[_EXEMPT] = True
        await app(scope, receive, send)

    return exempt


def is_local_name(name: str) -> bool:
    # uvicorn prints http://0.0.0.0:8000, and a browser opens that on loopback.
    is_localhost = name.lower().rpartition(".")[2] == "localhost"
    return is_localhost or name in ("0.0.0.0", "::") or _is_loopback(name)


def _is_unix_socket(scope: Scope) -> bool:
    """A TCP peer that has hung up has no address either, but its server has a port."""
    _, port = scope.get("server") or ("", None)
    # For a Unix socket, servers give None, 0 or, in gunicorn's case, a letter of the path.
    return not (str(port).isdecimal() and int(str(port)))


@lru_cache(maxsize=64)
def _is_local_host(host: bytes) -> bool:
    return is_local_name(_name_in(host))


@lru_cache(maxsize=64)
def _is_loopback(text: str) -> bool:
    address = _address(text)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _name_in(host: bytes) -> str:
    try:
        return (urlsplit("//" + host.decode("latin-1")).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
