"""Carries a handler's durable calls to its `Replay` on the node's loop, and the answers back.

A coroutine on that loop calls the replay directly. A thread or a process sends messages from a
`RelayedPort` to a `Relay`. The node cannot see whether such a caller's other threads and tasks are
between two calls. So unless the caller is alone, the handler counts as at work from each call, and
from each answer, until it says `Quiet`.
"""

import asyncio
import concurrent.futures
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context as Variables
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from sluicegate.context import Context
from sluicegate.durable.calls import anchor
from sluicegate.durable.order import QUIET_ITERATIONS
from sluicegate.durable.replay import RemoteCaller, Replay, Request, finished_call
from sluicegate.errors import InvalidCall
from sluicegate.execution.threads import ThreadPool
from sluicegate.runtime import interpreter

A = TypeVar("A")


class Ask(Struct, frozen=True):
    """A durable call, which the service answers with an `Answer` of the same number."""

    number: int
    request: Any  # A `Request`, or from a process, its pickle.
    caller: RemoteCaller


class GivenUp(Struct, frozen=True):
    """The caller of an `Ask` has been cancelled."""

    number: int


class Quiet(Struct, frozen=True):
    """The handler's branches have had the time to make their next calls."""


class Answer(Struct, frozen=True):
    number: int
    outcome: Any  # What `_answer_of` returns, or `None` if the call was cancelled.


FromHandler: TypeAlias = Ask | GivenUp | Quiet
Send = Callable[[Answer], None]


class NodePort:
    """The port of a handler in the node's own process."""

    signal_main: Callable[[], None] | None = None

    def __init__(
        self, loop: asyncio.AbstractEventLoop, threads: ThreadPool, replay: Callable[[], Replay]
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._replay = replay

    def ask(self, request: Request[A], context: Context, *, blocks: bool) -> Any:
        if not blocks and asyncio.get_running_loop() is self._loop:
            return self._replay().answer(request)
        port = RelayedPort(Relay(self._loop, self._replay).take, pickles=False)
        return port.ask(request, context, blocks=blocks)

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            return loop.run_in_executor(None, function)
        future = loop.create_future()

        def settle(outcome: tuple[bool, Any]) -> None:
            (future.set_exception if outcome[0] else future.set_result)(outcome[1])

        self._threads.run(_outcome_of, (function,), settle)
        return future


class RelayedPort:
    """The handler's end, in a thread or a process. `send` returns false if nobody listens."""

    def __init__(
        self,
        send: Callable[[FromHandler, Send], bool],
        *,
        pickles: bool,
        look_for_interruption: Callable[[], None] = lambda: None,
        signal_main: Callable[[], None] | None = None,
    ) -> None:
        self.signal_main = signal_main
        self._send_with_reply = send
        self._pickles = pickles
        self._look_for_interruption = look_for_interruption
        self._numbers = itertools.count()
        self._unanswered: dict[int, concurrent.futures.Future[Any]] = {}

    async def ask(self, request: Request[A], context: Context, *, blocks: bool) -> A:
        number, caller = next(self._numbers), _describe(request, context, blocks)
        answer = self._post(number, request, caller)
        try:
            with self._quiet_around(caller, blocks):
                outcome = answer.result() if blocks else await self._await(number, answer)
        except asyncio.CancelledError:
            if not blocks and (late := answer.result()) and (call := self._unpacked(late)[-1]):
                give_up = Request(Replay.give_up_late, call, is_cleanup=True)
                await self.ask(give_up, context, blocks=False)
            raise
        if outcome is None:  # Take the interruption now, or its signal would raise it again.
            self._look_for_interruption()
            context.raise_if_cancelled()
            raise asyncio.CancelledError
        has_raised, value, should_restart, _ = self._unpacked(outcome)
        if should_restart:
            context._should_restart = True
        if has_raised:
            try:
                raise value
            finally:
                del value, outcome, answer  # The error's traceback holds this frame.
        result: A = value
        return result

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(None, function)

    def receive(self, answer: Answer) -> None:
        self._unanswered.pop(answer.number).set_result(answer.outcome)

    def _unpacked(self, outcome: Any) -> Any:
        return pickle.loads(outcome) if self._pickles else outcome

    def _send(self, message: FromHandler) -> bool:
        return self._send_with_reply(message, self.receive)

    def _post(
        self, number: int, request: Request[Any], caller: RemoteCaller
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

    @contextmanager
    def _quiet_around(self, caller: RemoteCaller, blocks: bool) -> Iterator[None]:
        try:
            if not caller.is_alone:
                self._say_quiet(blocks)
            yield
        finally:
            if not caller.is_alone:
                self._say_quiet(blocks)

    def _say_quiet(self, blocks: bool, iterations: int = QUIET_ITERATIONS) -> None:
        if blocks or not iterations:
            self._send(Quiet())
        else:
            asyncio.get_running_loop().call_soon(self._say_quiet, blocks, iterations - 1)


class Relay:
    """The node's end. It runs each call in a task that stands in for the caller."""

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
                call = asyncio.Task(_answer_of(replay, message), context=variables)
                self._calls[message.number] = call
                call.add_done_callback(partial(self._send_answer, message, send))
            case GivenUp() if message.number in self._calls:
                # The task starts before it is cancelled, so that its write is still made.
                self._loop.call_soon(self._calls[message.number].cancel)
            case Quiet():
                replay.order.unseen_work -= 1
                replay.order.watch()

    def _send_answer(self, ask: Ask, send: Send, call: asyncio.Task[Any]) -> None:
        del self._calls[ask.number]
        send(Answer(ask.number, None if call.cancelled() else call.result()))


async def _answer_of(replay: Replay, ask: Ask) -> Any:
    """Whether the call raised, its value, `should_restart` and `finished_call`."""
    is_pickled = isinstance(ask.request, bytes)

    def packed(has_raised: bool, value: Any) -> Any:
        outcome = has_raised, value, replay.should_restart, finished_call.get()
        return pickle.dumps(outcome) if is_pickled else outcome

    finished_call.set(None)
    try:
        request = pickle.loads(ask.request) if is_pickled else ask.request
        return packed(False, await replay.answer(request, ask.caller))
    except Exception as error:
        try:
            return packed(True, error)
        except Exception:  # With no answer, the handler would wait for ever.
            return packed(True, RuntimeError(repr(error)))
    finally:
        replay.order.unseen_work += not ask.caller.is_alone


def _describe(request: Request[Any], context: Context, blocks: bool) -> RemoteCaller:
    frames = interpreter.stack_of(sys._getframe(1))
    is_cleaning_up = interpreter.is_cleaning_up(frames)
    is_alone = (
        blocks
        and context._thread == threading.get_ident()
        and not interpreter.holds_a_thread(frames)
    )
    is_shielded = (bool(context._shields) or is_cleaning_up) and not request.may_wait
    may_leave = is_alone and not (context._shields or is_cleaning_up)
    path, has_read = "" if is_alone else anchor.get(), context._should_restart is not None
    return RemoteCaller(is_shielded, is_alone, may_leave, path, has_read)


def _outcome_of(function: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return False, function()
    except StopIteration as error:  # A future cannot hold this one.
        return True, RuntimeError(f"the function raised {error!r}")
    except BaseException as error:
        return True, error
