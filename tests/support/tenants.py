"""A service for several tenants, whose callers name their own `Access` in a header."""

import json
from contextlib import asynccontextmanager

from sluicegate import Access, Context, Service, Waiting
from tests.support.gates import until
from tests.support.servers import listening


def signed_in(**bounds):
    """The headers of a caller to whom `authorize` gives `Access(**bounds)`."""
    return {"access": json.dumps(bounds)}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def _authorize(request):
    return Access(**json.loads(bounds)) if (bounds := request.headers.get("access")) else None


async def talk(ctx: Context, text: str = "") -> object:
    await ctx.emit(await ctx.step("hear", str, text))
    return await ctx.receive("say")


async def tree(ctx: Context, depth: int) -> None:
    await ctx.add_undo("undo", "quick", "")
    await ctx.spawn("leaf", "chat", "")
    if depth:
        await ctx.spawn("branch", "tree", depth - 1)
    await ctx.receive("say")


async def quick(text: str) -> str:
    return text


def create_service(address, **settings):
    service = Service(address, authorize=_authorize, grace=0, **settings)
    service.configure(linger=0)
    service.task(name="chat")(talk)
    service.task(name="audit")(talk)
    service.task(tree)
    service.task(quick)
    return service


@asynccontextmanager
async def serving(service):
    async with service, listening(service.app) as http:
        yield http


async def listens(service, task_id):
    """The task, once it waits for its signal."""
    return await until(service, task_id, waiting=Waiting("signal", "say"))
