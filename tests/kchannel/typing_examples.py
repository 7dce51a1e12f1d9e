"""Checked by strict mypy, and never run. An `ignore` that is not needed fails the check."""

from collections.abc import Sequence
from typing import Literal, assert_type

from kchannel import (
    Channel,
    ChannelResult,
    ReceiveChannel,
    SendChannel,
    ThreadBridge,
    produce,
    select,
)


async def plain_operations(numbers: Channel[int]) -> None:
    assert_type(await numbers.receive(timeout=1), int)
    assert_type(await numbers.receive_many(8), list[int])
    assert_type(numbers.try_receive().value, int)
    assert_type(ThreadBridge(numbers).receive(), int)
    async for number in numbers:
        assert_type(number, int)
    await numbers.send("text")  # type: ignore[arg-type]


async def views(numbers: Channel[int]) -> None:
    narrower: SendChannel[bool] = numbers
    wider: ReceiveChannel[object] = numbers
    too_wide: SendChannel[object] = numbers  # type: ignore[assignment]
    too_narrow: ReceiveChannel[bool] = numbers  # type: ignore[assignment]
    await narrower.receive()  # type: ignore[attr-defined]
    await wider.send(1)  # type: ignore[attr-defined]
    assert_type(await too_narrow.receive_many(8), Sequence[bool])
    await too_wide.send(1)


async def select_narrows_by_index(
    numbers: ReceiveChannel[int], words: ReceiveChannel[str], output: SendChannel[bytes]
) -> None:
    match await select(numbers.on_receive(), words.on_receive_catching(), output.on_send(b"")):
        case 0, number:
            assert_type(number, int)
        case 1, word:
            assert_type(word, ChannelResult[str])
        case 2, nothing:
            assert_type(nothing, None)

    chosen = await select(numbers.on_receive(), words.on_receive(), default=None)
    assert_type(chosen, tuple[Literal[0], int] | tuple[Literal[1], str] | None)
    if chosen is not None and chosen[0] == 1:
        assert_type(chosen[1], str)

    output.on_send("text")  # type: ignore[arg-type]


async def select_over_any_number(channels: list[Channel[int]]) -> None:
    chosen = await select(*(channel.on_receive() for channel in channels), timeout=1)
    assert_type(chosen, tuple[int, int])


async def produce_infers_from_the_producer() -> None:
    async def count(channel: SendChannel[int]) -> None:
        await channel.send(1)

    async with produce(count) as numbers:
        assert_type(numbers, ReceiveChannel[int])
