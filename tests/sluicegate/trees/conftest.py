import pytest

from sluicegate import Service
from tests.support.trees import Nap


@pytest.fixture(params=["parks", "lingers"])
def service(address, request):
    """A service on each store, whose waits all leave memory or all stay in it."""
    service = Service(address, grace=0)
    service.configure(linger=0 if request.param == "parks" else 600)
    return service


@pytest.fixture
def parking(address):
    service = Service(address, grace=0)
    service.configure(linger=0)
    return service


@pytest.fixture
async def nap(parking):
    return Nap(parking)
