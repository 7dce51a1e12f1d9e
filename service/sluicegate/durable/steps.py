"""Answers `ctx.step`, and stores what a step raised so that every run raises the same.

The step's function runs where the handler does. So a step takes two requests: `begin`, which gives
the recorded outcome if there is one, and otherwise `end`, which stores the new one.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from sluicegate.durable.order import PendingCall, State
from sluicegate.durable.replay import Caller, Replay, RunningStep
from sluicegate.errors import DoNotRetry, InvalidCall, Retry, StepFailed
from sluicegate.handlers import endings
from sluicegate.models.records import Held, RecordKey, StoredRecord, blame
from sluicegate.models.tasks import TaskError
from sluicegate.values import payloads, results


class Outcome(NamedTuple):
    """How a step or a submit ended, as it is stored."""

    text: str
    has_failed: bool = False


class _Failure(msgspec.Struct, array_like=True, omit_defaults=True):
    error: TaskError
    traceback: str | None
    # `DoNotRetry` and `Retry` pass through a step as themselves, so these describe one of them.
    classes: list[str] = []  # The error's own comes first, and then its bases.
    attributes: dict[str, str] = {}


async def begin(replay: Replay, caller: Caller, name: str, digest: str) -> Outcome | None:
    record = replay.claim_name(name, "step")
    if record and not record.is_void:
        if record.version == replay.journal.version and record.digest != digest:
            raise Held(
                f"the step {name!r} has other arguments than it was recorded with: give"
                " each call a name that follows its data, or make its arguments in a step"
            )
        return await recorded_outcome(replay, caller, f"step {name}", record)
    replay.journal.check_room(name, at_work=len(replay.running_steps))
    call = await start(replay, caller, f"step {name}", (name, 0))
    replay.running_steps[name] = RunningStep(call, (name, 0), digest, caller.branch)
    return None


async def end(
    replay: Replay,
    caller: Caller,
    name: str,
    outcome: Outcome | None,
    seconds: float,
    was_cancelled: bool,
) -> Outcome | None:
    """Returns the outcome that is stored. If the caller was cancelled, it raises the cancel."""
    if (step := replay.running_steps.pop(name, None)) is None:
        return None  # The caller was cancelled before the step began.
    journal, call = replay.journal, step.call

    def write(outcome: Outcome) -> Awaitable[None]:
        text, failed = outcome
        return journal.write(
            step.record, "step", text, has_failed=failed, seconds_ago=seconds, digest=step.digest
        )

    async def store() -> None:
        nonlocal outcome
        if outcome and call.is_deferred:
            journal.defer(step.record, "submits", *outcome, step.digest)
        elif outcome:
            try:
                stored = write(outcome)
                # A cleanup must not wait for a store that may be out.
                if not (was_cancelled or (replay.is_stopping and caller.branch is None)):
                    if not replay.replays_every_call:
                        replay.order.log_early(call)
                    await stored
            except InvalidCall as refusal:  # The step has run, so it must have some record.
                outcome = write_failure(refusal)
                await write(outcome)
        if was_cancelled:
            raise asyncio.CancelledError
        if not call.is_deferred:
            await replay.replay_if_asked(call)

    await replay.finish(caller, call, store)
    return outcome


async def start(replay: Replay, caller: Caller, key: str, record: RecordKey) -> PendingCall:
    """Returns when the function of a new step or submit may be called."""
    call = replay.enter(caller, key, record)
    try:
        await replay.begin(call, is_new=True)
        await replay.journal.confirm_claim()  # A new owner may have recorded the step.
    except BaseException as error:
        await replay.finish(caller, call, partial(_raise, error))
    replay.order.move(call, State.RUNNING)
    return call


async def recorded_outcome(
    replay: Replay, caller: Caller, key: str, record: StoredRecord
) -> Outcome:
    outcome = Outcome(record.value or "", record.has_failed)
    record_key = record.name, record.number
    if replay.skips_the_order(key, record_key):
        return outcome

    async def give(call: PendingCall) -> Outcome:
        call.time = record.end_order
        return outcome

    return await replay.perform(caller, key, record_key, give, is_recorded=True, is_new=False)


def write_failure(error: BaseException) -> Outcome:
    ending = endings.raised(error, None)
    failure = _Failure(ending.error or TaskError(type(error).__name__, ""), ending.traceback)
    if control := endings.deciding_control(error):
        failure.classes = list(map(_name_of, type(control).__mro__))
        for name, value in {"args": control.args, **vars(control)}.items():
            with suppress(payloads.Unencodable):
                if not name.startswith("_sluicegate"):
                    failure.attributes[name] = results.for_type(Any).write(value)
    return Outcome(payloads.encode(failure), has_failed=True)


def read_failure(name: str, text: str, original: BaseException | None = None) -> BaseException:
    """`original` is kept for the log alone, since a replay could not show it to the handler."""
    failure = msgspec.json.decode(text, type=_Failure)
    error: BaseException
    if failure.classes:
        known = {_name_of(each): each for each in (*_family(DoNotRetry), *_family(Retry))}
        kind = next(known[each] for each in failure.classes if each in known)
        error = kind.__new__(kind)
        error.args = (failure.error.message,)
        for attribute, value in failure.attributes.items():
            with suppress(payloads.Unencodable, AttributeError):
                setattr(error, attribute, results.for_type(Any).read(value))
    else:
        error = StepFailed(name, failure.error, failure.traceback)
    return blame(endings.standing_for(error, failure.error, failure.traceback, original), (name, 0))


async def _raise(error: BaseException) -> None:
    raise error


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type[Exception]) -> list[type[Exception]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _family(child))]
