import pytest

from sluicegate import Service
from tests.support import postgres
from tests.support.refunds import TABLE


@pytest.fixture
def database(postgres_store):
    postgres.execute(postgres_store, TABLE)
    return postgres_store


@pytest.fixture
def service(database):
    service = Service(database, grace=0)
    service.configure(linger=0)
    return service
