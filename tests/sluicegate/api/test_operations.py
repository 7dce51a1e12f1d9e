"""What holds for every operation, because it follows from the table."""

import pytest

from sluicegate.api.operations import OPERATIONS, Effect, Operation


def path_of(operation):
    return operation.template.format(id="x", name="x")


async def test_a_strict_operation_names_a_parameter_that_it_does_not_have(http):
    for each in OPERATIONS:
        answer = await http.request(each.method, path_of(each), params={"colour": "red"})
        is_named = answer.status_code == 400 and answer.json()["field"] == "colour"
        assert is_named == each.strict, each.name


async def test_a_parameter_with_two_values_is_refused(http):
    answer = await http.get("/groups?limit=1&limit=2")
    assert (answer.status_code, answer.json()["field"]) == (400, "limit")
    assert (await http.get("/groups?limit=1&limit=1&cursor=")).status_code == 200


def test_a_write_must_say_whether_it_is_safe_to_repeat():
    with pytest.raises(TypeError, match="must have an effect"):
        Operation("x", "POST", "/x", "", needs="steer", response=dict, statuses={200: ""})
    assert [each.name for each in OPERATIONS if each.effect is Effect.EACH_TIME] == [
        "retry",
        "retryMany",
        "cancelMany",
        "deleteMany",
    ]
