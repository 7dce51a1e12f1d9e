"""Bad input names its field and stores nothing. Input as people send it is ordinary."""

import asyncio
import json
from typing import Any
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sluicegate import Service


class Order(msgspec.Struct):
    lines: list[int]

    def __post_init__(self):
        if self.lines == [13]:
            raise RuntimeError("unlucky")


@pytest.fixture
async def service():
    service = Service(":memory:", concurrency=0)

    @service.task(default=True)
    def echo(text: str): ...

    @service.task
    def order(order: Order): ...

    @service.task
    def anything(value: Any): ...

    @service.task
    def nothing(): ...

    @service.task
    def optional(size: int | None = 5): ...

    async with service:
        yield service


def body(**fields):
    return json.dumps({"id": "x", "text": "hello"} | fields).encode()


def with_input(kind, text):
    return f'{{"id": "x", "kind": "{kind}", "input": {text}}}'.encode()


BAD = [
    (b"", "body", "empty"),
    (b"id=x&text=hello", "body", "not valid JSON"),
    (b'{"id": "x", "text": "hello"', "body", "not valid JSON"),
    (b'{"id": "x", "text": "caf\xe9"}', "body", "UTF-8"),
    (b'{"caf\xe9": 1}', "body", "UTF-8"),
    (body().decode().encode("utf-16"), "body", "not valid JSON"),
    (body(text="\ud800"), "body", "not valid JSON"),
    (b"[]", "body", "Expected `object`"),
    (b'{"text": "hello"}', "id", "required"),
    (body(id=7), "id", "Expected `str`"),
    (body(id=" \u00a0\u3000\u200b"), "id", "blank"),
    (body(id="x" * 201), "id", "200"),
    (body(id="a/b"), "id", "'/'"),
    (body(id=" .. "), "id", "'..'"),
    (body(id="a\nb"), "id", "U+000A"),
    (body(id="a\0"), "id", "U+0000"),
    (body(text="\u2003\r\n\ufeff"), "text", "blank"),
    (body(text=None), "text", "Expected `str`"),
    (body(input="also"), "text", "not both"),
    (body(kind="order"), "text", "Expected `object`"),
    (body(kind="nothing"), "text", "takes none"),
    (body(kind="ecko"), "kind", "the kinds are: echo, order"),
    (body(kind=" "), "kind", "blank"),
    (body(txet="typo"), "txet", "not a known field"),
    (body(note="x" * 2001), "note", "2,000"),
    (body(priority=1.5), "priority", "whole number"),
    (body(priority=2**70), "priority", "within"),
    (body(delay=-1), "delay", "a number of seconds"),
    (body(delay=1e300), "delay", "100 years"),
    (body(delay=1, run_at="2030-01-01T00:00:00Z"), "run_at", "not both"),
    (body(run_at="2030-01-01T00:00:00"), "run_at", "no UTC offset"),
    (body(run_at="tomorrow"), "run_at", "RFC3339"),
    (body(run_at="9999-12-31T23:59:59-23:00"), "run_at", "years"),
    (body(key=""), "key", "blank"),
    (b'{"id": "x"}', "input", "required by 'echo'"),
    (with_input("order", '{"lines": [1, "2"]}'), "input.lines[1]", "Expected `int`"),
    (with_input("order", '{"lines": [13]}'), "input", "unlucky"),
    (with_input("anything", "NaN"), "input", "NaN is not a number"),
    (with_input("order", '{"lines": [1, -Infinity]}'), "input.lines[1]", "-Infinity is not"),
    (with_input("anything", "[NaN"), "body", "not valid JSON"),
    (with_input("anything", "1e999"), "input", "out of range"),
    (with_input("anything", "9" * 5000), "input", "out of range"),
    (with_input("anything", "[" * 65 + "]" * 65), "input", "64 levels"),
    (with_input("anything", "[" * 400_000), "body", "64 levels"),
]


