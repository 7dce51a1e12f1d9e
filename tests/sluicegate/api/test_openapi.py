from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import jsonschema_rs
import msgspec
import pydantic
import pytest
import schemathesis
from starlette.applications import Starlette
from starlette.routing import Mount

from sluicegate import Access, Service, Task
from tests.support.servers import Process, listening, serve


class Order(msgspec.Struct):
    item: str
    count: Annotated[int, msgspec.Meta(ge=1, le=99)] = 1


@dataclass
class Receipt:
    total: int


class Address(pydantic.BaseModel):
    town: str


class Person(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    address: Address

    @pydantic.computed_field
    def initial(self) -> str:
        return self.full_name[:1]


shop = Service(":memory:")


@shop.task(default=True)
async def shout(text: str) -> str:
    """Says it louder."""
    return text.upper()


@shop.task
async def buy(order: Order) -> Receipt:
    return Receipt(order.count * 3)


@shop.task(name="people:grüßen")
async def greet(person: Person) -> Person:
    return person


@shop.task
async def fail():
    raise ValueError("as asked")


async def document_of(app, prefix=""):
    async with listening(app) as http:
        response = await http.get(f"{prefix}/openapi.json")
    document = response.raise_for_status().json()
    assert set(references(document)) <= document["components"]["schemas"].keys()
    return document


def references(value):
    if isinstance(value, dict):
        if "$ref" in value:
            yield value["$ref"].removeprefix("#/components/schemas/")
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from references(each)


def fits(document, name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=True).is_valid(value)


def takes(document, kind, value):
    return fits(document, "TaskRequest", {"id": "a", "kind": kind, "input": value})


def gives(document, kind, result):
    moment = "2030-01-01T00:00:00Z"
    task = Task(
        id="a", kind=kind, state="Succeeded", result=result, accepted_at=moment, run_at=moment
    )
    return fits(document, "TaskWithResult", msgspec.to_builtins(task))


async def test_a_grant_is_described_as_taking_the_kinds_that_the_service_takes():
    document = await document_of(shop.app)
    kinds = ["shop.mail:eu-1", "größe", "注文", "_²"]
    assert Access(kinds=kinds).kinds == set(kinds)
    assert fits(document, "GrantBody", {"kinds": kinds})
    for kind in ["", "-a", "a b", "€", "a" * 101]:
        assert not fits(document, "GrantBody", {"kinds": [kind]})
        with pytest.raises(ValueError, match="cannot name a kind"):
            Access(kinds=[kind])


async def test_the_document_is_valid_openapi():
    schemathesis.openapi.from_dict(await document_of(shop.app)).validate()


async def test_every_route_of_the_api_is_described():
    document = await document_of(shop.app)
    served = {
        (route.path_format, method.lower())
        for route in shop.app.routes
        if route.include_in_schema
        for method in route.methods - {"HEAD"}
    }
    assert {(path, verb) for path, item in document["paths"].items() for verb in item} == served


async def test_the_schema_and_the_service_agree_on_which_requests_are_valid():
    person = {"fullName": "Ada", "address": {"town": "Bath"}}
    valid = [
        {"text": "hi"},
        {"input": "", "note": "n", "key": "k", "priority": -1, "delay": 0.5, "run_at": None},
        {"kind": "buy", "input": {"item": "tea"}, "run_at": "2030-01-01T00:00:00+02:00"},
        {"kind": "people:grüßen", "input": person},
        {"kind": "fail"},
        {"text": "a", "group": "acme", "expires": 600, "key": "u", "unique": True, "delay": 1},
        {"text": "a", "group": 42, "key": "d", "debounce": 0.5, "unique": False, "delay": None},
    ]
    invalid = [
        {},
        {"text": " "},
        {"text": "a", "input": "a"},
        {"text": "a", "colour": "red"},
        {"text": "a", "id": "a/b"},
        {"text": "a", "id": ".."},
        {"text": "a", "key": ""},
        {"text": "a", "delay": -1},
        {"text": "a", "group": " "},
        {"text": "a", "group": True},
        {"text": "a", "expires": 0},
        {"text": "a", "unique": True},
        {"text": "a", "debounce": 1, "key": None},
        {"text": "a", "debounce": 1, "key": "k", "unique": True},
        {"text": "a", "debounce": 1, "key": "k", "delay": 0},
        {"text": "a", "delay": 1, "run_at": "2030-01-01T00:00:00Z"},
        {"text": "a", "run_at": "2030-01-01T00:00:00"},
        {"kind": "unknown", "text": "a"},
        {"kind": "buy"},
        {"kind": "buy", "text": "tea"},
        {"kind": "buy", "input": {"item": "tea", "count": 0}},
        {"kind": "people:grüßen", "input": person | {"address": {}}},
        {"kind": "fail", "input": 1},
    ]
    document = await document_of(shop.app)
    async with shop, listening(shop.app) as http:
        for number, fields in enumerate(valid + invalid):
            body = {"id": str(number)} | fields
            response = await http.post("/tasks", json=body)
            assert fits(document, "TaskRequest", body) == (fields in valid), body
            assert response.status_code == (202 if fields in valid else 400), body
            assert fits(document, "Submission" if fields in valid else "Problem", response.json())


async def test_each_kind_has_its_own_result():
    document = await document_of(shop.app)
    person = {"fullName": "Ada", "address": {"town": "Bath"}}
    assert gives(document, "buy", {"total": 3})
    assert not gives(document, "buy", {"total": "3"})
    assert gives(document, "people:grüßen", person | {"initial": "A"})
    assert not gives(document, "people:grüßen", person)
    assert gives(document, "known-only-to-another-node", [1])
    assert document["components"]["schemas"]["shout.Request"]["description"] == "Says it louder."


def nested_model(value_type):
    inner = pydantic.create_model("Task", value=(value_type, ...))
    return pydantic.create_model("Outer", inner=(inner, ...))


def nested_struct(value_type):
    inner = msgspec.defstruct("Task", [("value", value_type)])
    return msgspec.defstruct("Outer", [("inner", inner)])


@pytest.mark.parametrize("make", [nested_model, nested_struct])
async def test_types_with_one_name_stay_apart(make):
    service = Service(":memory:")

    @service.task(name="a:b")
    def numbers(value: make(int)): ...

    @service.task(name="a.b")
    def words(value: make(str)): ...

    @service.task
    def both(value: tuple[make(int), make(str)]): ...

    document = await document_of(service.app)
    number, word = {"inner": {"value": 1}}, {"inner": {"value": "a"}}
    assert [takes(document, "a:b", each) for each in (number, word)] == [True, False]
    assert [takes(document, "a.b", each) for each in (number, word)] == [False, True]
    assert takes(document, "both", [number, word])
    assert not takes(document, "both", [number, number])
    assert gives(document, "both", None)


class Tree(pydantic.BaseModel):
    children: list["Tree"]


async def test_a_model_may_contain_itself():
    service = Service(":memory:")

    @service.task
    def prune(tree: Tree | None): ...

    document = await document_of(service.app)
    assert takes(document, "prune", {"children": [{"children": []}]})
    assert not takes(document, "prune", {"children": [{"children": 1}]})


class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
    lock: Service


class Unresolved(msgspec.Struct):
    part: "Missing"  # noqa: F821


@pytest.mark.parametrize("result", [object, Service, Iterator[int], Opaque, Unresolved, 42])
async def test_a_result_type_with_no_schema_is_any_value(result):
    service = Service(":memory:")

    @service.task
    def odd(count: int) -> result: ...

    document = await document_of(service.app)
    assert gives(document, "odd", {"any": ["thing"]})
    assert [takes(document, "odd", each) for each in (1, "a")] == [True, False]


async def test_a_handler_declared_after_the_document_was_read_is_in_it():
    service = Service(":memory:")
    app = service.app
    assert not takes(await document_of(app), "shout", "hi")
    service.task(shout)
    assert takes(await document_of(app), "shout", "hi")


async def test_the_server_is_the_prefix_that_was_asked():
    host = Starlette(routes=[Mount("/a/b c", shop.app), Mount("/jobs", shop.app)])
    assert (await document_of(host, "/a/b c"))["servers"] == [{"url": "/a/b%20c"}]
    assert (await document_of(host, "/jobs"))["servers"] == [{"url": "/jobs"}]
    assert (await document_of(shop.app))["servers"] == [{"url": "/"}]


async def test_the_token_is_declared_exactly_where_it_is_needed():
    assert "security" not in await document_of(shop.app)
    service = Service(":memory:", token="secret")
    async with service, listening(service.app) as http:
        response = await http.get("/openapi.json", headers={"authorization": "Bearer secret"})
        document = response.json()
        assert "secret" not in response.text
        assert document["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
        for path, item in document["paths"].items():
            for method, operation in item.items():
                is_refused = (await http.request(method, path)).status_code == 401
                assert bool(operation.get("security", document["security"])) == is_refused
                assert ("401" in operation["responses"]) == is_refused


SCHEMATHESIS = """
seed = 1
hooks = "hooks.py"
headers = { Authorization = "Bearer secret" }
# Waits would be spent in full on tasks that are due years from now.
parameters = { "query.wait" = 0, "header.Prefer" = "wait=0" }
generation = { max-examples = 15, database = "none" }

[checks]
# The schema gives the clean form. The service also takes, for one, an id that it has to trim.
negative_data_rejection.enabled = false

# No schema can say what a cron expression or a time zone is.
[[operations]]
include-operation-id = "setSchedule"
checks.positive_data_acceptance.enabled = false

# Nor can one say which kinds other nodes have, or which cursors were given out.
[[operations]]
include-operation-id = ["pause", "resume", "setLimits", "limits"]
checks.positive_data_acceptance.enabled = false

# Nor which input fits the task that is retried.
[[operations]]
include-operation-id = "retry"
checks.positive_data_acceptance.enabled = false

# Nor that `since` comes before `until`, or that a bulk call needs some filter.
[[operations]]
include-operation-id = ["list", "count", "retryMany", "cancelMany", "deleteMany"]
checks.positive_data_acceptance.enabled = false
"""
# To JSON Schema 1.0 is an integer, and no schema can say otherwise. The service refuses it.
HOOKS = """
import schemathesis

@schemathesis.hook
def map_body(context, body):
    if isinstance(body, dict):
        return {name: map_body(context, value) for name, value in body.items()}
    return int(body) if isinstance(body, float) and body.is_integer() else body
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_schemathesis_finds_no_fault_in_a_real_server(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    (tmp_path / "hooks.py").write_text(HOOKS)
    with serve("tests.sluicegate.api.test_openapi:shop", "--token", "secret") as server:
        arguments = ("run", f"{server.url}/openapi.json", "--phases", "fuzzing")
        with Process("-m", "schemathesis.cli", *arguments, cwd=tmp_path) as run:
            assert run.wait(240) == 0, run.output
