"""Agents in handlers. Under `Harness(replay=True)`, each runs from the top after every call."""

import asyncio
import re
import subprocess
import sys
from contextlib import aclosing
from dataclasses import replace
from datetime import timedelta

import pytest
import sqlalchemy
from pydantic_ai import Agent, ModelHTTPError, ModelMessage, ModelRetry, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelRateLimitError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import FunctionToolset
from sqlalchemy.ext.asyncio import create_async_engine

from sluicegate import Context, Service
from sluicegate.pydantic_ai import Approval, Approvals, Durability
from sluicegate.testing import Harness
from tests.support.agents import Script, asked, failing, serving, tool
from tests.support.servers import ROOT, serve
from tests.support.trees import run, waiting


async def replayed(handler, *input, **options):
    service = Service()
    service.task(name="handler", **options)(handler)
    async with Harness(service, replay=True) as harness:
        task = await harness.run("handler", *input)
        return task, [each.name for each in await service.steps(task.id)]


async def chunks(service, id):
    return [each.value async for each in service.output(id)]


def test_sluicegate_does_not_import_pydantic_ai():
    code = "import sys, sluicegate.testing, sluicegate.cli; print('pydantic_ai' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"


# Steps


@pytest.mark.parametrize("stream", [False, True])
async def test_each_model_call_and_tool_call_is_a_step_that_runs_once(stream):
    model, called = Script([tool("add", "a", n=1), tool("add", "b", n=2)], [tool("echo")]), []
    agent = Agent(model, capabilities=[Durability(stream=stream)])
    agent.tool_plain(name="echo")(lambda: called.append("echo") or "echoed")

    @agent.tool_plain
    async def add(n: int) -> int:
        called.append(n)
        return n + 10

    async with Harness(service := serving(agent), replay=True) as harness:
        task = await harness.run("ask", "go")
        names = {each.name for each in await service.steps(task.id)}
    assert (task.result, model.calls, called) == ("11 12 echoed", 3, [1, 2, "echo"])
    assert service.state.runs > 5
    calls = ["1/model", "1/add/a", "1/add/b", "2/model", "2/echo/echo", "3/model", "stamps"]
    expected = {f"agent-1/{each}" for each in calls}
    assert names >= expected if stream else names == expected


async def test_tools_run_in_parallel(address):
    agent = Agent(Script([tool("meet", "a"), tool("meet", "b")]), capabilities=[Durability()])
    barrier = asyncio.Barrier(2)

    @agent.tool_plain
    async def meet() -> str:
        await barrier.wait()
        return "met"

    async with serving(agent, address) as service:
        assert (await run(service, "ask", "go")).result == "met met"


async def test_an_agent_runs_several_times_in_one_handler():
    model = Script(str.upper)
    agent = Agent(model, name="shout", capabilities=[Durability()])

    async def handler() -> list[str]:
        first = await agent.run("a")
        others = await asyncio.gather(agent.run("b"), agent.run("c"), agent.run("d", run_id="mine"))
        return [each.output for each in (first, *others)]

    task, names = await replayed(handler)
    assert (task.result, model.calls) == (["A", "B", "C", "D"], 4)
    assert {each.split("/")[0] for each in names} == {"mine", "shout-1", "shout-2", "shout-3"}


async def test_a_replay_with_another_prompt_is_held_and_not_given_the_old_answer():
    agent, prompts = Agent(Script(str.upper), capabilities=[Durability()]), iter("abcdef")

    async def handler() -> str:
        return (await agent.run(next(prompts))).output

    with pytest.raises(RuntimeError, match="is held: the step 'agent-1/1/model' has other argum"):
        await replayed(handler)


@pytest.mark.parametrize("stream", [False, True])
async def test_every_replay_has_the_same_messages_so_a_step_can_take_them(stream):
    agent, seen = Agent(Script([tool("one")]), capabilities=[Durability(stream=stream)]), set()
    agent.tool_plain(name="one")(lambda: 1)

    async def handler(ctx: Context) -> list[int]:
        first = await agent.run("a")
        second = await agent.run("b", message_history=first.all_messages())
        seen.add(second.all_messages_json())
        count = await ctx.step("save", len, second.all_messages())
        await ctx.delay("rest", 1)
        return [count, len(second.new_messages())]

    task, _ = await replayed(handler)
    assert (task.result, len(seen)) == ([8, 4], 1)


async def through_run_stream(agent):
    async with agent.run_stream("go") as streamed:
        return await streamed.get_output()


async def through_run_stream_events(agent):
    async with agent.run_stream_events("go") as events:
        return [each async for each in events][-1].result.output


