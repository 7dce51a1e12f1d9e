"""Pydantic AI's own suite for durable engines, with every cell expected to be supported."""

import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from sluicegate import Context, Service
from sluicegate.pydantic_ai import Durability


class Engine:
    """Each run is a task that fails once the agent has answered, so that a retry replays it."""

    name = "Sluicegate"

    def __init__(self, address):
        self.service = Service(address)
        self.service.configure(linger=0)
        self.service.task(name="run")(self._handle)
        self._ids = itertools.count()

    def durability(self):
        return Durability(backoff=0)

    async def run(self, agent, prompt):
        self._agent = agent
        submission = await self.service.submit("run", prompt, id=f"run-{next(self._ids)}")
        return await self._outcome(submission.task.id)

    async def recover(self, run, *, after=None):
        await self.service.retry(run.id, from_step=None if after is None else run.units[after])
        return await self._outcome(run.id)

    async def _handle(self, ctx: Context, prompt: str):
        try:
            self._output = (await self._agent.run(prompt)).output
        except Exception as error:
            self._output = error
        raise RuntimeError("as if the node had died")

    async def _outcome(self, id):
        self._output = None
        await self.service.wait(id)
        steps = await self.service.steps(id)
        names = {
            state: [each.name for each in steps if each.state == state]
            for state in ("succeeded", "failed")
        }
        return EngineRun(id, self._output, names["succeeded"], failed=names["failed"])


class TestSluicegate(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, address):
        engine = Engine(address)
        async with engine.service:
            yield engine
