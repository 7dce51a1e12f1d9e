"""Old and new code read each other's inputs, and neither loses a field."""

import dataclasses
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from msgspec import Raw
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from sluicegate import InvalidRequest, Service, call
from sluicegate.handlers.signature import Signature
from sluicegate.testing import Harness


def taking(annotation):
    def handler(input: annotation): ...

    return Signature(handler)


def as_dataclass(fields):
    return dataclasses.make_dataclass("Payment", fields, frozen=True)


def as_named_tuple(fields):
    cls = NamedTuple("Payment", [each[:2] for each in fields])
    cls._field_defaults = {each[0]: each[2] for each in fields if len(each) == 3}
    cls.__new__.__defaults__ = tuple(cls._field_defaults.values())
    return cls


def as_model(fields, **config):
    declared = {name: (kind, *(default or [...])) for name, kind, *default in fields}
    return pydantic.create_model("Payment", __config__={"frozen": True, **config}, **declared)


def as_attrs(fields):
    declared = {
        name: attrs.field(type=kind, default=default[0] if default else attrs.NOTHING)
        for name, kind, *default in fields
    }
    cls = attrs.make_class("Payment", declared, frozen=True)
    cls.__annotations__ = {name: kind for name, kind, *_ in fields}
    return cls


RECORDS = {
    "dataclass": as_dataclass,
    "pydantic dataclass": lambda fields: pydantic.dataclasses.dataclass(
        as_dataclass(fields), frozen=True
    ),
    "struct": partial(msgspec.defstruct, "Payment", frozen=True, rename="upper"),
    "closed struct": partial(msgspec.defstruct, "Payment", frozen=True, forbid_unknown_fields=True),
    "array": partial(msgspec.defstruct, "Payment", frozen=True, array_like=True, tag=True),
    "named tuple": as_named_tuple,
    "model": as_model,
    "closed model": partial(as_model, extra="forbid"),
    "attrs": as_attrs,
}
NESTINGS = {
    "bare": (lambda cls: cls, lambda value: value),
    "list": (lambda cls: list[cls | None], lambda value: [None, value]),
    "dict": (lambda cls: dict[int, tuple[str, cls]], lambda value: {7: ("a", value)}),
    "set": (lambda cls: frozenset[cls], lambda value: frozenset([value])),
}
AMOUNT, CURRENCY = ("amount", int), ("currency", str, "USD")


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("record", RECORDS)
def test_a_new_field_stops_old_code_only_if_it_was_given(record, nesting):
    annotate, nest = NESTINGS[nesting]
    old_class, new_class = RECORDS[record]([AMOUNT]), RECORDS[record]([AMOUNT, CURRENCY])
    old, new = taking(annotate(old_class)), taking(annotate(new_class))
    from_old = old.write_input(nest(old_class(amount=5)))
    left_out = new.write_input(nest(new_class(amount=5)))
    given = new.write_input(nest(new_class(amount=5, currency="JPY")))

    assert old.read_input(*left_out) == [nest(old_class(amount=5))]
    assert new.read_input(*from_old) == [nest(new_class(amount=5))]
    assert old.repeats(from_old, left_out) and new.repeats(left_out, from_old)
    assert not old.repeats(from_old, given) and not new.repeats(given, from_old)
    for read in (partial(old.read_input, *given), partial(old.accept_input, json_of(given))):
        with pytest.raises(InvalidRequest, match=r"(?i)currency|\[2\]|length"):
            read()


def json_of(written):
    return Raw(written[0].partition("\n")[0])


def test_one_given_field_among_many_defaults_is_not_dropped():
    new_class = as_dataclass([AMOUNT, CURRENCY])
    stored = taking(list[new_class]).write_input([new_class(1), new_class(2, "JPY"), new_class(3)])
    with pytest.raises(InvalidRequest, match="currency"):
        taking(list[as_dataclass([AMOUNT])]).read_input(*stored)