async def through_iter(agent):
    async with agent.iter("go") as nodes:
        return [each async for each in nodes][-1].data.output


@pytest.mark.parametrize("way", [through_run_stream, through_run_stream_events, through_iter])
async def test_each_way_to_run_an_agent_is_durable(way):
    agent, service = refunding([tool("refund", order=1)], stream=True), Service(":memory:")
    service.configure(linger=0)

    @service.task
    async def ask() -> str:
        return await way(agent)

    async with service:
        await service.submit(ask, id="a")
        await waiting(service, "a", "signal")
        [approval] = await asked(service, "a", 1)
        await service.signal("a", "approval", Approval(approval["id"], True))
        assert (await service.result("a"), agent.model.calls) == ("refunded-1", 2)


async def test_a_tool_that_asked_the_model_to_retry_or_timed_out_does_not_run_again():
    agent = Agent(Script([tool("picky")], [tool("slow")], "done"), capabilities=[Durability()])
    called = []

    @agent.tool_plain
    def picky() -> None:
        called.append("picky")
        raise ModelRetry("try something else")

    @agent.tool_plain(timeout=0.01)
    async def slow() -> None:
        called.append("slow")
        await asyncio.Event().wait()

    async with Harness(serving(agent), replay=True) as harness:
        assert ((await harness.run("ask", "go")).result, called) == ("done", ["picky", "slow"])


async def test_a_history_goes_on_through_restarts():
    agent = Agent(Script(str.upper), capabilities=[Durability(stream=True)])
    service = Service()

    @service.task
    async def chat(ctx: Context, history: list[ModelMessage]) -> int:
        result = await agent.run("hi", message_history=history)
        if len(history) < 4:
            await ctx.restart(result.all_messages())
        return len(result.new_messages())

    async with Harness(service, replay=True) as harness:
        task = await harness.run(chat, [])
        assert task.result == 2
        assert len({each["id"] for each in await chunks(service, task.id)}) == 3


@pytest.mark.parametrize("durable", [True, False])
async def test_a_tool_calls_another_agent(durable):
    inner_model = Script(str.upper, tokens=100)
    inner = Agent(inner_model, name="inner", capabilities=[Durability()])
    calls = [tool("delegate", "a", text="x"), tool("delegate", "b", text="y")]
    outer = Agent(Script(calls, tokens=1), name="outer", capabilities=[Durability()])

    @outer.tool(**{} if durable else {"durable": False})
    async def delegate(run: RunContext, text: str) -> str:
        return (await inner.run(text, usage=run.usage)).output

    async def handler() -> list:
        result = await outer.run("go")
        return [result.output, result.usage.output_tokens]

    task, names = await replayed(handler)
    assert (task.result, inner_model.calls) == (["X Y", 202], 2)
    assert "outer-1/1/delegate/a" + ("" if durable else "/inner-1/1/model") in names


async def test_outside_a_task_and_inside_a_step_it_is_a_plain_agent():
    agent = Agent(Script([tool("one")]), capabilities=[Approvals(), Durability(stream=True)])
    agent.tool_plain(name="one")(lambda: 1)

    async def answer() -> str:
        return (await agent.run("go")).output

    async def handler(ctx: Context) -> str:
        return await ctx.step("whole", answer)

    task, names = await replayed(handler)
    assert (await answer(), task.result, names) == ("1", "1", ["whole"])


async def test_a_plain_def_handler_runs_an_agent():
    model = Script([tool("one")])
    agent = Agent(model, capabilities=[Durability()])
    agent.tool_plain(name="one")(lambda: 1)

    def handler(ctx: Context) -> str:
        output = asyncio.run(agent.run("go")).output
        ctx.blocking.delay("rest", 0.01)
        return output

    task, names = await replayed(handler)
    assert (task.result, model.calls, len(names)) == ("1", 2, 5)


@pytest.mark.parametrize("id", ["x" * 500, "a\0b\n", "trailing "])
async def test_any_id_of_a_tool_call_makes_a_name(id):
    agent = Agent(Script([tool("one", id)]), capabilities=[Durability()])
    agent.tool_plain(name="one")(lambda: 1)
    async with Harness(serving(agent), replay=True) as harness:
        assert (await harness.run("ask", "go")).result == "1"


async def test_tools_that_would_not_be_steps_are_refused():
    agent = Agent(Script("done"), capabilities=[Durability()])

    async def handler() -> None:
        await agent.run("go", toolsets=[FunctionToolset([lambda: 1], id="late")])

    task, _ = await replayed(handler)
    assert "cannot be added at runtime" in task.error.message


