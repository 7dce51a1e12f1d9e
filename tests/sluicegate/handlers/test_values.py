"""A handler gets a value that it cannot tell from the one submitted, or the submit is refused."""

import dataclasses
import enum
import json
import re
import typing
from collections import OrderedDict, defaultdict
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, Literal, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pydantic.v1
import pytest
import typing_extensions
from msgspec import Raw
from pydantic import BaseModel, Field, computed_field

from sluicegate import InvalidRequest, Service, SluicegateError, TaskConflict, TooLarge
from sluicegate.testing import Harness
from sluicegate.values.payloads import Oversized
from tests.sluicegate.handlers.test_deploys import taking

T = TypeVar("T")
TypeAliasType = getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType)
Positive = TypeAliasType("Positive", Annotated[int, Field(gt=0)])
Several = TypeAliasType("Several", Annotated[list[T], Field(min_length=2)], type_params=(T,))


def received(annotation, value):
    """What the handler gets. A `Raw` value takes the path of an HTTP body."""
    signature = taking(annotation)
    write = signature.accept_input if type(value) is Raw else signature.write_input
    return signature.read_input(*write(value))[0]


async def returning(value, annotation=Any):
    """The ended task, and what `result` gives or raises."""
    service = Service()

    @service.task
    async def handler() -> annotation:
        return value

    async with Harness(service) as harness:
        task = await harness.run(handler)
        try:
            return task, await service.result(task.id)
        except SluicegateError as error:
            return task, error


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = Field(default_factory=list)


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    day: date = Field(default_factory=date.today)
    change: Change = Change()
    note: str | None = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str | None = None


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str | None = None


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Twin(Change):
    pass


class Upload(BaseModel):
    body: bytes


class Binary(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    body: bytes


class Price(BaseModel):
    amount: Decimal = Field(alias="Amount")
    count: int = 1


@pydantic.dataclasses.dataclass
class Checked:
    body: bytes = Field(alias="Body")


@pydantic.dataclasses.dataclass
class Aliased:
    size: int = Field(0, alias="Size")


class Line(msgspec.Struct):
    count: int
    weight: Any = None
    price: Decimal = Decimal(0)


class LongLine(Line):
    extra: int = 0


class Tree(msgspec.Struct):
    size: Annotated[int, Field(gt=0)]
    children: list["Tree"] = []


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


@dataclasses.dataclass
class Limited:
    size: int = Field(gt=0)
    tags: list[str] = Field(default_factory=list)  # noqa: RUF009


@dataclasses.dataclass
class InCents:
    amount: int

    def __post_init__(self):
        self.amount *= 100


class Partial(TypedDict):
    size: NotRequired[Annotated[int, Field(gt=0)] | None]


class Level(enum.IntEnum):
    HIGH = 7


class Name(str):
    pass


class Opaque:
    pass


class Early(BaseModel):
    later: "Later"


class Later(BaseModel):
    body: bytes


class Old(pydantic.v1.BaseModel):
    size: int


class Arbitrary(BaseModel, arbitrary_types_allowed=True):
    thing: Opaque


def test_what_is_unset_stays_unset_at_any_depth():
    changes = [Change(name="Ann"), Change(email=None)]
    box = received(Box[list[Change]], Box(changes))
    assert [each.model_dump(exclude_unset=True) for each in box.content] == [
        {"name": "Ann"},
        {"email": None},
    ]


def test_an_unset_field_that_its_default_would_not_give_back_is_sent():
    given = Stamped()
    given.change.tags.append("added")
    got = received(Stamped, given)
    assert (got, got.model_fields_set) == (given, {"id", "day", "change"})
    assert (got.change.model_fields_set, given.model_fields_set) == ({"tags"}, set())


def test_an_unset_tag_still_chooses_its_model():
    assert received(Home, Home(pet=Dog())).pet.model_fields_set == {"kind"}
    assert received(Cat | Dog, Dog(name="Rex")) == Dog(name="Rex")
    assert received(TypeAliasType("Pet", Cat | Dog), Dog()) == Dog()


async def test_setting_a_field_to_its_default_is_other_work():
    service = Service(":memory:", concurrency=0)

    @service.task
    def update(change: Change): ...

    async with service:
        await service.submit(update, Change(name="Ann"), id="x")
        assert not (await service.submit(update, {"name": "Ann"}, id="x")).accepted
        with pytest.raises(TaskConflict):
            await service.submit(update, Change(name="Ann", email=None), id="x")


def short_id(value):
    """An address would differ between the processes of a parallel run."""
    return re.sub(r" at 0x\w+", "", repr(value))[:30]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (Upload, {"body": b"hello"}, Upload(body=b"hello")),
        (Box[Upload], Box({"body": b"hello"}), Box(Upload(body=b"hello"))),
        (Binary, {"body": b"\xff\xfe"}, Binary(body=b"\xff\xfe")),
        (Checked, Checked(Body=b"hello"), Checked(Body=b"hello")),
        (Decimal, Raw("12345678901234567.89"), Decimal("12345678901234567.89")),
        (list[Decimal | None], Raw("[1.10, 0.5, null]"), [Decimal("1.10"), Decimal("0.5"), None]),
        (Price, Raw('{"Amount": 0.12345678901234567890}'), Price(Amount="0.12345678901234567890")),
        (
            Price,
            Raw('{"Amount": 1, "count": 12345678901234567.0}'),
            Price(Amount=1, count=12345678901234567),
        ),
        (int, Raw("7.0"), 7),
        (int, Raw("1e3"), 1000),
        (int, 7.0, 7),
        (int, numpy.float64(7), 7),
        (Line, Raw('{"count": 7.0, "weight": 2.0}'), Line(7, 2.0)),
        (dict[str, tuple[int, float]], {"a": [7.0, 7.0]}, {"a": (7, 7.0)}),
        (int | float, Raw("7.0"), 7.0),
        (Level, Raw("7.0"), Level.HIGH),
        (Literal[7], Raw("7.0"), 7),
        (NewType("Count", int), Raw("7.0"), 7),
        (Positive, Raw("7.0"), 7),
        (Tree, {"size": 1, "children": [{"size": 2}]}, Tree(1, [Tree(2)])),
        (Limited, {"size": 1}, Limited(1, [])),
        (Box[Cat | Dog], Box(Dog()), Box(Dog())),
        (Early, {"later": {"body": b"hi"}}, Early.model_construct(later=Later(body=b"hi"))),
        (Box[pydantic.PastDate], {"content": "2000-01-02"}, Box(date(2000, 1, 2))),
        (Partial, {"size": None}, {"size": None}),
        (Path, Path("a/b"), Path("a/b")),
        (
            dict[PurePosixPath, Fraction],
            {"a": Fraction(1, 3)},
            {PurePosixPath("a"): Fraction(1, 3)},
        ),
        (ZoneInfo, ZoneInfo("Asia/Tokyo"), ZoneInfo("Asia/Tokyo")),
        (Name, Name("Ann"), Name("Ann")),
        (object, [1], [1]),
        (list[int], [numpy.int8(1)], [1]),
    ],
    ids=short_id,
)
def test_a_value_arrives_exactly(annotation, given, expected):
    got = received(annotation, given)
    assert (type(got), repr(got)) == (type(expected), repr(expected))


