import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import kchannel

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(example, id=f"{page}:{number}")
    for page in ("channel/README.md", "docs/channel.md")
    for number, example in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    )
]


def test_the_public_names_are_exactly_these():
    public = {name for name in vars(kchannel) if not name.startswith("_")}
    assert public == set(kchannel.__all__)
    assert public == {
        *("Channel", "SendChannel", "ReceiveChannel", "ThreadBridge"),
        *("ChannelResult", "ChannelClosed", "ChannelCancelled"),
        *("Overflow", "RENDEZVOUS", "CONFLATED", "UNLIMITED"),
        *("select", "Clause", "produce"),
    }


def test_the_package_needs_only_the_standard_library():
    project = tomllib.loads((ROOT / "channel/pyproject.toml").read_text("utf-8"))["project"]
    assert project["dependencies"] == []
    no_site_packages = [sys.executable, "-S", "-E", "-c", "import kchannel"]
    subprocess.run(no_site_packages, cwd=ROOT / "channel", check=True)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_prints_what_its_comments_say(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"# prints (.*)", example)
