"""A step, a child or a signal gives the value itself, or says why it cannot."""

import dataclasses
import enum
import sys
import threading
import types
from collections import Counter, OrderedDict, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pytest
from pydantic import BaseModel, SecretStr

from sluicegate import Context, Service, SluicegateError
from sluicegate.handlers import annotations
from sluicegate.models.text import NOTES, shown
from sluicegate.testing import Harness
from sluicegate.values import results
from sluicegate.values.payloads import Unencodable

T = TypeVar("T")
ANY = results.for_type(Any)
SECOND_PASS = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Rome"), fold=1)


class User(BaseModel):
    name: str = pydantic.Field(alias="Name")
    seen: Any = None


class Admin(User):
    level: int = 1


class Login(BaseModel):
    token: SecretStr


class Awkward(BaseModel, extra="allow"):
    cents: int
    hidden: int = pydantic.Field(0, exclude=True)
    _private: int = 0

    @pydantic.field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


class Page(BaseModel, Generic[T]):
    items: list[T]


class Names(pydantic.RootModel[list[str]]):
    pass


@dataclasses.dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.label = f"{self.cents}c"

    @cached_property
    def lock(self):
        return threading.Lock()


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    at: Any


@dataclasses.dataclass
class Fault(Exception):
    code: int


class Doubled(msgspec.Struct, rename="upper"):
    number: int

    def __post_init__(self):
        self.number *= 2


class Point(NamedTuple):
    x: int
    y: Any


class Right(enum.IntFlag):
    READ = 1
    WRITE = 2


class Text(str):
    pass


class Rows(list):
    pass


def awkward():
    value = Awkward(cents=2, hidden=5, more=(1, 2))
    value._private = 7
    return value


VALUES = [
    (1, [2.0, {3}], frozenset({"a"})),
    {1: b"\xff", 2: bytearray(b"x")},
    {"": {"tuple": [1]}, "0": (1,)},
    [SECOND_PASS, datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=-1, microseconds=1)],
    [UUID(int=1), Decimal("1.10"), Right.READ | Right.WRITE, Text("a"), Rows([(1,)])],
    [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
    [numpy.float64(0.1), numpy.float32(0.1), numpy.int8(3), numpy.bool_(True)],
    [Admin(Name="ann", seen=(SECOND_PASS,)), Page[User](items=[User(Name="a")]), Names(["a"])],
    [awkward(), Price(2), Slotted({1}), Doubled(2), Point(1, (2,))],
    pydantic.HttpUrl("https://example.com/a"),
    10**200,
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_value_keeps_its_types_with_no_annotation(value):
    for text in (ANY.write(value), results.signal_text(value)):
        read = ANY.read(text)
        assert repr(read) == repr(value)
        assert read == value


def test_a_record_keeps_the_state_that_equality_ignores():
    price = Price(2)
    assert price.lock
    user, price = ANY.read(ANY.write([User(Name="ann"), price]))
    assert (user.model_fields_set, price.label) == ({"name"}, "200c")


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, list[int]]])
def test_plain_json_is_stored_alone(annotation):
    assert results.for_type(annotation).write({"a": [1]}) == '{"a":[1]}'


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(User, Admin(Name="ann")), (float, 4), (list[int], (1, 2)), (User, {"Name": "ann"})],
)
def test_an_annotation_converts_nothing(annotation, value):
    codec = results.for_type(annotation)
    assert repr(codec.read(codec.write(value))) == repr(value)


@pytest.mark.parametrize("value", ["seven", (7,)])
def test_a_value_that_is_nothing_like_its_annotation_is_refused(value):
    with pytest.raises(Unencodable, match="Expected `int`"):
        results.for_type(int).write(value)


def test_a_local_class_needs_an_annotation():
    @dataclasses.dataclass
    class Local:
        n: int

    @dataclasses.dataclass
    class Sub(Local):
        m: int

    def annotated() -> list[Local | Price]:
        pass

    codec, value = annotations.result_codec(annotated), [Local(1), Sub(2, 3)]
    assert codec.read(codec.write(value)) == value
    with pytest.raises(Unencodable, match="Local is not in the annotation"):
        ANY.write(value)


def test_a_class_that_cannot_be_restored_is_refused_each_time():
    for _ in range(2):
        with pytest.raises(Unencodable, match="not safe"):
            ANY.write(Fault(1))


def test_a_refusal_says_where():
    price = Price(1)
    price.client = threading.Lock()
    with pytest.raises(Unencodable, match="lock cannot be stored") as refusal:
        ANY.write({"a": [0, price]})
    assert refusal.value.path == ".a[1].client"


def test_what_formats_1_and_2_stored_is_read_as_the_annotation():
    assert results.for_type(User).read('{"Name":"ann","gone":1}') == User(Name="ann")
    assert ANY.read("[\n1\n]") == [1]
    assert shown("[\n1\n]") == "[\n1\n]"


