"""A scoped caller cannot learn of, or disturb, a task outside its scope."""

import asyncio
import re
from dataclasses import dataclass, field

import pytest

from sluicegate import Access, Context, TaskRequest, TaskState, Waiting
from sluicegate.api.operations import OPERATIONS
from tests.support.gates import until
from tests.support.tenants import bearer, create_service, listens, serving, signed_in

ACME, BOLT = signed_in(group="acme"), signed_in(group="bolt")


@pytest.fixture
def service(address):
    return create_service(address)


@pytest.fixture
async def http(service):
    async with serving(service) as http:
        yield http


async def submit(http, caller, id, kind="chat", input="", **options):
    body = {"id": id, "kind": kind, "input": input, **options}
    return await http.post("/tasks", json=body, headers=caller)


async def ids(http, caller, **filters):
    page = (await http.get("/tasks", params=filters, headers=caller)).json()
    count = (await http.get("/count", params=filters, headers=caller)).json()
    assert count == {"count": len(page["tasks"]), "next_cursor": page["next_cursor"]}
    return {task["id"] for task in page["tasks"]}


# Every operation, with every scope.


@dataclass
class Aim:
    """How to aim an operation at one task. `ID` and `KIND` stand for that task's."""

    query: str = ""
    body: str | None = None
    has_ended: bool = False
    own: str = "ID"  # What the answer holds when the task is the caller's.
    only_for: set = field(default_factory=set)  # The scopes that bound it, if not all do.


SUBMISSION = '{"id": "ID", "kind": "chat", "input": "sent"}'
AIMS = {
    "submit": Aim(body=SUBMISSION, only_for={"group", "task"}),
    "submitMany": Aim(body=f'{{"tasks": [{SUBMISSION}]}}', only_for={"group", "task"}),
    "submitAll": Aim(body=f'{{"tasks": [{SUBMISSION}]}}', only_for={"group", "task"}),
    "get": Aim(),
    "cancel": Aim(own="Cancelled"),
    "retry": Aim(has_ended=True),
    "attempts": Aim(own='"number":1'),
    "watch": Aim(has_ended=True),
    "signal": Aim(body="1", own='"accepted":true'),
    "ask": Aim("wait=0", body="1", own='"answered"'),
    "output": Aim(has_ended=True, own="sent"),
    "steps": Aim(own="sent"),
    "list": Aim("id_prefix=ID"),
    "count": Aim("id_prefix=ID", own='"count":1'),
    "retryMany": Aim(body='{"ids": ["ID"]}', has_ended=True, own='"count":1'),
    "cancelMany": Aim(body='{"id_prefix": "ID"}', own='"count":1'),
    "deleteMany": Aim(body='{"ids": ["ID"]}', has_ended=True, own='"count":1'),
    "grant": Aim(body='{"task": "ID"}', own="sgrant_"),
    "overviewSteps": Aim("id=ID", own="sent"),
    "overviewSignals": Aim("id=ID", own='"signals"'),
    "overviewViewer": Aim(own="chat", only_for={"kinds"}),
    "overviewForm": Aim("kind=KIND", own="text", only_for={"kinds"}),
    "openapi": Aim(own="chat", only_for={"kinds"}),
}
# The caller's task is a chat of acme's. Each stranger differs from it in one bound only.
STRANGERS = {
    "group": [("chat", "bolt"), ("chat", None)],
    "task": [("chat", "acme")],
    "kinds": [("audit", "acme")],
}
VARYING = re.compile(r'"(\w+_at|now|first_cursor|state|waiting|attempt)":("[^"]*"|\{.*?\}|\w+)')


def test_an_operation_is_open_to_scoped_callers_only_if_it_is_tried_here():
    assert {each.name for each in OPERATIONS if each.scoped} == set(AIMS)


@pytest.mark.parametrize("bound", STRANGERS)
async def test_an_operation_on_the_whole_service_refuses_every_scope(service, http, bound):
    bounds = {bound: "chat"}
    for caller in signed_in(**bounds), bearer(await service.grant(Access(**bounds))):
        for operation in OPERATIONS:
            if operation.name not in AIMS and operation.needs != "nothing":
                path = re.sub(r"\{\w+\}", "x", operation.template)
                answer = await http.request(operation.method, path, headers=caller)
                assert answer.status_code == 403, operation.name


