"""Submissions, and in `released_inputs.json` what commit 26c18bd stored for each.

That file is this one's output, with that commit's `service` and `channel` on `PYTHONPATH`.
"""

import asyncio
import dataclasses
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

import httpx2
import msgspec
from pydantic import BaseModel, Field

from sluicegate import Service


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: set[str] = Field(default_factory=set)


class Upload(BaseModel):
    body: bytes


class Price(BaseModel):
    amount: Decimal
    count: int = 1


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, alias="Lives")


class Holder(msgspec.Struct, rename="camel", omit_defaults=True):
    the_change: Change
    raw_data: bytes = b""
    day: date | None = None


@dataclasses.dataclass
class Sized:
    size: Annotated[int, Field(gt=0)]
    data: bytes


class Row(TypedDict):
    id: UUID
    wait: timedelta


class Json(str):
    """An input that is sent over HTTP, as this text."""


CASES = {
    "text": (str, "héllo\n"),
    "float": (float, 7),
    "untyped": (Any, {"b": {3, 1}, "a": (1.0, b"x", datetime(2030, 1, 1, tzinfo=UTC))}),
    "int_keys": (dict[int, set[str]], {2: {"b", "a", "c"}, 1: set()}),
    "partial_model": (Change, Change(name="Ann", tags={"x", "y", "z"})),
    "partial_data": (Change, {"name": "Ann"}),
    "models": (list[Change], [Change(), Change(email=None)]),
    "tag_and_alias": (Cat, Cat()),
    "model_bytes": (Upload, Upload(body=b"hello")),
    "data_bytes": (Upload, {"body": b"hello"}),
    "struct": (Holder, Holder(Change(name="Ann"), b"\xff")),
    "dataclass": (Sized, Sized(1, b"\xff\x00")),
    "typed_dict": (Row, {"id": UUID(int=7), "wait": timedelta(seconds=90)}),
    "decimal": (Decimal, Decimal("1.10")),
    "long_decimal": (Decimal, Json("12345678901234567.89")),
    "model_numbers": (Price, Json('{"amount": 1.10, "count": 7.0}')),
    "default": (int, msgspec.UNSET),
}


def create_service(received, **settings):
    service = Service(":memory:", **settings)
    for name, (annotation, _) in CASES.items():

        async def handler(value: annotation = 5):
            received.append(value)

        service.task(name=name)(handler)
    return service


async def submit(service, name):
    """Whether the case was accepted as a new task, under its own name."""
    value = CASES[name][1]
    if not isinstance(value, Json):
        return (await service.submit(name, value, id=name)).accepted
    body = f'{{"id": "{name}", "kind": "{name}", "input": {value}}}'
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(service.app)) as http:
        return (await http.post("http://localhost/tasks", content=body)).json()["accepted"]


async def main():
    stored = {}
    async with create_service([], concurrency=0) as service:
        for name in CASES:
            await submit(service, name)
            stored[name] = msgspec.json.encode((await service.get(name)).input).decode()
    print(json.dumps(stored, indent=2))


if __name__ == "__main__":
    asyncio.run(main())