@pytest.fixture
def deploy(monkeypatch):
    def deploy(source):
        monkeypatch.setitem(sys.modules, "deployed", module := types.ModuleType("deployed"))
        imports = "import dataclasses, msgspec, pydantic, typing\n"
        exec(imports + source, vars(module))
        return module

    return deploy


@pytest.mark.parametrize(
    "head",
    [
        "@dataclasses.dataclass\nclass Row:",
        "@pydantic.dataclasses.dataclass\nclass Row:",
        "class Row(pydantic.BaseModel):",
        "class Row(msgspec.Struct):",
        "class Row(typing.NamedTuple):",
    ],
)
def test_a_stored_value_fits_only_the_code_that_can_hold_it(deploy, head):
    text = ANY.write([deploy(f"{head} a: int").Row(a=1)])
    for fields in ("a: int; b: str = 'new'", "a: float | None; b: str = 'new'"):
        row = deploy(f"{head} {fields}").Row
        [read] = results.for_type(list[row]).read(text)
        assert (type(read), read.a, read.b) == (row, 1, "new")
    for fields in ("a: str", "b: int = 0", "a: int; b: int"):
        deploy(f"{head} {fields}")
        with pytest.raises(Unencodable):
            ANY.read(text)
    deploy(f"{head.replace('Row', 'Renamed')} a: int")
    with pytest.raises(Unencodable, match=r"deployed\.Row"):
        ANY.read(text)
    deploy(f"{head} a: int")
    with pytest.raises(Unencodable, match="not of the declared type"):
        results.for_type(list[User]).read(text)


@pytest.mark.parametrize("name", ["this:Price", "lazy:Price", "threading:Thread", "os:getcwd"])
def test_stored_data_imports_nothing_and_makes_no_other_kind_of_object(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "lazy", lazy := types.ModuleType("lazy"))
    asked = []
    lazy.__getattr__ = asked.append
    with pytest.raises(Unencodable):
        ANY.read(ANY.write(Price(1)).replace(f"{__name__}:Price", name))
    assert "this" not in sys.modules
    assert "Price" not in asked


async def test_a_tree_gets_its_values_on_every_run_and_shows_no_secret(address):
    service, runs = Service(address), []
    value = (Admin(Name="ann"), Login(token="hunter2"), SECOND_PASS)

    @service.task
    async def child():
        return value

    @service.task
    async def parent(ctx: Context):
        got = [await ctx.step("load", lambda: value)]
        got.append(await (await ctx.spawn("child", child)).result())
        got.append(await ctx.receive("value"))
        runs.append(got)
        await ctx.delay("pause", 3600)
        await ctx.spawn("late", child, delay=3600)
        return value

    async with Harness(service) as harness:
        task = (await service.submit(parent)).task
        await harness.signal(task, "value", value)
        ended = await harness.finish(task)
        assert await service.result(task.id) == value
        steps = await service.steps(task.id)
    assert runs[1:]
    assert all(got == [value] * 3 for got in runs)
    assert ended.result[1] == steps[0].result[1] == {"token": "**********"}
    assert "hunter2" not in repr([ended, steps])


async def test_a_root_with_no_exact_result_succeeds_and_its_reader_is_told():
    service = Service()

    @service.task
    async def count():
        return defaultdict(lambda: 1, a=2)

    async with Harness(service) as harness:
        task = await harness.run(count)
        assert task.result == {"a": 2}
        with pytest.raises(SluicegateError, match="factory of this defaultdict") as refusal:
            await service.result(task.id)
    assert isinstance(refusal.value.__cause__, results.Inexact)


def test_a_signal_with_a_type_is_as_strict_as_an_input():
    def receive(annotation, value):
        return results.for_type(annotation).read(results.signal_text(value))

    assert receive(Slotted, {"at": 1}) == Slotted(1)
    assert receive(list[int], (1, 2)) == [1, 2]
    assert receive(datetime, SECOND_PASS).tzinfo is SECOND_PASS.tzinfo
    assert receive(Login, Login(token="hunter2")) == Login(token="hunter2")
    assert receive(SecretStr, SecretStr("a")) == receive(SecretStr, "a") == SecretStr("a")
    assert results.for_type(Decimal).read("1.10" + NOTES) == Decimal("1.10")
    for annotation, value in [
        (bool, "yes"),
        (Slotted, {"at": 1, "misspelt": 2}),
        (Point, Point("one", 2)),
        (str, SecretStr("hunter2")),
        (dict[str, str], Login(token="hunter2")),
    ]:
        with pytest.raises(Unencodable):
            receive(annotation, value)


def test_a_signal_of_a_class_that_the_receiver_lacks_is_its_json_unless_that_hides_a_secret():
    theirs = dataclasses.make_dataclass("Theirs", ["at"])
    codec = results.for_type(Slotted)
    assert codec.read(results.signal_text(theirs(1))) == Slotted(1)
    with pytest.raises(Unencodable, match="Theirs"):
        codec.read(results.signal_text(theirs(SecretStr("hunter2"))))
