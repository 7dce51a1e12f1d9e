"""The errors that earlier formats stored are found by their types after the upgrade."""

import pytest

from sluicegate import Service
from tests.support.error_types import assert_each_type_is_found
from tests.support.releases import FORMAT_1_COMMIT, Release

FILL = """
import asyncio, sys
from sluicegate import Service
from tests.support.error_types import TYPES, fail_as

async def fill():
    service = Service(sys.argv[1])
    service.task(name="ends")(fail_as)
    service.task(name="waits", retries=1, backoff=3600)(fail_as)
    async with service:
        for number, name in enumerate(TYPES):
            for kind in ("ends", "waits"):
                await service.submit(kind, name, id=f"{kind}{number}")
                while not (await service.get(f"{kind}{number}")).error:
                    pass

asyncio.run(fill())
"""


@pytest.mark.parametrize("commit", [FORMAT_1_COMMIT, "c7a65ec"])
async def test_an_old_error_of_any_type_is_found(commit, address, tmp_path):
    with Release.from_commit(commit, tmp_path / "release").python("-c", FILL, address) as old:
        assert old.wait() == 0, old.output
    async with Service(address, concurrency=0) as service:
        await assert_each_type_is_found(service)
