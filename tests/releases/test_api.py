"""A program written against the released API keeps working."""

import asyncio
import inspect
import json
from inspect import Parameter

import pytest

from tests.releases import program, stored, surface
from tests.releases.answers import as_json, as_known_to, timeless, with_todays_waits
from tests.releases.calls import statuses
from tests.support.releases import TODAY

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
REMOVED = {  # See CHANGELOG.md.
    "sluicegate.Service.submit_blocking",
    "Service().submit_blocking",
    "sluicegate.Task.waiting_for",
}
GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@pytest.fixture(scope="module")
def released():
    # Only some versions of click have this stand-in for no default.
    return json.loads(stored.read("api.json").replace(b"Sentinel.UNSET", b"None"))


@pytest.fixture(scope="module")
def old(released):
    return released["surface"]


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def breaks(old, new):
    """The ways in which a call that `old` took would now be refused, or mean something else."""
    signature = inspect.Signature(
        Parameter(name, kind, default=Parameter.empty if default is None else default)
        for name, kind, default in new["parameters"]
    )
    now = signature.parameters
    plain = [each for each in old["parameters"] if each[1] not in GATHERING]
    required = [each for each in plain if each[2] is None]
    for given in (plain, required):
        for by_position in (POSITIONAL, [Parameter.POSITIONAL_ONLY]):
            arguments = [name for name, kind, _ in given if kind in by_position]
            options = {name: name for name, kind, _ in given if kind not in by_position}
            try:
                bound = signature.bind(*arguments, **options).arguments
            except TypeError as error:
                yield str(error)
                continue
            for name, kind, _ in given:
                if kind in NAMED and name in now and bound.get(name) != name:
                    yield f"{name} has moved"
    for name, kind, default in old["parameters"]:
        if kind in GATHERING and kind not in [each.kind for each in now.values()]:
            yield f"*{name} is gone"
        elif kind in NAMED and name not in now and name not in (new["gathered"] or [name]):
            yield f"{name} is not among the options"
        elif default is not None and name in now and now[name].default != default:
            yield f"the default of {name} was {default}"
    if old["is_async"] != new["is_async"]:
        yield "it is awaited differently"


def test_every_name_is_still_there(old, today):
    assert "sluicegate.Service.submit" in old["names"]
    assert set(old["names"]) - set(today["names"]) == REMOVED


def test_every_error_is_caught_by_what_caught_it(old, today):
    for name, bases in old["bases"].items():
        assert set(bases) <= set(today["bases"][name])


def test_every_call_still_binds_with_the_same_defaults(old, today):
    kept = {name: call for name, call in old["calls"].items() if name not in REMOVED}
    found = {name: set(breaks(call, today["calls"][name])) for name, call in kept.items()}
    assert "sluicegate.client.Client.submit" in found
    assert {name: ways for name, ways in found.items() if ways} == {  # See CHANGELOG.md.
        "sluicegate.Service": {"the default of store was 'sluicegate.db'"},
        "sluicegate.Task": {"got an unexpected keyword argument 'waiting_for'"},
        "sluicegate.TaskRequest": {"the default of priority was 0"},
    }


@pytest.mark.parametrize(
    ("changed", "is_broken"),
    [
        (lambda a, b=1, c=3, *, d=2, e=4: None, False),
        (lambda a, b=1, **options: None, False),
        (lambda a, b=1: None, True),
        (lambda a, c=3, b=1, *, d=2: None, True),
        (lambda a, *, b=1, d=2: None, True),
        (lambda a, /, b=1, *, d=2: None, True),
        (lambda a, b=0, *, d=2: None, True),
        (lambda a, b=1, *, d=2, e: None, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, is_broken):
    def original(a, b=1, *, d=2): ...

    assert any(breaks(*map(surface.describe_call, (original, changed)))) == is_broken


def test_every_command_and_flag_is_still_there(old, today):
    assert "--store" in old["commands"]["serve"]["flags"]
    for name, command in old["commands"].items():
        now = today["commands"][name]
        assert as_known_to(command["flags"], now["flags"]) == command["flags"], name
        assert not any(now["flags"][flag][2] for flag in now["flags"].keys() - command["flags"])
        assert len(now["arguments"]) >= len(command["arguments"]), name
        for place, argument in enumerate(now["arguments"]):
            was_required = any(each["required"] for each in command["arguments"][place:])
            assert was_required or not argument["required"], name


async def test_a_program_gets_the_same_answers_from_its_service(released):
    expected = with_todays_waits(released["service"])
    assert as_known_to(expected, timeless(as_json(await program.use_service()))) == expected


def test_the_client_and_every_route_work_as_they_did(released):
    expected = with_todays_waits(released["client"])
    with TODAY.serve(":memory:", "--capacity=3") as node:
        used = timeless(as_json(asyncio.run(program.use_client(node.url))))
        assert as_known_to(expected, used) == expected
        assert ["post", "/tasks"] in released["routes"]
        assert statuses(node.http, released["routes"]) == released["statuses"]