async def test_an_event_handler_sees_each_event_once():
    seen = []

    async def note(run, events):
        seen.extend([each.event_kind async for each in events if "tool" in each.event_kind])

    durability = Durability(stream=True, event_stream_handler=note)
    agent = Agent(Script([tool("one", "a"), tool("one", "b")]), capabilities=[durability])
    agent.tool_plain(name="one")(lambda: 1)
    async with Harness(serving(agent), replay=True) as harness:
        assert (await harness.run("ask", "go")).result == "1 1"
    assert sorted(seen) == ["function_tool_call"] * 2 + ["function_tool_result"] * 2


# Failures


async def test_a_model_call_is_retried_when_the_provider_says():
    busy = ModelHTTPError(429, "m", headers={"retry-after": "600"})
    agent = Agent(Script(failing(busy, OSError())), capabilities=[Durability()])
    async with Harness(service := serving(agent)) as harness:
        task = await harness.run("ask", "go")
        step, _ = await service.steps(task.id)
    assert (task.result, task.attempt, step.tries) == ("done", 1, 3)
    assert task.ended_at - task.accepted_at >= timedelta(seconds=600)


async def test_a_rejected_call_is_not_retried_and_a_retry_of_the_task_makes_only_that_call():
    model = Script([tool("one")], failing(ModelHTTPError(400, "m", "bad")))
    agent = Agent(model, capabilities=[Durability()])
    agent.tool_plain(name="one")(lambda: 1)
    async with Harness(service := serving(agent, retries=1)) as harness:
        task = await harness.run("ask", "go")
        first, _ = await service.attempts(task.id)
    assert (task.result, first.error.type, model.calls) == ("done", "ModelHTTPError", 3)


async def test_an_error_keeps_its_class_and_fields_on_every_run():
    busy = ModelHTTPError.for_category(
        ModelRateLimitError, status_code=429, model_name="m", body={"why": "slow"}
    )
    models = [Script(failing(busy)) for _ in range(3)]
    alone = Agent(models[0], capabilities=[Durability(retries=0)])
    chain = Agent(FallbackModel(*models[1:]), capabilities=[Durability(retries=0)])
    seen = []

    async def handler(ctx: Context) -> None:
        with pytest.raises(ModelHTTPError) as one:
            await alone.run("go")
        with pytest.raises(FallbackExceptionGroup) as group:
            await chain.run("go")
        seen.extend([one.value, *group.value.exceptions])
        await ctx.delay("rest", 1)

    task, _ = await replayed(handler)
    assert (task.state, len(seen) > 3) == ("Succeeded", True)
    assert {(type(each), str(each), each.body["why"]) for each in seen} == {
        (type(busy), str(busy), "slow")
    }


async def test_a_tool_is_tried_once_unless_it_has_options():
    agent = Agent(Script([tool("patient")], [tool("plain")]), capabilities=[Durability()])
    patient, plain = failing(OSError(), OSError()), failing(OSError("down"))
    agent.tool_plain(name="patient", metadata={"sluicegate": {"retries": 2}})(lambda: patient(""))
    agent.tool_plain(name="plain")(lambda: plain(""))
    async with Harness(service := serving(agent)) as harness:
        task = await harness.run("ask", "go")
        tries = [each.tries for each in await service.steps(task.id)]
    assert (task.error.type, task.error.message, tries) == ("OSError", "down", [1, 3, 1, 1])


async def test_a_cancel_reaches_a_running_tool_at_once(address):
    agent = Agent(Script([tool("hang")]), capabilities=[Durability()])
    started, cleaned = asyncio.Event(), []

    @agent.tool_plain
    async def hang() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    service = serving(agent, address)
    service.configure(kill_after=3600)
    async with service:
        await service.submit("ask", "go", id="a")
        await started.wait()
        await service.cancel("a")
        task = await service.wait("a")
    assert (task.state, task.cleanup, cleaned) == ("Cancelled", "finished", [True])


# Output


def shown(chunks):
    """What a reader shows."""
    texts = {}
    for chunk in chunks:
        if chunk["type"] in ("start", "text"):
            texts[chunk["id"]] = texts[chunk["id"]] + chunk["text"] if "text" in chunk else ""
    return list(texts.values())


async def test_text_and_tools_go_to_the_output_once():
    model = Script([tool("one")], failing(OSError(), then="Hello"))
    agent = Agent(model, capabilities=[Durability(stream=True, retries=0)])
    inner = Agent(Script([tool("two")], "Aside"), capabilities=[Durability(stream=True)])
    inner.tool_plain(name="two")(lambda: 2)

    @agent.tool_plain
    async def one() -> str:
        return (await inner.run("go")).output

    async with Harness(service := serving(agent, retries=1), replay=True) as harness:
        task = await harness.run("ask", "go")
        output = await chunks(service, task.id)
    assert (task.attempt, shown(output)) == (2, ["", "Hello"])
    began, ended = (each for each in output if each["type"].startswith("tool"))
    assert began == {"type": "tool", "id": ended["id"], "name": "one"}
    assert ended == {"type": "tool_end", "id": began["id"], "outcome": "success"}


