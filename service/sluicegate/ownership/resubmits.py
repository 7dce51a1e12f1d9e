"""Makes a submit from a handler one of its durable calls, so that a wake does not repeat it."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from sluicegate import errors
from sluicegate.context import Durable, current_context
from sluicegate.durable.calls import is_in_step
from sluicegate.errors import InvalidRequest, SluicegateError
from sluicegate.models.records import blame
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Submission
from sluicegate.ownership.admission import unless_refused
from sluicegate.runtime import forks
from sluicegate.values.digests import digest as digest_of

A = TypeVar("A")
R = TypeVar("R")

Batch = Sequence[NewTask | InvalidRequest]
Answers = list[Submission | SluicegateError]


class _Refusal(msgspec.Struct, array_like=True):
    type: str
    message: str
    attributes: dict[str, Any]


class _Recorded(msgspec.Struct):
    answers: list[tuple[str, Submission | _Refusal]] = []  # Each has its task's digest.
    raised: _Refusal | None = None


def calling_handler() -> Durable | None:
    context = current_context.get()
    if context is None or context._run is None or context._generation != forks.generation:
        return None
    return context._run.durable()


async def submit_once(
    handler: Durable, batch: Batch, send: Callable[[Batch], Awaitable[Answers]]
) -> Answers:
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
    return outcome


async def stage_once(
    handler: Durable, batch: Batch, stage: Callable[[Batch], Awaitable[Answers]]
) -> Answers:
    """`submit_once`, in a caller's transaction. An earlier run's may have been rolled back."""
    was_sent = False

    async def send(batch: Batch) -> Answers:
        nonlocal was_sent
        was_sent = True
        return await stage(batch)

    answers = await submit_once(handler, batch, send)
    if not was_sent:
        again = [
            msgspec.structs.replace(new, id=answer.task.id)
            for new, answer in zip(batch, answers, strict=True)
            if isinstance(new, NewTask) and isinstance(answer, Submission)
        ]
        for answer in await stage(again):
            # If other code gave the task another input, that stands.
            if not isinstance(answer, errors.TaskConflict | errors.TooLarge):
                unless_refused(answer)
    return answers


async def submit_one(
    handler: Durable, new: NewTask, send: Callable[[NewTask], Awaitable[Submission]]
) -> Submission:
    async def send_batch(_: Batch) -> Answers:
        return [await send(new)]

    return unless_refused((await submit_once(handler, [new], send_batch))[0])


async def grant_once(handler: Durable, bounds: dict[str, Any], token: str) -> str:
    """The token that an earlier run got here, or else this one. `steps` shows neither."""

    async def record() -> tuple[str, bool]:
        return msgspec.json.encode(token).decode(), False

    text, _ = await handler.submit("(grant)", digest_of([bounds], {}), record)
    return msgspec.json.decode(text, type=str)


def refuse_outside_a_step() -> None:
    """Raises `InvalidCall` for a handler's `submit_all` that is not inside a step.

    A wake would run it again, and no record could hold an answer for each request.
    """
    if calling_handler() and not is_in_step():
        raise errors.InvalidCall(
            "a handler that wakes would call submit_all again: call it inside ctx.step, or use"
            " ctx.map to run the tasks as children"
        )


def awaitable(send: Callable[[A], R]) -> Callable[[A], Awaitable[R]]:
    """Wraps a blocking `send` for `Durable.block`, which runs a coroutine that never suspends."""

    async def send_now(work: A) -> R:
        return send(work)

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
