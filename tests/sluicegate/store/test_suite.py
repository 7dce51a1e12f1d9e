"""What every store must do. Each test runs on SQLite and on PostgreSQL."""

import asyncio
from contextlib import AsyncExitStack

import msgspec
import pytest

from sluicegate.models.filters import Filter
from sluicegate.models.tasks import TaskState
from sluicegate.models.time import to_micros
from sluicegate.store.commands import NodeKind, UnsuccessfulRun
from tests.support.clock import Clock
from tests.support.stores import PRUNE_LIMIT, TIMEOUT, StoreNode, failed, new, succeeded

MEGABYTE = msgspec.json.encode("x" * 10**6).decode()


class Cluster:
    def __init__(self, address, clock, stack):
        self._address, self.clock, self._stack = address, clock, stack

    async def join(self, name, *offers, retention=0):
        store = self.clock.create_store(self._address, name, lambda: None)
        await store.open()
        node = StoreNode(store, offers, retention)
        self._stack.push_async_callback(store.close)
        self._stack.push_async_callback(node.commit, leaving=True)
        await node.beat()
        return node

    async def outlast_silent_nodes(self, survivor):
        for _ in range(5):
            self.clock.advance(TIMEOUT / 4)
            await survivor.beat()


@pytest.fixture
async def cluster(address):
    async with AsyncExitStack() as stack:
        yield Cluster(address, await Clock(address).install(), stack)


@pytest.fixture
async def node(cluster):
    return await cluster.join("one")


async def test_admission_fills_the_room_in_order_and_still_knows_old_ids(node):
    await node.add(new("old"), capacity=3)
    receipt = await node.add(new("x"), new("old"), new("y"), new("z"), capacity=3)
    assert (set(receipt.stored), receipt.known) == ({"x", "y"}, {"old"})
    assert await node.get("z") is None
    assert (await node.add(new("old"), capacity=3)).known == {"old"}


async def test_running_tasks_hold_no_slot_and_retries_are_never_refused(node):
    await node.add(new("x"), capacity=1)
    [claim] = await node.claim()
    assert (await node.add(new("y"), capacity=1)).stored == {"y": 0}
    await node.settle(failed(claim, retry_in=0))
    assert (await node.store.summary()).counts == [("a", "Queued", 2)]


async def test_capacity_is_exact_when_nodes_race(cluster):
    nodes = [await cluster.join(f"n{n}") for n in range(4)]
    receipts = await asyncio.gather(
        *(
            each.add(*(new(f"{n}-{i}") for i in range(7)), capacity=10)
            for n, each in enumerate(nodes)
        )
    )
    assert sum(len(receipt.stored) for receipt in receipts) == 10


@pytest.mark.parametrize(
    "offer", [NodeKind("a", max_running=3), NodeKind("a", max_starts=3, period=10**9)]
)
async def test_a_limit_holds_when_nodes_race_for_its_last_slot(cluster, offer):
    nodes = [await cluster.join(f"n{n}", offer) for n in range(4)]
    await nodes[0].add(*(new(str(n)) for n in range(20)))
    assert sum(map(len, await asyncio.gather(*(each.claim(2) for each in nodes)))) == 3


async def test_payloads_and_ids_come_back_whole(node):
    value = {"nul": "\0", "big": 2**80, "script": "日本語 🎉", "quote": "'\"\\"}
    text, task_id = msgspec.json.encode(value).decode(), "naïve '\"\\%_ 🎉"
    await node.add(new(task_id, input=text, note='"\\u0000"'))
    [claim] = await node.claim()
    assert (claim.id, claim.input) == (task_id, text)
    await node.settle(succeeded(claim, text))
    task = await node.get(task_id)
    assert (task.input, task.result, task.note) == (value, value, "\0")


async def test_higher_priority_first_then_oldest_across_kinds(cluster):
    node = await cluster.join("one", NodeKind("a"), NodeKind("b"))
    await node.add(
        new("low", priority=-1),
        new("1", "b"),
        new("2"),
        new("high", "b", priority=5),
        new("3", "b"),
    )
    assert await node.claim_ids(3) == ["high", "1", "2"]
    assert await node.claim_ids(3) == ["3", "low"]


async def test_a_kind_with_no_node_waits_and_says_so(cluster, node):
    assert (await node.add(new("x", "b"))).waits == {}
    assert await node.claim() == []
    assert (await node.get("x")).waiting.reason == "node"
    assert await (await cluster.join("two", NodeKind("b"))).claim_ids() == ["x"]


