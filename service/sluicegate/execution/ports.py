"""The two ways from a handler to its `Replay`: in the node's process, and over a worker's pipe."""

import asyncio
import concurrent.futures
import itertools
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sluicegate.errors import InvalidCall
from sluicegate.execution.messages import Answer, Ask
from sluicegate.execution.replay import Replay
from sluicegate.execution.threads import ThreadPool


class NodePort:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, threads: ThreadPool, replay: Callable[[], Replay]
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._replay = replay

    async def ask(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        if asyncio.get_running_loop() is self._loop:
            return await self._replay().answer(method, arguments)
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

    def relay(self, ask: Ask, send: Callable[[Answer], None]) -> None:
        """Answers a worker process. `send` may block, so it is called in a thread."""

        async def answer() -> None:
            try:
                arguments = pickle.loads(ask.arguments)
                value = await self._replay().answer_remotely(ask.method, arguments, ask.is_shielded)
                outcome = pickle.dumps((False, value))
            except asyncio.CancelledError:
                outcome = None
            except Exception as error:
                outcome = pickle.dumps((True, error))
            self._threads.run(send, (Answer(ask.number, outcome),), lambda _: None)

        asyncio.run_coroutine_threadsafe(answer(), self._loop)

    def _send(
        self, method: str, arguments: tuple[Any, ...], is_shielded: bool
    ) -> concurrent.futures.Future[Any]:
        async def answer() -> Any:
            return await self._replay().answer_remotely(method, arguments, is_shielded)

        return asyncio.run_coroutine_threadsafe(answer(), self._loop)


class WorkerPort:
    def __init__(
        self, send: Callable[[Ask], bool], look_for_interruption: Callable[[], None]
    ) -> None:
        self._send_ask = send
        self._look_for_interruption = look_for_interruption
        self._numbers = itertools.count()
        self._unanswered: dict[int, concurrent.futures.Future[bytes | None]] = {}

    async def ask(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        return self._read(await asyncio.wrap_future(self._send(method, arguments, is_shielded)))

    def ask_blocking(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any:
        return self._read(self._send(method, arguments, is_shielded).result())

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(None, function)

    def receive(self, answer: Answer) -> None:
        with suppress(concurrent.futures.InvalidStateError):  # Its caller has been cancelled.
            self._unanswered.pop(answer.number).set_result(answer.outcome)

    def _send(
        self, method: str, arguments: tuple[Any, ...], is_shielded: bool
    ) -> concurrent.futures.Future[bytes | None]:
        try:
            ask = Ask(next(self._numbers), method, pickle.dumps(arguments), is_shielded)
        except Exception as error:
            raise InvalidCall(
                f"a process handler passes the arguments of {method} on by pickle, which failed:"
                f" {error}; name the handler by its kind, and give plain values"
            ) from None
        future = self._unanswered[ask.number] = concurrent.futures.Future()
        if not self._send_ask(ask):
            del self._unanswered[ask.number]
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
