import pytest

from sluicegate.api import overview
from tests.support.browser import browser, page  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def address(request):
    """A browser is slow, so the run on the second store is left to `make compat`."""
    return request.getfixturevalue(f"{request.param}_address")


@pytest.fixture(autouse=True)
def no_shared_answers(monkeypatch):
    """On a busy machine a read is slow, and its answer would then be cached for up to 30 s."""
    monkeypatch.setattr(overview, "CACHE_TIME_RATIO", 0)