async def test_a_delayed_task_is_claimed_at_its_time_and_not_before(cluster, node):
    due = cluster.clock.now + to_micros(60)
    await node.add(new("delay", delay=60), new("at", run_at=due), new("past", run_at=1))
    assert (await node.commit()).poll.due_at == due
    cluster.clock.advance(59.999999)
    assert await node.claim_ids() == ["past"]
    assert (await node.get("delay")).waiting.reason == "time"
    cluster.clock.advance(0.000001)
    assert await node.claim_ids() == ["delay", "at"]


async def test_a_key_runs_its_tasks_one_at_a_time_in_order_whatever_their_priority(node):
    await node.add(new("1", key="k"), new("2", key="k"), new("3", key="k", priority=9))
    await node.add(new("other", key="j"))
    first, _other = await node.claim()
    assert (await node.get("3")).waiting.reason == "key"
    await node.settle(succeeded(first))
    [second] = await node.claim()
    await node.settle(failed(second))
    assert [first.id, second.id, *await node.claim_ids()] == ["1", "2", "3"]


async def test_a_task_keeps_its_key_while_it_waits_to_be_retried(cluster, node):
    await node.add(new("1", key="k"), new("2", key="k"))
    await node.settle(failed(*await node.claim(), retry_in=5))
    assert await node.claim() == []
    cluster.clock.advance(5)
    assert await node.claim_ids() == ["1"]


async def test_an_explicit_retry_waits_for_the_key_then_goes_first(node):
    await node.add(*(new(name, key="k") for name in "123"))
    await node.settle(failed(*await node.claim()))
    [second] = await node.claim()
    assert await node.claim(retries=["1"]) == []
    await node.settle(succeeded(second))
    assert await node.claim_ids() == ["1"]


async def test_cancelling_queued_tasks_passes_their_key_on(node):
    await node.add(*(new(name, key="k") for name in "1234"))
    assert await node.claim_ids(cancels=["2", "1", "4"]) == ["3"]


async def test_a_kind_at_its_limit_blocks_no_other_and_cancelling_still_counts(cluster):
    node = await cluster.join("one", NodeKind("a", max_running=1), NodeKind("b"))
    await node.add(new("a1"), new("a2"), new("b1", "b"))
    first, other = await node.claim(2)
    assert (other.id, (await node.get("a2")).waiting.reason) == ("b1", "limit")
    assert await node.claim(cancels=["a1"]) == []
    assert await node.claim_ids(outcomes=[succeeded(first)]) == ["a2"]


async def test_a_rate_holds_in_every_window_and_outlives_its_node(cluster):
    offer = NodeKind("a", max_starts=3, period=to_micros(10))
    node = await cluster.join("one", offer)
    await node.add(*(new(str(n)) for n in range(9)))
    await node.settle(*map(succeeded, await node.claim(2)))
    cluster.clock.advance(6)
    await node.settle(*map(succeeded, await node.claim()))
    await node.commit(leaving=True)

    node = await cluster.join("two", offer)
    assert (await node.beat(slots=9)).poll.due_at == cluster.clock.now + to_micros(4)
    assert (await node.get("3")).waiting.reason == "rate"
    cluster.clock.advance(4)
    assert await node.claim_ids() == ["3", "4"]


async def test_process_kinds_share_the_process_slots(cluster):
    node = await cluster.join("one", NodeKind("p", True), NodeKind("q", True), NodeKind("a"))
    await node.add(new("p1", "p"), new("q1", "q"), new("p2", "p"), new("q2", "q"), new("a1"))
    assert await node.claim_ids(process_slots=2) == ["p1", "q1", "a1"]
    assert await node.claim_ids(process_slots=0) == []


async def test_a_stored_cancel_beats_every_outcome_but_success(node):
    await node.add(*(new(name) for name in ["won", "failed", "retry", "unstarted"]))
    won, lost, retry, unstarted = claims = await node.claim()
    receipt = await node.commit(cancels=[claim.id for claim in claims])
    assert sorted(receipt.poll.cancelling) == [(claim.seq, claim.claim) for claim in claims]
    given_back = UnsuccessfulRun(unstarted.seq, unstarted.claim)
    await node.settle(succeeded(won), failed(lost), failed(retry, retry_in=1), given_back)
    tasks = [await node.get(claim.id) for claim in claims]
    assert [(task.state, task.cleanup, task.attempt) for task in tasks] == [
        ("Succeeded", "finished", 1),
        ("Cancelled", "finished", 1),
        ("Cancelled", "finished", 1),
        ("Cancelled", "not_started", 0),
    ]
    assert await node.claim(cancels=["won"]) == []
    assert await node.get("won") == tasks[0]


