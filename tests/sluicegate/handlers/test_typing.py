"""Both type checkers accept the right calls in the typing examples, and reject the wrong ones."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parent.glob("typing_examples*.py"))


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda checker: checker[0],
)
def test_calls_are_checked_against_their_handlers(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # It would look for a newer version.
    done = subprocess.run(
        [sys.executable, "-m", *checker, *EXAMPLES], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
