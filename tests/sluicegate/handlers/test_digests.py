"""A digest tells other data from the same, and touches nothing else."""

import dataclasses
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

import pydantic
import pytest
from sqlalchemy import orm

from sluicegate import Context, Service
from sluicegate.testing import Harness
from sluicegate.values.digests import digest


@dataclasses.dataclass
class Row:
    id: Any
    client: Any = None


class Mail(pydantic.BaseModel):
    to: str
    id: UUID = pydantic.Field(default_factory=uuid4)
    copies: list[str] = pydantic.Field(default_factory=list)
    token: pydantic.SecretStr | None = None


def of(*args, **kwargs):
    return digest(args, kwargs)


def test_different_data_differs():
    copied = Mail(to="a")
    copied.copies.append("b")
    values = [1, 2, "1", True, None, [1], [[1]], {"id": 1}, {"id": 2}, {1: 1}, {1: 2}, {1, "a"}]
    values += [Row(1), Row(2), Mail(to="a"), Mail(to="b"), copied, Mail(to="a", id=UUID(int=1))]
    values += [b"a", b"b", Decimal("1.5"), UUID(int=2), datetime(2030, 1, 1, tzinfo=UTC)]
    values += ["\ud800", "\ud801", {"id": 1, "db": object()}, {"id": 2, "db": object()}]
    digests = [*map(of, values), of(1, 2), of(2, 1), of(a=1), of(b=1), of(a=2)]
    assert len(set(digests)) == len(digests)


def test_order_secrets_clients_and_made_up_defaults_do_not_count():
    assert of({"a": 1, "b": [{}]}, x=1, y=2) == of({"b": [{}], "a": 1}, y=2, x=1)
    assert of({1: 2, 3: 4}) == of({3: 4, 1: 2})
    assert of(Mail(to="a", token="one")) == of(Mail(to="a", token="two"))
    assert of(threading.Lock(), Row(1, object())) == of(threading.Lock(), Row(2, object()))


def test_the_hash_seed_does_not_count():
    code = (
        "from sluicegate.values.digests import digest;"
        "print(digest([{*'abcdef', 1, None}, {frozenset(s): {*s} for s in {'ab', 'cd', 'e'}}], {}))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    }
    assert len(printed) == 1


def test_nothing_lazy_is_evaluated():
    touched = []

    class Lazy:
        def __getattribute__(self, name):
            touched.append(name)

        def __iter__(self):
            touched.append("iter")

    rows = iter([1, 2])
    of(Lazy(), [Lazy()], Row(Lazy()), rows, named={"a": Lazy()})
    assert (touched, [*rows]) == ([], [1, 2])


@pytest.mark.parametrize("value", [10**5000, float("nan"), Row.__new__(Row), Row], ids=type)
def test_it_never_raises(value):
    cycle = [value]
    cycle.append(cycle)
    assert of(value, cycle) == of(value, cycle)


async def test_a_context_does_not_count():
    service = Service()

    @service.task
    async def work(ctx: Context):
        return of(ctx)

    async with Harness(service) as harness:
        assert (await harness.run(work)).result == of(object())


def test_a_sqlalchemy_row_counts_by_its_key():
    class Base(orm.DeclarativeBase):
        pass

    class User(Base):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        name: orm.Mapped[str]

    rows = [User(id=1, name="ann"), User(id=1, name="anne"), User(id=2, name="ann")]
    for row in rows:
        orm.make_transient_to_detached(row)
    ann, renamed, other = (digest([row], {}) for row in rows)
    assert ann == renamed != other