async def test_only_failed_and_cancelled_tasks_can_be_retried(node):
    await node.add(*(new(name) for name in ["ok", "bad", "running", "cancelled", "queued"]))
    ok, bad, _ = await node.claim(3)
    await node.commit(outcomes=[succeeded(ok), failed(bad)], cancels=["cancelled"])
    receipt = await node.commit(retries=["ok", "bad", "running", "cancelled", "queued", "none"])
    assert receipt.requeue == {"bad", "cancelled"}
    [again] = await node.claim(1)
    assert (again.id, again.attempt, again.failures) == ("bad", 2, 0)


async def test_a_silent_nodes_task_runs_elsewhere_and_its_late_writes_are_refused(cluster, node):
    other = await cluster.join("two")
    await node.add(new("x"))
    [stale] = await node.claim()
    await cluster.outlast_silent_nodes(other)
    [fresh] = await other.claim()
    assert (fresh.attempt, fresh.failures) == (2, 0)

    report = (stale.seq, stale.claim, '{"fraction":0.9}')
    await other.add(new("y"))
    late = await node.commit(outcomes=[failed(stale)], reports=[report], slots=1)
    assert (late.claim.tasks, (await node.beat()).poll.claims) == ([], [])
    task = await other.get("x")
    assert (task.state, task.progress) == ("Running", None)
    await other.settle(succeeded(fresh, '"theirs"'))
    await node.settle(succeeded(stale, '"ours"'))
    assert (await node.get("x")).result == "theirs"
    assert [each.outcome for each in await node.store.attempts("x")] == ["crashed", "succeeded"]


async def test_a_claim_on_a_pruned_task_never_fits_a_new_one_with_its_id(node):
    await node.add(new("x"))
    [old] = await node.claim()
    await node.commit(outcomes=[succeeded(old)], prunes=True)
    await node.add(new("x"))
    await node.claim()
    await node.settle(succeeded(old))
    assert (await node.get("x")).state == "Running"


async def test_after_an_outage_nobody_is_reaped_for_a_full_timeout(cluster, node):
    other = await cluster.join("two")
    await node.add(new("x"))
    await node.claim()
    cluster.clock.advance(3600)
    recovered = []
    for _ in range(6):
        recovered.append(len((await other.beat()).renew.crashes))
        cluster.clock.advance(TIMEOUT / 4)
    assert recovered == [0, 0, 0, 0, 0, 1]


async def test_what_a_crash_does_to_each_kind_of_task(cluster):
    offers = NodeKind("a"), NodeKind("once", rerun=False)
    survivor = await cluster.join("survivor")
    await survivor.add(new("poison"), new("once", "once"), new("cancelled"))
    states = []
    for life in range(3):
        victim = await cluster.join(f"victim{life}", *offers)
        await victim.claim()
        await victim.commit(cancels=["cancelled"])
        await cluster.outlast_silent_nodes(survivor)
        states.append((await survivor.get("poison")).state)
    assert states == ["Queued", "Queued", "Failed"]
    tasks = [await survivor.get(name) for name in ["poison", "once", "cancelled"]]
    assert [(task.state, task.cleanup, task.attempt, task.error.type) for task in tasks] == [
        ("Failed", "unknown", 3, "Crashed"),
        ("Failed", "unknown", 1, "Crashed"),
        ("Cancelled", "unknown", 1, "Crashed"),
    ]


async def test_only_the_last_twenty_unsuccessful_attempts_are_kept(node):
    assert await node.store.attempts("x") is None
    await node.add(new("x"))
    assert await node.store.attempts("x") == []
    for _ in range(25):
        await node.settle(failed(*await node.claim(), retry_in=0))
    await node.claim()
    attempts = await node.store.attempts("x")
    assert [each.number for each in attempts] == list(range(6, 27))
    assert (attempts[0].traceback, attempts[-1].outcome) == ("trace", None)


async def test_pruning_takes_only_expired_tasks_a_batch_at_a_time(cluster):
    node = await cluster.join("one", retention=10)
    ids = [str(n) for n in range(PRUNE_LIMIT + 1)]
    await node.add(new("queued"), new("recent"), *map(new, ids), cancels=ids)
    cluster.clock.advance(10)
    await node.commit(cancels=["recent"])
    pruned = [(await node.commit(prunes=True)).prune for _ in range(3)]
    assert pruned == [PRUNE_LIMIT, 1, 0]
    assert sorted((await node.store.summary()).counts) == [
        ("a", "Cancelled", 1),
        ("a", "Queued", 1),
    ]