def test_a_time_keeps_its_instant_and_offset_in_a_repeated_hour():
    moment = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    got = received(Box[datetime], Box(moment))
    assert got.content.isoformat() == "2030-10-27T02:30:00+01:00"


@pytest.mark.parametrize(
    ("annotation", "given", "field", "cause"),
    [
        (Line, Raw('{"count": 7.5}'), "input.count", "Expected `int`"),
        (Line, Raw('{"count": 7.000000000000000000001}'), "input.count", "Expected `int`"),
        (Line, {"count": float("nan")}, "input.count", "NaN"),
        (list[Line], [Line(1, numpy.float32("inf"))], "input[0].weight", "Infinity"),
        (pydantic.StrictInt, Raw("7.0"), "input", "valid integer"),
        (Positive, -1, "input", "greater than 0"),
        (Several[int], [1], "input", "at least 2"),
        (Several[Positive], [1, 0], "input[1]", "greater than 0"),
        (Box[Positive], Box(-1), "input.content", "greater than 0"),
        (Limited, {"size": -1}, "input.size", "greater than 0"),
        (Limited, {}, "input", "size"),
        (Partial, {"size": -1}, "input.size", "greater than 0"),
        (Tree, Tree(1, [Tree(0)]), "input.children[0].size", "greater than 0"),
        (Upload, {"body": b"\xff"}, "input.body", "not UTF-8"),
        (list[str], [b"hello"], "input[0]", "got `bytes`"),
        (Aliased, {"size": 1}, "input.size", "not a field"),
        (Line, LongLine(1), "input.extra", "not a field"),
        (list[Change], [Twin()], "input[0]", "as a Change"),
        (Change | Twin, Twin(), "input", "as a Change"),
        (InCents, InCents(1), "input.amount", "__post_init__"),
        (tuple[Cat, Annotated[int, msgspec.Meta(gt=0)]], [{}, 0], "input[1]", ">= 1"),
        (Any, {1: "a", "1": "b"}, "input", "two keys"),
        (
            datetime,
            datetime(1880, 1, 1, tzinfo=ZoneInfo("Europe/Berlin")),
            "input",
            "whole minutes",
        ),
        (Path, 7, "input", "Expected `str`"),
        (ZoneInfo, "Mars/Olympus", "input", "not a ZoneInfo"),
        (Any, numpy.zeros(2), "input", "tolist"),
    ],
    ids=short_id,
)
def test_a_value_that_cannot_is_refused_with_its_place_and_cause(annotation, given, field, cause):
    with pytest.raises(InvalidRequest, match=cause) as refused:
        received(annotation, given)
    assert refused.value.field == field


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Old, "Pydantic 1"),
        (list[Old] | None, "Pydantic 1"),
        (Opaque, "Opaque has no JSON form"),
        (Box[dict[str, Opaque]], "Opaque has no JSON form"),
        (Arbitrary, "Opaque has no JSON form"),
        (numpy.ndarray, "ndarray has no JSON form"),
        (str | bytes, "unions"),
    ],
)
def test_a_type_that_can_never_be_given_is_refused_where_it_is_declared(annotation, cause):
    def handler(value: annotation): ...

    with pytest.raises(TypeError, match=f"(?s)'value' of handler.*{cause}"):
        Service().task(handler)


