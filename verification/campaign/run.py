"""One campaign: clients and faults together, then the audit. And the figures of its history."""

import asyncio
from collections import Counter
from random import Random

from verification.campaign import faults
from verification.campaign.checker import check
from verification.campaign.clients import Clients
from verification.campaign.cluster import STALL, cluster

SUBMITTERS = 6  # for each node
FOLLOWERS = 4


async def run_campaign(setup, folder, *, seed, kills, tasks, bug="", report=lambda line: None):
    """Returns the history of at least that many kills and accepted tasks.

    The seed fixes the faults and each client's dice. How they interleave is up to the machine.
    """
    deck = faults.deck(setup, kills, Random(seed))
    turns = iter(enumerate(deck, 1))
    share = tasks / len(deck)

    async def keep_striking(node):
        for turn, fault in turns:
            random = Random(f"{seed} fault {turn}")
            clients.goal = (turn + 1) * share  # ahead of the fault, so that it lands in a burst
            if not await _has_accepted(nodes, turn * share):
                return
            await asyncio.sleep(random.expovariate(1 / (0.1 * len(nodes.nodes))))
            await fault(nodes, node, random)
            if turn % 25 == 0:
                report(f"fault {turn} of {len(deck)}, {nodes.calls.accepted:,} tasks accepted")

    async with cluster(setup, folder, bug=bug) as nodes:
        clients = Clients(nodes)
        await asyncio.gather(*(node.start() for node in nodes.nodes))
        async with asyncio.TaskGroup() as load:
            for node in nodes.nodes:
                roles = [clients.keep_submitting] * SUBMITTERS + [
                    clients.keep_following
                ] * FOLLOWERS
                for number, role in enumerate(roles):
                    load.create_task(role(node, Random(f"{seed} client {node.place} {number}")))
            async with asyncio.TaskGroup() as strikes:
                for node in nodes.nodes:
                    strikes.create_task(keep_striking(node))
            clients.should_stop = True
        await nodes.audit()
    return nodes.history


async def _has_accepted(nodes, count):
    """Waits for the clients to get that far. A service that has stopped accepting is a mishap."""
    before, stalled = nodes.calls.accepted, 0.0
    while (accepted := nodes.calls.accepted) < count:
        before, stalled = accepted, stalled + 0.01 if accepted == before else 0
        if stalled > STALL:
            nodes.history.mishaps.append(f"nothing was accepted for {STALL:g} s")
            return False
        await asyncio.sleep(0.01)
    return True


def figures(history):
    """What a campaign went through, as counts under headings."""
    stored = history.stored.values()
    excused = set(check(history, excuse_frozen=False)) - set(check(history))
    return {
        "faults": Counter(fault.name for fault in history.faults),
        **{
            f"{verb} answers": Counter(
                " ".join(filter(None, (str(each.status or "none"), each.problem)))
                for each in history.answers
                if each.verb == verb
            )
            for verb in ("submit", "cancel", "get", "signal")
        },
        "tasks": Counter(task.state for task in stored),
        "kinds": Counter(task.kind for task in stored),
        "cleanup": Counter(task.cleanup for task in stored),
        "attempts": Counter(attempt.ending or "died" for attempt in history.attempts),
        "facts of trees": Counter(fact.event for fact in history.facts),
        "excused on a frozen node": Counter(violation.rule for violation in excused),
    }