@pytest.mark.parametrize(
    ("state", "kind", "expected"),
    [
        (None, None, "76543210"),
        (TaskState.CANCELLED, None, "541"),
        (None, "b", "7531"),
        (TaskState.QUEUED, "a", "620"),
        (TaskState.FAILED, None, ""),
    ],
)
async def test_pages_are_newest_first_with_no_gap_or_repeat(node, state, kind, expected):
    await node.add(*(new(str(n), "ab"[n % 2]) for n in range(8)), cancels=list("145"))
    seen, cursor = "", 2**63 - 1
    while cursor:
        page = await node.store.page(Filter(state, kind=kind), int(cursor), 2, "none")
        seen, cursor = seen + "".join(task.id for task in page.tasks), page.next_cursor
    assert seen == expected


async def test_the_census_ages_only_tasks_that_could_run(cluster, node):
    await node.add(new("later", delay=99), new("running"))
    await node.claim()
    cluster.clock.advance(1)
    await node.add(new("oldest"))
    cluster.clock.advance(2)
    await node.add(new("urgent", priority=1))
    summary = await node.store.summary()
    assert summary.oldest_ready == {"a": summary.now - to_micros(2)}
    assert [(each.id, each.running, each.kinds) for each in summary.nodes] == [("one", 1, ["a"])]


async def test_the_oldest_wait_is_not_hidden_by_a_retry_of_an_older_task(cluster, node):
    await node.add(new("retried"), *(new(str(n), priority=n % 2) for n in range(5)))
    await node.commit(cancels=["retried"])
    cluster.clock.advance(35)
    await node.commit(retries=["retried"])
    summary = await node.store.summary()
    assert summary.oldest_ready == {"a": summary.now - to_micros(35)}


async def test_a_clock_that_steps_back_holds_up_no_task_that_had_no_delay(cluster, node):
    await node.add(new("first", key="k"), new("second", key="k"), new("retried", key="j"))
    first, retried = await node.claim()
    await node.commit(outcomes=[failed(retried)], retries=["retried"])
    cluster.clock.advance(-3600)
    assert await node.claim_ids(outcomes=[succeeded(first)]) == ["second", "retried"]


async def test_large_inputs_are_claimed_a_few_at_a_time(node):
    await node.add(*(new(str(n), input=MEGABYTE) for n in range(5)))
    first, second = [(await node.beat(slots=100)).claim for _ in range(2)]
    assert (len(first.tasks), first.was_cut_short) == (4, True)
    assert (len(second.tasks), second.was_cut_short) == (1, False)


async def test_reads_and_prunes_take_large_tasks_a_few_at_a_time(node):
    ids = list("012345")
    await node.add(*map(new, ids))
    await node.settle(*(succeeded(claim, MEGABYTE) for claim in await node.claim()))
    first = await node.store.page(Filter(), 2**62, 50, "all")
    second = await node.store.page(Filter(), int(first.next_cursor), 50, "all")
    assert [[task.id for task in page.tasks] for page in (first, second)] == [[*"5432"], [*"10"]]
    assert len((await node.store.page(Filter(), 2**62, 50, "none")).tasks) == 6
    stored = await node.store.get(ids)
    assert [bytes(stored[each].task.result).decode() for each in ids] == [MEGABYTE] * 6
    assert [(await node.commit(prunes=True)).prune for _ in range(3)] == [4, 2, 0]


@pytest.mark.parametrize("culprits", [{"75"}, {"0", "99", "150"}])
async def test_of_the_tasks_on_a_node_that_keeps_dying_only_the_culprits_fail(cluster, culprits):
    """The healthy tasks are slow: none finishes beside a culprit."""
    observer = await cluster.join("observer", NodeKind("other"))
    await observer.add(*(new(str(n)) for n in range(151)))
    deaths, victim = 0, await cluster.join("victim")
    while True:
        claims = []
        while more := await victim.claim(100 - len(claims) or -1):
            claims += more
        if not claims:
            break
        if culprits & {claim.id for claim in claims}:
            deaths += 1
            await victim.commit(leaving=True)  # With tasks left, this is what a death does.
        else:
            await victim.settle(*map(succeeded, claims))
    lost = await observer.store.page(Filter(TaskState.FAILED), 2**62, 200, "none")
    assert {task.id for task in lost.tasks} == culprits
    assert deaths <= 10 * len(culprits)


async def test_one_crash_slows_nothing(node):
    await node.add(*(new(str(n)) for n in range(100)))
    await node.claim()
    await node.commit(leaving=True)
    assert len(await node.claim()) == 100
