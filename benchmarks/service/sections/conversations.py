"""One conversation of very many turns, and an `ask` beside a submit and its result."""

import time
from statistics import mean, median

import uvloop

from sluicegate import Context, Service

from ..checks import check
from ..results import Measure, Target
from ..stores import POSTGRES, SQLITE

EARLY = 100  # A turn's time is the mean of as many turns, up to it.
SAMPLES = 100
PARKED_RECORDS = 200

TURN = Measure("One turn of a conversation", "ms")
STORED = Measure("The most that the conversation had stored", "KB")
ANSWER = Measure("From a call to its answer, median", "ms")
STORED_BYTES = """SELECT (SELECT sum(size) FROM journals) + (SELECT sum(size) FROM live)"""


def targets(size):
    for engine in (SQLITE, POSTGRES):
        yield Target(
            f"Turn {size.turns:,} over turn {EARLY}, {engine}",
            (TURN, f"{engine}, last"),
            over=[(TURN, f"{engine}, early")],
            at_most=1.5,
        )
        yield Target(
            f"Stored in the last quarter of the turns over the second, {engine}",
            (STORED, f"{engine}, quarter 4"),
            over=[(STORED, f"{engine}, quarter 2")],
            at_most=1.1,
        )
        for where, most in [("in memory", 2), ("parked", 5)]:
            yield Target(
                f"An ask of a task {where} over a submit and its result, {engine}",
                (ANSWER, f"{engine}, ask, {where}"),
                over=[(ANSWER, f"{engine}, submit and result")],
                at_most=most,
            )


def run(bench):
    for engine in bench.turns(bench.engines):
        with bench.store(engine) as store:
            uvloop.run(_ask(bench, store))
    for engine in bench.turns(bench.engines, rounds=1):
        with bench.store(engine) as store:
            uvloop.run(_converse(bench, store))


async def echo(text: str) -> str:
    return text


async def chat(ctx: Context, history: list[str]) -> None:
    while not ctx.should_restart:
        request = await ctx.request("say", str)
        history.append(await ctx.step(f"answer-{len(history)}", echo, request.value))
        await request.reply(history[-1])
    await ctx.restart(history[-50:])


async def parrot(ctx: Context, steps: int) -> None:
    for number in range(steps):
        await ctx.step(f"step-{number}", echo, "")
    while True:
        request = await ctx.request("say", str)
        await request.reply(request.value)


def _service(store):
    service = Service(store.address, grace=0)
    for handler in (echo, chat, parrot):
        service.task(handler)
    return service


async def _seconds_for(answer, text):
    began = time.perf_counter()
    check(await answer == text, f"{text!r} got another answer")
    return time.perf_counter() - began


async def _converse(bench, store):
    turns, seconds, sizes = bench.size.turns, [], []
    async with _service(store) as service:
        await service.submit(chat, [], id="chat")
        for turn in range(turns):
            seconds.append(
                await _seconds_for(service.ask("chat", "say", f"{turn:06}"), f"{turn:06}")
            )
            if turn % 20 == 0:
                sizes.append(float(store.value(STORED_BYTES)))
    bench.results.add(TURN, f"{store.engine}, early", 1000 * mean(seconds[:EARLY]))
    bench.results.add(TURN, f"{store.engine}, last", 1000 * mean(seconds[-EARLY:]))
    for quarter in range(4):
        part = sizes[quarter * len(sizes) // 4 : (quarter + 1) * len(sizes) // 4]
        bench.results.add(STORED, f"{store.engine}, quarter {quarter + 1}", max(part) / 1000)


async def _ask(bench, store):
    async def submit_and_result():
        return await service.result(await service.submit(echo, "hello"))

    seconds = {"submit and result": [], "ask, in memory": [], "ask, parked": []}
    async with _service(store) as service:
        await service.submit(parrot, 0, id="in memory")
        for _ in range(SAMPLES):
            seconds["submit and result"].append(await _seconds_for(submit_and_result(), "hello"))
        for _ in range(SAMPLES):
            asking = service.ask("in memory", "say", "hello")
            seconds["ask, in memory"].append(await _seconds_for(asking, "hello"))

        ids = [f"parked-{number}" for number in range(SAMPLES // 4)]
        for id in ids:
            await service.submit(parrot, PARKED_RECORDS - 1, id=id)
        await service.poll(until_idle=True)
        check(store.value("SELECT count(node) FROM live") == 0, "a task is still in memory")
        for id in ids:
            asking = service.ask(id, "say", "hello")
            seconds["ask, parked"].append(await _seconds_for(asking, "hello"))
            await service.poll()
    for name, samples in seconds.items():
        bench.results.add(ANSWER, f"{store.engine}, {name}", 1000 * median(samples))
