"""The ways from a handler to its `Replay`: directly on the node's loop, or through a `Relay`."""

import asyncio
import concurrent.futures
import itertools
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from sluicegate.context import Context
from sluicegate.durable.calls import anchor
from sluicegate.durable.order import QUIET_TURNS
from sluicegate.durable.replay import Replay
from sluicegate.durable.requests import WAITS, Caller, Request
from sluicegate.errors import InvalidCall
from sluicegate.execution.processes.messages import Answer, Ask, FromHandler, GivenUp, Quiet
from sluicegate.execution.relay import Relay
from sluicegate.execution.threads import ThreadPool
from sluicegate.runtime import interpreter

A = TypeVar("A")


class RelayedPort:
    """For a thread or a process. The node cannot see such a caller, so the caller says when it has
    gone quiet: after it has asked, and after it has had its answer."""

    def __init__(
        self,
        send: Callable[[FromHandler, Callable[[Answer], None]], bool],
        *,
        pickles: bool,
        look_for_interruption: Callable[[], None] = lambda: None,
    ) -> None:
        self._send_with_reply = send
        self._pickles = pickles
        self._look_for_interruption = look_for_interruption
        self._numbers = itertools.count()
        self._unanswered: dict[int, concurrent.futures.Future[Any]] = {}

    async def ask(self, request: Request[A], context: Context, *, blocks: bool) -> A:
        number, caller = next(self._numbers), _describe(request, context, blocks)
        answer = self._post(number, request, caller)
        try:
            if not caller.is_alone:
                self._say_quiet(blocks)
            outcome = answer.result() if blocks else await self._await(number, answer)
        finally:
            if not caller.is_alone:
                self._say_quiet(blocks)
        if outcome is None:  # The answer has beaten the signal, which must not then strike again.
            self._look_for_interruption()
            context.raise_if_cancelled()
            raise asyncio.CancelledError
        has_raised, value = pickle.loads(outcome) if self._pickles else outcome
        if has_raised:
            try:
                raise value
            finally:
                del value, outcome, answer  # Its traceback holds this frame.
        result: A = value
        return result

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(None, function)

    def receive(self, answer: Answer) -> None:
        self._unanswered.pop(answer.number).set_result(answer.outcome)

    def _send(self, message: FromHandler) -> bool:
        return self._send_with_reply(message, self.receive)

    def _post(
        self, number: int, request: Request[Any], caller: Caller
    ) -> concurrent.futures.Future[Any]:
        try:
            packed = pickle.dumps(request) if self._pickles else request
        except Exception as error:
            raise InvalidCall(
                "a process handler passes the arguments of a durable call on by pickle, which"
                f" failed: {error}; name the handler by its kind, and give plain values"
            ) from None
        answer = self._unanswered[number] = concurrent.futures.Future()
        if not self._send(Ask(number, packed, caller)):
            del self._unanswered[number]
            raise InvalidCall("a durable call came after the handler ended, or in a forked child")
        return answer

    async def _await(self, number: int, answer: concurrent.futures.Future[Any]) -> Any:
        """A cancel has to be logged before its caller may have it, so this waits for that too."""
        arrived = asyncio.wrap_future(answer)
        try:
            return await asyncio.shield(arrived)
        except asyncio.CancelledError:
            self._send(GivenUp(number))
            while not arrived.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(arrived)
            raise

    def _say_quiet(self, blocks: bool, turns: int = QUIET_TURNS) -> None:
        if blocks or not turns:
            self._send(Quiet())
        else:
            asyncio.get_running_loop().call_soon(self._say_quiet, blocks, turns - 1)


class NodePort:
    """For a handler in the node's own process."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, threads: ThreadPool, replay: Callable[[], Replay]
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._replay = replay

    def ask(self, request: Request[A], context: Context, *, blocks: bool) -> Any:
        if not blocks and asyncio.get_running_loop() is self._loop:
            return self._replay().answer(request)
        return self._relayed().ask(request, context, blocks=blocks)

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            return loop.run_in_executor(None, function)
        future = loop.create_future()

        def settle(outcome: tuple[bool, Any]) -> None:
            (future.set_exception if outcome[0] else future.set_result)(outcome[1])

        self._threads.run(_outcome_of, (function,), settle)
        return future

    def _relayed(self) -> RelayedPort:
        return RelayedPort(Relay(self._loop, self._replay).take, pickles=False)


def _describe(request: Request[Any], context: Context, blocks: bool) -> Caller:
    frames = interpreter.stack_of(sys._getframe(1))
    is_cleaning_up = interpreter.is_cleaning_up(frames)
    is_alone = (
        blocks
        and context._thread == threading.get_ident()
        and not interpreter.holds_a_thread(frames)
    )
    is_shielded = (bool(context._shields) or is_cleaning_up) and not isinstance(request, WAITS)
    may_leave = is_alone and not (context._shields or is_cleaning_up)
    return Caller(is_shielded, is_alone, may_leave, anchor.get())


def _outcome_of(function: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return False, function()
    except StopIteration as error:  # A future cannot hold this one.
        return True, RuntimeError(f"the function raised {error!r}")
    except BaseException as error:
        return True, error
