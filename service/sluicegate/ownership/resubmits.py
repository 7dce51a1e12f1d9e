"""Makes a handler's submit, signal or retry one of its durable calls, so no wake repeats it."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import msgspec

from sluicegate import errors
from sluicegate.context import Durable, current_context, current_step
from sluicegate.errors import InvalidRequest, SluicegateError
from sluicegate.models import machine
from sluicegate.models.records import RecordKey, blame
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Submission, TaskId
from sluicegate.ownership.admission import unless_refused
from sluicegate.runtime import forks
from sluicegate.values.digests import digest as digest_of

R = TypeVar("R")
P = ParamSpec("P")

Batch = Sequence[NewTask | InvalidRequest]
Answers = list[Submission | SluicegateError]
Signal = tuple[TaskId, str, Any]  # Its task, its name and its value.


class _Refusal(msgspec.Struct, array_like=True):
    type: str
    message: str
    attributes: dict[str, Any]


class _Recorded(msgspec.Struct):
    answers: list[tuple[str, Submission | _Refusal]] = []  # Each has its task's digest.
    raised: _Refusal | None = None


class Transaction(Protocol):
    """A caller's transaction. Its tasks cannot show that it committed, as they may be pruned."""

    async def follow(
        self, staged: TaskId, note: Callable[[str], Coroutine[Any, Any, None]]
    ) -> None:
        """Calls `note`, now or at the commit, with what a later `has_committed` needs."""

    async def has_committed(self, noted: str) -> bool: ...


def calling_handler() -> Durable | None:
    context = current_context.get()
    if context is None or context._run is None or context._generation != forks.generation:
        return None
    return context._run.durable()


async def _submit_once(
    handler: Durable, batch: Batch, send: Callable[[Batch], Awaitable[Answers]]
) -> tuple[Answers, RecordKey | None]:
    inputs = [_input(each) for each in batch]
    digests = [digest_of([each], {}) for each in inputs]
    fresh: list[Answers | SluicegateError] = []

    async def send_and_record() -> tuple[str, bool]:
        try:
            fresh.append(answers := await send(batch))
        except SluicegateError as error:
            fresh.append(error)
            return msgspec.json.encode(_Recorded(raised=_to_record(error))).decode(), True
        recorded = _Recorded(list(zip(digests, map(_to_record, answers), strict=True)))
        return msgspec.json.encode(recorded).decode(), False

    kinds = ", ".join(sorted({each.draft.kind for each in batch if isinstance(each, NewTask)}))
    text, key = await handler.submit(kinds, digest_of(sorted(digests), {}), send_and_record)
    outcome = fresh.pop() if fresh else _from_record(text, digests, inputs)
    for each in outcome if isinstance(outcome, list) else [outcome]:
        if key and isinstance(each, SluicegateError):
            blame(each, key)
    if isinstance(outcome, SluicegateError):
        try:
            raise outcome
        finally:
            del outcome, each  # The error's traceback holds this frame.
    return outcome, key


async def send_once(
    handler: Durable,
    batch: Batch,
    stage: Callable[[Batch], Awaitable[Answers]],
    transaction: Transaction | None = None,
) -> Answers:
    """Sends a batch, unless an earlier run did so and its `transaction` was not rolled back."""
    was_sent = False

    async def send(batch: Batch) -> Answers:
        nonlocal was_sent
        was_sent = True
        return await stage(batch)

    answers, key = await _submit_once(handler, batch, send)
    if key is None or transaction is None:
        return answers
    staged = [
        msgspec.structs.replace(new, id=answer.task.id)
        for new, answer in zip(batch, answers, strict=True)
        if isinstance(new, NewTask) and isinstance(answer, Submission) and answer.accepted
    ]
    if not staged:
        return answers
    if not was_sent:
        if (noted := await handler.noted(key)) and await transaction.has_committed(noted):
            return answers
        for answer in await stage(staged):
            # If other code gave the task another input, that stands.
            if not isinstance(answer, errors.TaskConflict | errors.TooLarge):
                unless_refused(answer)
    await transaction.follow(staged[0].id, partial(handler.note, key))
    return answers


async def submit_one(
    handler: Durable, new: NewTask, send: Callable[[NewTask], Awaitable[Submission]]
) -> Submission:
    async def send_batch(_: Batch) -> Answers:
        return [await send(new)]

    return unless_refused((await send_once(handler, [new], send_batch))[0])


async def grant_once(handler: Durable, bounds: dict[str, Any], token: str) -> str:
    """The token that an earlier run got here, or else this one. `steps` shows neither."""
    return await _first_value(handler, "(grant)", bounds, token)


async def signal_once(
    handler: Durable,
    signal: Signal,
    signal_id: str | None,
    send: Callable[[str | None], Awaitable[bool]],
) -> bool:
    is_new: bool = await _once(handler, "(signal)", signal, partial(send, signal_id))
    return is_new


