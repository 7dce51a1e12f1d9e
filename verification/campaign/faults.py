"""What can happen to a node. Each fault leaves it running again."""

import asyncio
import resource
import time
from contextlib import suppress

from verification.campaign.episodes import OWN_IDS
from verification.campaign.work import HANG_TIMEOUT, NODE_TIMEOUT, Spell, Step, needs_a_process


async def kill(cluster, node, random):
    """One time in five, the other nodes that are at work and due for a kill die with it."""
    has_processes = node.runs_processes and node.forks.is_current
    if not (has_processes and await _catches_a_process(cluster, node, random)):
        cluster.due_for_a_kill.add(node)
        await _until_at_work(cluster, node, random)
        cluster.due_for_a_kill.remove(node)
    if not node.is_struck and random.random() < 0.2:
        for other in cluster.due_for_a_kill:
            if cluster.ledger.running[other.name]:
                other.strike()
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
        await node.kill("kill while starved")
    await node.start()


async def starve_past_lease(cluster, node, random):
    await _give_long_work(cluster, node, random, HANG_TIMEOUT)
    with node.starved(file_size=5_000):
        await asyncio.sleep(_past(HANG_TIMEOUT, random))


async def freeze_briefly(cluster, node, random):
    with node.frozen():
        await asyncio.sleep(random.uniform(0.05, NODE_TIMEOUT / 4))


async def freeze_past_lease(cluster, node, random):
    """A frozen process still holds its lock, and its keeper still runs, so it counts as alive."""
    await _give_long_work(cluster, node, random, HANG_TIMEOUT)
    with node.frozen():
        await asyncio.sleep(_past(HANG_TIMEOUT, random))


async def block_the_loop(cluster, node, random):
    await node.warm_keeper()
    with node.suffering("blocked loop"):
        await _keep_busy(cluster, node, random, "blocks-the-loop")


async def hold_the_gil(cluster, node, random):
    await node.warm_keeper()
    with node.suffering("held GIL"):
        await _keep_busy(cluster, node, random, "holds-the-gil")


async def reset(cluster, node, random):
    """Replies are held first, so that a commit happens and its answer is lost."""
    with node.suffering("reset"), node.proxy.holding("replies"):
        await asyncio.sleep(random.choice((0, 0.1, 0.3)))
        node.proxy.reset()


async def black_hole(cluster, node, random):
    """The keeper is cut off with its node, so the lease ends after NODE_TIMEOUT."""
    directions = random.choice((["requests"], ["replies"], ["requests", "replies"]))
    await _give_long_work(cluster, node, random, NODE_TIMEOUT)
    with node.suffering("black hole"), node.proxy.holding(*directions):
        await asyncio.sleep(_past(NODE_TIMEOUT, random))


async def restart_database(cluster, node, random):
    async with cluster.database_turn:
        with node.suffering("database restart"):
            await asyncio.to_thread(cluster.database.stop, random.choice(("immediate", "fast")))
            await asyncio.sleep(random.choice((0, 0.5, NODE_TIMEOUT)))
            await asyncio.to_thread(cluster.database.start)


async def fail_over(cluster, node, random):
    async with cluster.database_turn:
        with node.suffering("failover"):
            await cluster.fail_over(asyncio.sleep(random.choice((0, 0.1, 0.3, 0.3))))


async def upgrade(cluster, node, random):
    """From now on nodes start with today's code. Each waits until faults have ended the old."""
    with node.suffering("upgrade"):
        cluster.deploy()


# How many of each fault go with a hundred kills. There is always at least one.
_DISK = {starve: 3, starve_to_death: 3} if hasattr(resource, "prlimit") else {}
_SHARED = {terminate: 6, freeze_briefly: 3, freeze_past_lease: 2}
_BUSY = {block_the_loop: 2, hold_the_gil: 2}
_NETWORK = {reset: 8, black_hole: 2}
_BESIDE_KILLS = {
    "sqlite": {terminate: 4, **_DISK},
    "sqlite-shared": _SHARED | _BUSY | _DISK | ({starve_past_lease: 1} if _DISK else {}),
    "postgres": _SHARED | _BUSY | _NETWORK | {restart_database: 1},
    "failover": {terminate: 6, reset: 8, fail_over: 4},
    "sqlite-upgrade": {terminate: 10},
    "postgres-upgrade": {terminate: 10, reset: 8},
}


