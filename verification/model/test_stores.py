"""Both stores do as the model does. For a longer search, set MODEL_SEEDS=50."""

import os
from dataclasses import replace

import pytest

from sluicegate.store.commands import ORDER
from verification.model.check import check
from verification.model.reads import Model
from verification.model.schedule_check import MIX, ScheduleWorkload
from verification.model.tree_check import check_trees
from verification.model.tree_workload import TREE_MIXES, TreeWorkload
from verification.model.workload import MIXES

SEEDS = range(int(os.environ.get("MODEL_SEEDS", 1)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mix", MIXES)
async def test_a_store_answers_as_the_model_does(address, mix, seed):
    await check(address, MIXES[mix], seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mix", TREE_MIXES)
async def test_trees_keep_their_promises_and_answer_as_the_model_does(address, mix, seed):
    await check_trees(address, TREE_MIXES[mix], seed)


def test_the_workload_sends_every_command_and_in_the_order_of_a_commit():
    model = Model(now=1)
    mix = replace(
        TREE_MIXES["tenants"], calls=(*TREE_MIXES["tenants"].calls, "reply", "acquire", "free")
    )
    workload, sent = TreeWorkload(mix, 0, model), set()
    for _ in range(400):
        commands = workload.commit("node")
        model.commit("node", commands, {})
        types = list(map(type, commands))
        assert types == sorted(types, key=ORDER.index)
        sent.update(types)
    for seed in range(100):
        sent.update(map(type, ScheduleWorkload(MIX, seed, Model(now=1)).commit("node")))
    assert sent == set(ORDER)
