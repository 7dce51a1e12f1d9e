"""Both stores find an error's type whatever it holds, and count sizes in bytes."""

import pytest

from sluicegate import Context, Service
from sluicegate.store import create_store
from sluicegate.store.commands import Emit, NewChunk, NewSignal, Prune, Record, Signal
from sluicegate.store.constants import BYTE_BUDGET
from tests.support.error_types import TYPES, assert_each_type_is_found, fail_as
from tests.support.stores import StoreNode, new, record, succeeded


async def test_any_type_of_error_is_found(address):
    service = Service(address)
    service.task(name="ends")(fail_as)
    service.task(name="waits", retries=1, backoff=3600)(fail_as)
    async with service:
        for number, name in enumerate(TYPES):
            for kind in ("ends", "waits"):
                await service.submit(kind, name, id=f"{kind}{number}")
        await service.poll(until_idle=True)
        await assert_each_type_is_found(service)


async def test_a_nul_in_the_type_of_an_error_fails_no_commit(address):
    class Named(type):
        __name__ = "a\0b"

    service = Service(address)

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> None:
        raise Named("Odd", (Exception,), {})

    async with service:
        task = await service.wait((await service.submit(work)).task.id, 60)
    assert (task.state, task.error.type) == ("Failed", "a\0b")


@pytest.mark.parametrize("what", ["chunk", "record", "signal"])
@pytest.mark.parametrize(("letter", "pruned"), [("é", 1), ("e", 2)])
async def test_a_prunes_budget_counts_the_bytes_of_a_journal(address, what, letter, pruned):
    value = f'"{letter * (BYTE_BUDGET // 2)}"'
    await (store := create_store(address, "node", None)).open()
    try:
        node = StoreNode(store)
        await node.add(new("large"), new("small"))
        large, small = await node.claim()
        await node.send(
            *{
                "chunk": (Emit, NewChunk(large.seq, large.claim, 1, None, 0, value)),
                "record": (Record, record(large, "step", value=value)),
                "signal": (Signal, NewSignal("large", "name", "id", value)),
            }[what]
        )
        await node.settle(succeeded(large))
        await node.settle(succeeded(small))
        assert (await store.commit([Prune(10)])).results == [pruned]
    finally:
        await store.close()
