"""A FastAPI app that builds a sales report in the background. Run it with `uvicorn app:app`."""

import asyncio
import calendar
import csv
import os
import random
import secrets
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPBasic
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from sluicegate import Access, Context, Service

REPORTS = Path("reports")
REPORTS.mkdir(exist_ok=True)
PASSWORD = os.environ.get("REPORT_PASSWORD", "")


class Order(BaseModel):
    year: int = Field(ge=2000, le=2100)


async def sales_in(year: int, month: str) -> int:
    """Stands for a slow query."""
    await asyncio.sleep(0.5)
    return random.Random(f"{month} {year}").randrange(10_000, 90_000)


@contextmanager
def whole_or_nothing(name: str) -> Iterator[TextIO]:
    """A file that appears once it is complete. An error or a cancel leaves nothing behind."""
    draft = REPORTS / f"{name}.part"
    try:
        with draft.open("w", newline="") as file:
            yield file
        draft.replace(REPORTS / name)
    finally:
        draft.unlink(missing_ok=True)


async def who(request: Request) -> Access:
    """Stands for your app's sign-in. The browser asks for the password."""
    user = await HTTPBasic()(request)
    if not (user and secrets.compare_digest(user.password.encode(), PASSWORD.encode())):
        raise HTTPException(401, "The password is wrong", {"WWW-Authenticate": "Basic"})
    return Access(can={"submit", "read", "cancel"})  # The page needs no more.


# The sluicegate part starts here.
service = Service("reports.db", authorize=who if PASSWORD else None)


@service.task(retries=2, timeout=600)
async def report(order: Order, ctx: Context) -> str:
    name = f"sales-{order.year}-{uuid.uuid4().hex}.csv"
    with whole_or_nothing(name) as file:
        for done, month in enumerate(calendar.month_name[1:]):
            ctx.progress(done / 12, f"Adding up {month}")
            csv.writer(file).writerow([month, await sales_in(order.year, month)])
    return f"reports/{name}"


app = FastAPI(lifespan=service.lifespan)
app.mount("/jobs", service.app)
# The sluicegate part ends here.

app.mount("/reports", StaticFiles(directory=REPORTS))


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))