@pytest.mark.parametrize("bound", STRANGERS)
async def test_every_operation_treats_a_strangers_task_as_nobodys(
    service, http, bound, monkeypatch
):
    for module in "ownership.bulk", "api.routes":  # A late answer would differ by its cursor.
        monkeypatch.setattr(f"sluicegate.{module}.SECONDS_PER_PART", 3600)

    async def start(aim, id, kind, group, text):
        await service.submit(kind, text, id=id, group=group)
        await listens(service, id)
        return await (service.cancel(id) if aim.has_ended else service.get(id))

    async def try_operation(operation, way):
        async def send(id, kind):
            path = operation.template.format(id=id, name="say") + f"?{aim.query}"
            path, body = (
                each and each.replace("ID", id).replace("KIND", kind) for each in (path, aim.body)
            )
            return await http.request(operation.method, path, content=body, headers=caller)

        aim, own = AIMS[operation.name], f"own-{operation.name}-{way}"
        await start(aim, own, "chat", "acme", "sent")
        bounds = {bound: {"group": "acme", "task": own, "kinds": ["chat"]}[bound]}
        caller = signed_in(**bounds)
        if way == "grant":
            caller = bearer(await service.grant(Access(**bounds)))

        for kind, group in STRANGERS[bound]:
            other, nobodys = f"{group}-{own}", f"no-{group}-{own}"
            before = await start(aim, other, kind, group, "private")
            answers = [await send(other, kind), await send(nobodys, "nonsuch")]
            assert await service.get(other) == before, operation.name
            assert "private" not in answers[0].text, operation.name
            if bound in (aim.only_for or STRANGERS):
                seen, expected = (
                    (each.status_code, VARYING.sub("", each.text.replace(id, "")))
                    for each, id in zip(answers, (other, nobodys), strict=True)
                )
                assert seen == expected and "audit" not in seen[1], operation.name

        answer = await send(own, "chat")
        if bound == "task" and operation.name.startswith("submit"):
            assert '"status":403' in answer.text
        else:
            assert answer.status_code in operation.statuses, (operation.name, answer.text)
            assert aim.own.replace("ID", own) in answer.text, operation.name

    scoped = [each for each in OPERATIONS if each.scoped]
    await asyncio.gather(
        *(try_operation(each, way) for each in scoped for way in ("authorize", "grant"))
    )


# Lists, counts and cursors.


async def test_no_filter_reaches_another_group(service, http):
    await service.submit("tree", 0, id="b", group="bolt", key="k")
    await listens(service, "b")
    await submit(http, ACME, "a", key="k")
    await listens(service, "acme~a")
    for filters in ({}, {"kind": "chat"}, {"state": "Running"}, {"waiting": "signal"}):
        assert await ids(http, ACME, **filters) == {"acme~a"}
    for filters in ({"key": "k"}, {"key": "acme~k"}, {"id_prefix": "a"}, {"group": "acme"}):
        assert await ids(http, ACME, **filters) == {"acme~a"}
    for filters in ({"group": "bolt"}, {"parent": "b"}, {"id_prefix": "b"}, {"kind": "tree"}):
        assert await ids(http, ACME, **filters) == set()
        assert await ids(http, BOLT, **filters) != set()
    for body in ({"group": "bolt"}, {"kind": "tree"}, {"ids": ["b"]}):
        answer = await http.post("/bulk/cancel", json=body, headers=ACME)
        assert answer.json()["count"] == 0
    assert await ids(http, signed_in(kinds=[])) == await ids(http, signed_in(task="none")) == set()
    assert (await service.get("b")).state is TaskState.RUNNING


async def test_a_cursor_tells_nothing_of_how_many_tasks_others_have(service, http):
    for number in range(3):
        others = [TaskRequest("chat", "", group="bolt", delay=60)] * 10**number
        await service.submit_many(others)
        await submit(http, ACME, f"a{number}", delay=60)
    seen, cursors, params = [], [], {"limit": 1, "payloads": False}
    while len(seen) < 3:
        page = (await http.get("/tasks", params=params, headers=ACME)).json()
        seen += [task["id"] for task in page["tasks"]]
        cursors.append(page["next_cursor"])
        params["cursor"] = cursors[-1]
    assert seen == ["acme~a2", "acme~a1", "acme~a0"] and cursors.pop() is None

    body = {"kind": "chat", "dry_run": True}
    cursors.append(
        (await http.post("/bulk/cancel", json=body, headers=ACME)).json()["first_cursor"]
    )
    assert len(set(map(len, cursors))) == 1 and not re.search(r"\d{10}", "".join(cursors))
    for forged in ("50", cursors[0][1:], cursors[-1], await service.grant(Access())):
        answer = await http.get("/tasks", params={"cursor": forged}, headers=ACME)
        assert (answer.status_code, answer.json()["field"]) == (400, "cursor")

    await submit(http, ACME, "later", delay=60)
    body = {"kind": "chat", "cursor": cursors[-1]}
    assert (await http.post("/bulk/cancel", json=body, headers=ACME)).json()["count"] == 3


