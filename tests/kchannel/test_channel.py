import asyncio
import traceback

import pytest

from kchannel import (
    CONFLATED,
    UNLIMITED,
    Channel,
    ChannelCancelled,
    ChannelClosed,
    Overflow,
)
from tests.kchannel.support import cancel, drain, settle, start


class AsyncCallable:
    async def __call__(self, element): ...


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": -1}, ValueError, "use UNLIMITED"),
        ({"capacity": 1.5}, TypeError, "capacity"),
        ({"capacity": "3"}, TypeError, "capacity"),
        ({"capacity": None}, TypeError, "capacity"),
        ({"capacity": True}, TypeError, "capacity"),
        ({"overflow": "drop_oldest"}, TypeError, "overflow"),
        ({"capacity": CONFLATED, "overflow": Overflow.DROP_LATEST}, ValueError, "CONFLATED"),
        ({"on_undelivered": asyncio.sleep}, TypeError, "async def"),
        ({"on_undelivered": AsyncCallable()}, TypeError, "async def"),
        ({"on_undelivered": []}, TypeError, "callable"),
    ],
)
def test_bad_arguments_are_refused_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        Channel(**arguments)


def test_a_channel_needs_no_loop_and_outlives_one():
    channel = Channel[int](1)
    channel.try_send(1)

    async def exchange():
        await asyncio.gather(channel.send(2), channel.receive())

    asyncio.run(exchange())
    asyncio.run(exchange())
    assert drain(channel) == [2]


async def test_operations_that_need_not_wait_do_not_yield():
    channel, yielded = Channel(4), []
    asyncio.get_running_loop().call_soon(yielded.append, True)
    await channel.send(1)
    await channel.send_many([2, 3, 4])
    assert await channel.receive() == 1
    assert (await channel.receive_catching()).value == 2
    assert await anext(channel) == 3
    assert await channel.receive_many(5) == [4]
    assert not yielded


@pytest.mark.parametrize("element", [None, False, StopIteration(), ChannelClosed()])
async def test_any_object_is_an_element(element):
    channel = Channel()
    receiver = await start(channel.receive_catching())
    await channel.send(element)
    assert (await receiver).value is element


def test_results_tell_success_from_not_ready_from_closed():
    channel = Channel(1)
    empty, sent, full = channel.try_receive(), channel.try_send(0), channel.try_send(1)
    received = channel.try_receive()
    channel.close()
    closed = channel.try_receive()

    def flags(result):
        return bool(result), result.is_success, result.is_failure, result.is_closed, result.cause

    assert flags(sent) == flags(received) == (True, True, False, False, None)
    assert flags(empty) == flags(full) == (False, False, True, False, None)
    assert flags(closed) == (False, False, True, True, None)
    assert (sent.value, received.value) == (None, 0)
    with pytest.raises(RuntimeError, match="empty"):
        _ = empty.value
    with pytest.raises(ChannelClosed):
        _ = closed.value


async def test_close_still_delivers_the_buffer_and_waiting_senders():
    channel = Channel(1)
    await channel.send("buffered")
    sender = await start(channel.send("waiting"))
    assert channel.close()
    assert not channel.is_closed_for_receive
    assert [element async for element in channel] == ["buffered", "waiting"]
    await sender


@pytest.mark.parametrize("cause", [OSError(), TimeoutError(), ChannelClosed()])
async def test_the_cause_of_a_close_reaches_every_operation(cause):
    channel = Channel()
    channel.close(cause)
    for operation in channel.receive(), channel.send(1), anext(channel), channel.receive_many(2):
        with pytest.raises(type(cause)) as raised:
            await operation
        assert raised.value is cause
    assert (await channel.receive_catching()).cause is cause


async def test_raising_a_cause_again_does_not_lengthen_its_traceback():
    channel, lengths = Channel(), set()
    channel.close(OSError())
    for _ in range(3):
        with pytest.raises(OSError) as raised:
            await channel.receive()
        lengths.add(len(traceback.extract_tb(raised.value.__traceback__)))
    assert len(lengths) == 1


@pytest.mark.parametrize("method", ["close", "cancel"])
async def test_a_cancelled_error_as_the_cause_does_not_cancel_receivers(method):
    channel, cause = Channel(), asyncio.CancelledError()
    getattr(channel, method)(cause)
    with pytest.raises(ChannelCancelled) as raised:
        await channel.receive()
    assert raised.value.__cause__ is cause


@pytest.mark.parametrize("method", ["close", "cancel"])
@pytest.mark.parametrize("cause", ["done", ValueError])
def test_a_cause_must_be_an_exception_instance(method, cause):
    channel = Channel()
    with pytest.raises(TypeError, match="exception instance"):
        getattr(channel, method)(cause)
    assert not channel.is_closed_for_send


async def test_elements_of_cancelled_receivers_return_to_the_front_in_order():
    channel = Channel(1)
    receivers = [await start(channel.receive()) for _ in range(3)]
    await channel.send_many("abcd")
    await cancel(*reversed(receivers))
    assert drain(channel) == list("abcd")


async def test_nobody_is_told_closed_while_an_element_could_come_back():
    channel = Channel()
    first, second = await start(channel.receive()), await start(channel.receive())
    channel.try_send("last")
    channel.close()
    assert not channel.is_closed_for_receive
    assert not channel.try_receive().is_closed
    await cancel(first)
    assert await second == "last"
    assert channel.is_closed_for_receive


async def test_a_conflated_channel_prefers_a_newer_element_to_a_returned_one():
    channel = Channel(CONFLATED)
    receiver = await start(channel.receive())
    await channel.send_many(["old", "new"])
    await cancel(receiver)
    assert drain(channel) == ["new"]


