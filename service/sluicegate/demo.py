"""The handlers that `sluicegate serve` runs when it is given none."""

import asyncio
import math
import string
from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from sluicegate import Context, Service

service = Service("sluicegate-demo.db")


class WordCount(Struct):
    words: int
    characters: int
    most_common: dict[str, int]


@service.task(default=True)
def count_words(text: str) -> WordCount:
    """Counts the words of a text."""
    words = (word.strip(string.punctuation + "“”‘’«»¿¡。…") for word in text.split())
    counts = Counter(word.casefold() for word in words if word)
    return WordCount(counts.total(), len(text), dict(counts.most_common(5)))


@service.task
async def countdown(ctx: Context, seconds: Annotated[int, Meta(ge=1, le=3600)] = 60) -> str:
    """Counts down, slowly enough to cancel by hand. Its cleanup takes a second."""
    try:
        for elapsed in range(seconds):
            ctx.progress(elapsed / seconds, f"{seconds - elapsed} s to go")
            await asyncio.sleep(1)
    finally:
        with ctx.shield():  # An await in cleanup is safe from a first cancel only under a shield.
            await asyncio.sleep(1)
    ctx.progress(1)
    return "lift-off"


@service.task(process=True)
def count_primes(ctx: Context, below: Annotated[int, Meta(ge=2, le=10**10)] = 5_000_000) -> int:
    """Counts primes by trial division, in a worker process."""
    found = 0
    for number in range(2, below):
        found += all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
        if number % 10_000 == 0:
            ctx.progress(number / below, f"{found:,} so far")
    ctx.progress(1)
    return found


@service.task
async def publish(ctx: Context, text: str = "One page. Another page. The last page.") -> int:
    """Makes a small tree: a child reads each sentence. Cancel it to see its undo run."""
    await ctx.add_undo("withdraw", withdraw)
    pages = await ctx.step("split", split_sentences, text)
    await ctx.emit(f"reading {len(pages)} pages")
    words = sum(await ctx.map("pages", read_page, pages))
    await ctx.emit(f"read {words} words")
    await ctx.delay("embargo", 3)
    await ctx.emit("published")
    return words


def split_sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in text.split(".") if sentence.strip()]


@service.task
async def read_page(text: str) -> int:
    """Counts the words of one page for `publish`, in a second."""
    await asyncio.sleep(1)
    return len(text.split())


@service.task
async def withdraw() -> str:
    """Undoes `publish`."""
    return "withdrawn"


@service.task
async def send_invoice(ctx: Context, number: Annotated[int, Meta(ge=1)], to: str = "sales") -> str:
    """Fails on its first attempt, so that there is something to retry."""
    if ctx.attempt == 1:
        raise ConnectionError("the mail server refused the connection")
    return f"sent invoice {number} to {to}"


@service.task
async def review(ctx: Context, title: str = "The annual report") -> str:
    """Waits up to a day for the signal `approval`, whose value is true or false."""
    await ctx.emit(f"waiting for a decision on {title}")
    return "approved" if await ctx.receive("approval", bool, timeout=86_400) else "rejected"
