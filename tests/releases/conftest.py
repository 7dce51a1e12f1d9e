import pytest

from tests.releases.app import CLOCK_VARIABLE
from tests.releases.stored import OldStore


@pytest.fixture(params=["sqlite", "postgres"])
def dialect(request):
    return request.param


@pytest.fixture
def restore(request, dialect, monkeypatch):
    """Copies a fixture. The services of app.py then run at the time at which it was written."""

    def restore(format, subject="tasks"):
        old = OldStore(f"format_{format}_{subject}", request.getfixturevalue(f"{dialect}_address"))
        monkeypatch.setenv(CLOCK_VARIABLE, str(old.age))
        return old

    return restore
