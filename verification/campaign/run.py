"""One campaign: clients and faults together, then the audit. And the figures of its history."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from random import Random

from verification.campaign import faults
from verification.campaign.audit import Audit
from verification.campaign.chat_rules import tries_with_a_slot
from verification.campaign.checker import check
from verification.campaign.clients import Clients
from verification.campaign.cluster import STALL, cluster
from verification.campaign.episodes import EPISODES, Episodes
from verification.campaign.evidence import Evidence, more_at_once_than
from verification.campaign.history import grouped
from verification.campaign.isolation_rules import busy_spells
from verification.campaign.work import QUOTA_LIMIT, needs_a_process

SUBMITTERS = 3  # for each node
FOLLOWERS = 2
BETWEEN_EPISODES = 3.0

_BULK_VERBS = ("retry_many", "cancel_many", "delete_many")
_BUCKETS = {0: "none", 1: "1", 4: "2 to 4", 9: "5 to 9", 19: "10 to 19", math.inf: "20 or more"}


async def run_campaign(
    setup, folder, forks, *, seed, kills, tasks, bug="", without=(), report=lambda line: None
):
    """Returns the history of at least that many kills and accepted tasks.

    The seed fixes the faults and each client's dice. How they interleave is up to the machine.
    """
    deck = faults.deck(setup, kills, Random(seed), without)
    turns = iter(enumerate(deck, 1))
    share = tasks / len(deck)

    async def keep_striking(node):
        for turn, fault in turns:
            random = Random(f"{seed} fault {turn}")
            clients.goal = (turn + 1) * share  # ahead of the fault, so that it lands in a burst
            if not await _has_accepted(nodes, turn * share):
                return
            while audit.is_behind:
                await asyncio.sleep(0.1)
            await fault(nodes, node, random)
            if turn % 50 == 0:
                report(f"fault {turn} of {len(deck)}, {nodes.calls.accepted:,} tasks accepted")

    async def keep_playing(episode):
        while not nodes.is_current:
            await asyncio.sleep(0.1)
        random = Random(f"{seed} {episode.__name__}")
        while True:
            try:
                await episode(episodes)
            except TimeoutError:  # The run fails, but goes on, so that its history is checked.
                nodes.history.mishaps.append(f"{episode.__name__} waited in vain for an answer")
            with suppress(TimeoutError):
                return await asyncio.wait_for(is_over.wait(), random.uniform(0, BETWEEN_EPISODES))

    async with cluster(setup, folder, forks, bug=bug, declares=True) as nodes:
        clients, episodes, audit = Clients(nodes), Episodes(nodes, Random(seed)), Audit(nodes)
        is_over = asyncio.Event()
        await asyncio.gather(*(node.start() for node in nodes.nodes))
        async with asyncio.TaskGroup() as load:
            load.create_task(audit.keep_collecting(is_over))
            for episode in EPISODES:
                load.create_task(keep_playing(episode))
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
            is_over.set()
        await audit.close()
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
    tries = tries_with_a_slot(Evidence(history, excuse_frozen=True))
    caught = _caught_by_kills(history)
    return {
        "faults": Counter(fault.name for fault in history.faults),
        "kills, by the handlers that each caught running": Counter(
            _bucket(len(each)) for each in caught
        ),
        "handlers caught by kills": Counter(
            "process" if needs_a_process(kind) else kind.partition("-")[0]
            for each in caught
            for kind in each
        ),
        "handlers on a busy node": Counter(
            fault.name for fault, _, held in busy_spells(history) for _ in held
        ),
        "tasks taken from a living node": _taken_from_the_living(history),
        **{
            f"{verb} answers": Counter(
                " ".join(filter(None, (str(each.status or "none"), each.problem)))
                for each in history.answers
                if each.verb == verb
            )
            for verb in ("submit", "cancel", "get", "signal", "ask", "retry", *_BULK_VERBS)
        },
        "tasks": Counter(task.state for task in stored),
        "kinds": Counter(task.kind for task in stored),
        "cleanup": Counter(task.cleanup for task in stored),
        "attempts": Counter(attempt.ending or "died" for attempt in history.attempts),
        "errors": Counter(task.error.type for task in stored if task.error),
        "settings stored": Counter(each.field for each in history.settings if each.is_stored),
        "submits that led to another task": Counter(a.verb for a in history.answers if a.alias),
        "ticks skipped": Counter({view.name: view.skipped for view in history.schedules}),
        "pruned or deleted": Counter(history.stored[each].state for each in history.removed),
        "facts": Counter(fact.event for fact in history.facts),
        "steps that filled the quota": Counter(
            run.kind for run, _ in more_at_once_than(QUOTA_LIMIT - 1, tries)
        ),
        "excused on a frozen node": Counter(violation.rule for violation in excused),
    }


def _caught_by_kills(history):
    """For each plain kill, the kinds of the attempts that died of it."""
    died = grouped((each for each in history.attempts if not each.ending), lambda each: each.node)
    return [
        # An attempt that has been silent for longer was in a worker process that its node killed.
        [
            each.kind
            for each in died.get(fault.node, ())
            if not needs_a_process(each.kind) or each.last > fault.began - 0.1
        ]
        for fault in history.faults
        if fault.name == "kill"
    ]


def _taken_from_the_living(history):
    """By fault, the attempts that were interrupted as lost and were followed on another node."""
    lost = {(fact.id, fact.number) for fact in history.facts if fact.event == "lost"}
    attempts = grouped(history.attempts, lambda attempt: attempt.id)
    return Counter(
        fault.name
        for attempt in history.attempts
        if (attempt.id, attempt.number) in lost
        for fault in history.faults
        if fault.node == attempt.node
        and attempt.first < fault.began < attempt.last
        and any(
            each.number == attempt.number + 1
            and each.node != attempt.node
            and fault.began < each.first < fault.ended
            for each in attempts[attempt.id]
        )
    )


def _bucket(count):
    return next(name for most, name in _BUCKETS.items() if count <= most)
