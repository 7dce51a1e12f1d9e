"""The reference lists all that the product has and nothing else, and its numbers are true."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from typing import get_args

import pytest

import sluicegate
from sluicegate import (
    BoundedTaskQueue,
    Context,
    Handlers,
    Service,
    SluicegateError,
    TaskRequest,
    TaskState,
)
from sluicegate.api.problems import PROBLEM_TYPES
from sluicegate.cli import main
from sluicegate.cli.exits import Exit, failure_for
from sluicegate.client import AsyncClient, Client
from sluicegate.models import tasks
from sluicegate.models.filters import WAITING_REASONS, BulkOptions, Filters
from sluicegate.models.handlers import TASK_OPTIONS
from sluicegate.models.schedules import SCHEDULE_OPTIONS
from sluicegate.models.submits import SUBMIT_OPTIONS
from sluicegate.testing import Harness
from tests.support.manual import code, rows, section
from tests.support.servers import ROOT, listening

PYTHON, RECORDS, COMMANDS, ROUTES, ERRORS, LIMITS = (
    f"docs/reference/{name}.md"
    for name in ("python", "records", "commands", "routes", "errors", "limits")
)
EMPTY = inspect.Parameter.empty


def text(page):
    return (ROOT / page).read_text()


def listed(page, *headings):
    """The names in the first column, each with what is in its brackets, if it has any."""
    cells = [row[0] for heading in headings for row in rows(section(page, heading))]
    spans = [span for cell in cells for span in code(cell)]
    return dict(re.fullmatch(r"(?:await )?(\w+)(.*)", span).groups() for span in spans)


def members(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        each.name: EMPTY if repr(each.default) == "UNSET" else each.default
        for each in parameters
        if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def declared_defaults(options):
    return {name: option.default for name, option in options.items()}


def test_every_public_name_is_there():
    words = set(re.findall(r"\w+", " ".join(code(text(PYTHON) + text(ERRORS)))))
    words |= set(re.findall(r"\w+", " ".join(code(text(RECORDS)))))
    words |= set(re.findall(r"(?m)^## (\w+)$", text(RECORDS)))
    for module in (
        "__init__",
        "client/__init__",
        "testing",
        "otel",
        "pydantic_ai/__init__",
        "django/__init__",
        "django/asgi",
        "django/testing",
    ):
        # Django cannot be imported on every Python that is supported.
        [names] = re.findall(r"(?s)__all__ = (\[.*?\])", text(f"service/sluicegate/{module}.py"))
        assert set(ast.literal_eval(names)) <= words


@pytest.mark.parametrize(
    ("heading", "true"),
    [
        ("Settings", defaults(Service)),
        ("Options of a handler", declared_defaults(TASK_OPTIONS)),
        (
            "Options of a schedule",
            defaults(Handlers.schedule) | declared_defaults(SCHEDULE_OPTIONS),
        ),
        ("Options of a submit", dict(declared_defaults(SUBMIT_OPTIONS), connection=None)),
        ("Clients", defaults(Client)),
        ("Clients", defaults(AsyncClient)),
    ],
)
def test_every_option_is_there_with_its_default(heading, true):
    shown = {
        name.strip("`"): ast.literal_eval(default.strip("`")) if default else EMPTY
        for name, default, _ in rows(section(PYTHON, heading))
    }
    assert shown == true


SERVICE = Service(":memory:")


@pytest.mark.parametrize(
    ("headings", "thing", "others"),
    [
        (["Declaring work"], Handlers(), []),
        (["Declaring work", "Running a service", "Calls"], SERVICE, []),
        (["Calls"], SERVICE.blocking, ["migrate", "close"]),
        (["Calls"], Client, ["close"]),
        (["Calls"], AsyncClient, ["aclose"]),
        (["Context"], Context("id", "kind", 1, None, None), []),
        (["Harness"], Harness, []),
        (["BoundedTaskQueue"], BoundedTaskQueue, []),
    ],
)
def test_every_member_is_there_with_its_parameters(headings, thing, others):
    shown = listed(PYTHON, *headings)
    assert {*shown, *others} == members(thing)
    for name, brackets in shown.items():
        if brackets in ("", "(...)"):
            continue
        stated = defaults(eval(f"lambda {brackets[1:-1]}: None"))
        true = defaults(getattr(thing, name))
        assert set(stated) <= set(true) or "**options" in brackets, name
        assert set(true) <= set(stated) or "**options" in brackets, name
        for parameter, default in stated.items():
            assert default is EMPTY or default == true[parameter], name


def test_every_filter_and_bulk_option_is_there():
    assert set(listed(PYTHON, "Filters")) == set(Filters.__annotations__)
    assert set(listed(PYTHON, "Filters", "Options of a bulk call")) == set(
        BulkOptions.__annotations__
    )


def test_every_record_is_there_with_its_fields():
    shown = {
        name: set(listed(RECORDS, name)) for name in ("Task", "Attempt", "Step", "ScheduleStatus")
    }
    for name, fields, _ in rows(section(RECORDS, "Smaller records")):
        shown[name.strip("`")] = set(code(fields))
    public = {name: getattr(sluicegate, name) for name in sluicegate.__all__}
    assert shown == {
        name: {field.name for field in dataclasses.fields(record)}
        for name, record in public.items()
        if dataclasses.is_dataclass(record)
    }


def test_every_state_outcome_and_reason_is_there():
    assert set(listed(RECORDS, "Why a task waits")) == set(WAITING_REASONS)
    assert {*TaskState, *get_args(tasks.Cleanup)} <= set(code(section(RECORDS, "Task")))
    assert set(get_args(tasks.AttemptOutcome)) <= set(code(section(RECORDS, "Attempt")))


def test_every_error_is_there_with_its_status_and_exit_code():
    shown = {
        name.strip("`"): (problem.strip("`"), int(status[:3]), int(exit_code))
        for name, status, problem, exit_code, _ in rows(section(ERRORS, "Refused requests"))
    }
    assert shown == {
        error.__name__: (problem.name, problem.status, failure_for(error("why")).exit_code)
        for error, problem in PROBLEM_TYPES.items()
    }
    assert {*shown, *listed(ERRORS, "Other exceptions")} == {
        name
        for name, each in inspect.getmembers(sluicegate, inspect.isclass)
        if issubclass(each, SluicegateError)
    }


def test_every_exit_code_is_there():
    assert [int(each) for each in re.findall(r"(?m)^\| (\d+) \|", text(COMMANDS))] == list(Exit)


def test_every_command_is_there_with_its_options_and_their_defaults():
    page, shown, stated = text(COMMANDS), {}, {}
    shared = {
        name: re.search(rf"(?s){start} (.*?)\n\n", page)[1]
        for name, start in [
            ("The node's", "The node's options are"),
            ("An input", "An input is one of"),
            ("The filters", "The filters are"),
        ]
    }
    for heading in ("Running a node", "Calling a service"):
        table = rows(section(COMMANDS, heading))
        common = {name.strip("`"): code(default) for name, default, _ in table if "`--" in name}
        for names, _, options in (row for row in table if "`--" not in row[0]):
            options += "".join(more for name, more in shared.items() if name in options)
            options += " ".join(common) if heading == "Calling a service" else ""
            given = common | {
                n: [d] for n, d in re.findall(r"`(--[\w-]+)` \((\d+|[A-Z]+)\)", options)
            }
            for name in (usage.split()[0] for usage in code(names)):
                shown[name] = set(re.findall(r"--[\w-]+", options))
                stated |= {(name, flag): given[flag][0] for flag in shown[name] if given.get(flag)}

    options = {
        name: {each.opts[0]: each for each in command.params if each.param_type_name == "option"}
        for name, command in main.commands.items()
    }
    assert shown == {name: set(flags) for name, flags in options.items()}
    assert stated == {
        (name, flag): str(option.default).removesuffix(".0")
        for name, flags in options.items()
        for flag, option in flags.items()
        if type(option.default) in (str, int, float)
    }
    for name in ("serve", "work", "migrate"):
        for flag, option in options[name].items():
            assert option.envvar == f"SLUICEGATE_{flag[2:].upper().replace('-', '_')}"


async def test_every_route_and_metric_is_there():
    service = Service(":memory:")
    service.task(name="nothing")(lambda: None)
    async with listening(service.app, lifespan="on") as http:
        paths = (await http.get("/openapi.json")).json()["paths"]
        metrics = re.findall(r"# TYPE (sluicegate_\w+)", (await http.get("/metrics")).text)
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in paths.items()
        for method, operation in methods.items()
    }
    filters = {"filters": set(Filters.__annotations__)}
    assert {
        route: set(code(row[1])).union(*(v for k, v in filters.items() if k in row[1]))
        for row in rows(text(ROUTES))
        for route in code(row[0])
        if " /" in route
    } == {
        route: {each["name"] for each in operation.get("parameters", []) if each["in"] == "query"}
        for route, operation in operations.items()
    }
    assert set(listed(ROUTES, "Metrics")) == set(metrics)
    assert set(listed(ROUTES, "The body of a submit")) == {*defaults(TaskRequest), "text"}


# These are the constants behind the rows of the limits page, in its order.
CONSTANTS = """
    values.payloads.MAX_BYTES values.results.MAX_NOTES
    values.payloads.MAX_DEPTH models.names.MAX_NAME kind
    models.submits.MAX_NOTE models.submits.MAX_META models.numbers.MAX_COUNT
    models.numbers.MAX_SECONDS models.submits.MAX_BATCH ownership.admission.MAX_BATCH_INPUT
    models.filters.MAX_IDS store.constants.UNREAD_SIGNALS models.quotas.MAX_QUOTAS
    store.commands.SCHEDULES
    schedules.schedule.MAX_SCHEDULE_NAME schedules.schedule.MAX_INPUT
    models.protocol.MAX_GRANT api.callbacks.MAX_FIELDS store.address.MAX_PATH

    store.constants.TASKS_IN_A_TREE store.constants.LEVELS_IN_A_TREE ownership.journal.MAX_RECORDS
    durable.steps.MAX_RESULT
    ownership.journal.MAX_RECORD_BYTES ownership.journal.MAX_OUTPUT_BYTES

    context.MAX_PROGRESS_MESSAGE handlers.endings.MAX_MESSAGE handlers.endings.MAX_TRACEBACK
    store.constants.KEPT_ATTEMPTS store.constants.KEPT_SIGNALS store.constants.KEPT_TURNS
    ownership.hook_calls.MAX_BACKLOG

    models.protocol.MAX_PAGE_SIZE store.constants.BYTE_BUDGET store.constants.MAX_REPEATED_BYTES
    models.protocol.MAX_WAIT
"""
UNITS = {"KiB": 2**10, "MiB": 2**20, "MB": 10**6, "years": 365 * 86_400}


def test_every_limit_is_true():
    limits = re.findall(r"(?m)^\| .* \| ([\d,]+) ?(\w*) \|$", text(LIMITS))
    for constant, (number, unit) in zip(CONSTANTS.split(), limits, strict=True):
        shown = int(number.replace(",", "")) * UNITS.get(unit, 1)
        if constant == "kind":  # A pattern holds this one.
            Handlers().task(name="k" * shown)(lambda: None)
            with pytest.raises(ValueError, match="cannot name a kind"):
                Handlers().task(name="k" * (shown + 1))(lambda: None)
        else:
            module, _, name = constant.rpartition(".")
            assert shown == getattr(import_module(f"sluicegate.{module}"), name), constant


def test_a_request_has_each_option_of_a_submit_and_leaves_it_out_by_default():
    assert dict([*defaults(TaskRequest).items()][2:]) == dict.fromkeys(SUBMIT_OPTIONS)
