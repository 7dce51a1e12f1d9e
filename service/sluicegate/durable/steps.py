"""Answers `ctx.step`, and stores what a step raised so that every run raises the same.

The step's function runs where the handler does. So a step takes two requests: `begin`, which gives
the recorded outcome if there is one, and otherwise `end`, which stores the new one.

Between the tries of a `@step`, its record is a `backoff`: a wait that has the count of tries and
the last error. Each try's record replaces the one before, so any number of tries take one record.
The handler sees nothing of them, so they are one call in the order.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from sluicegate.durable.journal import Journal, Usage
from sluicegate.durable.order import PendingCall, State
from sluicegate.durable.replay import Caller, Replay, RunningStep
from sluicegate.errors import DoNotRetry, InvalidCall, Retry, StepFailed
from sluicegate.handlers import endings
from sluicegate.models.records import Held, RecordKey, StoredRecord, blame, or_retry_from
from sluicegate.models.tasks import TaskError
from sluicegate.models.time import to_seconds
from sluicegate.values import payloads, results

MAX_RESULT = 16 * 2**20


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
    error_classes: Sequence[list[str]] = ()  # For the handler's `retry_on`.


class _Backoff(msgspec.Struct, array_like=True):
    error: TaskError
    failures: int  # The tries that have used one of `retries`.


async def begin(replay: Replay, caller: Caller, name: str, digest: str) -> Outcome | None:
    record = replay.claim_name(name, "step")
    if record and record.type == "step" and not record.is_void:
        if record.is_of(replay.journal.version) and record.digest != digest:
            raise Held(
                f"the step {name!r} has other arguments than it was recorded with: give"
                " each call a name that follows its data, or make its arguments in a step"
                + or_retry_from(name)
            )
        return await recorded_outcome(replay, caller, f"step {name}", record)
    replay.journal.check_room(name, at_work=len(replay.running_steps))
    replay.running_steps[name] = await start(replay, caller, f"step {name}", (name, 0), digest)
    if record and _backoff_of(replay, name):
        await until_next_try(replay, name)
    return None


async def count_failures(replay: Replay, caller: Caller, name: str) -> int:
    value = (backoff := _backoff_of(replay, name)) and backoff.value
    return msgspec.json.decode(value, type=_Backoff).failures if value else 0


async def back_off(
    replay: Replay,
    caller: Caller,
    name: str,
    error: TaskError,
    failures: int,
    seconds: float,
    usage: Usage | None,
) -> None:
    """Stores that a try has failed, and returns when the next may start."""
    call, value = replay.running_steps[name].call, payloads.encode(_Backoff(error, failures))
    tries, seconds_ago = _tries_so_far(replay, name, 0)
    if usage:
        replay.journal.quotas.free(name, usage)
    await replay.journal.write(
        (name, 0),
        "backoff",
        value,
        has_failed=True,
        seconds_ago=seconds_ago,
        timeout=seconds,
        tries=tries,
    )
    await replay.replay_if_asked(call)
    await until_next_try(replay, name)


async def end(
    replay: Replay,
    caller: Caller,
    name: str,
    outcome: Outcome | None,
    seconds: float,
    was_cancelled: bool,
    usage: Usage | None,
) -> Outcome | None:
    """Returns the outcome that is stored. If the caller was cancelled, it raises the cancel."""
    if (step := replay.running_steps.pop(name, None)) is None:
        return None  # The caller was cancelled before the step began.
    journal, call = replay.journal, step.call
    # A cleanup must not wait for a store that may be out, nor may a caller use what is not stored.
    was_cancelled |= caller.is_stopped and outcome is not None and not call.is_deferred
    if usage:
        journal.quotas.free(name, usage, gives_up=was_cancelled and not replay.is_stopping)

    def write(outcome: Outcome) -> Awaitable[None]:
        tries, seconds_ago = _tries_so_far(replay, name, seconds)
        return journal.write(
            step.record,
            "step",
            outcome.text,
            has_failed=outcome.has_failed,
            seconds_ago=seconds_ago,
            digest=step.digest,
            tries=tries,
        )

    async def store() -> None:
        nonlocal outcome
        if outcome and call.is_deferred:
            journal.defer(step.record, "submits", *outcome, step.digest)
        elif outcome and step.is_fenced:
            if not was_cancelled:
                outcome = await _committed_outcome(journal, name, outcome, write)
        elif outcome:
            try:
                stored = write(outcome)
                if not was_cancelled:
                    if not replay.replays_every_call:
                        replay.order.log_early(call)
                    await stored
            except InvalidCall as refusal:  # The step has run, so it must have some record.
                outcome = write_failure(refusal)
                await write(outcome)
        elif was_cancelled:
            _note_given_up(replay, step)
        if was_cancelled:
            raise asyncio.CancelledError
        if not call.is_deferred:
            await replay.replay_if_asked(call)

    await replay.finish(caller, call, store)
    return outcome


async def start(
    replay: Replay, caller: Caller, key: str, record: RecordKey, digest: str
) -> RunningStep:
    """Returns when the function of a new step or submit may be called."""
    call = replay.enter(caller, key, record)
    step = RunningStep(call, record, digest, caller.branch)
    try:
        await replay.begin(call, is_new=True)
        await replay.journal.confirm_claim()  # A new owner may have recorded the step.
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError):
            _note_given_up(replay, step)
        await replay.finish(caller, call, partial(_raise, error))
    replay.order.move(call, State.RUNNING)
    return step


def _note_given_up(replay: Replay, step: RunningStep) -> None:
    """A submit has no name, so a replay needs an empty record to find its entry in the order."""
    if step.call.is_deferred and not (replay.is_stopping or step.call.entry):
        replay.journal.defer(step.record, "submits", "", digest=step.digest)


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


def write_result(name: str, codec: results.ResultCodec, value: Any) -> Outcome:
    try:
        return Outcome(codec.write(value, limit=MAX_RESULT))
    except payloads.Unencodable as error:
        cause = f"result{error.path}: {error}" if error.path else str(error)
    raise InvalidCall(f"the result of the step {name!r} cannot be stored: {cause}")


def write_failure(error: BaseException) -> Outcome:
    ending = endings.raised(error, None)
    failure = _Failure(ending.error or TaskError(type(error).__name__, ""), ending.traceback)
    failure.error_classes = ending.error_classes
    if control := endings.deciding_control(error):
        failure.classes = endings.classes_of(type(control))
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
        known = {endings.name_of(each): each for each in (*_family(DoNotRetry), *_family(Retry))}
        kind = next(known[each] for each in failure.classes if each in known)
        error = kind.__new__(kind)
        error.args = (failure.error.message,)
        for attribute, value in failure.attributes.items():
            with suppress(payloads.Unencodable, AttributeError):
                setattr(error, attribute, results.for_type(Any).read(value))
    else:
        error = StepFailed(name, failure.error, failure.traceback)
    ending = endings.Ending(
        error=failure.error,
        traceback=failure.traceback,
        error_classes=failure.error_classes,
        exception=original,
    )
    return blame(endings.standing_for(error, ending), (name, 0))


def not_committed(name: str) -> InvalidCall:
    return InvalidCall(
        f"the transaction {name!r} did not commit: begin must give a context manager that commits"
        " when it exits, such as Session.begin, engine.begin or atomic"
    )


async def _committed_outcome(
    journal: Journal, name: str, claimed: Outcome, write: Callable[[Outcome], Awaitable[None]]
) -> Outcome:
    """How a transaction really ended. A failure is stored only if its COMMIT has not been."""
    if claimed.has_failed:
        await write(claimed)
    await journal.refresh()
    record = journal.records.get((name, 0))
    if record and record.type == "step" and not record.is_void:
        return Outcome(record.value or "", record.has_failed)
    return await _committed_outcome(journal, name, write_failure(not_committed(name)), write)


def _backoff_of(replay: Replay, name: str) -> StoredRecord | None:
    """The step's backoff, unless a failed attempt voided it to give the next all of its tries."""
    record = replay.journal.records.get((name, 0))
    return record if record and record.type == "backoff" and not record.is_void else None


def _tries_so_far(replay: Replay, name: str, seconds: float) -> tuple[int, float]:
    """How many tries have ended, counting this one, and how many seconds ago the step began."""
    if backoff := _backoff_of(replay, name):
        return backoff.tries + 1, to_seconds(replay.journal.now() - backoff.started_at)
    return 1, seconds


async def until_next_try(replay: Replay, name: str) -> None:
    journal, call = replay.journal, replay.running_steps[name].call
    backoff = journal.records[name, 0]

    def end_wait() -> Awaitable[None]:
        value, tries = backoff.value, backoff.tries
        return journal.write((name, 0), "backoff", value, has_failed=True, timeout=0, tries=tries)

    if backoff.ended_at is None:
        await replay.until_done(call, (name, 0), at_deadline=end_wait)
    call.time = ()  # The step's outcome is yet to come.
    await replay.take_worker(call)
    await journal.confirm_claim()
    replay.order.move(call, State.RUNNING)


async def _raise(error: BaseException) -> None:
    raise error


def _family(kind: type[Exception]) -> list[type[Exception]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _family(child))]
