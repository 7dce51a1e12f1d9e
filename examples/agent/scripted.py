"""A model that needs no key and no network. It looks for a few words in the last message."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

from pydantic_ai import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

HELP = (
    "I am a scripted model, so I can do only two things. Ask about your orders, and I will look "
    "them up. Ask me to refund order 1, and I will wait for your approval first."
)


async def pause(word: str) -> None:
    """Leaves time to reload the page, or to kill the server, in the middle of an answer."""
    await asyncio.sleep(0.12)


async def respond(
    messages: list[ModelMessage], _: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    match messages[-1].parts[-1]:
        case ToolReturnPart(content=result):
            answer = f"{result}\nIs there anything else that I can do for you today?"
        case UserPromptPart(content=str(text)):
            if asked := re.search(r"refund\D*(\d{1,9})", text.lower()):
                yield {0: DeltaToolCall("refund", json.dumps({"number": int(asked[1])}))}
                return
            if "order" in text.lower():
                yield {0: DeltaToolCall("list_orders", "{}")}
                return
            answer = f"You said: {text}\n{HELP}"
        case _:
            answer = HELP
    for word in re.findall(r"\S+\s*", answer):
        await pause(word)
        yield word


model = FunctionModel(stream_function=respond, model_name="scripted")
