"""What can happen to a node. Each fault leaves it running again."""

import asyncio
import resource

from verification.campaign.work import NODE_TIMEOUT, Step


async def kill(cluster, node, random):
    await node.kill()
    await node.start()


async def terminate(cluster, node, random):
    await node.terminate()
    await node.start()


async def starve(cluster, node, random):
    with node.starved(file_size=random.choice((5_000, 70_000, 300_000))):
        await asyncio.sleep(random.uniform(0.2, 0.8))


async def starve_to_death(cluster, node, random):
    """Recovery then meets a torn log, in which no refused commit may come back to life."""
    with node.starved(file_size=random.choice((70_000, 300_000, 1_000_000))):
        await asyncio.sleep(random.uniform(0.1, 0.4))
        await node.kill()
    await node.start()


async def starve_past_lease(cluster, node, random):
    await _give_long_work(cluster, node, random)
    with node.starved(file_size=5_000):
        await asyncio.sleep(_past_lease(random))


async def freeze_briefly(cluster, node, random):
    with node.frozen():
        await asyncio.sleep(random.uniform(0.05, NODE_TIMEOUT / 4))


async def freeze_past_lease(cluster, node, random):
    await _give_long_work(cluster, node, random)
    with node.frozen():
        await asyncio.sleep(_past_lease(random))


async def reset(cluster, node, random):
    """Replies are held first, so that a commit happens and its answer is lost."""
    with node.suffering("reset"), node.proxy.holding("replies"):
        await asyncio.sleep(random.choice((0, 0.1, 0.3)))
        node.proxy.reset()


async def black_hole(cluster, node, random):
    directions = random.choice((["requests"], ["replies"], ["requests", "replies"]))
    await _give_long_work(cluster, node, random)
    with node.suffering("black hole"), node.proxy.holding(*directions):
        await asyncio.sleep(_past_lease(random))


async def restart_database(cluster, node, random):
    async with cluster.database_turn:
        with node.suffering("database restart"):
            await asyncio.to_thread(cluster.database.stop, random.choice(("immediate", "fast")))
            await asyncio.sleep(random.choice((0, 0.5, NODE_TIMEOUT)))
            await asyncio.to_thread(cluster.database.start)


# How many of each fault go with a hundred kills. There is always at least one.
_DISK = {starve: 8, starve_to_death: 5} if hasattr(resource, "prlimit") else {}
_FREEZES = {freeze_briefly: 8, freeze_past_lease: 8}
_BESIDE_KILLS = {
    "sqlite": {terminate: 8, **_DISK},
    "sqlite-shared": {terminate: 15, **_DISK, **_FREEZES}
    | ({starve_past_lease: 4} if _DISK else {}),
    "postgres": {terminate: 15, **_FREEZES, reset: 20, black_hole: 8, restart_database: 3},
}


def deck(setup, kills, random):
    """The faults of a campaign, in the order in which they strike."""
    faults = [kill] * kills
    for fault, share in _BESIDE_KILLS[setup].items():
        faults += [fault] * max(1, kills * share // 100)
    random.shuffle(faults)
    return faults


async def _give_long_work(cluster, node, random):
    """Work that outlasts a lease, so the node has to stop it. A node claims what it is sent."""
    steps = [Step(work=1.5 * NODE_TIMEOUT, cleanup=0.1, stubborn=random.random() < 0.5)]
    tasks = [
        {"id": f"long-{random.getrandbits(48):x}", "kind": kind, "input": steps, "priority": 2}
        for kind in ("coroutine", "thread", "process", "once", "limited")
    ]
    await cluster.calls.submit_batch(node, tasks)


def _past_lease(random):
    return random.uniform(1.15, 1.4) * NODE_TIMEOUT
