"""The dashboard inside a site, under real WSGI and ASGI servers."""

import json
from contextlib import ExitStack

import httpx2
import pytest

from tests.support.django import new_project

SIGN_IN = """
import json
from django.contrib.auth.models import Permission, User
from django.test import Client
sessions = {}
permissions = {
    "staff": "steer_task", "reader": "view_task", "editor": "change_user",
    "customer": "steer_task", "former": "steer_task",
}
for name, codename in permissions.items():
    user, client = User.objects.create(username=name, is_staff=name != "customer"), Client()
    user.user_permissions.add(Permission.objects.get(codename=codename))
    client.force_login(user)
    sessions[name] = client.cookies["sessionid"].value
User.objects.filter(username="former").update(is_active=False)
print(json.dumps(sessions))
"""
SERVERS = {
    "wsgi": ("gunicorn", "--preload", "--timeout", "0", "-b", "127.0.0.1:0", "hosts:wsgi"),
    "gevent": ("gunicorn", "-k", "gevent", "--timeout", "0", "-b", "127.0.0.1:0", "hosts:wsgi"),
    "asgi": ("uvicorn", "--port", "0", "--lifespan", "off", "hosts:asgi"),
}
ADD = {"kind": "shop.tasks.add", "input": {"args": [1, 2]}}


@pytest.fixture(scope="module", params=["wsgi-postgres", "gevent-sqlite", "asgi-sqlite"])
def users(request, tmp_path_factory):
    """A client for each kind of visitor."""
    host, vendor = request.param.split("-")
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("site")
        project = stack.enter_context(new_project(request, folder, vendor, ATOMIC_REQUESTS=True))
        project.manage("migrate")
        sessions = json.loads(project.shell(SIGN_IN)) | {"stranger": "none"}
        stack.enter_context(project.worker())
        variables = {"SLUICEGATE_TOKEN": "secret", "HOME": str(folder)}  # gunicorn writes there.
        server = stack.enter_context(project.start("-m", *SERVERS[host], **variables))
        url = server.expect(r"http://127\.0\.0\.1:\d+")[0] + "/staff/tasks/"
        yield {
            name: stack.enter_context(
                httpx2.Client(base_url=url, cookies={"sessionid": id}, timeout=60, trust_env=False)
            )
            for name, id in sessions.items()
        }
        assert "Traceback" not in server.output and "Warning" not in server.output, server.output


@pytest.mark.parametrize("name", ["stranger", "customer", "former", "editor"])
def test_only_staff_with_a_permission_get_in(users, name):
    http, token = users[name], {"authorization": "Bearer secret"}
    for route in ("tasks", "overview", "metrics", "openapi.json", "dashboard/api.js"):
        assert http.get(route, headers=token).status_code == 403
    assert http.post("tasks", json=ADD | {"id": name}, headers=token).status_code == 403
    assert users["staff"].get(f"tasks/{name}").status_code == 404
    page = http.get("")
    if name in ("customer", "editor"):
        assert page.status_code == 403
    else:
        assert page.headers["location"] == "/accounts/login/?next=/staff/tasks/"


def test_staff_see_the_page_and_the_sites_tasks(users):
    http = users["staff"]
    page = http.get("")
    assert (
        page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
    )
    assert "javascript" in http.get("dashboard/api.js").headers["content-type"]
    assert http.get("dashboard/layout.css").text.rstrip().endswith("}")
    task_id = http.get(http.base_url.join("/order")).text
    assert http.get(f"tasks/{task_id}?wait=60").json()["result"] == 3
    assert "shop.tasks.add" in http.get("overview").text
    assert http.get("nothing").status_code == 404


def test_a_reader_reads_and_changes_nothing(users):
    http = users["reader"]
    task_id = http.get(http.base_url.join("/order")).text
    assert http.get("").status_code == 200
    assert http.get(f"tasks/{task_id}?wait=60").json()["result"] == 3
    assert http.get("overview/viewer").json()["can"] == ["read"]  # The page hides the rest.
    assert "steer" in users["staff"].get("overview/viewer").json()["can"]
    writes = {
        "tasks": ADD | {"id": "by a reader"},
        f"tasks/{task_id}/cancel": None,
        f"tasks/{task_id}/retry": None,
        f"tasks/{task_id}/signals/approval": "yes",
        "bulk/delete": {"ids": [task_id]},
        "pause": {"kind": "shop.tasks.add"},
    }
    for route, body in writes.items():
        assert http.post(route, json=body).status_code == 403


def test_staff_get_in_from_another_machine(users):
    proxied = {"x-forwarded-for": "203.0.113.9", "via": "1.1 proxy"}
    assert users["staff"].get("overview", headers=proxied).status_code == 200


def test_staff_can_write_but_not_from_another_sites_page(users):
    http, body = users["staff"], ADD | {"id": "東京 100%"}
    for headers in ({"origin": "http://other.example"}, {"sec-fetch-site": "cross-site"}):
        assert http.post("tasks", json=body, headers=headers).status_code == 403
    own = {"origin": str(http.base_url.join("/")).rstrip("/")}
    assert http.post("tasks", json=body, headers=own).status_code == 202
    assert http.get("tasks/東京 100%25?wait=60").json()["result"] == 3
    other = {"id": "other", "kind": "shop.tasks.not_a_task"}
    assert http.post("tasks", json=other).json()["field"] == "kind"


def test_a_stream_arrives_as_it_is_made_and_does_not_hold_the_only_wsgi_worker(users):
    http, has_arrived = users["staff"], False
    http.post("tasks", json={"id": "s", "kind": "shop.tasks.wait_for_approval"})
    while not has_arrived:  # Under WSGI, the stream may end before the task begins.
        with http.stream("GET", "tasks/s/output") as stream:
            lines = stream.iter_lines()
            if has_arrived := any("waiting" in line for line in lines):
                assert http.post("tasks/s/signals/approval", json="yes").is_success
                list(lines)
    assert http.get("tasks/s?wait=60").json()["result"] == "yes"
