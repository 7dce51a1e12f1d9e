"""`claim` checks an observed value and, under `--claims`, prints it."""

import pytest

_observed = []


@pytest.fixture
def claim():
    def check(statement, observed, expected):
        _observed.append((statement, observed, observed == expected))
        assert observed == expected, statement

    return check


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--claims"):
        terminalreporter.section("claims")
        for statement, observed, holds in _observed:
            terminalreporter.line(f"{'ok  ' if holds else 'FAIL'} {statement}: {observed!r}")