# Keys that the app shares between tenants.


async def test_the_holder_of_a_key_is_named_only_to_a_caller_who_has_it(service, http):
    await service.submit("chat", "", id="private", group="bolt", key="acme~k")
    await listens(service, "private")
    batch = {"tasks": [{"id": "a", "kind": "chat", "input": "", "key": "k"}]}
    answers = [
        await submit(http, ACME, "a", key="k"),
        await http.post("/batches", json=batch, headers=ACME),
        await http.post("/tasks?wait=0.01", json=batch["tasks"][0], headers=ACME),
    ]
    for path in ("/tasks/a", "/tasks/a?wait=0.01", "/tasks", "/tasks?payloads=false"):
        answers.append(await http.get(path, headers=ACME))
    await service.cancel("acme~a")
    answers.append(await http.post("/tasks/a/retry", headers=ACME))
    for answer in answers:
        assert '"waiting":{"reason":"key","detail":null}' in answer.text, answer.url
    for caller, holder in (signed_in(kinds="chat"), "private"), (signed_in(task="acme~a"), None):
        task = (await http.get("/tasks/acme~a", headers=caller)).json()
        assert task["waiting"]["detail"] == holder


async def test_a_stream_names_no_stranger_who_holds_the_key_or_takes_the_place(service, http):
    await service.submit("chat", "", id="private-1", group="bolt", key="k")
    await listens(service, "private-1")
    await service.submit("chat", "", id="a", group="acme", key="k")
    async with http.stream("GET", "/tasks/a/events", headers=ACME) as stream:
        parts = stream.aiter_text()
        first = await anext(parts)
        await service.submit("chat", "", id="private-2", group="bolt", key="k", debounce=60)
        events = first + "".join([part async for part in parts])
    assert '"key"' in events and "Superseded" in events and "private" not in events
    assert "private-2" in (await service.get("a")).error.message
    for method, path in [
        *(("GET", f"/tasks{end}") for end in ("", "/a", "/a/attempts", "/a/events", "/a/steps")),
        *(("POST", f"/tasks/a/{end}") for end in ("cancel", "signals/say", "retry")),
        ("GET", "/tasks/a/attempts"),
    ]:
        assert "private" not in (await http.request(method, path, headers=ACME)).text, path


# What a tenant chooses.


async def test_two_groups_may_use_one_id_and_neither_can_take_the_others(service, http):
    await submit(http, ACME, "bolt~x", input="first")
    for caller, text in (ACME, "acme's"), (BOLT, "bolt's"):
        assert (await submit(http, caller, "x", input=text)).status_code == 202
        assert (await submit(http, caller, "x", input=text)).status_code == 200
        assert (await submit(http, caller, "x", input="other")).status_code == 409
        assert (await http.get("/tasks/x", headers=caller)).json()["input"] == text
    assert (await service.submit("chat", "", id="x")).accepted
    assert (await submit(http, ACME, "acme~x", input="acme's")).status_code == 200
    assert await ids(http, ACME) == {"acme~x", "acme~bolt~x"}


@pytest.mark.parametrize("option", [{}, {"unique": True}, {"debounce": 60}], ids=str)
async def test_a_key_meets_only_the_tasks_of_its_own_group(service, http, option):
    await service.submit("chat", "", id="apps", key="k", delay=60)
    await submit(http, BOLT, "b", key="k", delay=60)
    for key in ("k", "bolt~k"):
        task = (await submit(http, ACME, key, key=key, **option)).json()
        assert task["accepted"] and task["waiting"]["reason"] != "key"
    assert {(await service.get(id)).state for id in ("apps", "bolt~b")} == {TaskState.QUEUED}

    again = (await submit(http, ACME, "again", key="k", **option)).json()
    first = (await http.get("/tasks/k", headers=ACME)).json()
    if "unique" in option:
        assert (
            again["id"] == (await http.get("/tasks/again", headers=ACME)).json()["id"] == "acme~k"
        )
        assert (await http.get("/tasks/acme~again", headers=BOLT)).status_code == 404
    elif "debounce" in option:
        assert first["error"]["message"].endswith("acme~again")
    else:
        assert again["waiting"] == {"reason": "key", "detail": "acme~k"}


async def test_a_group_cannot_block_the_app_by_holding_its_key(service, http):
    await submit(http, ACME, "a", key="k")
    await listens(service, "acme~a")
    await service.submit("quick", "ran", id="apps", key="k")
    assert await service.result("apps") == "ran"