@pytest.mark.parametrize("cause", ["error", "fallback", "shutdown"])
async def test_a_reader_can_tell_when_an_answer_starts_again(address, cause):
    is_read, tries = asyncio.Event(), []

    async def stream(messages, info):
        tries.append(None)
        if len(tries) == 1:
            yield "Half"
            await is_read.wait()
            raise ModelHTTPError(500, "m")
        yield "Whole"

    model, spare = FunctionModel(stream_function=stream), FunctionModel(stream_function=stream)
    durability = Durability(
        stream=True, models={"spare": spare}, retries=int(cause == "error"), backoff=0
    )
    agent = Agent(model, capabilities=[*[ModelFallback(spare)] * (cause == "fallback"), durability])
    service = serving(agent, address)
    service.configure(grace=0)
    async with service:
        await service.submit("ask", "go", id="a")
        async with aclosing(service.output("a")) as output:
            assert [(await anext(output)).value["type"] for _ in "12"] == ["start", "text"]
        if cause != "shutdown":
            is_read.set()
            await service.wait("a")
    async with serving(agent, address) as service:
        output = await chunks(service, "a")
    assert [each.get("text") for each in output] == [None, "Half", None, "Whole"]
    assert shown(output) == ["Whole"]


async def test_a_kill_in_mid_stream_makes_only_that_call_again(address):
    arguments = "tests.support.streaming", "--store", address
    async with Service(address).connect() as service:
        with serve(*arguments, cwd=ROOT, HANGS="1") as first:
            first.http.post("/tasks", json={"id": "a", "kind": "ask", "input": "go"})
            async with aclosing(service.output("a")) as output:
                while "text" not in (await anext(output)).value:
                    pass
            first.kill()
        with serve(*arguments, cwd=ROOT) as second:
            assert await service.result("a") == "Half and whole"
            second.kill()
        output = await chunks(service, "a")
    called = [re.findall(r"called (\w+)", each.output) for each in (first, second)]
    assert called == [["model", "tool", "model"], ["model"]]
    types = [each["type"] for each in output]
    assert types[:7] == ["start", "tool", "tool_end", "start", "text", "start", "text"]
    assert shown(output) == ["", "Half and whole"]


# Waits


def refunding(*calls, stream=False, **options):
    capabilities = [Approvals(**options), Durability(stream=stream)]
    agent = Agent(Script(*calls), capabilities=capabilities)

    @agent.tool_plain(requires_approval=True)
    async def refund(order: int) -> str:
        return f"refunded-{order}"

    return agent


@pytest.mark.parametrize("stream", [False, True])
async def test_an_approval_leaves_memory_and_outlasts_the_node(address, stream):
    agent = refunding([tool("refund", "a", order=1), tool("refund", "b", order=2)], stream=stream)
    async with serving(agent, address, signals={"approval": Approval}) as service:
        await service.submit("ask", "go", id="a")
        await waiting(service, "a", "signal")
        one, two = await asked(service, "a", 2)
    assert one == {"type": "approval", "id": one["id"], "name": "refund", "args": {"order": 1}}
    async with serving(agent, address, signals={"approval": Approval}) as service:
        await service.signal("a", "approval", Approval(two["id"], False, "too much"))
        await service.signal("a", "approval", {"id": one["id"], "approved": True})
        assert await service.result("a") == "refunded-1 too much"
        types = [each["type"] for each in await chunks(service, "a")]
    assert (types.count("approval"), types.count("approval_end"), agent.model.calls) == (2, 2, 2)


async def test_a_second_click_approves_nothing_else_and_silence_denies():
    agent = refunding([tool("refund", order=1)], [tool("refund", order=2)], timeout=3600)
    async with Harness(service := serving(agent), replay=True) as harness:
        task = await harness.until_signal(await harness.start("ask", "go"), "approval")
        [first] = await asked(service, task.id, 1)
        for _ in "12":
            await harness.signal(task, "approval", Approval(first["id"], True))
        assert (await harness.finish(task)).result == "refunded-1 Nobody approved it in time."


