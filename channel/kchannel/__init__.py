"""A fair, loss-free asyncio channel with the semantics of Kotlin's."""

from ._capacity import CONFLATED, RENDEZVOUS, UNLIMITED, Overflow
from ._channel import Channel
from ._results import ChannelCancelled, ChannelClosed, ChannelResult

__all__ = [
    "CONFLATED",
    "RENDEZVOUS",
    "UNLIMITED",
    "Channel",
    "ChannelCancelled",
    "ChannelClosed",
    "ChannelResult",
    "Overflow",
]
