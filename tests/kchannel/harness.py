"""Applies the same steps to the model and to a real channel, and compares them after each."""

import asyncio
from collections import Counter

from kchannel import (
    CONFLATED,
    UNLIMITED,
    Channel,
    ChannelCancelled,
    ChannelClosed,
    Overflow,
    select,
)
from kchannel._waiters import _expire
from tests.kchannel.model import CallbackFailed, Model, Operation
from tests.kchannel.support import settle

# The constructor's capacity and overflow, then the size and policy they should amount to.
SHAPES = {
    "rendezvous": (0, "suspend", 0, "suspend"),
    "one": (1, "suspend", 1, "suspend"),
    "three": (3, "suspend", 3, "suspend"),
    "unlimited": (UNLIMITED, "suspend", float("inf"), "suspend"),
    "conflated": (CONFLATED, "suspend", 1, "drop_oldest"),
    "drop_oldest": (2, "drop_oldest", 2, "drop_oldest"),
    "drop_latest": (0, "drop_latest", 1, "drop_latest"),
}
CALLBACKS = ["none", "records", "raises", "resends", "receives", "cancels"]


class Cause(Exception):
    pass


def describe(error):
    if isinstance(error, ExceptionGroup):
        return "callback_failed"
    if error is None or type(error) is ChannelClosed:
        return "closed"
    return {
        Cause: "cause",
        ChannelCancelled: "channel_cancelled",
        TimeoutError: "timeout",
        asyncio.CancelledError: "op_cancelled",
    }[type(error)]


class Real:
    """A channel that answers in the model's words."""

    def __init__(self, capacity, overflow, callback):
        on_undelivered = callback and (lambda element: callback(self, element))
        self.channel = Channel(capacity, overflow=Overflow(overflow), on_undelivered=on_undelivered)
        self.cancel = self.channel.cancel
        self.finished = {}

    def try_send(self, element):
        result = self.channel.try_send(element)
        return "sent" if result else describe(result.cause) if result.is_closed else "full"

    def try_receive(self):
        result = self.channel.try_receive()
        return result.value if result else describe(result.cause) if result.is_closed else "empty"

    def close(self, ending="closed"):
        return self.channel.close(Cause() if ending == "cause" else None)

    async def run(self, kind, name, elements):
        try:
            self.finished[name] = await self.perform(kind, elements) or "sent"
        except (Exception, asyncio.CancelledError) as error:
            self.finished[name] = describe(error)

    async def perform(self, kind, elements):
        channel = self.channel
        match kind:
            case "send":
                await channel.send(*elements)
            case "send_many":
                await channel.send_many(elements)
            case "select_send":
                await select(Channel().on_receive(), channel.on_send(*elements))
            case "receive":
                return [await channel.receive()]
            case "receive_catching":
                return [(await channel.receive_catching()).value]
            case "receive_many":
                return await channel.receive_many(3)
            case "select_receive":
                return [(await select(Channel().on_send(0), channel.on_receive()))[1]]
            case "next":
                element = await anext(channel, None)
                return "closed" if element is None else [element]


class Callback:
    def __init__(self, kind):
        self.kind = kind
        self.reported, self.received, self.resent = [], [], []

    def __call__(self, channel, element):
        self.reported.append(element)
        if self.kind == "raises":
            raise CallbackFailed
        if self.kind == "resends" and element > 0 and channel.try_send(-element) == "sent":
            self.resent.append(-element)
        if self.kind == "receives" and isinstance(taken := channel.try_receive(), int):
            self.received.append(taken)
        if self.kind == "cancels":
            channel.cancel()


class HandTask:
    """A task that runs only when told to, so that any step can come between two resumptions."""

    def __init__(self, coroutine):
        self.coroutine, self.must_cancel = coroutine, False
        self.resume()

    def cancel(self):
        self.must_cancel = True
        self._fut_waiter.cancel()

    def resume(self):
        try:
            if self.must_cancel:
                self.coroutine.throw(asyncio.CancelledError())
            self._fut_waiter = self.coroutine.send(None)
        except StopIteration:
            pass


