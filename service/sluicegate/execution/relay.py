"""Carries the durable calls of a thread or a process to its run's `Replay`, and the answers back.

The node cannot see whether such a caller's neighbours are between two calls. So unless the caller
is alone, the handler counts as at work from each call, and from each answer, until it says `Quiet`.
"""

import asyncio
import pickle
from collections.abc import Callable
from contextvars import Context as Variables
from contextvars import copy_context
from functools import partial
from typing import Any

from sluicegate.execution.messages import Answer, Ask, FromHandler, GivenUp, Quiet
from sluicegate.execution.replay import Replay

Send = Callable[[Answer], None]


class Relay:
    def __init__(self, loop: asyncio.AbstractEventLoop, replay: Callable[[], Replay]) -> None:
        self._loop = loop
        self._replay = replay
        self._calls: dict[int, asyncio.Task[Any]] = {}

    def take(self, message: FromHandler, send: Send) -> bool:
        """Any thread may call it. `send` is called on the loop. False if the loop has closed."""
        try:
            self._loop.call_soon_threadsafe(
                self._take, message, send, copy_context(), context=Variables()
            )
        except RuntimeError:
            return False
        return True

    def _take(self, message: FromHandler, send: Send, variables: Variables) -> None:
        try:
            replay = self._replay()
        except asyncio.CancelledError:  # The handler has ended.
            return send(Answer(message.number, None)) if isinstance(message, Ask) else None
        match message:
            case Ask():
                replay.order.unseen_work += not message.caller.is_alone
                # A `submitting` hook needs the caller's variables, such as its span.
                call = asyncio.Task(_outcome(replay, message), context=variables)
                self._calls[message.number] = call
                call.add_done_callback(partial(self._answer, message, send))
            case GivenUp() if message.number in self._calls:
                # The call takes its first step before this, so that a write is still made.
                self._loop.call_soon(self._calls[message.number].cancel)
            case Quiet():
                replay.order.unseen_work -= 1
                replay.order.watch()

    def _answer(self, ask: Ask, send: Send, call: asyncio.Task[Any]) -> None:
        del self._calls[ask.number]
        send(Answer(ask.number, None if call.cancelled() else call.result()))


async def _outcome(replay: Replay, ask: Ask) -> Any:
    """Whether the call raised, and what. It is pickled if the request was."""
    is_pickled = isinstance(ask.request, bytes)
    try:
        request = pickle.loads(ask.request) if is_pickled else ask.request
        outcome = False, await replay.answer(request, ask.caller)
        return pickle.dumps(outcome) if is_pickled else outcome
    except Exception as error:
        try:
            return pickle.dumps((True, error)) if is_pickled else (True, error)
        except Exception:  # With no answer, the handler would wait for ever.
            return pickle.dumps((True, RuntimeError(repr(error))))
    finally:
        replay.order.unseen_work += not ask.caller.is_alone
