"""A replay gives an agent's run its own results, or stops and says why."""

from dataclasses import dataclass, field
from datetime import datetime

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRequest, ModelRetry, RunContext

from sluicegate import Service
from sluicegate.pydantic_ai import Durability
from sluicegate.testing import Harness
from tests.support.agents import Script, serving, tool
from tests.support.gates import Gate


@dataclass
class Deps:
    user: object = "ann"
    client: object = field(default_factory=object)
    now: datetime = field(default_factory=datetime.now)
    cart: list = field(default_factory=list)


class User(BaseModel):
    id: str


class Plain:
    def __init__(self):
        self.cart = []


async def replayed(handler):
    service = Service()
    service.task(name="handler")(handler)
    async with Harness(service, replay=True) as harness:
        return await harness.run("handler")


@pytest.mark.parametrize(
    "options",
    [
        lambda user: {"deps": user},
        lambda user: {"deps": {"user": user}},
        lambda user: {"deps": Deps(user)},
        lambda user: {"deps": Deps(User(id=user))},
        lambda user: {"message_history": [ModelRequest.user_text_prompt(f"I am {user}")]},
    ],
    ids=["text", "dict", "dataclass with a client", "nested", "history"],
)
async def test_runs_with_one_prompt_never_get_each_others_answers(options):
    agent, users = Agent(Script("private"), capabilities=[Durability()]), ["ann", "bob"]

    async def handler() -> None:
        for user in users:
            await agent.run("Summarise my account", **options(user))

    async def reordered() -> None:
        try:
            await handler()
        finally:
            users.sort(reverse=True)  # as a set may be, in another process

    assert (await replayed(handler)).state == "Succeeded"
    with pytest.raises(RuntimeError, match="is held: the step 'agent-1/1/model' has other argum"):
        await replayed(reordered)


async def test_a_run_with_its_own_id_may_have_other_deps_on_a_replay():
    agent, tokens = Agent(Script("done"), capabilities=[Durability()]), iter(range(100))

    async def handler() -> str:
        return (await agent.run("go", deps=next(tokens), run_id="mine")).output

    assert (await replayed(handler)).result == "done"


def shopping(cart_of, **options):
    agent = Agent(Script([tool("add", "a"), tool("add", "b")]), capabilities=[Durability()])

    @agent.tool(**options)
    async def add(run: RunContext) -> str:
        cart_of(run.deps).append(run.tool_call_id)
        return "added"

    return agent


@pytest.mark.parametrize(
    ("make", "cart_of"),
    [
        (list, lambda deps: deps),
        (dict, lambda deps: deps.setdefault("cart", [])),
        (Deps, lambda deps: deps.cart),
        (Plain, lambda deps: deps.cart),
        (lambda: Deps(Deps()), lambda deps: deps.user.cart),
    ],
    ids=["list", "dict", "dataclass", "class", "nested"],
)
async def test_a_replay_does_not_go_on_without_a_tools_change_to_deps(make, cart_of):
    async def handler() -> list[str]:
        await agent.run("go", deps=(deps := make()))
        return cart_of(deps)

    agent = shopping(cart_of)
    assert "the tool 'add' changed `deps`" in (await replayed(handler)).error.message
    agent = shopping(cart_of, durable=False)
    assert (await replayed(handler)).result == ["a", "b"]


async def test_a_tool_may_change_state_that_outlives_the_handler():
    agent, shared = shopping(lambda deps: deps.cart), []
    shared.append(shared)

    async def handler() -> str:
        return (await agent.run("go", deps=Deps(cart=shared))).output

    assert ((await replayed(handler)).result, shared[1:]) == ("added added", ["a", "b"])


async def test_an_answer_that_a_validator_refuses_is_replaced_in_the_output():
    model = Script([tool("look")], "bad", "worse", "good")
    agent = Agent(model, retries=2, capabilities=[Durability(stream=True)])
    agent.tool_plain(name="look")(lambda: "seen")

    @agent.output_validator
    def check(text: str) -> str:
        if text != "good":
            raise ModelRetry("Try again.")
        return text

    async with Harness(service := serving(agent), replay=True) as harness:
        task = await harness.run("ask", "go")
        ids = [c.value["id"] async for c in service.output(task.id) if c.value["type"] == "start"]
    assert (task.result, [ids.index(each) for each in ids]) == ("good", [0, 1, 1, 1])


async def test_a_tool_that_fails_ends_the_run_while_another_never_ends():
    agent = Agent(Script([tool("fail"), tool("hang")]), capabilities=[Durability()])
    gate = Gate()
    agent.tool_plain(name="hang")(gate.hold)

    @agent.tool_plain
    async def fail() -> None:
        await gate.reached()
        raise ValueError("broken")

    async def handler() -> None:
        await agent.run("go")

    assert (await replayed(handler)).error.message == "broken"
