"""The example that a form starts from is one that the handler accepts."""

import dataclasses
import enum
import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Optional, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from msgspec import Meta
from pydantic import Field

from sluicegate import Service
from tests.support.servers import listening


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


@dataclasses.dataclass
class Folder:
    name: Annotated[str, Meta(min_length=6, description="As it is shown")]
    folders: list["Folder"]
    parent: Optional["Folder"]
    made_at: datetime
    tags: list[str] = dataclasses.field(default_factory=lambda: ["new"])


class Order(pydantic.BaseModel):
    year: int = Field(ge=2000, le=2100)
    share: float = Field(gt=0, lt=1)
    colour: Colour = Colour.GREEN


class Delivery(pydantic.BaseModel):
    url: pydantic.HttpUrl
    price: Decimal = Field(gt=5)
    due: pydantic.AwareDatetime
    sizes: dict[Colour, int]
    sender: str = Field(alias="from", pattern="^@", examples=["@shop"])
    before: Optional["Delivery"]


class Cat(msgspec.Struct, tag=True, rename="camel"):
    born_at: Annotated[datetime, Meta(tz=False)]


class Dog(msgspec.Struct, tag=True):
    pass


class Slot(NamedTuple):
    day: date
    start: time


class Options(TypedDict):
    timeout: timedelta


TYPES = [
    *(str, int, float, bool, bytes, Any, Decimal, Fraction, UUID, Path, ZoneInfo, IPv4Address),
    *(IPv6Network, Colour, Folder, Order, Delivery, Slot, Options, Cat | Dog, list[Order]),
    *(Literal[3, 4], tuple[int, datetime], set[int], dict[int, str], dict[date, list[datetime]]),
    dict[Colour, int],
    dict[UUID, int],
    Annotated[int, Meta(gt=5, multiple_of=5)],
    Annotated[int, Meta(lt=-7)],
    Annotated[float, Meta(gt=0.25, lt=0.5)],
    Annotated[int, Field(gt=2**60)],
    Annotated[str, Meta(max_length=2)],
    Annotated[list[int], Meta(min_length=3)],
]


async def form_for(function):
    service = Service(":memory:", concurrency=0)
    service.task(name="work")(function)
    async with service, listening(service.app) as http:
        form = (await http.get("/overview/form?kind=work")).raise_for_status().json()
        body = f'{{"id": "x", "kind": "work", "input": {form["example_text"]}}}'
        response = await http.post("/tasks", content=body)
    assert form["example_fits"] == (response.status_code == 202)
    assert json.loads(form["example_text"]) == form["example"]
    return form


def taking(annotation):
    def work(value): ...

    work.__annotations__ = {"value": annotation}
    return work


async def test_an_example_fits_each_everyday_type():
    service = Service(":memory:")
    for number, annotation in enumerate(TYPES):
        service.task(name=f"kind{number}")(taking(annotation))
    async with listening(service.app) as http:
        forms = [(await http.get(f"/overview/form?kind=kind{n}")).json() for n in range(len(TYPES))]
    assert [
        (t, f["example"]) for t, f in zip(TYPES, forms, strict=True) if not f["example_fits"]
    ] == []


async def test_fields_have_their_limits_and_defaults():
    def work(order: Order, folder: Folder, copies: int = 2**70):
        """Prints an order."""

    form = await form_for(work)
    assert (form["description"], form["example_fits"]) == ("Prints an order.", True)
    assert form["example"]["order"] == {"year": 2000, "share": 0.5, "colour": "green"}
    assert "tags" not in form["example"]["folder"]  # An empty list would replace its default.
    choices = {each["path"]: each.pop("choices") for each in form["fields"]}
    assert (choices["order.colour"], choices["copies"]) == (['"red"', '"green"'], [])
    fields = {each.pop("path"): list(each.values()) for each in form["fields"]}
    assert fields["order.year"] == ["integer", True, None, ["at least 2000", "at most 2100"], None]
    assert fields["order.colour"] == ["choice", False, '"green"', ['one of "red", "green"'], None]
    assert fields["folder.name"] == ["string", True, None, ["length at least 6"], "As it is shown"]
    assert fields["folder.made_at"][0] == "date-time"
    assert fields["copies"] == ["integer", False, str(2**70), [], None]


@pytest.mark.parametrize(
    ("function", "example", "paths"), [(lambda: None, None, []), (lambda size=7: None, 7, [""])]
)
async def test_no_input_and_a_bare_one(function, example, paths):
    form = await form_for(function)
    assert (form["example"], [each["path"] for each in form["fields"]]) == (example, paths)
    assert (form["takes_input"], form["example_fits"]) == (bool(paths), True)


async def test_it_says_when_a_pattern_refuses_the_example():
    form = await form_for(taking(Annotated[str, Meta(pattern="^[0-9]+$")]))
    assert (form["example_fits"], form["fields"][0]["limits"]) == (False, ["matches ^[0-9]+$"])


async def test_a_vast_type_has_a_small_form():
    wide = long = int
    for level in range(8):
        wide = dataclasses.make_dataclass(f"Level{level}", [(f"f{n}", wide) for n in range(10)])
        long = Annotated[list[long], Meta(min_length=1000)]
    for annotation in (wide, long):
        assert len(json.dumps(await form_for(taking(annotation)))) < 200_000
