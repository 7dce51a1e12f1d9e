"""Reads the manual's examples and tables, and runs the examples as a reader would."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from click.testing import CliRunner

from sluicegate.cli import main
from tests.support.servers import ROOT, environment


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(*sources, **names):
    module = ModuleType("example")
    vars(module).update(names)
    exec("\n".join(sources), vars(module))
    return module


def commands(*consoles):
    """Each command in these `console` blocks, with the output that is shown for it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(consoles), re.M)


def type_in(command, shown, url):
    """Runs a command against this server. In `shown`, `...` stands for anything."""
    is_plain = command.startswith("sluicegate ") and not re.search(r"[|&;<>$`#]", command)
    printed = (_run_here if is_plain else _run_in_a_shell)(command, url)
    matches = doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS)
    assert matches, f"$ {command}\n{printed}\nThe manual shows:\n{shown}"


def _run_here(command, url):
    """Spares the start of an interpreter, which takes longer than the command."""
    arguments = [*shlex.split(command)[1:], "--url", url]
    variables = dict.fromkeys(os.environ.keys() - environment().keys()) | {"no_proxy": "*"}
    return CliRunner().invoke(main, arguments, env=variables, catch_exceptions=False).output


def _run_in_a_shell(command, url):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # The tutorial runs pytest, and these plugins take seconds to import.
    options = "-p no:schemathesis -p no:hypothesispytest -p no:xdist"
    return subprocess.run(
        command.replace("localhost:8000", url),
        shell=True,
        env=environment(PATH=path, SLUICEGATE_URL=url, no_proxy="*", PYTEST_ADDOPTS=options),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def section(page, heading):
    """The text under a heading, up to the next of any level."""
    return re.search(rf"(?ms)^#+ {heading}\n(.*?)(?=^#+ |\Z)", (ROOT / page).read_text())[1]


def rows(text):
    """The cells of each row that starts with code, in any of this text's tables."""
    return [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in re.findall(r"(?m)^\| `.*", text)
    ]


def code(text):
    return re.findall(r"`([^`]+)`", text)
