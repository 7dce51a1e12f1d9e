"""A fair, loss-free asyncio channel with the semantics of Kotlin's."""

from ._capacity import CONFLATED, RENDEZVOUS, UNLIMITED, Overflow
from ._channel import Channel
from ._produce import produce
from ._results import ChannelCancelled, ChannelClosed, ChannelResult
from ._select import Clause, select
from ._threads import ThreadBridge
from ._views import ReceiveChannel, SendChannel

__all__ = [
    "CONFLATED",
    "RENDEZVOUS",
    "UNLIMITED",
    "Channel",
    "ChannelCancelled",
    "ChannelClosed",
    "ChannelResult",
    "Clause",
    "Overflow",
    "ReceiveChannel",
    "SendChannel",
    "ThreadBridge",
    "produce",
    "select",
]
