"""An agent that calls a tool and then streams an answer. With `HANGS`, it stops half way."""

import asyncio
import os

from pydantic_ai import Agent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from sluicegate import Service
from sluicegate.pydantic_ai import Durability


async def stream(messages, info):
    print("called model")
    if len(messages) == 1:
        yield {0: DeltaToolCall("look", "{}")}
        return
    yield "Half"
    if os.environ.get("HANGS"):
        await asyncio.Event().wait()
    yield " and whole"


agent = Agent(FunctionModel(stream_function=stream), capabilities=[Durability(stream=True)])
agent.tool_plain(name="look")(lambda: print("called tool"))
service = Service(node_timeout=1, kill_after=0.2)


@service.task
async def ask(prompt: str) -> str:
    return (await agent.run(prompt)).output
