"""Carries the durable calls of a worker process to its run's `Replay`, and the answers back.

The node cannot see whether a branch of a coroutine in another process is between two calls. So the
handler counts as at work from each of its calls, and from each answer, until it says `Quiet`.
"""

import asyncio
import pickle
from collections.abc import Callable
from functools import partial

from sluicegate.common.threads import tell
from sluicegate.execution.messages import Answer, Ask, FromHandler, GivenUp, Quiet
from sluicegate.execution.replay import Replay
from sluicegate.execution.threads import ThreadPool

Send = Callable[[Answer], None]


class Relay:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, threads: ThreadPool, replay: Callable[[], Replay]
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._replay = replay
        self._calls: dict[int, asyncio.Task[bytes]] = {}

    def take(self, message: FromHandler, send: Send) -> None:
        """Any thread may call it. `send` may block, so it is called in a thread."""
        tell(self._loop, self._take, message, send)

    def _take(self, message: FromHandler, send: Send) -> None:
        try:
            replay = self._replay()
        except asyncio.CancelledError:  # The handler has ended, so nobody listens.
            return
        match message:
            case Ask():
                if message.says_quiet:
                    replay.begin_work()
                call = self._calls[message.number] = asyncio.Task(_outcome(replay, message))
                call.add_done_callback(partial(self._answer, message, send))
            case GivenUp() if message.number in self._calls:
                # The call takes its first step before this, so that a write is still made.
                self._loop.call_soon(self._calls[message.number].cancel)
            case Quiet():
                replay.end_work()

    def _answer(self, ask: Ask, send: Send, call: asyncio.Task[bytes]) -> None:
        del self._calls[ask.number]
        outcome = None if call.cancelled() else call.result()
        self._threads.run(send, (Answer(ask.number, outcome),), lambda _: None)


async def _outcome(replay: Replay, ask: Ask) -> bytes:
    try:
        arguments = pickle.loads(ask.arguments)
        value = await replay.answer_remotely(ask.method, arguments, ask.is_shielded)
        return pickle.dumps((False, value))
    except Exception as error:
        try:
            return pickle.dumps((True, error))
        except Exception:  # With no answer, the handler would wait for ever.
            return pickle.dumps((True, RuntimeError(repr(error))))
    finally:
        if ask.says_quiet:
            replay.begin_work()
