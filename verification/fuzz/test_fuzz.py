"""A short run on each store. `make fuzz` makes a long one."""

import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_damaged_input_is_answered_or_refused_on_sqlite():
    done = run("-m", "verification.fuzz", "--cases=100")
    assert (done.stdout, done.returncode) == ("sqlite, seed 1: 700 cases, 0 faults\n", 0)


def test_damaged_input_is_answered_or_refused_on_postgres(postgres_server):
    options = ["--store=postgres", f"--server={postgres_server}", "--seed=2", "--cases=30"]
    done = run("-m", "verification.fuzz", *options)
    assert (done.stdout, done.returncode) == ("postgres, seed 2: 210 cases, 0 faults\n", 0)


PLANTED = """
from sluicegate.api import requests
from verification.fuzz import __main__ as fuzz
fuzz.CPU_SECONDS = {seconds}
requests.read_position = lambda request, after: {bug}
fuzz.main(["--target=stream", "--cases={cases}"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "seconds", "report"),
    [
        ("(int(request.headers.get('last-event-id', 0)), False)", 1, "ValueError"),
        ("bytearray(2**31)", 1, "MemoryError"),
        ("[None for _ in iter(int, 1) if False]", 0.05, "TooSlow"),
    ],
)
def test_a_planted_crash_or_hang_is_reported(bug, seconds, report):
    done = run("-c", PLANTED.format(bug=bug, seconds=seconds, cases=30))
    assert report in done.stdout and done.returncode == 1


SLOW_ELSEWHERE = """
import asyncio, functools, time
from verification.fuzz import __main__ as fuzz

def burn():
    end = time.process_time() + 0.3
    while time.process_time() < end:
        pass

async def case(service):
    {start}

fuzz.CPU_SECONDS = 0.1
fuzz.TARGETS["page"] = lambda random: functools.partial(case)
fuzz.main(["--target=page", "--cases=1"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "await asyncio.to_thread(burn)",
        "asyncio.get_running_loop().call_soon(burn); await asyncio.sleep(0)",
    ],
)
def test_a_case_that_is_slow_outside_its_own_task_is_reported(start):
    done = run("-c", SLOW_ELSEWHERE.format(start=start))
    assert "--case 0" in done.stdout and "TooSlow" in done.stdout and done.returncode == 1