async def test_asyncio_timeout_around_receive_loses_nothing():
    channel = Channel()

    async def receive():
        async with asyncio.timeout(None) as deadline:
            deadline.reschedule(0)  # fires just after the hand-off scheduled below
            await channel.receive()

    asyncio.get_running_loop().call_soon(channel.try_send, "element")
    with pytest.raises(TimeoutError):
        await receive()
    assert drain(channel) == ["element"]


def test_cancel_runs_every_callback_and_then_raises_their_errors():
    def fail(value):
        raise ValueError(value)

    channel = Channel(UNLIMITED, on_undelivered=fail)
    channel.invoke_on_close(lambda cause: fail("handler"))
    channel.try_send(1)
    channel.try_send(2)
    with pytest.raises(ExceptionGroup) as raised:
        channel.cancel()
    assert [error.args[0] for error in raised.value.exceptions] == [1, 2, "handler"]
    assert channel.is_closed_for_receive


@pytest.mark.parametrize("operation", ["send", "send_many", "receive"])
async def test_in_a_cancelled_task_a_callbacks_error_goes_to_the_loop(operation):
    def fail(element):
        raise ValueError(element)

    logged = []
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: logged.append(context["exception"].args[0]))
    channel = Channel(on_undelivered=fail)
    if operation == "receive":
        task = await start(channel.receive())
        channel.try_send("a")
    else:
        task = await start(channel.send("a") if operation == "send" else channel.send_many("ab"))
    await cancel(task)
    assert logged == (["a", "b"] if operation == "send_many" else ["a"])


def test_the_close_handler_runs_once_with_the_first_cause():
    channel, causes, cause = Channel(), [], OSError()
    channel.invoke_on_close(causes.append)
    channel.close(cause)
    channel.close()
    channel.cancel()
    assert causes == [cause]
    with pytest.raises(RuntimeError, match="already"):
        channel.invoke_on_close(print)


def test_a_close_handler_given_late_runs_at_once():
    channel, causes = Channel(), []
    channel.cancel()
    channel.invoke_on_close(causes.append)
    assert [type(cause) for cause in causes] == [ChannelCancelled]


async def test_len_repr_and_counts_describe_the_channel():
    channel = Channel(1)
    assert channel
    await channel.send(1)
    senders = [await start(channel.send(n)) for n in (2, 3)]
    senders[0].cancel()
    assert (len(channel), channel.waiting_senders, channel.waiting_receivers) == (1, 1, 0)
    assert repr(channel) == (
        "<Channel open capacity=1 buffered=1 waiting_senders=1 waiting_receivers=0>"
    )
    await cancel(*senders)


@pytest.mark.parametrize("timeout", [0, -1, 0.001])
async def test_a_timeout_transfers_nothing_and_reports_nothing(timeout):
    reported = []
    channel = Channel(on_undelivered=reported.append)
    with pytest.raises(TimeoutError):
        await channel.send("mine", timeout=timeout)
    assert not channel.try_receive()
    for receive in channel.receive, channel.receive_catching:
        with pytest.raises(TimeoutError):
            await receive(timeout=timeout)
    with pytest.raises(TimeoutError):
        await channel.receive_many(2, timeout=timeout)
    assert not channel.try_send("nobody waits")
    assert reported == []


async def test_a_timeout_of_zero_does_what_needs_no_waiting():
    channel = Channel(1)
    await channel.send(1, timeout=0)
    assert await channel.receive(timeout=0) == 1


async def test_racing_timeouts_agree_on_what_was_transferred():
    channel, sent, received = Channel(), [], []

    async def send(element):
        await channel.send(element, timeout=0.001)
        sent.append(element)

    async def receive(delay):
        await asyncio.sleep(delay)
        received.append(await channel.receive(timeout=0.001))

    for element in range(30):
        await asyncio.gather(send(element), receive(element / 15000), return_exceptions=True)
    assert sent == received
    assert sent


def test_an_operation_that_ends_in_time_cancels_its_timer():
    async def timers_left():
        channel = Channel()
        await asyncio.gather(channel.receive(timeout=3600), channel.send(1))
        return [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()]

    assert asyncio.run(timers_left()) == []


async def test_receive_many_takes_the_buffer_then_waiting_senders_up_to_its_limit():
    channel = Channel(2)
    senders = [await start(channel.send(n)) for n in range(5)]
    assert await channel.receive_many(4) == [0, 1, 2, 3]
    assert await channel.receive_many(4) == [4]
    await asyncio.gather(*senders)


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.5, TypeError)])
async def test_a_bad_limit_takes_nothing(limit, error):
    channel = Channel(1)
    await channel.send(1)
    with pytest.raises(error):
        await channel.receive_many(limit)
    assert len(channel) == 1


async def test_a_close_lets_send_many_finish_one_element_and_reports_the_rest():
    reported = []
    channel = Channel(2, on_undelivered=reported.append)
    sender = await start(channel.send_many(range(5)))
    channel.close()
    assert drain(channel) == [0, 1, 2]
    with pytest.raises(ChannelClosed):
        await sender
    assert reported == [3, 4]


async def test_a_consumers_block_cancels_the_channel_on_exit():
    reported = []
    channel = Channel(on_undelivered=reported.append)
    sender = await start(channel.send_many([1, 2, 3]))
    with channel.consume():
        assert await channel.receive() == 1
        await settle()
    with pytest.raises(ChannelCancelled):
        await sender
    assert reported == [2, 3]


def test_a_consumers_error_becomes_the_cause_that_senders_see():
    channel, error = Channel(), OSError()
    with pytest.raises(OSError), channel.consume():
        raise error
    assert channel.try_send(1).cause.__cause__ is error
