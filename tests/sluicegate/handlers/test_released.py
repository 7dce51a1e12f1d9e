"""What version 0.1 stored still runs, and is still repeated by what it was sent."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from sluicegate import TaskConflict
from sluicegate.handlers.signature import Signature
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft
from tests.support import released_inputs
from tests.support.released_inputs import CASES, Change

STORED = json.loads(Path(released_inputs.__file__).with_suffix(".json").read_text())


async def store(service, name):
    await service._node.operations.submit(NewTask(name, TaskDraft(name, STORED[name])))


async def test_a_stored_task_runs_and_its_resubmission_is_a_duplicate():
    exact = ("text", "int_keys", "models", "model_bytes", "struct", "dataclass", "typed_dict")
    async with released_inputs.create_service(received := []) as service:
        for name, case in CASES.items():
            received.clear()
            await store(service, name)
            assert (await service.wait(name)).state == "Succeeded", name
            assert not await released_inputs.submit(service, name), name
            assert name not in exact or received == [case[1]]


@dataclass
class Visit:
    at: datetime
    price: Decimal = Decimal(0)


def visit(input: Visit): ...


def test_a_released_input_has_no_zone_and_keeps_the_fields_that_it_ignored():
    signature = Signature(visit)
    stored = '{"at":"2030-01-01T09:00:00+01:00","price":0.1,"ignored":1}', False
    sent = Visit(datetime(2030, 1, 1, 9, tzinfo=ZoneInfo("Europe/Berlin")), Decimal("0.1"))
    assert signature.read_input(*stored) == [sent]
    assert signature.repeats(signature.write_input(sent), stored)
    sent.price = Decimal("0.100000000000000000001")
    assert not signature.repeats(signature.write_input(sent), stored)


def test_a_released_task_with_no_input_outlives_a_first_one():
    def ping(count: int = 3): ...

    assert Signature(ping).read_input("null") == [3]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("partial_model", Change(name="Bob", tags={"x", "y", "z"})),
        ("partial_model", Change(name="Ann")),
        ("partial_data", Change(name="Ann", email=None)),
        ("data_bytes", {"body": b"hullo"}),
        ("long_decimal", "12345678901234667.89"),
        ("default", 6),
    ],
)
async def test_other_work_under_its_id_is_still_a_conflict(name, other):
    async with released_inputs.create_service([], concurrency=0) as service:
        await store(service, name)
        with pytest.raises(TaskConflict):
            await service.submit(name, other, id=name)
