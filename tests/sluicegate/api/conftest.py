import pytest

from tests.support import gated
from tests.support.servers import listening


@pytest.fixture
async def service():
    async with gated.create_service(grace=0) as service:
        yield service


@pytest.fixture
async def http(service):
    async with listening(service.app) as http:
        yield http
