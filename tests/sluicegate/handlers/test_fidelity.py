"""What a trip through JSON would change: order, zones, and what counts as the same work."""

import dataclasses
from collections import OrderedDict
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import fastapi
import msgspec
import pydantic
import pytest
from msgspec import Raw

from sluicegate import Context, InvalidRequest, Service, TaskConflict, call
from sluicegate.values import payloads
from tests.sluicegate.handlers.test_deploys import taking
from tests.sluicegate.handlers.test_values import Box, Upload, received
from tests.support.servers import listening

BERLIN = ZoneInfo("Europe/Berlin")
NINE = datetime(2030, 3, 28, 9, tzinfo=BERLIN)
REPEATED = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)
SKIPPED = datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN)


class Meeting(pydantic.BaseModel, strict=True):
    at: pydantic.AwareDatetime = pydantic.Field(alias="At")
    room: UUID = UUID(int=1)
    price: Decimal = Decimal(0)


class Agenda(msgspec.Struct):
    first: Meeting
    others: dict[datetime, frozenset[datetime]]


@dataclasses.dataclass(frozen=True)
class Weekly:
    start: datetime
    next: datetime | None = None

    def __post_init__(self):
        object.__setattr__(self, "next", self.start + timedelta(days=7))


async def test_order_and_zone_reach_a_child_and_order_makes_no_conflict(address):
    service = Service(address)

    @service.task
    async def child(parties: dict[str, str], at: datetime):
        return parties | {"later": (at + timedelta(days=7)).isoformat()}

    @service.task
    async def parent(ctx: Context, parties: dict[str, str], at: datetime):
        return (await ctx.map("all", [call(child, parties, at)]))[0]

    async with service, listening(service.app) as http:
        first = await service.submit(call(parent, {"payer": "a", "payee": "b"}, NINE), id="x")
        assert [*(await service.result(first)).items()] == [
            ("payer", "a"),
            ("payee", "b"),
            ("later", "2030-04-04T09:00:00+02:00"),
        ]
        shown = {"parties": {"payee": "b", "payer": "a"}, "at": "2030-03-28T09:00:00+01:00"}
        assert first.task.input == (await http.get("/tasks/x")).json()["input"] == shown
        for suffix, status in [("[Europe/Berlin]", 200), ("[Europe/Paris]", 409), ("", 409)]:
            body = {"id": "x", "kind": "parent", "input": shown | {"at": shown["at"] + suffix}}
            assert (await http.post("/tasks", json=body)).status_code == status


def test_an_ordered_dict_keeps_its_own_order_and_a_set_has_one_text():
    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    assert [*received(Box[dict[str, int]], Box(moved)).content] == ["b", "a"]
    assert payloads.encode(moved) == '{"b":2,"a":1}'
    assert received(Any, {"z": {*"fedcba"}}) == {"z": [*"abcdef"]}


@pytest.mark.parametrize("moment", [NINE, REPEATED, SKIPPED], ids=str)
@pytest.mark.parametrize(
    ("annotation", "nest"),
    [
        (datetime, lambda at: at),
        (list[datetime | None], lambda at: [None, at, at.astimezone(UTC)]),
        (set[Weekly], lambda at: {Weekly(at)}),
        (Meeting, lambda at: Meeting(At=at, room=UUID(int=2), price=Decimal("1.10"))),
        (pydantic.RootModel[datetime], pydantic.RootModel[datetime]),
        (Agenda, lambda at: Agenda(Meeting(At=at), {at: frozenset([at])})),
        (time, lambda at: at.timetz().replace(fold=0)),
    ],
)
def test_a_time_keeps_its_zone_from_python_and_from_a_client(annotation, nest, moment):
    signature, value = taking(annotation), nest(moment)
    for stored in (signature.write_input(value), signature.accept_input(payloads.as_input(value))):
        assert repr(signature.read_input(*stored)) == repr([value])


def test_a_suffix_is_a_zone_only_where_a_time_is_declared():
    text = "2030-03-28T08:00:00Z[Europe/Berlin]"
    for given in (Raw(f'["{text}","{text}",1.10]'), [text, text, "1.10"]):
        got = received(tuple[datetime, str, Decimal], given)
        assert repr(got) == repr((NINE, text, Decimal("1.10")))
    assert received(Any, NINE) == "2030-03-28T09:00:00+01:00"


