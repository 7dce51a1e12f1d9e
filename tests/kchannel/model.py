"""What a channel should do, as plain lists with no futures and no shortcuts.

An operation is *decided* when its outcome is fixed, and *resumed* later, when its task runs again.
Every hard case is something that happens between the two.

The channel is compared with it after every schedule of up to five steps (schedules that reach the
same state are merged), and along seeded random schedules of up to 60. Callbacks are absent, record,
raise or re-enter. `KCHANNEL_DEPTH` and `KCHANNEL_EXAMPLES` make the search larger. The channel's
tests run on asyncio, on uvloop and, from Python 3.12, with eager tasks.
"""

from dataclasses import dataclass, field


class CallbackFailed(Exception):
    pass


@dataclass(eq=False)
class Operation:
    name: int
    unsent: list = field(default_factory=list)  # a sender's elements; it waits with the first
    limit: int = 0  # how many elements a receiver takes
    outcome: object = None  # an element, "sent", "timeout" or "ended"
    cancelled: bool = False


class Model:
    def __init__(self, size, overflow, callback):
        self.size, self.overflow, self.callback = size, overflow, callback
        self.returned, self.buffer = [], []
        self.senders, self.receivers = [], []
        self.runnable = []  # decided or cancelled, in that order, and not yet resumed
        self.ending, self.cancelled = None, False
        self.discarded = []  # what a callback would have been given, had there been one
        self.finished = {}

    def try_send(self, element):
        if self.ending:
            return self.ending
        if self.receivers:
            self.decide(self.receivers[0], element)
        elif len(self) < self.size:
            self.buffer.append(element)
        elif self.overflow == "drop_oldest":
            self.buffer.append(element)
            self.report([self.take()])
        elif self.overflow == "suspend":
            return "full"
        return "sent"

    def try_receive(self):
        if len(self) or self.senders:
            return self.take()
        return self.ending if self.is_closed_for_receive else "empty"

    def close(self, ending="closed"):
        first, self.ending = not self.ending, self.ending or ending
        self.release_receivers()
        return first

    def cancel(self):
        discarded = self.returned + self.buffer + [sender.unsent[0] for sender in self.senders]
        self.returned, self.buffer, self.cancelled = [], [], True
        for sender in list(self.senders):
            self.decide(sender, "ended")
        self.close("channel_cancelled")
        self.report(discarded)

    def __len__(self):
        return len(self.returned + self.buffer)

    @property
    def is_closed_for_receive(self):
        may_return = self.takes_back and any(isinstance(op.outcome, int) for op in self.runnable)
        return bool(self.ending) and not (len(self) or self.senders or may_return)

    @property
    def takes_back(self):
        return not self.callback and not self.cancelled

    def send(self, op):
        try:
            while op.unsent:
                if self.ending:
                    return self.fail(op, self.ending, op.unsent.pop(0))
                if not self.receivers and len(self) >= self.size:
                    if self.overflow == "suspend":
                        return self.senders.append(op)
                    if self.overflow == "drop_latest":
                        self.report([op.unsent.pop(0)])
                        continue
                self.try_send(op.unsent.pop(0))
            self.finished[op.name] = "sent"
        except CallbackFailed:
            self.fail(op, "callback_failed")

    def receive(self, op):
        first = self.try_receive()
        if first == "empty":
            self.receivers.append(op)
        else:
            self.finish_receive(op, first)

    def expire(self, op):
        self.decide(op, "timeout")

    def cancel_task(self, op):
        op.cancelled = True
        if op not in self.runnable:
            self.decide(op, None)

    def resume(self):
        op = self.runnable.pop(0)
        outcome, op.outcome = op.outcome, None
        if outcome in ("sent", "ended") and op.unsent:
            del op.unsent[0]  # taken, or reported by `cancel`
        if op.cancelled:
            if isinstance(outcome, int):
                self.give_back(outcome)
            self.report(op.unsent, raising=False)
            self.finished[op.name] = "op_cancelled"
        elif outcome == "timeout":
            self.finished[op.name] = "timeout"
        elif outcome == "ended":
            self.fail(op, self.ending)
        elif outcome == "sent":
            self.send(op)
        else:
            self.finish_receive(op, outcome)
        self.release_receivers()

    def decide(self, op, outcome):
        (self.receivers if op.limit else self.senders).remove(op)
        op.outcome = outcome
        self.runnable.append(op)

    def take(self):
        if self.senders and len(self) <= self.size:
            self.buffer.append(self.senders[0].unsent[0])
            self.decide(self.senders[0], "sent")
        return (self.returned or self.buffer).pop(0)

    def finish_receive(self, op, first):
        batch = [first]
        while isinstance(first, int) and len(batch) < op.limit and (len(self) or self.senders):
            batch.append(self.take())
        self.finished[op.name] = batch if isinstance(first, int) else first

    def give_back(self, element):
        if not self.takes_back:
            self.report([element], raising=False)
        elif self.receivers:
            self.decide(self.receivers[0], element)
        else:
            self.returned.append(element)
            if self.overflow == "drop_oldest" and len(self) > self.size:
                self.report([self.take()])

    def release_receivers(self):
        while self.receivers and self.is_closed_for_receive:
            self.decide(self.receivers[0], "ended")

    def fail(self, op, outcome, *in_hand):
        failures = self.report([*in_hand, *op.unsent], raising=False)
        self.finished[op.name] = "callback_failed" if failures else outcome

    def report(self, elements, raising=True):
        failures = 0
        for element in elements:
            try:
                self.callback(self, element) if self.callback else self.discarded.append(element)
            except CallbackFailed:
                failures += 1
        if failures and raising:
            raise CallbackFailed
        return failures
