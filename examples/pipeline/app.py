"""A FastAPI app that reads its customers' documents by the page. Run it with `uvicorn app:app`."""

from datetime import timedelta
from pathlib import Path

import documents
from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from sluicegate import Context, DoNotRetry, Service, call

service = Service("pipeline.db", group_capacity=5)  # Each customer is a group.
service.task(retries=3)(documents.delete_pages)
service.task(name="read_page", retries=10, backoff=0.2, limit=4)(documents.recognise)


@service.task
async def process(ctx: Context, text: str) -> str:
    await ctx.add_undo("pages", documents.delete_pages, ctx.id)
    numbers = await ctx.step("split", documents.split, ctx.id, text)
    await ctx.emit(f"Split into {len(numbers)} pages")

    texts = await ctx.map("read", [call(documents.recognise, ctx.id, n) for n in numbers])
    await ctx.emit(f"Read {sum(len(page.split()) for page in texts)} words")

    if not await ctx.receive("approval", bool, timeout=timedelta(days=3)):
        raise DoNotRetry("it was rejected")
    address = await ctx.step("publish", documents.publish, ctx.id, texts)
    await ctx.step("tidy up", documents.delete_pages, ctx.id)
    await ctx.emit("Published")
    return address


app = FastAPI(lifespan=service.lifespan)
app.mount("/jobs", service.app)  # With no token or authorize=, it answers only this machine.
app.mount("/published", StaticFiles(directory=documents.PUBLISHED))


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))
