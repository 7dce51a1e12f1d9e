"""`Durability`, the capability that an agent is given."""

from collections.abc import Mapping
from copy import copy
from datetime import UTC, datetime
from typing import Any, Unpack

from pydantic_ai import ModelMessage, ModelResponse, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai import durable_exec as engine
from pydantic_ai.agent import AbstractAgent, AgentRunResult, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestContext

from sluicegate import Context, Suspended, step
from sluicegate.models.handlers import StepOptions
from sluicegate.pydantic_ai import inputs, output, steps
from sluicegate.pydantic_ai.names import Names, durable_context, recorded_key, scope, setting
from sluicegate.pydantic_ai.quotas import Quotas, Used
from sluicegate.pydantic_ai.waits import SignalWaiter

MODEL_RETRIES = 3


class Durability(engine.BaseDurabilityCapability[Any]):
    """Makes each model call and each tool call a step, when the agent runs in a handler.

    Outside a task, or inside a step, the agent runs as it would without this.

    Args:
        stream: Whether the text and the tool calls go to the task's output as they happen.
        models: Other model objects that a run may choose, by name.
        event_stream_handler: Gets the run's events inside steps, so a replay repeats none.
        name: Begins the names of the steps. The default is the agent's name, or `agent`.
        used: What a call has really used of a quota in `uses`, as a number or a function of its
            `RequestUsage`. The default is its total tokens.
        options: Those of `@step`, for the model calls. `retries` is 3 unless given. A function in
            `uses` gets the messages, and a name alone stands for an estimate of their tokens.

    Raises `TypeError` or `ValueError` if an option is not valid.
    """

    engine_spec = engine.DurabilityEngineSpec(
        engine_name="Sluicegate",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=engine.JSON_CODEC,
        serialization_failure=lambda error: UserError(f"the result cannot be stored: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        # Pydantic AI would run their tools outside steps, and so again on each replay.
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=steps.METADATA_KEY,
        control_flow_error_types=(Suspended,),
    )

    def __init__(
        self,
        *,
        stream: bool = False,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
        name: str | None = None,
        used: Used | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        handler = output.writing(event_stream_handler) if stream else event_stream_handler
        super().__init__(models=models, event_stream_handler=handler, name=name)
        options.setdefault("retries", MODEL_RETRIES)
        self._quotas = Quotas(options.pop("uses", None), used)
        step(**options)  # A bad option is refused here, and not at the first call.
        self._streams = stream
        self._steps = steps.Steps(
            options, self._quotas, has_event_handler=event_stream_handler is not None
        )

    @property
    def in_durable_context(self) -> bool:
        return durable_context() is not None

    @property
    def in_durable_unit(self) -> bool:
        return (ctx := Context.current()) is not None and ctx.in_step

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        named = copy(self)
        named.name = self.name or agent.name or "agent"
        return super(Durability, named).for_agent(agent)

    def get_durable_operation_backend(self) -> steps.Steps:
        return self._steps

    def get_default_run_id(self) -> str | None:
        ctx = durable_context()
        return Names.of(ctx).start_run(self.name) if ctx else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        if (ctx := durable_context()) is None:
            return None
        names = Names.of(ctx)
        return await ctx.step(names.take(f"{names.run(run_id)}/start"), _now)

    def external_event_waiter(self) -> SignalWaiter | None:
        ctx = durable_context()
        return SignalWaiter(ctx) if ctx else None

    async def durable_sleep(self, seconds: float) -> None:
        ctx = durable_context()
        assert ctx is not None  # Pydantic AI calls this only in a durable context.
        await ctx.delay(Names.of(ctx).take(f"{scope.get()}/sleep"), seconds)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if (task := durable_context()) is None:
            with setting(output.answers, None):  # A run that streams may have called this one.
                return await handler()
        names = Names.of(task)
        # A run that was given its own `run_id` cannot be mistaken for another, so needs no subject.
        if (path := names.run(ctx.run_id)) != ctx.run_id:
            names.subjects[ctx.run_id] = inputs.subject(ctx)
        answers = output.Answers(await recorded_key(task, f"{path}/id")) if self._streams else None
        with (
            setting(scope, path),
            setting(output.answers, answers),
            engine.replay_scope(),
        ):
            result = await super().wrap_run(ctx, handler=handler)
        await _keep_stamps(task, f"{path}/stamps", result.new_messages())
        return result

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        task = Context.current()
        if not (task and task.in_step and self._quotas.first):
            return await super().wrap_model_request(
                ctx, request_context=request_context, handler=handler
            )
        self._quotas.check_step()
        response = await handler(request_context)
        self._quotas.correct(task, response)
        return response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        task = durable_context()
        with setting(scope, Names.of(task).call(ctx, call.tool_name) if task else ""):
            return await super().wrap_tool_execute(
                ctx, call=call, tool_def=tool_def, args=args, handler=handler
            )


async def _keep_stamps(ctx: Context, path: str, messages: list[ModelMessage]) -> None:
    """Gives a replay's messages the first run's times and ids, so that a step can take them."""
    fields = [
        (each, field)
        for message in messages
        for each in (message, *message.parts)
        for field in ("timestamp", "run_id", "conversation_id")
        if hasattr(each, field)
    ]

    async def read() -> list[tuple[str, Any]]:
        return [(field, getattr(each, field)) for each, field in fields]

    recorded = await ctx.step(Names.of(ctx).take(path), read)
    # After a deploy, the messages may have other parts than those that were recorded.
    if [field for _, field in fields] == [field for field, _ in recorded]:
        for (each, field), (_, value) in zip(fields, recorded, strict=True):
            setattr(each, field, value)


async def _now() -> datetime:
    return datetime.now(UTC)