async def ask_once(
    handler: Durable,
    signal: Signal,
    signal_id: str | None,
    ask: Callable[[str], Awaitable[str]],
) -> str:
    """Asks once, however often the handler runs.

    The signal's id is recorded first, since a caller that gives up its wait records no reply.
    """
    own = machine.current.new_id() if signal_id is None else signal_id
    chosen = await _first_value(handler, "(request)", signal, own)
    reply: str = await _once(handler, "(reply)", chosen, partial(ask, chosen))
    return reply


def once(method: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    """For a method of `Service` that starts work.

    One that sets a state has to be repeated: a `finally` block may have taken a `pause` back.
    """

    @wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        send = partial(method, *args, **kwargs)
        if handler := calling_handler():
            return await _change_once(handler, method, [args[1:], kwargs], send)
        return await send()

    return call


def blocks_once(
    blocks: Callable[[Any], Any], method: Callable[P, Coroutine[Any, Any, R]]
) -> Callable[P, R]:
    """The blocking twin of a bound method that has `once`."""
    plain = cast(Any, method).__wrapped__
    blocking = partial(blocks(plain), cast(Any, method).__self__)

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        send: Callable[[], R] = partial(blocking, *args, **kwargs)
        if handler := calling_handler():
            given = [args, kwargs]
            return handler.block(lambda calls: _change_once(calls, plain, given, awaitable(send)))
        return send()

    return call


async def _change_once(
    handler: Durable, method: Callable[..., Any], given: Any, send: Callable[[], Awaitable[R]]
) -> R:
    answer = await _once(handler, f"({method.__name__})", given, send)
    return cast(R, msgspec.convert(answer, method.__annotations__["return"]))


async def _first_value(handler: Durable, what: str, given: Any, value: str) -> str:
    first: str = await _once(handler, what, given, partial(awaitable(lambda own: own), value))
    return first


async def _once(handler: Durable, what: str, given: Any, send: Callable[[], Awaitable[Any]]) -> Any:
    """Returns or raises what `send` did when a run first got here."""

    async def send_and_record() -> tuple[str, bool]:
        try:
            return msgspec.json.encode([await send(), None]).decode(), False
        except (SluicegateError, TimeoutError) as error:
            return msgspec.json.encode([None, _to_record(error)]).decode(), True

    text, key = await handler.submit(what, digest_of([what, given], {}), send_and_record)
    answer, refusal = msgspec.json.decode(text, type=tuple[Any, _Refusal | None])
    if refusal:
        raise blame(_raised(refusal), key) if key else _raised(refusal)
    return answer


def refuse_outside_a_step() -> None:
    """Raises `InvalidCall` for a handler's `submit_all` that is not inside a step.

    A wake would run it again, and no record could hold an answer for each request.
    """
    if calling_handler() and not current_step.get():
        raise errors.InvalidCall(
            "a handler that wakes would call submit_all again: call it inside ctx.step, or use"
            " ctx.map to run the tasks as children"
        )


def awaitable(send: Callable[P, R]) -> Callable[P, Awaitable[R]]:
    """Wraps a blocking `send` for `Durable.block`, which runs a coroutine that never suspends."""

    async def send_now(*args: P.args, **kwargs: P.kwargs) -> R:
        return send(*args, **kwargs)

    return send_now


def _input(item: NewTask | InvalidRequest) -> tuple[str, Any]:
    if isinstance(item, NewTask):
        return item.draft.kind, msgspec.json.decode(item.draft.json)
    return "", str(item)


def _to_record(answer: Any) -> Any:
    if isinstance(answer, Submission):
        return replace(answer, task=replace(answer.task, input=None))
    attributes = {name: each for name, each in vars(answer).items() if name[0] != "_"}
    return _Refusal(type(answer).__name__, str(answer), attributes)


def _from_record(
    text: str, digests: list[str], inputs: list[tuple[str, Any]]
) -> Answers | SluicegateError:
    recorded = msgspec.json.decode(text, type=_Recorded)
    if recorded.raised:
        return _error(recorded.raised)
    # A batch may be in another order, or under new code, have other inputs.
    by_digest: defaultdict[str, deque[Submission | _Refusal]] = defaultdict(deque)
    wanted = set(digests)
    for digest, answer in recorded.answers:
        by_digest[digest if digest in wanted else ""].append(answer)
    answers: Answers = []
    for digest, (_, input) in zip(digests, inputs, strict=True):
        found = by_digest[digest] or by_digest[""]
        if not found:
            answers.append(InvalidRequest("an earlier run of this handler sent a smaller batch"))
        elif isinstance(answer := found.popleft(), _Refusal):
            answers.append(_error(answer))
        else:
            answers.append(replace(answer, task=replace(answer.task, input=input)))
    return answers


def _error(refusal: _Refusal) -> SluicegateError:
    error: SluicegateError = getattr(errors, refusal.type, errors.Unavailable)(refusal.message)
    vars(error).update(refusal.attributes)
    return error


def _raised(refusal: _Refusal) -> Exception:
    return TimeoutError(refusal.message) if refusal.type == "TimeoutError" else _error(refusal)
