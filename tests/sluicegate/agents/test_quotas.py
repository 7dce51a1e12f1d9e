"""Model calls take an estimate of a quota, and end with their real usage."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import Agent, BinaryContent, ModelHTTPError, ModelResponse, RequestUsage, TextPart
from pydantic_ai.models.wrapper import WrapperModel

from sluicegate import Service
from sluicegate.pydantic_ai import Durability
from sluicegate.testing import Harness
from tests.support.agents import Script, failing, serving, tool
from tests.support.gates import Gate
from tests.support.trees import run, waiting

HOUR = 3600


async def used(service):
    return {each.name: each.used for each in await service.quotas()}


@pytest.mark.parametrize(
    ("uses", "estimate"),
    [("model", 100), ({"model": 7}, 7), ({"model": lambda messages: len(messages) + 2}, 3)],
)
async def test_a_call_takes_its_estimate_and_ends_with_its_real_tokens(uses, estimate):
    during = []

    async def answer(prompt):
        during.append(await used(service))
        return "done"

    agent, service = Agent(Script(answer), capabilities=[Durability(uses=uses)]), Service()
    service.quota("model", rate=(1000, HOUR))

    @service.task
    async def ask() -> int:
        image = BinaryContent(bytes(10_000), media_type="image/png")
        return (await agent.run(["x" * 400, image])).usage.total_tokens

    async with Harness(service, replay=True) as harness:
        tokens = (await harness.run(ask)).result
        assert (during, await used(service)) == ([{"model": estimate}], {"model": tokens})
    assert tokens != estimate


async def test_a_stream_is_corrected_too_and_other_units_are_counted_as_told():
    durability = Durability(
        stream=True,
        uses=["model", "requests", "output"],
        used={"requests": 1, "output": lambda usage: usage.output_tokens},
    )
    agent, service = Agent(Script([tool("one")], "Hello"), capabilities=[durability]), Service()
    agent.tool_plain(name="one")(lambda: 1)
    for name in ("model", "requests", "output"):
        service.quota(name, rate=(1000, HOUR))

    @service.task
    async def ask() -> dict[str, int]:
        usage = (await agent.run("x" * 400)).usage
        return {"model": usage.total_tokens, "requests": 2, "output": usage.output_tokens}

    async with Harness(service, replay=True) as harness:
        assert (await harness.run(ask)).result == await used(service)


async def test_the_estimate_stands_if_the_provider_reports_nothing_but_not_for_each_poll():
    states = ["suspended", "suspended", "complete"]

    class Silent(WrapperModel):
        async def request(self, *arguments):
            return ModelResponse([TextPart("done")], usage=RequestUsage(), state=states.pop(0))

    service = serving(Agent(Silent(Script()), capabilities=[Durability(uses={"model": 7})]))
    service.quota("model", rate=(1000, HOUR))
    async with Harness(service) as harness:
        assert (await harness.run("ask", "go")).state == "Succeeded"
        assert (states, await used(service)) == ([], {"model": 7})


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_waits_out_of_memory_until_a_correction_makes_room(address, stream):
    gate = Gate()

    async def answer(prompt):
        if prompt == "first":
            await gate.hold()
        return prompt

    durability = Durability(stream=stream, uses={"model": 600})
    service = serving(Agent(model := Script(answer), capabilities=[durability]), address)
    service.quota("model", rate=(1000, HOUR))
    async with service:
        await service.submit("ask", "first", id="a")
        await gate.reached()
        await service.submit("ask", "second", id="b")
        await waiting(service, "b", "quota")
        assert model.calls == 1
        gate.open()
        assert await asyncio.gather(*map(service.result, "ab")) == ["first", "second"]


@pytest.mark.parametrize(("status", "is_held"), [(429, True), (503, False)])
async def test_a_rate_limit_holds_the_quota_for_everyone(status, is_held):
    busy = ModelHTTPError(status, "m", headers={"retry-after": "600"})
    agent = Agent(Script(failing(busy)), capabilities=[Durability(uses="model", retries=0)])
    service = serving(agent)
    service.quota("model", limit=5)
    async with Harness(service) as harness:
        first, second = [await harness.run("ask", "go") for _ in "12"]
    assert (first.error.type, second.result) == ("ModelHTTPError", "done")
    assert (second.ended_at - first.accepted_at >= timedelta(seconds=600)) == is_held


@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"uses": {"model": 5}}])
async def test_an_agent_inside_a_step_cannot_go_round_its_quota(options):
    inner = Agent(model := Script("done", tokens=70), capabilities=[Durability(uses="model")])
    outer = Agent(Script([tool("delegate")]), capabilities=[Durability()])

    @outer.tool_plain(metadata={"sluicegate": options})
    async def delegate() -> str:
        return (await inner.run("go")).output

    service = serving(outer)
    service.quota("model", rate=(1000, HOUR))
    async with service:
        task = await run(service, "ask", "go")
        if "uses" in options:
            assert (task.result, await used(service)) == ("done", {"model": 70})
        else:
            assert ("would not wait for the quota" in task.error.message, model.calls) == (True, 0)
    assert (await inner.run("go")).output == "done"


@pytest.mark.parametrize(
    "options",
    [{"uses": 5}, {"used": {"model": 1}}, {"uses": "model", "used": {"model": -1}}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match="use"):
        Durability(**options)
