"""A conversation that restarts every third turn. With `DIES_AFTER_A_REPLY`, its node is killed."""

import asyncio
import os
import signal

from sluicegate import Context, Handlers, Service
from sluicegate.store.commands import Reply
from sluicegate.store.interface import Receipt

handlers = Handlers()


@handlers.task
async def chat(ctx: Context, said: list[str]) -> None:
    for _ in range(3):
        request = await ctx.request("say", str)
        said.append(request.value)
        await request.reply({"said": said, "by": os.getpid()})
    # The receive may take a signal that the new input lacks.
    await asyncio.gather(ctx.receive("say"), ctx.restart(said))


service = Service(node_timeout=1, kill_after=0.2)
service.include(handlers)

if os.environ.get("DIES_AFTER_A_REPLY"):
    read = Receipt.read

    def read_or_die(now, commands, results):
        if Reply in map(type, commands):
            os.kill(os.getpid(), signal.SIGKILL)
        return read(now, commands, results)

    Receipt.read = read_or_die
