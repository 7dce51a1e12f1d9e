"""An agent's waits for a person or another system, as waits for a signal."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_ai.exceptions import UserError

from sluicegate import Context
from sluicegate.pydantic_ai.names import Names, durable_context, recorded_key, scope


@dataclass(frozen=True)
class Approval:
    """The value of the signal `approval`. The model is told the `reason` for a refusal."""

    id: str
    approved: bool
    reason: str | None = None


@dataclass
class Approvals(AbstractCapability[Any]):
    """Emits a chunk for each tool call that needs approval, and waits for its `Approval`.

    Once `timeout` passes with no signal, the calls that are left are denied. Outside a task, the
    calls are left to other capabilities. Raises `UserError` if the agent's calls are not steps.
    """

    timeout: float | timedelta | None = None

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not requests.approvals or Context.current() is None:
            return None
        if (task := durable_context()) is None or not ctx.durability.active:
            raise UserError(
                "an approval is a durable wait: give the agent Durability(), and run it in the"
                " handler or in a tool that has durable=False, not inside a step"
            )
        names, results = Names.of(task), DeferredToolResults()
        path = names.call(ctx, "approval")
        key = await recorded_key(task, f"{path}/id")

        async def announce(type: str, **fields: Any) -> None:
            """Outside a step, a new attempt would ask again for what has been answered."""

            async def emit() -> None:
                await task.emit({"type": type, **fields})

            await task.step(names.take(f"{path}/{type}"), emit)

        # The key keeps a second click from approving a later call that has the same id.
        pending = {f"{key}-{number}": call for number, call in enumerate(requests.approvals)}
        # A task has one mailbox, so runs take turns, or one would take another's answer.
        async with names.approving:
            for id, call in pending.items():
                await announce("approval", id=id, name=call.tool_name, args=call.args_as_dict())
            while pending:
                try:
                    answers = [await task.receive("approval", Approval, timeout=self.timeout)]
                except TimeoutError:
                    answers = [Approval(id, False, "Nobody approved it in time.") for id in pending]
                for answer in (each for each in answers if each.id in pending):
                    denial = ToolDenied(answer.reason) if answer.reason else False
                    call_id = pending.pop(answer.id).tool_call_id
                    results.approvals[call_id] = answer.approved or denial
                    await announce("approval_end", id=answer.id, approved=answer.approved)
        return results


@dataclass
class SignalWaiter(ExternalEventWaiter):
    """Serves `wait_for_external_event`. A token is a task's id, a slash and a signal's name."""

    ctx: Context

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        ctx, path = self.ctx, f"{scope.get()}/{name}"
        signal = f"event-{await recorded_key(ctx, path)}"

        async def hand_over() -> Any:
            return await ask(f"{ctx.id}/{signal}")

        answer: JsonValue = await ctx.step(Names.of(ctx).take(f"{path}/ask"), hand_over)
        try:
            return await ctx.receive(signal, timeout=timeout) if answer is None else answer
        except TimeoutError as error:
            raise ExternalEventError(f"No resolution arrived within {timeout}.") from error
