"""A conversation that restarts. Each turn has a step with retries and a quota, and a bill."""

import asyncio
import uuid
from contextlib import asynccontextmanager

from sluicegate import Context, StepFailed, step
from verification.campaign.ledger import write
from verification.campaign.tree_handlers import stretch
from verification.campaign.work import BYE, QUOTA_LIMIT, SAY, STEP_RETRIES, Chat


def declare(service):
    service.quota("model", limit=QUOTA_LIMIT)

    @asynccontextmanager
    async def begin():
        """It sends no ROLLBACK, which would hang in a black hole."""
        import asyncpg

        connection = await asyncpg.connect(service.settings.store)
        try:
            await connection.execute("BEGIN")
            yield connection
            await connection.execute("COMMIT")
        finally:
            connection.terminate()

    async def take_turn(ctx, message):
        try:
            await ctx.step(f"answer {message}", _answer, message)
        except StepFailed:
            write(ctx, "out of tries", message)
        if str(service.settings.store).startswith("postgres"):
            try:
                await ctx.transaction(f"bill {message}", begin, _add_charge, message)
            except StepFailed:  # The database may be out.
                write(ctx, "not billed", message)
            else:
                write(ctx, "billed", message)

    @service.task(name="tree-turn")
    async def lone_turn(mood: str, ctx: Context):
        """A turn with no request, which ordinary clients submit and cancel."""
        with stretch(ctx):
            await take_turn(ctx, f"{ctx.id}:{mood}")
        return ctx.attempt

    @service.task(name="tree-chat")
    async def converse(chat: Chat, ctx: Context):
        heard = [*chat.heard]
        with stretch(ctx, restarts=lambda: not heard[-1].endswith(BYE)):
            for _ in range(chat.turns):
                request = await ctx.request(SAY, str)
                heard.append(message := request.value)
                if not message.endswith(BYE):
                    await take_turn(ctx, message)
                # Each run gives another reply, and only the first may be seen.
                await request.reply([uuid.uuid4().hex, *heard])
                if message.endswith(BYE):
                    return ctx.attempt
        await ctx.restart(Chat(chat.turns, heard))


@step(retries=STEP_RETRIES, backoff=0.02, uses="model")
async def _answer(message):
    ctx, name = Context.current(), uuid.uuid4().hex
    write(ctx, "tried", message)
    for _ in range(3):
        write(ctx, "holding", name)
        await asyncio.sleep(0.02)
    write(ctx, "holding", name)
    if message.endswith("hopeless"):
        raise ConnectionError("as planned")


async def _add_charge(connection, message):
    await connection.execute("INSERT INTO charges VALUES ($1)", message)
    await asyncio.sleep(0.05)  # A kill should often find the transaction open.
