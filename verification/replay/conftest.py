import pytest

from verification.simulation.store import Database


@pytest.fixture(scope="session")
def database():
    with Database() as database:
        yield database