async def test_runs_side_by_side_each_get_their_own_approval():
    agent, service = refunding(lambda prompt: [tool("refund", order=int(prompt))]), Service()

    @service.task
    async def both() -> list[str]:
        return [each.output for each in await asyncio.gather(agent.run("1"), agent.run("2"))]

    async with Harness(service, replay=True) as harness:
        task = await harness.start(both)
        for count in (1, 2):
            last = (await asked(service, task.id, count))[-1]
            answer = Approval(last["id"], last["args"] == {"order": 2}, "no")
            await harness.signal(task, "approval", answer)
        assert (await harness.finish(task)).result == ["no", "refunded-2"]


async def test_a_resume_token_names_a_signal(address):
    tokens = []
    hand_over = HandleDeferredToolCalls(lambda run, requests, token: tokens.append(token))
    agent = Agent(Script([tool("one")]), capabilities=[hand_over, Durability()])
    agent.tool_plain(name="one", requires_approval=True)(lambda: 1)
    async with serving(agent, address) as service:
        await service.submit("ask", "go", id="a")
        await waiting(service, "a", "signal")
        await service.signal(*tokens[0].split("/"), {"approvals": {"one": True}})
        assert (await service.result("a"), len(tokens)) == ("1", 1)


async def test_tools_sleep_and_receive_out_of_memory(address):
    model = Script([tool("sleep"), tool("listen")])
    agent = Agent(model, capabilities=[Durability()])

    @agent.tool_plain(durable=False)
    async def sleep() -> str:
        await Context.current().delay("nap", 0.01)
        return "slept"

    @agent.tool_plain(durable=False)
    async def listen() -> str:
        return await Context.current().receive("word", str)

    async with serving(agent, address) as service:
        await service.submit("ask", "go", id="a")
        await waiting(service, "a", "signal")
        await service.signal("a", "word", "heard")
        assert (await service.result("a"), model.calls) == ("slept heard", 2)
        assert service.state.runs > 1


async def test_the_pause_before_a_poll_of_a_background_job_is_a_durable_delay():
    cancelled = []

    class Background(WrapperModel):
        async def request(self, *arguments):
            response = await super().request(*arguments)
            return replace(response, state="suspended") if model.calls == 1 else response

        def continuation_delay(self, response):
            return 86_400

        async def cancel_suspended_response(self, response):
            cancelled.append(response)

    agent = Agent(Background(model := Script("begun", "done")), capabilities=[Durability()])
    async with Harness(serving(agent), replay=True) as harness:
        task = await harness.run("ask", "go")
    assert (task.state, model.calls, cancelled) == ("Succeeded", 2, [])
    assert task.ended_at - task.accepted_at >= timedelta(days=1)


async def test_a_timeout_around_a_run_is_durable():
    agent = refunding([tool("refund", order=1)])

    async def handler() -> None:
        async with asyncio.timeout(86_400):
            await agent.run("go")

    task, _ = await replayed(handler)
    assert task.error.type == "TimeoutError"


async def test_a_runs_own_timeout_counts_from_its_first_start():
    agent = Agent(Script("done"), capabilities=[Durability()])

    async def handler() -> str:
        return (await agent.run("go", timeout=3600)).output

    task, names = await replayed(handler)
    assert (task.result, names) == ("done", ["agent-1/start", "agent-1/1/model", "agent-1/stamps"])


async def test_a_durable_call_in_a_tool_that_is_a_step_is_told_what_to_do():
    agent = Agent(Script([tool("sleep")]), capabilities=[Durability()])

    @agent.tool_plain
    async def sleep() -> None:
        await Context.current().delay("nap", 1)

    async with Harness(serving(agent)) as harness:
        assert "declare it with durable=False" in (await harness.run("ask", "go")).error.message


async def test_a_tool_writes_exactly_once(postgres_store):
    url = sqlalchemy.make_url(postgres_store).set(drivername="postgresql+psycopg")
    database, model = create_async_engine(url), Script([tool("refund")], failing(OSError()))
    agent = Agent(model, capabilities=[Durability(retries=0)])

    async def insert(connection) -> None:
        await connection.exec_driver_sql("INSERT INTO refunds VALUES (1)")

    @agent.tool(durable=False)
    async def refund(run: RunContext) -> None:
        await Context.current().transaction(f"refund-{run.tool_call_id}", database.begin, insert)

    async with database.begin() as connection:
        await connection.exec_driver_sql("CREATE TABLE refunds (id integer)")
    async with serving(agent, postgres_store, retries=1, backoff=0) as service:
        task = await run(service, "ask", "go")
    async with database.connect() as connection:
        rows = (await connection.exec_driver_sql("SELECT * FROM refunds")).all()
    await database.dispose()
    assert (task.result, task.attempt, rows) == ("done", 2, [(1,)])
