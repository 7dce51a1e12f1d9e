import pytest

from kchannel import Channel, ChannelCancelled, ChannelClosed, Overflow, select
from tests.kchannel.support import cancel, drain, start


@pytest.fixture
def reported():
    return []


@pytest.fixture
def pair(reported):
    channels = [Channel(on_undelivered=reported.append) for _ in range(2)]
    yield channels
    assert not any(channel._senders or channel._receivers for channel in channels)


async def test_the_first_ready_clause_in_the_order_given_is_the_only_one_to_happen():
    idle, first, second = Channel(), Channel(1), Channel(1)
    first.try_send("first")
    assert await select(idle.on_receive(), first.on_receive(), second.on_send(1)) == (1, "first")
    assert len(second) == 0


async def test_once_a_clause_has_won_the_others_take_nothing(pair, reported):
    a, b = pair
    selecting = await start(select(a.on_send("kept"), b.on_receive()))
    assert (a.waiting_senders, b.waiting_receivers) == (1, 1)
    assert b.try_send("won")
    assert not a.try_receive()
    a.cancel()
    assert await selecting == (1, "won")
    assert reported == []


async def test_two_selects_meet(pair):
    a, b = pair
    selecting = await start(select(a.on_receive(), b.on_send("from b")))
    assert await select(b.on_receive(), a.on_send("from a")) == (0, "from b")
    assert await selecting == (1, None)


async def test_a_default_or_a_timeout_leaves_every_element_with_the_caller(pair, reported):
    a, b = pair
    clauses = a.on_send(1), b.on_receive()
    assert await select(*clauses, default=None) is None
    for timeout in 0, 0.001:
        with pytest.raises(TimeoutError):
            await select(*clauses, timeout=timeout)
    assert reported == []


async def test_a_closed_channel_is_ready(pair):
    a, b = pair
    selecting = await start(select(a.on_receive(), b.on_receive_catching()))
    b.close()
    index, result = await selecting
    assert (index, result.is_closed) == (1, True)
    with pytest.raises(ChannelClosed):
        await select(a.on_receive(), b.on_receive())


async def test_a_send_clause_that_fails_reports_its_element_alone(pair, reported):
    a, b = pair
    selecting = await start(select(a.on_send("kept"), b.on_send("waiting")))
    b.cancel()
    with pytest.raises(ChannelCancelled):
        await selecting
    with pytest.raises(ChannelCancelled):
        await select(a.on_send("kept"), b.on_send("late"))
    assert reported == ["waiting", "late"]


async def test_a_send_clause_reports_what_it_drops(reported):
    channel = Channel(1, overflow=Overflow.DROP_LATEST, on_undelivered=reported.append)
    for element in 1, 2:
        await select(channel.on_send(element))
    assert (drain(channel), reported) == ([1], [2])


async def test_a_cancelled_select_reports_what_it_held(pair, reported):
    a, b = pair
    selecting = await start(select(a.on_send("unsent"), b.on_receive()))
    b.try_send("handed over")
    await cancel(selecting)
    assert reported == ["handed over", "unsent"]


async def test_with_no_callback_a_cancelled_select_puts_its_element_back():
    a, b = Channel(), Channel()
    selecting = await start(select(a.on_receive(), b.on_receive()))
    b.try_send("element")
    await cancel(selecting)
    assert drain(b) == ["element"]


@pytest.mark.parametrize("taken", [True, False])
async def test_one_object_offered_to_two_channels_has_one_fate(pair, reported, taken):
    a, b = pair
    element = object()
    selecting = await start(select(a.on_send(element), b.on_send(element)))
    received = drain(b) if taken else []
    await cancel(selecting)
    assert received + reported == [element]


async def test_a_meaningless_select_is_refused(pair):
    a, _ = pair
    with pytest.raises(ValueError, match="at least one"):
        await select()
    with pytest.raises(TypeError, match="on_receive"):
        await select(a)
    with pytest.raises(ValueError, match="only one clause"):
        await select(a.on_send(1), a.on_receive())
    with pytest.raises(ValueError, match="not both"):
        await select(a.on_receive(), timeout=1, default=None)
