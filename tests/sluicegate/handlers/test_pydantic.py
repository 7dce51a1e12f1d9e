"""A handler gets what was submitted, checked as Pydantic would check it, or it is refused."""

from typing import Annotated

import msgspec
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    computed_field,
)

from sluicegate import InvalidRequest
from tests.sluicegate.handlers.test_values import received


class Secret(BaseModel):
    value: SecretStr


class ReadByAlias(BaseModel):
    value: int = Field(0, validation_alias="V")


class Excluded(BaseModel):
    value: int = Field(0, exclude=True)


class InCents(BaseModel):
    value: Annotated[int, AfterValidator(lambda euros: euros * 100)]


class WrittenByAlias(BaseModel):
    value: int = Field(0, serialization_alias="V")


class Aliased(BaseModel):
    value: int = Field(alias="V")
    unset: int = 1


class Computed(BaseModel, extra="forbid"):
    value: int

    @computed_field
    def double(self) -> int:
        return self.value * 2


class Holder(msgspec.Struct):
    model: Computed


@pytest.mark.parametrize(
    "model", [Secret(value="x"), ReadByAlias(V=5), Excluded(value=5), InCents(value=1)], ids=repr
)
def test_a_model_that_would_arrive_changed_is_refused(model):
    with pytest.raises(InvalidRequest, match="submit the plain data"):
        received(type(model), model)


@pytest.mark.parametrize(
    "value",
    [
        WrittenByAlias(value=5),
        Aliased(V=5),
        Computed(value=5),
        HttpUrl("https://example.org/"),
        Holder(Computed(value=5)),
    ],
    ids=repr,
)
def test_any_other_arrives_equal(value):
    assert received(type(value), value) == value


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (InCents, {"value": 1}, InCents(value=1)),
        (Annotated[str, AfterValidator(str.upper)], "a", "A"),
        (Computed | Aliased, {"V": 5}, Aliased(V=5)),
    ],
)
def test_plain_data_is_read_by_pydantic(annotation, given, expected):
    assert received(annotation, given) == expected


@pytest.mark.parametrize(
    ("annotation", "given", "field"),
    [
        (PositiveInt, -1, "input"),
        (list[Annotated[int, Field(le=10)]], [1, 11], "input[1]"),
        (Computed, {"value": "many"}, "input.value"),
        (Holder, {"model": {}}, "input.model"),
    ],
)
def test_its_constraints_apply_outside_models_too(annotation, given, field):
    with pytest.raises(InvalidRequest) as refused:
        received(annotation, given)
    assert (refused.value.field, "\n" in str(refused.value)) == (field, False)