@pytest.mark.parametrize("beside", [int, Annotated[int, Field(gt=0)]])
def test_a_typed_dict_loses_no_key_and_keeps_its_order(beside):
    old = TypedDict("Payment", {"amount": beside, "to": str})  # noqa: UP013
    new = TypedDict("Payment", old.__annotations__ | {"currency": NotRequired[str]})
    old, new = (taking(tuple[cls, beside]) for cls in (old, new))
    [(read, _)] = old.read_input(*new.write_input([{"to": "a", "amount": 5}, 1]))
    assert [*read] == ["to", "amount"]
    with pytest.raises(InvalidRequest, match=r"input\[0\].currency"):
        old.read_input(*new.write_input([{"to": "a", "amount": 5, "currency": "JPY"}, 1]))


def test_a_record_keeps_its_value_when_the_default_changes():
    before = as_dataclass([AMOUNT, CURRENCY, ("memo", str, "")])
    after = as_dataclass([AMOUNT, ("currency", str, "EUR")])
    stored = taking(before).write_input(before(5))
    assert taking(after).read_input(*stored) == [after(5, "USD")]
    assert not taking(after).repeats(taking(after).write_input(after(5)), stored)


def test_a_new_member_of_a_union_is_not_read_as_an_old_one():
    cat, fish = (as_model([("kind", Literal[name], name)]) for name in ("cat", "fish"))
    with pytest.raises(InvalidRequest, match="kind"):
        taking(cat).read_input(*taking(cat | fish).write_input(fish()))


def mail_0(): ...
def mail_1(to: str = "all"): ...
def mail_2(to: str = "all", cc: str = ""): ...
def mail_3(to: str = "all", cc: str = "boss"): ...


@pytest.mark.parametrize(
    ("old", "new", "args", "default", "other"),
    [
        (mail_0, mail_1, (), {"to": "all"}, {"to": "x"}),
        (mail_1, mail_2, ("a",), {"cc": ""}, {"cc": "x"}),
    ],
)
def test_a_new_parameter_stops_old_code_only_if_it_was_given(old, new, args, default, other):
    old, new = Signature(old), Signature(new)
    from_old = old.write_call(args, {})
    assert new.read_input(*from_old) == [*args, *default.values()]
    for kwargs in ({}, default):
        from_new = new.write_call(args, kwargs)
        assert old.read_input(*from_new) == [*args]
        assert old.repeats(from_old, from_new) and new.repeats(from_new, from_old)
    with pytest.raises(InvalidRequest, match=r"input\.cc|takes none"):
        old.read_input(*new.write_call(args, other))
    assert not new.repeats(new.write_call(args, other), from_old)


def test_an_only_input_goes_to_its_own_parameter_wherever_others_are_added():
    def old(days: int = 7): ...
    def new(limit: int = 100, days: int = 7): ...

    old, new = Signature(old), Signature(new)
    for stored in (old.write_call([30], {}), old.accept_input(Raw(b"30"))):
        assert new.read_input(*stored) == [100, 30]
        assert new.repeats(new.write_call([], {"days": 30}), stored)
        assert not new.repeats(new.write_call([30], {}), stored)
    assert new.read_input(*old.write_call([], {})) == [100, 7]


def test_an_only_input_may_be_renamed_but_is_not_guessed_among_several():
    def old(days: int): ...
    def renamed(window: int): ...
    def widened(limit: int = 100, window: int = 7): ...

    stored = Signature(old).write_input(30)
    assert Signature(renamed).read_input(*stored) == [30]
    assert Signature(renamed).repeats(Signature(renamed).write_input(30), stored)
    with pytest.raises(InvalidRequest, match=r"input\.days"):
        Signature(widened).read_input(*stored)


def test_a_schedules_only_input_gets_the_factories_of_its_own_parameter():
    cls = stamped("dataclass")

    def old(order: cls): ...
    def new(*, copies: int = 1, order: cls): ...

    old, new = Signature(old), Signature(new)
    run = new.with_generated(old.without_generated(*old.write_input({"amount": 1})), False)
    assert new.read_input(run, False) == new.read_input(run, False)


def test_a_task_keeps_the_default_that_it_was_submitted_with():
    before, after = Signature(mail_2), Signature(mail_3)
    for stored in (before.write_call(["a"], {}), before.write_call(["a", ""], {})):
        assert after.read_input(*stored) == ["a", ""]
        assert after.repeats(after.write_call(["a"], {}), stored)
        assert not after.repeats(after.write_call(["a", "boss"], {}), stored)