async def test_a_strangers_task_in_the_groups_namespace_is_not_given_away(service, http):
    await service.submit("chat", "private", id="acme~x", key="acme~k", group="bolt", delay=60)
    for answer in (
        await submit(http, ACME, "x", input="private"),
        await submit(http, ACME, "y", key="k", unique=True),
    ):
        assert answer.status_code == 409 and "private" not in answer.text
    assert (await http.get("/tasks/y", headers=ACME)).status_code == 404


async def test_groups_with_awkward_names_have_namespaces_of_their_own(http):
    groups, stored = ["a", "a~b", "A", "a/b", "Müller", "x" * 200, "x" * 199, 7], set()
    for group in groups:
        for id in ("b~c", "c"):
            answer = await submit(http, signed_in(group=group), id, delay=60)
            assert (answer.status_code, answer.json()["group"]) == (202, str(group))
            found = await http.get(answer.headers["location"], headers=signed_in(group=group))
            stored.add(found.json()["id"])
    assert len(stored) == 2 * len(groups)
    answer = await submit(http, ACME, "x" * 196)
    assert answer.json()["detail"] == "id: has 196 characters, over this caller's limit of 195"


async def test_what_a_group_may_not_ask_for_is_refused_task_by_task(service, http):
    caller = signed_in(group="acme", kinds=["chat"])
    asked = [{"priority": 1}, {"group": "bolt"}, {"kind": "audit"}, {"kind": "nonsuch"}]
    for options in asked:
        problem = (await submit(http, caller, "x", **options)).json()
        assert (problem["status"], [problem["field"]]) == (403, [*options])
        assert "audit" not in problem["detail"]
    asked += [{"priority": -1}, {"group": "acme"}]
    tasks = [{"id": f"t{n}", "kind": "chat", "input": ""} | each for n, each in enumerate(asked)]
    outcomes = (await http.post("/batches", json={"tasks": tasks}, headers=caller)).json()
    assert [each["status"] for each in outcomes["outcomes"]] == [403] * 4 + [202] * 2
    assert await service.count() == 2


# Trees, and what handlers submit.


async def test_a_scope_covers_children_and_undos_at_any_depth(service, http):
    async def children(parent):
        await listens(service, parent)
        return {task.kind: task.id for task in (await service.list(parent=parent)).tasks}

    await submit(http, ACME, "root", "tree", 2)
    await submit(http, BOLT, "root", "tree", 0)
    top = await children("acme~root")
    middle = await children(top["tree"])
    bottom = await children(middle["tree"])
    await service.cancel("acme~root")
    everything = await ids(http, ACME)
    assert len(everything) == 9 and not everything & await ids(http, BOLT)
    assert await ids(http, signed_in(group="acme", task="root")) == everything
    assert await ids(http, signed_in(group="bolt", task="acme~root")) == set()

    leaves = {top["chat"], middle["chat"], bottom["chat"]}
    assert await ids(http, signed_in(task="acme~root", kinds="chat")) == leaves
    branch = signed_in(task=top["tree"])
    assert len(below := await ids(http, branch)) == 6 and top["chat"] not in below
    for id in everything:
        status = (await http.get(f"/tasks/{id}", headers=branch)).status_code
        assert status == (200 if id in below else 404)
    assert await ids(http, branch, parent="acme~root") == set()
    answer = await http.post("/bulk/delete", json={"state": "Cancelled"}, headers=branch)
    assert answer.json()["count"] == 0


async def test_a_task_that_a_handler_submits_is_the_tenants_only_in_its_group(service):
    @service.task
    async def follow_up(ctx: Context, _: str) -> None:
        await service.submit("quick", "", id="shared", group=ctx.group)
        await service.submit("quick", "", id="private")
        await ctx.receive("say")

    async with serving(service) as http:
        await submit(http, ACME, "a", "follow_up")
        await until(service, "acme~a", waiting=Waiting("signal", "say"))
        assert await ids(http, ACME) == {"acme~a", "shared"}
        assert await ids(http, signed_in(task="acme~a")) == {"acme~a"}
        assert "private" not in (await http.get("/tasks/a/steps", headers=ACME)).text
        assert (await submit(http, ACME, "shared", "quick")).json()["id"] == "shared"


@pytest.mark.parametrize("bound", ["group", "task", "kinds", "can"])
def test_a_bound_of_none_is_not_taken_for_no_bound(bound):
    with pytest.raises(ValueError, match=f"{bound} must not be None"):
        Access(**{bound: None})
