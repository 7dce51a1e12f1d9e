"""Keeps the host's signal handling and server sockets out of a child that a handler forks.

ASGI tells an app nothing of its server's sockets, so they are found by their addresses. An address
is the host's if the event loop serves it, or if a supervisor handed its socket down. What the
user's code opens is neither, as Python makes no descriptor inheritable unless it is asked to.
"""

import asyncio
import os
import signal
import socket
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from sluicegate.runtime import forks, interpreter

_ANY_HOST = ("0.0.0.0", "::")


class _Socket(NamedTuple):
    descriptor: int
    address: Any  # A host and a port, or a path.
    is_connected: bool


def withhold_from_forks(loop: asyncio.AbstractEventLoop) -> AbstractContextManager[None]:
    # A supervisor's socket is open before the loop serves it, and a task may start in between.
    inherited = _server_addresses(_sockets(handed_down()))

    def give_up() -> None:
        signal.set_wakeup_fd(-1)
        forks.reset_signals(_is_the_hosts)
        addresses = inherited | _server_addresses(_sockets(interpreter.descriptors_of(loop)))
        for each in _sockets(forks.open_descriptors() if addresses else ()):
            if _is_at(each.address, addresses):  # A client's socket has its listener's address.
                forks.drop(each.descriptor)

    return forks.in_each_child(give_up)


def handed_down() -> list[int]:
    """The server sockets that this process got from its parent."""
    inherited = _sockets(filter(_is_inheritable, forks.open_descriptors()))
    return [each.descriptor for each in inherited if not each.is_connected]


def _is_the_hosts(number: int, handler: Any) -> bool:
    return (
        number in forks.STOP_SIGNALS
        or isinstance(getattr(handler, "__self__", None), asyncio.AbstractEventLoop)
        or getattr(handler, "__module__", None) == "asyncio.unix_events"
    )


def _server_addresses(sockets: Iterable[_Socket]) -> set[Any]:
    return {each.address for each in sockets if not each.is_connected}


def _is_at(address: Any, addresses: set[Any]) -> bool:
    if isinstance(address, tuple) and any((host, address[1]) in addresses for host in _ANY_HOST):
        return True
    return address in addresses


def _sockets(descriptors: Iterable[int]) -> Iterator[_Socket]:
    """Those of the descriptors that are stream sockets with an address."""
    for descriptor in descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and (found := _describe(descriptor)):
                yield found


def _describe(descriptor: int) -> _Socket | None:
    # Without this flag, a default timeout would make the shared socket non-blocking.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    view = socket.socket(type=kind, fileno=descriptor)
    try:
        if view.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
            return None
        address = view.getsockname()
        if not (address[1] if isinstance(address, tuple) else address):
            return None
        is_connected = False
        with suppress(OSError):
            is_connected = view.getpeername() is not None
        return _Socket(descriptor, address[:2] if type(address) is tuple else address, is_connected)
    finally:
        view.detach()


def _is_inheritable(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False