@pytest.mark.parametrize(
    "value",
    [
        numpy.float64(1.5),
        {True: 1, None: 2, 3: 4, 1.5: (5,)},
        [Name("x"), Level.HIGH, numpy.str_("y"), {Name("k"): None}],
        OrderedDict(b=1, a=defaultdict(list, c=[])),
    ],
    ids=repr,
)
async def test_a_result_may_be_whatever_json_dumps_takes(value):
    task, _ = await returning(value)
    assert json.dumps(task.result) == json.dumps(value)


async def test_a_result_may_have_numpys_scalars():
    day = numpy.datetime64("2030-01-02", "ns")
    value = {numpy.int64(1): [numpy.bool_(True), numpy.longdouble(0.5), numpy.uint8(7), day]}
    task, result = await returning(value)
    assert task.result == {"1": [True, 0.5, 7, "2030-01-02T00:00:00"]}
    assert repr(result) == repr(value)


def doubled(wrap):
    value = None
    for _ in range(40):
        value = wrap(value)
    return value


class Pair(BaseModel):
    both: Any


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubled(lambda x: [x, x]),
        lambda: doubled(lambda x: {"a": x, "b": x}),
        lambda: doubled(lambda x: Line(1, x) if isinstance(x, tuple) else (x,) * 9),
        lambda: Pair(both=doubled(lambda x: [x, x])),
        lambda: ["x" * 10**6] * 10**5,
        lambda: [{"x" * 10**6: 1}] * 10**5,
        lambda: [b"x" * 10**6] * 10**5,
        lambda: [Decimal("1" * 10**6)] * 10**5,
    ],
)
def test_a_small_value_with_an_enormous_json_form_is_refused_unwritten(make):
    with pytest.raises(Oversized):
        taking(Any).write_result(make())
    with pytest.raises(TooLarge):
        received(Any, make())


async def test_an_enormous_result_fails_its_task():
    task, _ = await returning(doubled(lambda x: [x, x]))
    assert (task.error.type, "over the limit" in task.error.message) == ("InvalidResult", True)


class Shown(BaseModel, extra="forbid"):
    size: int = Field(0, serialization_alias="Size")

    @computed_field
    def double(self) -> int:
        return self.size * 2


@pytest.mark.parametrize(
    ("annotation", "value", "stored", "expected"),
    [
        (list[Shown], [Shown(size=2)], [{"Size": 2, "double": 4}], [Shown(size=2)]),
        (Upload, {"body": b"hi"}, {"body": "hi"}, {"body": b"hi"}),
        (tuple[Path, bytes], (Path("a"), b"hi"), ["a", "aGk="], (Path("a"), b"hi")),
        (int, 7.0, 7.0, 7.0),
        (Opaque, [1], [1], [1]),
        ("OnlyForTheChecker", [1], [1], [1]),
    ],
)
async def test_a_result_is_stored_as_json_and_given_as_it_was(annotation, value, stored, expected):
    task, result = await returning(value, annotation)
    assert (task.result, repr(result)) == (stored, repr(expected))


async def test_a_result_that_misses_its_type_is_kept_and_result_says_so():
    task, error = await returning({"count": "many"}, Line)
    assert (task.state, task.result) == ("Succeeded", {"count": "many"})
    assert "result.count: Expected `int`" in str(error)
