"""A FastAPI app with a support agent for two tenants. Run it with `uvicorn app:app`."""

import logging
import os
from pathlib import Path

import scripted
import shop
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelMessage, RunContext

from sluicegate import Access, Context, Service
from sluicegate.pydantic_ai import Approval, Approvals, Durability


class Message(BaseModel):
    id: str = Field(max_length=64)
    text: str = Field(min_length=1, max_length=2000)


def signed_in(request: Request) -> str:
    """Stands for your app's sign-in. This one believes the cookie."""
    if (tenant := request.cookies.get("tenant")) not in shop.ORDERS:
        raise HTTPException(401, "Choose a tenant")
    return tenant


# The plumbing starts here.
def who(request: Request) -> Access:
    return Access(group=signed_in(request), can={"read", "signal", "cancel"})


service = Service(authorize=who)
service.quota("model", rate=(20_000, 60), limit=4)
durable = [Approvals(timeout=86_400), Durability(stream=True, uses="model")]
app = FastAPI(lifespan=service.lifespan)
app.mount("/jobs", service.app)
# The plumbing ends here.

agent = Agent(
    os.environ.get("MODEL") or scripted.model,
    name="support",
    instructions="You are a shop's support agent. Answer briefly, in plain text.",
    deps_type=str,  # The tenant comes from the task, so no prompt can choose another.
    capabilities=durable,
)


@agent.tool
def list_orders(run: RunContext[str]) -> str:
    """Lists the customer's orders."""
    return shop.orders(run.deps)


@agent.tool(requires_approval=True)
def refund(run: RunContext[str], number: int) -> str:
    """Refunds one of the customer's orders."""
    return shop.refund(run.deps, number, key=run.tool_call_id)


@service.task(signals={"say": Message, "approval": Approval})
async def chat(ctx: Context, turns: list[list[ModelMessage]]) -> None:
    while not ctx.should_restart:
        message = await ctx.receive("say", Message)
        await ctx.emit({"type": "user", "id": f"user/{message.id}", "text": message.text})
        history = [each for turn in turns for each in turn]
        try:
            result = await agent.run(message.text, message_history=history, deps=ctx.group)
            turns = [*turns, result.new_messages()][-10:]
        except Exception:  # A wait or a cancel is no Exception, so it passes.
            logging.exception("The agent could not answer")
            await ctx.emit({"type": "error", "id": f"error/{message.id}"})
    await ctx.restart(turns)


@app.post("/chat")
async def open_chat(request: Request) -> str:
    """Finds or starts the tenant's chat. A browser that could submit could make up its history."""
    tenant = signed_in(request)
    return (await service.submit(chat, [], group=tenant, key=tenant, unique=True)).task.id


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))
