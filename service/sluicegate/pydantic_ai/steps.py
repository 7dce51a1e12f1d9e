"""Runs each of Pydantic AI's durable operations as a step."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_ai import ModelMessage, ModelResponse, RunContext, RunUsage, ToolsetTool
from pydantic_ai import durable_exec as engine
from pydantic_ai.exceptions import UserError

from sluicegate import Context, DoNotRetry, step
from sluicegate.pydantic_ai import failures, inputs, output
from sluicegate.pydantic_ai.names import Names, durable_context, scope, setting
from sluicegate.pydantic_ai.quotas import Quotas

METADATA_KEY = "sluicegate"

Options = Mapping[str, Any]
Operation = engine.DurableOperation[Any, Any, Any]


@dataclass
class Steps(engine.DurableOperationBackend[Options]):
    model_options: Options
    quotas: Quotas
    has_event_handler: bool  # Without one of the user's, most events need no step.

    def bind(self, operation: Operation) -> "BoundOperation":
        return BoundOperation(self, operation)

    def config_for_tool(
        self, operation: Operation, *, tool: object | None, tool_name: str
    ) -> Options | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        options: Options | Literal[False] = (metadata or {}).get(METADATA_KEY, {})
        return options

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        """The time, as this only has to rise with each try. A count would restart after a wait."""
        return time.time_ns() // 1_000_000


class BoundOperation(engine.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, steps: Steps, operation: Operation) -> None:
        self._steps, self._operation = steps, operation

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        ctx, id = durable_context(), self.operation.operation_id
        is_unheard = isinstance(id, engine.EventStreamHandlerId) and not (
            self._steps.has_event_handler or isinstance(params.event, output.TOOL_EVENTS)
        )
        if is_unheard:
            return None
        if ctx is None:
            return await self.operation.handler(params)
        if isinstance(id, engine.ModelRequestId):
            return await self._call_model(ctx, params)
        if isinstance(id, engine.ModelCompactMessagesId):
            return await self._metered_step(ctx, params, params.request_context.messages)
        if self.operation.config_role == "model":
            return await self._step(ctx, params, self._steps.model_options)
        is_call = isinstance(id, engine.ToolsetCallToolId)
        return await self._step(ctx, params, config if is_call else None)

    async def _call_model(self, ctx: Context, request: engine.ModelRequestParams) -> Any:
        answers = output.answers.get()
        with setting(output.answer_id, answers.id(request) if answers else None):
            result = await self._metered_step(ctx, request, request.messages)
        if answers:
            answers.note_answered(request)
        return result

    async def _metered_step(self, ctx: Context, params: Any, messages: list[ModelMessage]) -> Any:
        quotas = self._steps.quotas

        async def call(params: Any) -> Any:
            result = await self.operation.handler(params)
            is_bare = isinstance(result, ModelResponse)  # A stream's may come with its output mode.
            quotas.correct(ctx, result if is_bare else result.response)
            return result

        options = {**self._steps.model_options, "uses": quotas.uses(messages) or None}
        return await self._step(ctx, params, options, call, quotas.first)

    async def _step(
        self,
        ctx: Context,
        params: Any,
        options: Options | None,
        handler: Callable[[Any], Awaitable[Any]] | None = None,
        quota: str | None = None,
    ) -> Any:
        operation = replace(self.operation, handler=handler) if handler else self.operation
        has_run = False
        run: RunContext[Any] | None = getattr(params, "run_context", getattr(params, "ctx", None))
        names, what = Names.of(ctx), _label(self.operation, params)
        name = names.take(names.call(run, what) if run else f"{scope.get()}/{what}")

        async def perform(about: object) -> dict[str, Any]:
            nonlocal has_run
            has_run = True
            try:
                with engine.durable_unit_scope():
                    return await _record_of(operation, params)
            except Exception as error:
                if carrier := failures.carry(error, quota):
                    raise carrier from error
                raise

        # `about` is the step's argument, so a replay that numbers its agent runs differently is
        # held, and does not hand one run the answers of another.
        about = (run.prompt, names.subjects.get(run.run_id)) if run else None
        function = step(perform, **options) if options else perform
        try:
            recorded = await ctx.step(name, function, about)
        except failures.Carrier as carrier:
            # The cause tells a retry of the task which step to run again.
            raise failures.rebuild(carrier.description) from carrier
        finally:
            engine.record_durable_unit(executed=has_run)
        if "deps" in recorded and not has_run:
            inputs.check_kept(params.name, recorded["deps"], params.ctx.deps)
        if "usage" in recorded:
            params.ctx.usage.incr(engine.JSON_CODEC.load(RunUsage, recorded["usage"]))
        return self.operation.result_codec.load(recorded["result"])


async def _record_of(operation: Operation, params: Any) -> dict[str, Any]:
    handler, codec = operation.handler, operation.result_codec
    if not isinstance(params, engine.ToolsetCallToolParams | engine.DynamicToolsetCallToolParams):
        return {"result": codec.dump(await handler(params))}
    # An agent that the tool calls adds to `usage`. A replay skips the tool, so the record has that.
    before, usage = copy(params.ctx.usage), copy(params.ctx.usage)
    deps = inputs.state(params.ctx.deps)
    try:
        result = await handler(replace(params, ctx=replace(params.ctx, usage=usage)))
    except DoNotRetry as error:
        if "was called inside the step" in str(error):
            raise UserError(
                f"the tool {params.name!r} is a step, so it can make no durable call of its own:"
                " make it an async def, and declare it with durable=False"
            ) from error
        raise
    record = {"result": codec.dump(result)}
    if usage != before:
        record["usage"] = engine.JSON_CODEC.dump(RunUsage, usage - before)
    if changes := inputs.changed(deps, params.ctx.deps):
        record["deps"] = changes
    return record


def _label(operation: Operation, params: Any) -> str:
    """The part of a step's name that says what it does. Stored tasks depend on these."""
    match operation.operation_id:
        case engine.ModelRequestId():
            return "model"
        case engine.ToolsetCallToolId():
            return str(params.name)
        case engine.ToolsetValidateToolArgumentsId():
            return f"{params.name}.validate"
        case engine.EventStreamHandlerId():
            call_id = getattr(params.event, "tool_call_id", None)
            return "/".join(filter(None, [params.event.event_kind, call_id]))
        case other:
            return engine.JournalOperationNamer("").operation_name(other).lstrip("_")
