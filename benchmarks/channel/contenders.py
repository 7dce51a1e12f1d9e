"""Each library behind the same four calls. They are its own bound methods, with no wrapper."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import aiochannel
import anyio
import culsans
import janus

import kchannel

OURS = "kchannel"


class Ends(NamedTuple):
    send: Callable
    receive: Callable
    send_nowait: Callable
    size: Callable


class Contender(NamedTuple):
    create: Callable  # from a capacity, the library's own object
    ends: Callable  # from that object, its Ends
    has_rendezvous: bool = False

    def open(self, capacity):
        return self.ends(self.create(capacity))


def channel_ends(channel):
    return Ends(channel.send, channel.receive, channel.try_send, channel.__len__)


def queue_ends(queue):
    return Ends(queue.put, queue.get, queue.put_nowait, queue.qsize)


def stream_ends(streams):
    sender, receiver = streams
    return Ends(
        sender.send,
        receiver.receive,
        sender.send_nowait,
        lambda: receiver.statistics().current_buffer_used,
    )


CONTENDERS = {
    OURS: Contender(kchannel.Channel, channel_ends, has_rendezvous=True),
    "asyncio.Queue": Contender(asyncio.Queue, queue_ends),
    "anyio": Contender(anyio.create_memory_object_stream, stream_ends, has_rendezvous=True),
    "aiochannel": Contender(aiochannel.Channel, queue_ends),
    "janus": Contender(lambda capacity: janus.Queue(capacity).async_q, queue_ends),
    "culsans": Contender(lambda capacity: culsans.Queue(capacity).async_q, queue_ends),
}
