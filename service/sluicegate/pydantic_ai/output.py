"""Writes an agent's text and tool calls to the task's output, as they happen."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import ExitStack, closing
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext, messages
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.messages import AgentStreamEvent

from sluicegate import Context

# Each chunk is a commit, so the tokens that come within this many seconds share one.
CHUNK_INTERVAL = 0.05

TOOL_EVENTS = (messages.FunctionToolCallEvent, messages.FunctionToolResultEvent)


class Answers:
    """Gives each answer of one agent run an id, which its retries and fallbacks share."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._parts: Counter[tuple[int, int]] = Counter()
        self._begun = 0  # The request at which the current answer was first tried.

    def id(self, request: ModelRequestParams) -> str:
        step = request.run_context.run_step
        if _asks_anew(request.run_context.messages[-1]):
            self._begun = step
        return f"{self.key}-{self._begun}-{self._parts[step, request.attempt]}"

    def note_answered(self, request: ModelRequestParams) -> None:
        """A provider may pause an answer. The next call then adds to it, and replaces nothing."""
        self._parts[request.run_context.run_step, request.attempt] += 1


answers: ContextVar[Answers | None] = ContextVar("sluicegate_answers", default=None)
"""Set for an agent run that streams to the task's output."""

answer_id: ContextVar[str | None] = ContextVar("sluicegate_answer_id", default=None)
"""Set for a model call of such a run."""


def writing(inner: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """An event handler that emits what a reader is shown, and gives `inner` each event."""

    async def handle(run: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        with ExitStack() as stack:
            if (ctx := Context.current()) and (streamed := answers.get()):
                if id := answer_id.get():
                    events = stack.enter_context(closing(_Writer(ctx, id))).copy(events)
                else:
                    events = _copy_tool_events(ctx, f"{streamed.key}-{run.run_step}", events)
            if inner:
                await inner(run, events)
            async for _ in events:
                pass

    return handle


class _Writer:
    """Emits in the background, so that the model's stream never waits for the store."""

    def __init__(self, ctx: Context, id: str) -> None:
        self._ctx, self._id = ctx, id
        self._chunks = [{"type": "start", "id": id}]
        self._has_ended = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._write())

    async def copy(
        self, events: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterator[AgentStreamEvent]:
        """Gives the same events, and ends once all of their text is stored."""
        async for event in events:
            if text := _text_of(event):
                self._add(text)
            yield event
        self._has_ended.set_result(None)
        await self._task

    def close(self) -> None:
        if not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # Either `copy` has raised it, or the stream has its own error.

    def _add(self, text: str) -> None:
        if self._chunks and self._chunks[-1]["type"] == "text":
            self._chunks[-1]["text"] += text
        else:
            self._chunks.append({"type": "text", "id": self._id, "text": text})
        if self._task.done():
            self._task.result()
            self._task = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._chunks:
            await self._ctx.emit(chunk := self._chunks.pop(0))
            if chunk["type"] == "text":
                await asyncio.wait([self._has_ended], timeout=CHUNK_INTERVAL)


async def _copy_tool_events(
    ctx: Context, prefix: str, events: AsyncIterable[AgentStreamEvent]
) -> AsyncIterator[AgentStreamEvent]:
    """A tool's arguments and result are left out, since the output may go to a browser."""
    async for event in events:
        if isinstance(event, TOOL_EVENTS):
            chunk = {"type": "tool", "id": f"{prefix}-{event.tool_call_id}"}
            if isinstance(event, messages.FunctionToolCallEvent):
                await ctx.emit(chunk | {"name": event.part.tool_name})
            else:
                outcome = getattr(event.part, "outcome", "retry")
                await ctx.emit(chunk | {"type": "tool_end", "outcome": outcome})
        yield event


def _asks_anew(last: messages.ModelMessage) -> bool:
    """False if the model goes on with a paused answer, or replaces one that was refused."""
    is_refusal = any(isinstance(part, messages.RetryFeedbackPart) for part in last.parts)
    return last.kind == "request" and not is_refusal


def _text_of(event: AgentStreamEvent) -> str:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return ""
