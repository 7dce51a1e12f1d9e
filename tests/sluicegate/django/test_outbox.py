"""Each function of project/outbox_scenarios.py, in a real site, on each database."""

import re

import pytest

from tests.support.django import SOURCE, new_project

SCENARIOS = re.findall(r"(?m)^def ([a-z]\w+)", (SOURCE / "outbox_scenarios.py").read_text())


@pytest.fixture(scope="module", params=["sqlite", "mariadb", "postgres"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with new_project(request, folder, request.param) as project:
        project.manage("migrate")
        with project.scenarios(program="outbox_scenarios.py") as run:
            yield run


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(site, name):
    if traceback := site(name):
        pytest.fail(traceback, pytrace=False)
