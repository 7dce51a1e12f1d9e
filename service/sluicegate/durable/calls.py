"""The handler's side of the durable calls, which runs in its own task, thread or process.

`Calls` runs steps, reads values as their types, and refuses calls that could not be replayed.
All else is a request to the run's `Replay`, which lives on the node's loop.
"""

import asyncio
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, TypeVarTuple

from sluicegate.context import Context, current_meter, current_step
from sluicegate.durable import (
    children,
    output,
    patches,
    quotas,
    receives,
    restarts,
    signals,
    steps,
    submits,
    transactions,
    uncommitted,
)
from sluicegate.durable.branches import in_durable_call
from sluicegate.durable.journal import Usage
from sluicegate.durable.quotas import Meter, usage_of
from sluicegate.durable.replay import Caller, Replay, Request
from sluicegate.durable.steps import Outcome, read_failure, write_failure
from sluicegate.durable.tries import StepCall, Threads
from sluicegate.errors import InvalidCall, InvalidRequest, Restarting, Suspended
from sluicegate.handlers import annotations, callables, endings
from sluicegate.handlers.retries import RetryPolicy, plain_step, policy_of
from sluicegate.models import machine
from sluicegate.models.names import clean_name
from sluicegate.models.numbers import check_seconds
from sluicegate.models.records import RecordKey, blame
from sluicegate.models.tasks import Call, Duration, Task, TaskId
from sluicegate.runtime import interpreter
from sluicegate.values import digests, payloads, results

log = logging.getLogger("sluicegate")

A = TypeVar("A")
Ts = TypeVarTuple("Ts")

# The last durable call of this branch; see `output.py`.
anchor: ContextVar[str] = ContextVar("sluicegate_anchor", default="")

_STOPS = (asyncio.CancelledError, Suspended)


class Port(Threads, Protocol):
    """The way to a `Replay`. If the run is interrupted, a call raises `CancelledError`."""

    async def ask(self, request: Request[A], context: Context, *, blocks: bool) -> A:
        """With `blocks`, the call blocks its thread, and the coroutine never suspends."""