def test_a_naive_time_keeps_its_fold():
    assert received(datetime, REPEATED.replace(tzinfo=None)).fold == 1


class Nameless(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("2030-03-28T09:00:00+01:00[Mars/Olympus]", "not a known time zone"),
        ("2030-03-28T09:00:00+05:00[Europe/Berlin]", "does not have that offset"),
        (NINE.replace(tzinfo=Nameless()), "use a ZoneInfo"),
    ],
    ids=["unknown", "inconsistent", "nameless"],
)
def test_a_zone_that_cannot_be_kept_is_refused(given, cause):
    with pytest.raises(InvalidRequest, match=rf"input\[0\]: .*{cause}"):
        received(list[datetime], [given])


class Change(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None


@dataclasses.dataclass(frozen=True)
class Tagged:
    name: str
    note: str = dataclasses.field(compare=False)


@pytest.mark.parametrize(
    ("annotation", "first", "second"),
    [
        (Decimal, Decimal("12345678901234568"), Decimal("12345678901234567.89")),
        (Decimal, Raw("1.2345678901234568e16"), Raw("12345678901234567.89")),
        (Box[Decimal], Box(Decimal("0.1")), Box(Decimal("0.100000000000000000001"))),
        (bytes, b"aGVsbG8=", b"hello"),
        (Upload, Upload(body=b"aGVsbG8="), Upload(body=b"hello")),
        (Change, Change(name="Ann", email=None), Change(name="Ann")),
        (set[Any], {1}, {True}),
        (set[Tagged], {Tagged("a", "x")}, {Tagged("a", "y")}),
        (set[datetime], {NINE}, {NINE.astimezone(UTC)}),
        (datetime, NINE.astimezone(timezone(timedelta(hours=1))), NINE),
    ],
)
async def test_other_work_under_one_id_is_a_conflict(annotation, first, second):
    service = Service(":memory:", concurrency=0)

    @service.task
    def handler(input: annotation): ...

    async with service:
        await service.submit(handler, first, id="x")
        assert not (await service.submit(handler, first, id="x")).accepted
        with pytest.raises(TaskConflict):
            await service.submit(handler, second, id="x")


@pytest.mark.parametrize(
    ("annotation", "default"),
    [
        ("OnlyForTheChecker", fastapi.Depends(print)),
        (Any, fastapi.Security(print)),
        (int, fastapi.Query(1)),
        (str, fastapi.Header()),
        (dict, fastapi.Body()),
        (int, pydantic.Field(1, gt=0)),
        (list, dataclasses.field(default_factory=list)),
        (list, msgspec.field(default_factory=list)),
        (Annotated[Nameless, fastapi.Depends(print)], None),
        (Annotated[str, fastapi.Header()] | None, None),
    ],
)
def test_a_marker_in_place_of_a_value_is_refused_where_it_is_declared(annotation, default):
    def handler(db: annotation = default): ...

    with pytest.raises(TypeError, match=r"'db' of handler.*ctx\.state"):
        Service().task(handler)


def test_a_constraint_from_fastapi_inside_annotated_applies():
    with pytest.raises(InvalidRequest, match="greater than 0"):
        received(Annotated[int, fastapi.Query(gt=0)], 0)


async def test_a_number_is_a_key():
    service = Service(":memory:", concurrency=0)
    service.task(name="sync")(lambda: None)
    async with service, listening(service.app) as http:
        assert (await service.submit("sync", key=42)).task.key == "42"
        body = {"id": "x", "kind": "sync", "key": 42, "unique": True}
        assert (await http.post("/tasks", json=body)).json()["accepted"] is False
        assert await service.count(key=42) == await service.cancel_many(key=42, dry_run=True) == 1
        answer = await http.post("/bulk/cancel", json={"key": 42, "dry_run": True})
        assert answer.json()["count"] == 1
        with pytest.raises(InvalidRequest, match="key"):
            await service.submit("sync", key=True)
