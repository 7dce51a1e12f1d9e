"""A FastAPI app that reads its customers' documents by the page. Run it with `uvicorn app:app`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

import documents
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse

from sluicegate import Access, Context, DoNotRetry, Service, call

MAX_UPLOAD = 1024 * 1024


def signed_in(request: Request) -> str:
    """Stands for your app's sign-in. This one believes whatever name the cookie has."""
    name = unquote(request.cookies.get("customer", "")).strip()
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise HTTPException(401, "Type a customer's name")
    return name


async def who(request: Request) -> Access:
    # Without `kinds`, a customer could submit `read_page` for another customer's document.
    can = {"read", "submit", "signal", "cancel"}
    return Access(group=signed_in(request), kinds={"process"}, can=can)


service = Service("pipeline.db", authorize=who, group_capacity=5)
service.task(retries=3)(documents.delete_pages)
service.task(name="read_page", retries=10, backoff=0.2, limit=4)(documents.recognise)


@service.task
async def process(ctx: Context, upload: str) -> str:
    await ctx.add_undo("pages", documents.delete_pages, ctx.id)
    numbers = await ctx.step("split", documents.split, ctx.id, ctx.group, upload)
    await ctx.emit(f"Split into {len(numbers)} pages")

    words = await ctx.map("read", [call(documents.recognise, ctx.id, n) for n in numbers])
    await ctx.emit(f"Read {sum(words)} words")

    if not await ctx.receive("approval", bool, timeout=timedelta(days=3)):
        raise DoNotRetry("it was rejected")
    await ctx.step("publish", documents.publish, ctx.id, numbers, ctx.group, upload)
    await ctx.step("tidy up", documents.delete_pages, ctx.id)
    await ctx.emit("Published")
    return f"published/{upload}"


app = FastAPI(lifespan=service.lifespan)
app.mount("/jobs", service.app)
Customer = Annotated[str, Depends(signed_in)]


@app.post("/uploads")
async def receive_upload(request: Request, customer: Customer) -> str:
    """A task's input is only the name that this returns, as a file may not fit in 1 MiB of JSON."""
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_UPLOAD:
            raise HTTPException(413, "A document may be up to 1 MiB")
    try:
        return documents.save_upload(customer, data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise HTTPException(400, "The file is not UTF-8 text. Save it as UTF-8.") from None


@app.get("/published/{upload}")
def download(upload: str, customer: Customer) -> FileResponse:
    if not (path := documents.path_in(documents.PUBLISHED, customer, upload)).exists():
        raise HTTPException(404, "There is no such document")
    return FileResponse(path, filename="document.txt", headers={"cache-control": "no-store"})


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))
