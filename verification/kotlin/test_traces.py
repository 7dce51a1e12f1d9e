"""Replays what kotlinx.coroutines did, step by step, and expects kchannel to do the same."""

import asyncio
import json
from pathlib import Path

import pytest

from kchannel import (
    CONFLATED,
    UNLIMITED,
    Channel,
    ChannelCancelled,
    ChannelClosed,
    Overflow,
    select,
)
from tests.kchannel.support import LOOPS, settle


class Cause(Exception):
    pass


def describe_error(error):
    return {
        type(None): "closed",
        ChannelClosed: "closed",
        Cause: "cause",
        ChannelCancelled: "channel_cancelled",
        asyncio.CancelledError: "op_cancelled",
    }[type(error)]


def describe(result, otherwise=None):
    if result.is_success:
        return "sent" if result.value is None else result.value
    return describe_error(result.cause) if result.is_closed else otherwise


class Replay:
    def __init__(self, scenario):
        self.steps = scenario["steps"]
        self.shapes = scenario.get("channels", [scenario])
        self.channels = [self.open(shape) for shape in self.shapes]
        self.tasks, self.selects = {}, {}
        self.finished, self.undelivered = {}, []

    def open(self, shape):
        named = {"unlimited": UNLIMITED, "conflated": CONFLATED}
        return Channel(
            named.get(shape["capacity"], shape["capacity"]),
            overflow=Overflow(shape["overflow"]),
            on_undelivered=lambda element: self.undelivered.append(element),
        )

    async def first_difference(self):
        try:
            for position, step in enumerate(self.steps):
                if difference := await self.apply(self.channels[0], step):
                    return f"step {position}, {step}: {difference}"
        finally:
            for task in self.tasks.values():
                task.cancel()

    async def apply(self, channel, step):
        observed = expected = None
        match step:
            case ["on", index, inner]:
                return await self.apply(self.channels[index], inner)
            case ["try_send", element, expected]:
                observed = describe(channel.try_send(element), "full")
            case ["try_receive", expected]:
                observed = describe(channel.try_receive(), "empty")
            case ["close", expected]:
                observed = channel.close()
            case ["close_with_cause", expected]:
                observed = channel.close(Cause())
            case ["cancel"]:
                channel.cancel()
            case ["cancel_op", name]:
                self.tasks[name].cancel()
            case ["settle", finished, undelivered, *flags]:
                await settle()
                losing, not_compared = self.stated_differences(finished)
                kotlins = [n for n in undelivered if n not in losing | not_compared]
                ours = sorted(n for n in self.undelivered if n not in not_compared)
                expected, observed = [finished, kotlins, *flags], [self.finished, ours]
                for each in self.channels:
                    observed += each.is_closed_for_send, each.is_closed_for_receive
                self.finished, self.undelivered = {}, []
            case ["select", name, clauses, has_default]:
                self.selects[str(name)] = clauses
                self.start(name, self.select(clauses, has_default))
            case [kind, name]:
                self.start(name, self.perform(channel, kind, name))
        return None if observed == expected else f"expected {expected}, observed {observed}"

    def start(self, name, operation):
        async def run():
            await asyncio.sleep(0)  # even if eager: as in Kotlin, tasks already woken go first
            try:
                self.finished[str(name)] = await operation
            except (Exception, asyncio.CancelledError) as error:
                self.finished[str(name)] = describe_error(error)

        self.tasks[name] = asyncio.create_task(run())

    async def perform(self, channel, kind, element):
        match kind:
            case "send":
                return await channel.send(element) or "sent"
            case "receive":
                return await channel.receive()
            case "receive_catching":
                return describe(await channel.receive_catching())
            case "next":
                return await anext(channel, "closed")

    async def select(self, clauses, has_default):
        built = [getattr(self.channels[on], f"on_{kind}")(*rest) for kind, on, *rest in clauses]
        match await select(*built, **{"default": "default"} if has_default else {}):
            case index, None:
                return [index, "sent"]
            case index, int(element):
                return [index, element]
            case index, result:
                return [index, describe(result)]
            case default:
                return default

    def stated_differences(self, finished):
        """Of the selects that just ended: elements we must not report, and those not compared."""
        losing, not_compared = set(), set()
        for name, outcome in finished.items():
            for index, (kind, on, *element) in enumerate(self.selects.get(name, [])):
                if kind != "send" or outcome == "op_cancelled":
                    continue
                if outcome in ("closed", "cause", "channel_cancelled"):
                    not_compared.update(element)  # the trace cannot say which clause failed
                elif outcome != [index, "sent"]:
                    losing.update(element)  # Kotlin reports it; ours stays with the caller
                elif self.shapes[on]["overflow"] == "drop_latest":
                    not_compared.update(element)  # if dropped, we report it and Kotlin does not
        return losing, not_compared


async def replay_all(file):
    lines = Path(__file__).with_name(file).read_text().splitlines()
    scenarios = [json.loads(line) for line in lines]
    results = {each["seed"]: await Replay(each).first_difference() for each in scenarios}
    differences = {seed: result for seed, result in results.items() if result}
    return len(results) - len(differences), differences


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("subject", "file"), [("channel", "traces.jsonl"), ("select", "select-traces.jsonl")]
)
def test_kchannel_does_what_kotlin_did(claim, subject, file, loop):
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        matched, differences = runner.run(replay_all(file))
    assert differences == {}
    claim(f"Kotlin {subject} scenarios that match, on {loop}", matched, 500)
