"""What the handlers really did, in their own words, outside the store.

It is a named pipe. A short write to one is atomic, outlives its writer, and needs no disk. Times
are from the monotonic clock, which all the processes of a machine share.
"""

import asyncio
import os
import time
from collections import Counter, defaultdict, deque
from functools import cache

import msgspec

ENDINGS = ("returned", "failed", "interrupted", "waited")


class Attempt(msgspec.Struct, gc=False):
    """One call of a handler, from its first entry to its last. One that died has no `ending`."""

    id: str
    number: int
    kind: str
    node: str
    first: float
    last: float
    ending: str | None = None
    is_cleaning: bool = False  # Its shielded cleanup has begun, and has not reached its end.


class Fact(msgspec.Struct, gc=False):
    """What else a handler or a hook did. `detail` is, say, a step's value or an undo's label."""

    id: str
    number: int
    event: str
    detail: str
    at: float


def write(ctx, event, detail=None):
    node, pipe = _this_node()
    entry = (ctx.id, ctx.attempt, ctx.kind, node, event, detail, time.monotonic())
    os.write(pipe, msgspec.json.encode(entry) + b"\n")


@cache
def _this_node():
    return os.environ["CAMPAIGN_NODE"], os.open(os.environ["CAMPAIGN_LEDGER"], os.O_WRONLY)


class Reader:
    """Folds the entries into `attempts` and `facts` as they come. Use as a context manager."""

    def __init__(self, path, attempts, facts):
        self.path = path
        self.lately_started = deque(maxlen=50)
        self.begun = defaultdict(Counter)  # For each node, how many attempts of each kind.
        self.running = defaultdict(dict)  # For each node, the kind of each attempt under way.
        self._attempts = attempts
        self._facts = facts
        self._latest = {}
        self._partial_line = b""
        self._has_news = asyncio.Event()

    def __enter__(self):
        os.mkfifo(self.path)
        self._pipe = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)  # so it never reads an end
        asyncio.get_running_loop().add_reader(self._pipe, self.catch_up)
        return self

    def __exit__(self, *exception):
        asyncio.get_running_loop().remove_reader(self._pipe)
        self.catch_up()
        os.close(self._pipe)
        os.unlink(self.path)

    async def sign_of_life(self, task_id, number):
        """Waits until that attempt has ended, or writes an entry later than this call."""
        now = time.monotonic()
        await self.until(task_id, number, lambda attempt: attempt.ending or attempt.last > now)

    async def until(self, task_id, number, condition):
        async with asyncio.timeout(60):
            while not any(
                (each.id, each.number) == (task_id, number) and condition(each)
                for each in self._attempts
            ):
                self._has_news.clear()
                await self._has_news.wait()

    def catch_up(self):
        try:
            data = os.read(self._pipe, 1 << 20)
        except BlockingIOError:
            return
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self._enter(*msgspec.json.decode(line))
        self._has_news.set()

    def _enter(self, task_id, number, kind, node, event, detail, at):
        attempt = self._latest.get((task_id, number, node))
        if detail is not None:
            self._facts.append(Fact(task_id, number, event, detail, at))
            # A handler's fact may be the last that is heard before a kill. "done" is a hook's.
            if attempt and not attempt.ending and event != "done":
                attempt.last = at
            return
        if attempt is None or event == "started":
            attempt = Attempt(task_id, number, kind, node, at, at)
            self._latest[task_id, number, node] = attempt
            self._attempts.append(attempt)
            self.lately_started.append(attempt)
            self.begun[node][kind] += 1
            self.running[node][task_id, number] = kind
        attempt.last = at
        if event in ("cleaning", "cleaned"):
            attempt.is_cleaning = event == "cleaning"
        attempt.ending = event if event in ENDINGS else None
        if attempt.ending:
            self.running[node].pop((task_id, number), None)