class Harness:
    def __init__(self, shape, callback, *, by_hand):
        capacity, overflow, size, policy = SHAPES[shape]
        self.by_hand = by_hand
        self.expected, self.observed = (
            None if callback == "none" else Callback(callback) for _ in range(2)
        )
        self.model = Model(size, policy, self.expected)
        self.real = Real(capacity, overflow, self.observed)
        self.tasks, self.kinds = {}, {}
        self.elements, self.received, self.refused, self.may_vanish = [], [], [], []

    def pending(self):
        return self.model.runnable + self.model.senders + self.model.receivers

    def new_elements(self, count):
        first = len(self.elements) + 1
        self.elements += range(first, first + count)
        return self.elements[first - 1 :]

    async def apply(self, step, target=0):
        """Steps that act on a pending operation count `target` round them."""
        model, pending = self.model, self.pending()
        op = pending[target % len(pending)] if pending else None
        match step:
            case "try_send":
                [element] = self.new_elements(1)
                if self.both("try_send", element) not in ("sent", "callback_failed"):
                    self.refused.append(element)
                elif model.overflow == "drop_latest":
                    self.note_if_dropped(element)
            case "try_receive":
                if isinstance(element := self.both("try_receive"), int):
                    self.received.append(element)
            case "close" | "cancel":
                self.both(step)
            case "close_with_cause":
                self.both("close", "cause")
            case "cancel_task":
                if op:
                    model.cancel_task(op)
                    self.tasks[op].cancel()
            case "expire":
                if op and op not in model.runnable and self.kinds[op] != "send_many":
                    model.expire(op)
                    _expire(self.tasks[op]._fut_waiter)
            case "resume":
                await self.resume()
            case _:
                await self.start(step)

    def note_if_dropped(self, element):
        """The one element that is neither received nor reported: `try_send` under DROP_LATEST."""
        if element not in self.model.buffer + [op.outcome for op in self.model.runnable]:
            self.may_vanish.append(element)

    def both(self, method, *arguments):
        outcomes = []
        for side in self.model, self.real:
            try:
                outcomes.append(getattr(side, method)(*arguments))
            except (CallbackFailed, ExceptionGroup):
                outcomes.append("callback_failed")
        assert outcomes[0] == outcomes[1]
        return outcomes[1]

    async def start(self, kind):
        if not self.by_hand:
            await self.resume()
        op = Operation(name=len(self.tasks))
        if "send" in kind:
            op.unsent = self.new_elements(3 if kind == "send_many" else 1)
        else:
            op.limit = 3 if kind == "receive_many" else 1
        coroutine = self.real.run(kind, op.name, list(op.unsent))
        self.kinds[op] = kind
        (self.model.receive if op.limit else self.model.send)(op)
        self.tasks[op] = (HandTask if self.by_hand else asyncio.create_task)(coroutine)
        if not self.by_hand:
            await self.resume()

    async def resume(self):
        """By hand, the first runnable task. On a real loop, all of them until none is left."""
        if not self.by_hand:
            await settle()
            while self.model.runnable:
                self.model.resume()
                await asyncio.sleep(0)
        elif self.model.runnable:
            task = self.tasks[self.model.runnable[0]]
            self.model.resume()
            task.resume()

    def compare(self):
        model, channel = self.model, self.real.channel
        assert self.real.finished == model.finished
        assert list(channel._buffer) == model.returned + model.buffer
        assert channel._returned == len(model.returned)
        assert channel.is_closed_for_send == bool(model.ending)
        assert channel.is_closed_for_receive == model.is_closed_for_receive
        assert channel.waiting_senders == len(model.senders)
        assert channel.waiting_receivers == len(model.receivers)
        if self.observed:
            assert vars(self.observed) == vars(self.expected)

    async def finish(self):
        """End every operation, then check that each element had exactly one fate."""
        while self.pending():
            await self.apply("resume" if self.model.runnable else "cancel_task")
        self.compare()
        channel = self.real.channel
        assert not (channel._senders or channel._receivers or channel._in_flight)

        fates = self.received + self.refused + self.may_vanish + list(channel._buffer)
        for op in self.tasks:
            outcome = self.real.finished[op.name]
            fates += op.unsent if outcome == "timeout" else outcome if type(outcome) is list else []
        if self.observed:
            fates += self.observed.reported + self.observed.received
            resent = self.observed.resent
            if self.model.overflow == "drop_latest":
                resent = set(resent) & set(fates)
            assert Counter(fates) == Counter([*self.elements, *resent])
        else:
            assert Counter(fates + self.model.discarded) == Counter(self.elements)