class Calls:
    """The `Durable` of a context."""

    def __init__(self, port: Port, context: Context, *, blocks: bool = False) -> None:
        self._port = port
        self._context = context
        self._blocks = blocks

    def block(self, call: Callable[["Calls"], Coroutine[Any, Any, A]]) -> A:
        # A blocking call never suspends, so one `send` runs it to its end.
        try:
            call(Calls(self._port, self._context, blocks=True)).send(None)
        except StopIteration as returned:
            answer: A = returned.value
        return answer

    async def transaction(
        self, name: str, begin: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # A context manager that is callable is a decorator, as Django's `atomic()` is.
        is_begun = hasattr(type(begin), "__exit__") or hasattr(type(begin), "__aexit__")
        if is_begun or not (isinstance(name, str) and callable(begin) and callable(function)):
            if inspect.iscoroutine(function):
                function.close()
            raise InvalidCall(
                "a transaction takes a name and two functions, neither of them called yet:"
                " ctx.transaction(name, Session.begin, function, ...)"
            )
        self._check("transaction", name)
        return await self.step(name, function, args, kwargs, begin)

    async def step(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        begin: Callable[[], Any] | None = None,
    ) -> Any:
        if not isinstance(name, str):
            raise InvalidCall("a step takes its name first: ctx.step(name, function, ...)")
        self._check("step", name)
        if isinstance(function, Call):
            args, kwargs = _arguments_of(function, self._context)
            function = function.handler
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise InvalidCall(
                f"the step {name!r} needs a function, and its arguments after it:"
                f" ctx.step({name!r}, function, ...), not ctx.step({name!r}, function(...))"
            )
        if block := uncommitted.open_block(self._blocks):
            raise InvalidCall(
                f"the step {name!r} is inside {block}, whose rollback would undo its writes and"
                " keep its record: move it out of the block, and make the writes with"
                " ctx.transaction"
            )
        codec, original = annotations.result_codec(function), None
        try:
            outcome = await self._begin_step(name, digests.digest(args, kwargs))
            if outcome is None:
                policy = policy_of(function)
                meter = Meter(name, policy.uses, args, kwargs) if policy and policy.uses else None
                left_open: list[Any] = []
                if begin:
                    work = transactions.Work(begin, function, args, kwargs)
                    run = partial(self._transact, name, work, codec, policy, meter)
                else:
                    bound = partial(function, *args, **kwargs)
                    run = partial(self._run, name, bound, codec, policy, meter, left_open)
                outcome, original = await self._perform(name, run, meter)
                if left_open:
                    await uncommitted.note(self._context, name, left_open, blocks=self._blocks)
        finally:
            anchor.set(f"step {name}")
        if outcome.has_failed:
            raise read_failure(name, outcome.text, original)
        if original:  # The answer to the COMMIT was lost, or a hook that follows it has raised.
            log.warning("the transaction %r committed in spite of %r", name, original)
        try:
            return codec.read(outcome.text)
        except payloads.Unencodable as error:
            detail = (
                f"the stored result of the step {name!r} does not fit (result{error.path}: {error})"
            )
        await self._hold(f"{detail}: restore its type, or give the step a new name")

    async def submit(
        self, kinds: str, digest: str, send: Callable[[], Awaitable[tuple[str, bool]]]
    ) -> tuple[str, RecordKey | None]:
        """Calls `send`, unless an earlier run of the handler made the same submit.

        `send` returns its answer, and whether that is a refusal. This returns the answer that
        stands, and the record to blame if the handler fails for it.
        """
        if self._context.stop_reason == "wait" and not current_step.get():
            raise Suspended
        if current_step.get() or self._context.cancelled:
            return (await send())[0], None

        async def run() -> tuple[Outcome, None, bool]:
            return Outcome(*await send()), None, False

        key, outcome = await self._ask(_request(submits.begin, kinds, anchor.get(), digest))
        if outcome is None:
            outcome, _ = await self._perform(submits.name_of(key), run)
        return outcome.text, key

    async def note(self, submit: RecordKey, text: str) -> None:
        await self._ask(Request(submits.note, (submit, text), is_cleanup=True))

    async def noted(self, submit: RecordKey) -> str | None:
        return await self._ask(_request(submits.noted, submit))

    async def spawn(self, name: str, handler: Any, input: Any, options: dict[str, Any]) -> TaskId:
        if block := uncommitted.open_block(self._blocks):
            raise InvalidCall(
                f"the child {name!r} is spawned inside {block}, so it could start before the commit"
                " and would outlive a rollback: spawn it after the block"
            )
        return await self._named(children.spawn, name, [(handler, input)], options)

    async def map(
        self, name: str, work: list[tuple[Any, Any]], return_errors: bool, options: dict[str, Any]
    ) -> list[Any]:
        return await self._named(
            children.map, name, work, options, not return_errors, may_wait=True
        )

    async def result(self, name: str) -> Any:
        return await self._named(children.result, name, may_wait=True)

    async def cancel(self, name: str) -> Task:
        return await self._named(children.cancel, name, may_wait=True)

    async def add_undo(self, name: str, handler: Any, input: Any) -> None:
        await self._named(children.add_undo, name, handler, input)

    async def delay(self, name: str, duration: Duration) -> None:
        await self._named(signals.delay, name, _seconds("a delay", duration), may_wait=True)

    async def receive(self, name: str, annotation: Any, timeout: Duration | None) -> Any:
        value, received = await self._take_signal(name, annotation, timeout)
        if received.is_request:
            await self._ask_about(signals.acknowledge, (name, received.number))
        return value

    async def request(
        self, name: str, annotation: Any, timeout: Duration | None
    ) -> tuple[Any, RecordKey]:
        value, received = await self._take_signal(name, annotation, timeout)
        return value, (name, received.number)

    async def reply(self, request: RecordKey, value: Any) -> None:
        self._check("reply", request[0])
        try:
            text = results.for_type(Any).write(value, or_json=True)
        except payloads.Unencodable as error:
            raise InvalidCall(f"this value cannot be a reply: {error}") from None
        await self._ask(_request(signals.reply, request, text, False))

    async def reject(self, request: RecordKey, reason: str) -> None:
        self._check("reject", request[0])
        await self._ask(_request(signals.reply, request, signals.rejection(str(reason)), True))

    async def restart(self, input: Any) -> NoReturn:
        self._check("restart", self._context.kind)
        await self._ask(_request(restarts.restart, input))
        raise Restarting

    async def patched(self, name: str) -> bool:
        self._check("patched", name)
        return await self._ask(_request(patches.patched, name))

    async def emit(self, value: Any) -> None:
        self._check("emit", None)
        try:
            text = payloads.encode(value)
        except payloads.Unencodable as error:
            raise InvalidCall(f"this value cannot be emitted: {error}") from None
        await self._ask(_request(output.emit, text, None if current_step.get() else anchor.get()))

    async def _take_signal(
        self, name: str, annotation: Any, timeout: Duration | None
    ) -> tuple[Any, signals.Received]:
        seconds = None if timeout is None else _seconds("timeout", timeout)
        codec, unfit = _signal_codec(name, annotation), None
        handled = endings.handled_records(interpreter.caught_error())
        while True:
            received = await self._named(
                signals.receive, name, seconds, handled, unfit, may_wait=True
            )
            if received is None:
                raise Restarting
            anchor.set(f"receive {name} {received.number}")
            if received.text is None:
                raise blame(
                    TimeoutError(f"no signal {name!r} came in time"), (name, received.number)
                )
            try:
                return codec.read(await self._settled(name, received, codec)), received
            except payloads.Unencodable as error:
                unfit = signals.Unfit(received.number, f"value{error.path}: {error}")
            if received.was_taken:
                detail = f"the signal {name!r} that was received no longer fits ({unfit.cause})"
                await self._hold(f"{detail}: restore its type")

    async def _settled(
        self, name: str, signal: signals.Received, codec: results.ResultCodec
    ) -> str:
        """Records the defaults that a signal's type made, such as an id, for a replay to get."""
        text = codec.settle(signal.text or "")
        if text is signal.text:
            return text
        return await self._ask_about(signals.keep_defaults, (name, signal.number), text)

    async def _ask_about(
        self,
        answer: Callable[[Replay, Caller, RecordKey, *Ts], Awaitable[A]],
        receive: RecordKey,
        *arguments: *Ts,
    ) -> A:
        """Finishes a receive. A remote caller may be cancelled here, and gives its signal back."""
        try:
            return await self._ask(Request(answer, (receive, *arguments)))
        except asyncio.CancelledError:
            anchor.set(f"receive {receive[0]}")  # As on a replay, where `_named` gives it up.
            call = receives.key_of("receive", receive), receive
            await self._ask(Request(Replay.give_up_late, call, is_cleanup=True))
            raise

    async def _named(
        self,
        answer: Callable[[Replay, Caller, str, *Ts], Awaitable[A]],
        name: str,
        *arguments: *Ts,
        may_wait: bool = False,
    ) -> A:
        """Makes a call that takes a name. Messages know the call by the name of `answer`."""
        call = answer.__name__
        self._check(call, name)
        if may_wait and self._context._is_caller_shielded():
            raise InvalidCall(
                f"{call} may wait, and a task cannot leave memory under ctx.shield():"
                " move the call out of the block"
            )
        if may_wait:
            await self._refuse_in_a_transaction(call)
        try:
            return await self._ask(Request(answer, (name, *arguments), may_wait))
        finally:
            anchor.set(f"{call} {name}")

    async def _refuse_in_a_transaction(self, call: str) -> None:
        if block := uncommitted.open_block(self._blocks):
            raise InvalidCall(
                f"{call} may wait, which would roll {block} back, with the writes of its recorded"
                " steps: move the call out of the block, and make the writes with ctx.transaction"
            )
        if step := await uncommitted.step_at_risk(self._context, blocks=self._blocks):
            raise InvalidCall(
                f"{call} may wait, which would roll back the step {step!r}, as its transaction is"
                " still open: commit inside that step, or make its writes with ctx.transaction"
            )

    def _check(self, call: str, name: str | None) -> None:
        context = self._context
        if self._blocks and asyncio._get_running_loop():
            raise InvalidCall(f"ctx.blocking would block the event loop: use `await ctx.{call}`")
        if call != "emit":
            _check_name(name)
            if step := current_step.get():
                raise InvalidCall(
                    f"{call} was called inside the step {step!r}, which a replay skips:"
                    " make the call in the handler, before or after the step"
                )
        if context.stop_reason == "wait":  # A `finally` makes this call when its block really ends.
            raise Suspended
        if context.cancelled and _is_unwinding():
            raise InvalidCall(
                f"{call} was called while the handler was being stopped ({context.stop_reason}):"
                " keep `finally` for local resources, and use ctx.add_undo for the outside world"
            )
        context.raise_if_cancelled()

    async def _ask(self, request: Request[A]) -> A:
        entered = in_durable_call.set(True)
        try:
            return await self._port.ask(request, self._context, blocks=self._blocks)
        except asyncio.CancelledError:
            if self._context.stop_reason != "wait":
                raise
        finally:
            in_durable_call.reset(entered)
        raise Suspended

    async def _hold(self, detail: str) -> None:
        await self._ask(_request(Replay.hold, detail))

    async def _begin_step(self, name: str, digest: str) -> Outcome | None:
        try:
            return await self._ask(_request(steps.begin, name, digest))
        except _STOPS:  # The node may have begun the step, with its answer still on the way.
            await self._ask(_end_step(name, None, 0, was_cancelled=True))
            raise

    async def _perform(
        self,
        name: str,
        run: Callable[[], Awaitable[tuple[Outcome, BaseException | None, bool]]],
        meter: Meter | None = None,
    ) -> tuple[Outcome, BaseException | None]:
        """Runs a step or a submit that has been begun, and stores how it ended."""
        began, entered = machine.current.monotonic(), in_durable_call.set(True)
        try:
            outcome, original, was_cancelled = await run()
        except BaseException as error:
            usage = usage_of(meter, error)
            await self._ask(_end_step(name, None, 0, isinstance(error, _STOPS), usage))
            raise
        finally:
            in_durable_call.reset(entered)
        seconds = machine.current.monotonic() - began
        end = _end_step(name, outcome, seconds, was_cancelled, usage_of(meter, original))
        return await self._ask(end) or outcome, original

    async def _transact(
        self,
        name: str,
        work: transactions.Work,
        codec: results.ResultCodec,
        policy: RetryPolicy | None,
        meter: Meter | None,
    ) -> tuple[Outcome, BaseException | None, bool]:
        """Like `_run`, with each try inside a transaction."""
        fence, bytes_left = await self._ask(_request(transactions.prepare, name))
        tries = transactions.Transaction(name, self._context, work, codec, fence, bytes_left)
        run = tries.run_async if callables.is_async(work.function) else tries.run
        return await self._run(name, run, codec, policy, meter)

    async def _run(
        self,
        name: str,
        function: Callable[[], Any],
        codec: results.ResultCodec,
        policy: RetryPolicy | None,
        meter: Meter | None,
        left_open: list[Any] | None = None,
    ) -> tuple[Outcome, BaseException | None, bool]:
        """Calls a step. Returns its outcome, what it raised, and whether a cancel is now due.

        `left_open` gets its open connections at once, before another task can take one over.
        """
        entered, step = current_step.set(name), StepCall(self._port, self._context, self._blocks)
        entered_plain = plain_step.set(None if policy else name)
        entered_meter = meter and current_meter.set(meter)
        try:
            if meter:
                await self._acquire(name, meter)
            if policy:
                back_off = partial(self._back_off, name, policy, meter)
                value = await step.repeatedly(function, policy.timeout, back_off)
            else:
                value = await step.once(function)
        except BaseException as error:
            # A failure that a stop or a cancel caused must not be replayed as the step's own.
            if self._context.cancelled or isinstance(error, GeneratorExit):
                raise
            if step.is_cancelled and isinstance(error, asyncio.CancelledError):
                raise
            return write_failure(error), error, step.is_cancelled
        finally:
            if left_open is not None:
                left_open += uncommitted.open_connections(function)
            plain_step.reset(entered_plain)
            current_step.reset(entered)
            if entered_meter:
                current_meter.reset(entered_meter)
        try:
            outcome = value if type(value) is Outcome else steps.write_result(name, codec, value)
        except InvalidCall as refusal:
            outcome = write_failure(refusal.with_traceback(None))
        return outcome, None, step.has_kept_a_cancel

    async def _back_off(
        self,
        name: str,
        policy: RetryPolicy,
        meter: Meter | None,
        error: Exception,
        has_timed_out: bool,
    ) -> bool:
        """Stores a failed try, and waits for the next. Returns false if there is none."""
        ending = endings.raised(error, None)
        if not (policy.is_worth_retrying(ending) or (has_timed_out and not ending.is_permanent)):
            return False
        failures = await self._ask(_request(steps.count_failures, name)) + ending.uses_retry
        if failures > policy.retries and ending.uses_retry:
            return False
        if may_wait := not self._context._is_caller_shielded():
            await self._refuse_in_a_transaction("its backoff")
        seconds = ending.retry_after
        seconds = policy.retry_delay(max(failures, 1)) if seconds is None else seconds
        level = logging.WARNING if ending.uses_retry else logging.INFO
        cause = ending.error and f"{ending.error.type}: {ending.error.message}"
        log.log(level, "the step %r is tried again in %.2f s, after %r", name, seconds, cause)
        failed_try = name, ending.error, failures, seconds, usage_of(meter, error)
        await self._ask(Request(steps.back_off, failed_try, may_wait))
        if meter:
            await self._acquire(name, meter)
        return True

    async def _acquire(self, name: str, meter: Meter) -> None:
        if may_wait := not self._context._is_caller_shielded():
            await self._refuse_in_a_transaction(f"the step {name!r}, which uses a quota,")
        await self._ask(Request(quotas.acquire, (name, meter.estimates()), may_wait))


def _request(answer: Callable[[Replay, Caller, *Ts], Awaitable[A]], *arguments: *Ts) -> Request[A]:
    return Request(answer, arguments)


def _end_step(
    name: str,
    outcome: Outcome | None,
    seconds: float,
    was_cancelled: bool,
    usage: Usage | None = None,
) -> Request[Outcome | None]:
    return Request(steps.end, (name, outcome, seconds, was_cancelled, usage), is_cleanup=True)


def _arguments_of(call: Call[Any], context: Context) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A `call` leaves a handler's context out, so it goes back in its place."""
    args, kwargs = call.args, call.kwargs
    if isinstance(call.handler, str) or not (found := annotations.context_parameter(call.handler)):
        return args, kwargs
    position, name = found
    if position is not None and position <= len(args):
        return (*args[:position], context, *args[position:]), kwargs
    return args, {**kwargs, name: context}


def _check_name(name: object) -> None:
    try:
        if clean_name("name", name) != name:
            raise InvalidRequest("name: must be a string with no space around it")
    except InvalidRequest as error:
        raise InvalidCall(f"{name!r:.220} cannot name a durable call; {error}") from None


def _is_unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, _STOPS):
        error = error.__context__
    return error is not None


def _seconds(what: str, duration: Any) -> float:
    """A duration that is worked out from a time in the past is no error, and is over at once."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    try:
        is_past = isinstance(duration, int | float) and duration < 0
        return check_seconds(what, 0 if is_past else duration)
    except ValueError as error:
        raise InvalidCall(str(error)) from None


def _signal_codec(signal: str, annotation: Any) -> results.ResultCodec:
    try:
        return results.for_type(annotation)
    except TypeError as error:
        raise InvalidCall(
            f"the signal {signal!r} cannot be read as {annotation!r} ({error}):"
            " write ctx.receive(name, type, timeout=...)"
        ) from None