@pytest.mark.parametrize(("content", "field", "cause"), BAD, ids=range(len(BAD)))
async def test_bad_input_names_the_field_and_the_cause(http, service, content, field, cause):
    response = await http.post("/tasks", content=content)
    problem = response.json()
    assert (response.status_code, problem["status"], problem["field"]) == (400, 400, field)
    assert response.headers["content-type"] == "application/problem+json"
    assert problem["type"] == "urn:sluicegate:problem:invalid-request"
    assert problem["detail"].startswith(f"{field}: ") and cause in problem["detail"]
    assert (await service.list()).tasks == []


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: 999999999\r\n\r\n{",
        b"Transfer-Encoding: chunked\r\n\r\n100001\r\n" + b" " * 0x100001 + b"\r\n",
    ],
    ids=["announced", "chunked"],
)
async def test_an_oversized_body_is_refused_before_its_end(http, start):
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    writer.write(b"POST /tasks HTTP/1.1\r\nHost: localhost\r\n" + start)
    answer = await reader.readuntil(b"}")
    writer.close()
    assert answer.startswith(b"HTTP/1.1 413") and b"problem:too-large" in answer


async def test_a_body_at_the_limits_is_accepted(http):
    assert (await http.post("/tasks", content=body().ljust(2**20))).status_code == 202
    deep = with_input("anything", "[" * 64 + "]" * 64).replace(b'"x"', b'"deep"')
    assert (await http.post("/tasks", content=deep)).status_code == 202


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + body(),
        b'{\r\n\t"text": "hello",\r\n\t"id": "x"\r\n}\r\n',
        body(id="\ufeff x\r\n", text="\u00a0hello\r\n", kind=" echo "),
        body(kind=None, note=None, key=None, delay=None, run_at=None),
        with_input("echo", '"\\u0068ello"'),
    ],
)
async def test_other_spellings_of_one_request_are_the_same_task(http, content):
    await http.post("/tasks", content=body())
    response = await http.post("/tasks", content=content, headers={"content-type": "text/plain"})
    assert (response.status_code, response.json()["input"]) == (200, "hello")


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ('{"a": 1, "b": {"c": 2, "d": 3}}', '{"b":{"d":3,"c":2},"a":1}', 200),
        ("1.50", "15e-1", 200),
        ("1", "true", 409),
        ("0", "false", 409),
        ("[1, 2]", "[2, 1]", 409),
        (str(2**70), str(2**70 + 1), 409),
    ],
)
async def test_drafts_are_compared_by_value(http, first, second, status):
    await http.post("/tasks", content=with_input("anything", first))
    assert (await http.post("/tasks", content=with_input("anything", second))).status_code == status


async def test_a_missing_input_is_the_handlers_default_and_null_is_null(http):
    missing = await http.post("/tasks", json={"id": "missing", "kind": "optional"})
    null = await http.post("/tasks", content=with_input("optional", "null"))
    assert (missing.json()["input"], null.json()["input"]) == (5, None)


@pytest.mark.parametrize(
    "task_id", ["заказ-1", "注文 7", "👩‍👩‍👧", "a?b#c%2F+&", "می‌خواهم", "cancel"]
)
async def test_an_id_in_any_script_is_found_at_its_location(http, task_id):
    location = (await http.post("/tasks", content=body(id=task_id))).headers["location"]
    assert location == f"/tasks/{quote(task_id, safe='')}"
    assert (await http.get(location)).json()["id"] == task_id
    assert (await http.post(f"{location}/cancel")).json()["state"] == "Cancelled"


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/tasks/x?wait=soon", "wait"),
        ("/tasks/x?wait=-1", "wait"),
        ("/tasks/x?wait=nan", "wait"),
        ("/tasks?limit=0", "limit"),
        ("/tasks?limit=many", "limit"),
        ("/tasks?state=done", "state"),
        ("/tasks?status=Failed", "status"),
        ("/tasks?cursor=-1", "cursor"),
        ("/tasks?kind=%00", "kind"),
        ("/tasks?payloads=maybe", "payloads"),
    ],
)
async def test_a_bad_query_names_its_parameter(http, path, field):
    response = await http.get(path)
    assert (response.status_code, response.json()["field"]) == (400, field)


async def test_a_bad_wait_stores_nothing(http, service):
    assert (await http.post("/tasks?wait=x", content=body())).status_code == 400
    assert (await service.list()).tasks == []


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(
        st.sampled_from(["id", "note", "priority", "delay", "key"]), json_values, max_size=1
    ),
    json_values,
)
async def test_whatever_is_accepted_is_a_duplicate_of_itself(http, fields, value):
    content = json.dumps(
        {"id": repr(hash(repr(value))), "kind": "anything", "input": value} | fields
    )
    first, second = [await http.post("/tasks", content=content) for _ in range(2)]
    assert (first.status_code, second.status_code) in [
        (202, 200),
        (200, 200),
        (400, 400),
        (409, 409),
    ]
    assert first.status_code >= 400 or second.json()["input"] == value
