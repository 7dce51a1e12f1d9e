"""Both stores do as the model does. For a longer search, set MODEL_SEEDS=50."""

import os

import pytest

from sluicegate.store.commands import ORDER, Emit, Park, Record, Signal, Spawn
from verification.model.check import check
from verification.model.reads import Model
from verification.model.workload import MIXES, Workload


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 1))))
@pytest.mark.parametrize("mix", MIXES)
async def test_a_store_answers_as_the_model_does(address, mix, seed):
    await check(address, MIXES[mix], seed)


def test_the_workload_sends_every_command_and_in_the_order_of_a_commit():
    model = Model(now=1)
    workload, sent = Workload(MIXES["everything"], 0, model), set()
    for _ in range(200):
        commands = workload.commit("node")
        model.commit("node", commands, {})
        types = list(map(type, commands))
        assert types == sorted(types, key=ORDER.index)
        sent.update(types)
    assert sent == set(ORDER) - {Record, Spawn, Emit, Park, Signal}
