"""The two ways from a handler to its `Replay`: in the node's process, and over a worker's pipe."""

import asyncio
import concurrent.futures
import itertools
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sluicegate.common.threads import tell
from sluicegate.errors import InvalidCall
from sluicegate.execution.messages import Answer, Ask, FromHandler, GivenUp, Quiet
from sluicegate.execution.replay import Replay
from sluicegate.execution.threads import ThreadPool
from sluicegate.execution.waits import QUIET_TURNS, SHIELD_INTERVAL


class NodePort:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, threads: ThreadPool, replay: Callable[[], Replay]
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._replay = replay

    async def ask(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        if asyncio.get_running_loop() is self._loop:
            return await self._replay().answer(method, arguments, is_shielded)
        return await asyncio.wrap_future(self._send(method, arguments, is_shielded))

    def ask_blocking(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        return self._send(method, arguments, is_shielded).result()

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            return loop.run_in_executor(None, function)
        future = loop.create_future()

        def settle(outcome: tuple[bool, Any]) -> None:
            (future.set_exception if outcome[0] else future.set_result)(outcome[1])

        self._threads.run(_outcome_of, (function,), settle)
        return future

    def _send(
        self, method: str, arguments: tuple[Any, ...], is_shielded: bool
    ) -> concurrent.futures.Future[Any]:
        async def answer() -> Any:
            return await self._replay().answer_remotely(method, arguments, is_shielded)

        return asyncio.run_coroutine_threadsafe(answer(), self._loop)


class WorkerPort:
    def __init__(
        self, send: Callable[[FromHandler], bool], look_for_interruption: Callable[[], None]
    ) -> None:
        self._send_message = send
        self._look_for_interruption = look_for_interruption
        self._numbers = itertools.count()
        self._unanswered: dict[int, concurrent.futures.Future[bytes | None]] = {}
        self._from_loop: dict[int, Callable[[], object]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_shielded: Callable[[], bool] = bool

    def follow_loop(self, is_shielded: Callable[[], bool]) -> None:
        """The handler is a coroutine on the running loop, so it may have branches."""
        self._loop, self._is_shielded = asyncio.get_running_loop(), is_shielded

    async def ask(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        if loop is self._loop:
            self._from_loop[number] = partial(tell, loop, self._say_when_quiet, loop, QUIET_TURNS)
        answer = asyncio.wrap_future(self._send(number, method, arguments, is_shielded))
        self._say_when_quiet(loop, QUIET_TURNS)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self._send_message(GivenUp(number))
            raise
        return self._read(outcome)

    def ask_blocking(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        return self._read(self._send(next(self._numbers), method, arguments, is_shielded).result())

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(None, function)

    def receive(self, answer: Answer) -> None:
        with suppress(concurrent.futures.InvalidStateError):  # Its caller has been cancelled.
            self._unanswered.pop(answer.number).set_result(answer.outcome)
        if say_when_quiet := self._from_loop.pop(answer.number, None):
            say_when_quiet()

    def _say_when_quiet(self, loop: asyncio.AbstractEventLoop, turns: int) -> None:
        if loop is not self._loop:
            return
        if turns:
            loop.call_soon(self._say_when_quiet, loop, turns - 1)
        elif self._is_shielded():
            loop.call_later(SHIELD_INTERVAL, self._say_when_quiet, loop, QUIET_TURNS)
        else:
            self._send_message(Quiet())

    def _send(
        self, number: int, method: str, arguments: tuple[Any, ...], is_shielded: bool
    ) -> concurrent.futures.Future[bytes | None]:
        try:
            pickled = pickle.dumps(arguments)
        except Exception as error:
            self._from_loop.pop(number, None)
            raise InvalidCall(
                f"a process handler passes the arguments of {method} on by pickle, which failed:"
                f" {error}; name the handler by its kind, and give plain values"
            ) from None
        future = self._unanswered[number] = concurrent.futures.Future()
        ask = Ask(number, method, pickled, is_shielded, number in self._from_loop)
        if not self._send_message(ask):
            del self._unanswered[number]
            raise InvalidCall(f"{method} was called after the handler ended, or in a forked child")
        return future

    def _read(self, outcome: bytes | None) -> Any:
        if outcome is None:  # The answer has beaten the signal, which must not then strike again.
            self._look_for_interruption()
            raise concurrent.futures.CancelledError
        has_raised, value = pickle.loads(outcome)
        if has_raised:
            raise value
        return value


def _outcome_of(function: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return False, function()
    except StopIteration as error:  # A future cannot hold this one.
        return True, RuntimeError(f"the function raised {error!r}")
    except BaseException as error:
        return True, error
