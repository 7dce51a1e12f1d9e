"""A scripted model for Pydantic AI, a service that runs an agent, and a reader of approvals."""

import inspect
import json
from contextlib import aclosing

from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from sluicegate import Service


def tool(name, id=None, **args):
    return ToolCallPart(name, args, tool_call_id=id or name)


class Script(FunctionModel):
    """Gives the nth answer to a run's nth request, and then the tools' results as its text.

    An answer is a text, a list of tool calls, or a function of the prompt that gives one.
    """

    def __init__(self, *answers, tokens=0):
        super().__init__(self._respond, stream_function=self._stream)
        self.answers, self.tokens, self.calls = answers, tokens, 0

    async def _respond(self, messages, info):
        self.calls += 1
        parts = [part for message in messages for part in message.parts]
        start = max(at for at, part in enumerate(parts) if part.part_kind == "user-prompt")
        turn = sum(
            each.kind == "response" and each.run_id == messages[-1].run_id for each in messages
        )
        results = [str(each.content) for each in parts[start:] if each.part_kind == "tool-return"]
        answer = self.answers[turn] if turn < len(self.answers) else " ".join(results)
        answer = answer(parts[start].content) if callable(answer) else answer
        answer = await answer if inspect.isawaitable(answer) else answer
        return ModelResponse(
            [TextPart(answer)] if isinstance(answer, str) else answer,
            usage=RequestUsage(output_tokens=self.tokens),
        )

    async def _stream(self, messages, info):
        for at, part in enumerate((await self._respond(messages, info)).parts):
            if isinstance(part, TextPart):
                for letter in part.content:
                    yield letter
            else:
                args = json.dumps(part.args)
                yield {at: DeltaToolCall(part.tool_name, args, tool_call_id=part.tool_call_id)}


def serving(agent, address=":memory:", **options):
    """A service whose kind `ask` runs the agent. `state.runs` counts the runs of that handler."""
    service = Service(address)
    service.configure(linger=0)
    service.state.runs = 0

    @service.task(**options)
    async def ask(prompt: str) -> str:
        service.state.runs += 1
        return (await agent.run(prompt)).output

    return service


def failing(*errors, then="done"):
    left = list(errors)

    def answer(prompt):
        if left:
            raise left.pop(0)
        return then

    return answer


async def asked(service, id, count):
    """The first approvals that the task asks for."""
    found = []
    async with aclosing(service.output(id)) as output:
        async for chunk in output:
            found += [chunk.value] * (chunk.value["type"] == "approval")
            if len(found) == count:
                return found
