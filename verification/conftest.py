"""Fixtures that the kinds of verification share."""

import pytest

from verification.simulation.store import Database

_observed = []


@pytest.fixture
def claim():
    """Checks an observed value and, under `--claims`, prints it."""

    def check(statement, observed, expected):
        _observed.append((statement, observed, observed == expected))
        assert observed == expected, statement

    return check


@pytest.fixture(scope="session")
def database():
    with Database() as database:
        yield database


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--claims"):
        terminalreporter.section("claims")
        for statement, observed, holds in _observed:
            terminalreporter.line(f"{'ok  ' if holds else 'FAIL'} {statement}: {observed!r}")