def deck(setup, kills, random, without=()):
    """The faults of a campaign, in the order in which they strike."""
    faults = [kill] * kills
    for fault, share in _BESIDE_KILLS[setup.removesuffix("-from-1")].items():
        if fault not in without:
            faults += [fault] * max(1, kills * share // 100)
    random.shuffle(faults)
    if "-upgrade" in setup:  # The last three are for any old nodes that are left.
        faults.insert(min(len(faults) // 3, 30), upgrade)
        faults += [kill] * 3
    return faults


async def _until_at_work(cluster, node, random):
    """Waits until the node has begun some tasks, and is in the middle of several."""
    ledger, began = cluster.ledger, time.monotonic()
    begun, running = random.randint(5, 50), random.randint(1, 8)
    while not node.is_struck and (waited := time.monotonic() - began) < 3 * NODE_TIMEOUT:
        await asyncio.sleep(random.uniform(0, 0.01))
        ledger.catch_up()
        if waited > 1:
            begun = running = 1
        if ledger.begun[node.name].total() >= begun and len(ledger.running[node.name]) >= running:
            return


async def _catches_a_process(cluster, node, random):
    """Waits until a process handler runs. It gives up once none has begun for a while."""
    task = {"id": f"long-{random.getrandbits(48):x}", "kind": "process", "priority": 2}
    await cluster.calls.submit(node, task | {"input": [Step(work=0.3)]})
    ledger, wanted = cluster.ledger, random.randint(1, 3)
    before, deadline = None, None
    while True:
        begun = sum(n for kind, n in ledger.begun[node.name].items() if needs_a_process(kind))
        if begun != before:
            before, deadline = begun, time.monotonic() + (1 if begun else 6)
        if begun >= wanted and any(map(needs_a_process, ledger.running[node.name].values())):
            return True
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)


async def _keep_busy(cluster, node, random, kind):
    """Another node may claim the task, so tasks are sent until this one has been busy with one."""
    seconds, begins_by = _past(NODE_TIMEOUT, random), time.monotonic() + 3 * NODE_TIMEOUT
    await _give_long_work(cluster, node, random, NODE_TIMEOUT)
    while time.monotonic() < begins_by:
        task = {"id": f"{OWN_IDS}busy-{random.getrandbits(48):x}", "kind": kind, "priority": 3}
        task["input"] = Spell(node.name, seconds, begins_by)
        answer = await cluster.calls.submit(node, task, wait=HANG_TIMEOUT)
        cluster.ledger.catch_up()
        if any((fact.event, fact.id) == ("busy", task["id"]) for fact in cluster.history.facts):
            return await cluster.calls.get(node, task["id"], wait=HANG_TIMEOUT)
        if not answer.task:
            await asyncio.sleep(0.1)


async def _give_long_work(cluster, node, random, lease):
    """Work that outlasts a lease, so the node has to stop it. A node claims what it is sent."""
    steps = [Step(work=lease + NODE_TIMEOUT / 2, cleanup=0.1, stubborn=random.random() < 0.5)]
    tasks = [
        {"id": f"long-{random.getrandbits(48):x}", "kind": kind, "input": steps, "priority": 2}
        for kind in ("coroutine", "thread", "process", "once", "limited")
    ]
    await cluster.calls.submit_batch(node, tasks)
    with suppress(TimeoutError):  # The node may be full, or its store may be out.
        async with asyncio.timeout(1):
            await cluster.ledger.sign_of_life(tasks[0]["id"], 1)


def _past(timeout, random):
    """Long enough for another node's heartbeat to find that the timeout has passed."""
    return timeout + random.uniform(0.15, 0.3) * NODE_TIMEOUT
