"""Whatever the nesting of libraries, a value reads back as one that cannot be told from it."""

import dataclasses
import enum
import itertools
import random
import sys
import types
import typing
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import msgspec
import pydantic
import pytest
import typing_extensions
from typing_extensions import TypedDict

from sluicegate.models.text import shown
from sluicegate.values import fields, results, snapshots

TypeAliasType = getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType)
_numbers = itertools.count()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


LEAVES = [
    (int, [0, -7, 2**70]),
    (float, [0.1, 7.0, -1e300, 1.2345678901234568e16]),
    (bool, [True, False]),
    (str, ["", "東京\0\n", "1.5", "aGk="]),
    (bytes, [b"", b"hello", b"aGk=", "é".encode()]),
    (Decimal, [Decimal("1.10"), Decimal("12345678901234567.89"), Decimal("1E+3")]),
    (UUID, [UUID(int=0x1E5)]),
    (date, [date(2030, 1, 2)]),
    (time, [time(1, 2, 3, 4)]),
    (timedelta, [timedelta(0), timedelta(days=-400, microseconds=5)]),
    (
        datetime,
        [
            datetime(2030, 1, 2),
            datetime(2030, 1, 2, 3, 4, 5, 6, UTC),
            datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45))),
        ],
    ),
    (Path, [Path("/a b/ü"), Path()]),
    (IPv4Address, [IPv4Address("192.0.2.1")]),
    (Colour, [*Colour]),
    (Literal["a", "b"], ["a", "b"]),
    (frozenset[int], [frozenset(), frozenset({3, 1, 2})]),
    (Annotated[int, pydantic.Field(gt=0)], [1, 99]),
    (Annotated[bytes, pydantic.Field(max_length=5)], [b"hello"]),
    (Annotated[str, msgspec.Meta(min_length=1)], ["x"]),
]


def shape(rng, depth, in_model=False):
    """An annotation, and a function that makes a value of it and the same value as loose data."""
    kinds = ["list", "tuple", "dict", "optional", "alias", "dataclass", "typed", "named", "model"]
    kind = rng.choice(kinds if in_model else [*kinds, "struct", "struct"]) if depth else "leaf"
    if kind == "leaf":
        annotation, values = rng.choice(LEAVES)
        return annotation, lambda: (rng.choice(values),) * 2
    (a, make_a), (b, make_b) = (
        shape(rng, rng.randrange(depth), in_model or kind == "model") for _ in range(2)
    )
    name, both = f"{kind}{next(_numbers)}", [("a", a), ("b", b)]

    def from_both(build, loosen=lambda a, b: {"a": a, "b": b}):
        def make():
            (value_a, loose_a), (value_b, loose_b) = make_a(), make_b()
            return build(a=value_a, b=value_b), loosen(loose_a, loose_b)

        return make

    match kind:
        case "list":
            return list[a], lambda: tuple(map(list, zip(make_a(), make_a(), strict=True)))
        case "dict":
            key_type, key = rng.choice([(str, "k"), (int, 7), (UUID, UUID(int=1))])
            return dict[key_type, a], lambda: tuple({key: each} for each in make_a())
        case "optional":
            return a | None, lambda: rng.choice([make_a(), (None, None)])
        case "alias" if not in_model and sys.version_info < (3, 12):
            return a, make_a  # msgspec reads only the aliases that Python itself has.
        case "alias":
            return TypeAliasType(name, a), make_a
        case "tuple":
            return tuple[a, b], from_both(lambda a, b: (a, b), lambda a, b: [a, b])
        case "named":
            cls = NamedTuple(name, both)
            return cls, from_both(cls, lambda a, b: [a, b])
        case "typed":
            cls = TypedDict(name, dict(both))  # noqa: UP013
        case "dataclass":
            cls = dataclasses.make_dataclass(name, both, frozen=rng.random() < 0.5)
        case "struct" if rng.random() < 0.3:
            cls = msgspec.defstruct(name, both, tag=True, array_like=True)
            return cls, from_both(cls, lambda a, b: [name, a, b])
        case "struct":
            cls = msgspec.defstruct(name, both, rename=str.upper, tag=rng.random() < 0.5)
            return cls, from_both(cls, lambda a, b: {"A": a, "B": b})
        case "model":
            cls = pydantic.create_model(name, a=(a, ...), b=(b, ...), unset=(int | None, None))
    return cls, from_both(cls)


def seen(value):
    """All that a handler could learn of a value."""
    if isinstance(value, pydantic.BaseModel):
        return type(value), value.model_fields_set, seen(dict(value))
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        return type(value), seen([value.a, value.b])
    if isinstance(value, dict):
        return {key: seen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [seen(item) for item in value]
    return type(value), value if isinstance(value, frozenset) else str(value)


@pytest.mark.parametrize("seed", range(10))
def test_an_input_a_result_and_a_signal_read_back_as_the_value(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setitem(sys.modules, "generated", module := types.ModuleType("generated"))
    for _ in range(40):
        annotation, make = shape(rng, 4)
        typed, untyped = results.for_type(annotation), results.for_type(Any)
        value, loose = make()

        text = (codec := typed.codec).write(value)
        assert seen(codec.read(text)) == seen(value), annotation
        assert seen(codec.read(codec.write(loose))) == seen(value), annotation
        assert codec.accept(text.partition("\n")[0].encode()) == text

        text = typed.write(value)
        assert seen(typed.read(text)) == seen(value), annotation
        assert typed.read(shown(text)) == value, annotation  # As format 2 would have stored it.
        assert seen(typed.read(results.signal_text(value))) == seen(value), annotation

        publish(value, module)
        for text in (untyped.write(value), results.signal_text(value)):
            assert seen(untyped.read(text)) == seen(value), annotation
            assert seen(typed.read(text)) == seen(value), annotation


def publish(value, module):
    """Puts the value's generated classes at the top level of a module."""
    cls = type(value)
    if hasattr(value, "a"):
        cls.__module__ = module.__name__
        setattr(module, cls.__name__, cls)
        snapshots._class.cache_clear()
    for part in fields.parts(value):
        publish(part, module)