def test_a_new_default_that_old_code_cannot_read_stops_it_only_if_it_was_given():
    def old(size: Literal["s"] = "s"): ...
    def new(size: Literal["s", "m"] = "m"): ...

    assert Signature(old).read_input(*Signature(new).write_call([], {})) == ["s"]
    with pytest.raises(InvalidRequest):
        Signature(old).read_input(*Signature(new).write_call(["m"], {}))


def test_a_run_cannot_change_a_default_for_the_next():
    def collect(found: list[int] = []): ...  # noqa: B006

    signature = Signature(collect)
    stored = Signature(mail_0).write_call([], {})
    signature.read_input(*stored)[0].append(1)
    assert signature.read_input(*stored) == [[]]


def now_in_tokyo():
    return datetime.now(ZoneInfo("Asia/Tokyo"))


def stamped(record):
    field = {"dataclass": dataclasses.field, "model": Field}.get(record, msgspec.field)
    made = [("id", UUID, uuid4), ("at", datetime, now_in_tokyo)]
    return RECORDS[record]([AMOUNT, *((n, t, field(default_factory=f)) for n, t, f in made)])


@pytest.mark.parametrize("record", ["dataclass", "closed struct", "model"])
def test_a_factory_gives_every_attempt_the_same_value(record):
    new, old = taking(list[stamped(record)]), taking(list[RECORDS[record]([AMOUNT])])
    body = Raw('[{"amount":1},{"amount":2}]')
    stored = new.accept_input(body)
    [first], [second] = new.read_input(*stored), new.read_input(*stored)
    assert first == second and first[0].id != first[1].id
    assert first[0].at.tzinfo == ZoneInfo("Asia/Tokyo")
    assert getattr(first[0], "model_fields_set", {"amount"}) == {"amount"}
    assert [each.amount for each in old.read_input(*stored)[0]] == [1, 2]
    assert new.repeats(new.accept_input(body), stored)
    assert new.repeats(stored, old.accept_input(body)) and old.repeats(
        old.accept_input(body), stored
    )
    assert not new.repeats(new.write_input([{"amount": 1, "id": uuid4()}, {"amount": 2}]), stored)


def test_what_a_models_factory_filled_stops_no_old_code():
    cls, old_class = stamped("model"), as_model([AMOUNT])
    stored = taking(cls).write_input(value := cls(amount=1))
    assert taking(cls).read_input(*stored) == [value]
    assert taking(old_class).read_input(*stored) == [old_class(amount=1)]
    with pytest.raises(InvalidRequest, match=r"input\.id"):
        taking(old_class).read_input(*taking(cls).write_input(cls(amount=1, id=uuid4())))


async def test_each_run_of_a_schedule_calls_the_factory_once():
    service, seen = Service(":memory:"), []

    @service.task(retries=1, backoff=0)
    async def report(order: stamped("dataclass"), copies: int = 1):
        seen.append(order.id)
        assert len(seen) % 2 == 0

    async with service:
        status = await service.set_schedule("r", call(report, {"amount": 1}), cron="0 0 1 1 *")
        assert status.input == {"order": {"amount": 1}, "copies": 1}
        for _ in range(2):
            await service.result(await service.run_schedule("r"))
    assert seen[0] == seen[1] != seen[2] == seen[3]


class Webhook(BaseModel, extra="ignore"):
    event: str


class Open(BaseModel, extra="allow"):
    event: str


class Renamed(BaseModel):
    event: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def take_the_old_name(cls, data: Any):
        return data | {"event": data["type"]} if "type" in data else data


async def test_a_model_may_ignore_keep_or_take_in_other_fields():
    service = Service()

    @service.task
    def hook(ignored: Webhook, kept: Open, renamed: Renamed):
        return [kept.more, renamed.event]

    async with Harness(service) as harness:
        data = {"event": "a", "more": 1}
        task = await harness.run(call(hook, data, data, {"type": "b"}))
        assert (task.input["ignored"], task.result) == ({"event": "a"}, [1, "b"])
        with pytest.raises(InvalidRequest, match=r"input\.renamed\.evnet"):
            await harness.run(call(hook, data, data, {"type": "b", "evnet": "c"}))
