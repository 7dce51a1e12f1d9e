"""What a trace and a browser are told when a site's store refuses a task, or is away."""

import pytest

from tests.support.django import new_project

ENQUEUE = """
from contextlib import suppress
from django.db import transaction
from django.tasks import default_task_backend
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from shop.tasks import add
from sluicegate import QueueFull
from sluicegate.django import services
from sluicegate.otel import Tracing

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
services.of(default_task_backend).service.configure(hooks=[Tracing(provider)], capacity=1)
add.enqueue(1, 2)
with suppress(QueueFull):
    add.enqueue(1, 2)
with suppress(QueueFull), transaction.atomic():
    add.enqueue(1, 2)
    add.enqueue(1, 2)  # The outbox has room for one.
print(*(span.attributes.get("error.type") for span in exporter.get_finished_spans()))
"""
FOLLOW = """
from django.tasks import task_backends
from django.test import RequestFactory
from sluicegate import Access
from sluicegate.django import gateway

for accept in ("text/event-stream", "*/*"):
    headers = {"accept": accept, "host": "127.0.0.1"}
    request = RequestFactory().get("/jobs/tasks/x/output", headers=headers)
    response = gateway.answer(task_backends["default"], request, "tasks/x/output", Access())
    print(response.status_code, response["content-type"], b"retry: " in response.content)
"""


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_a_refused_enqueue_has_the_error_on_its_span(request, tmp_path, vendor):
    with new_project(request, tmp_path, vendor) as project:
        project.manage("migrate")
        full, kept = "sluicegate.errors.QueueFull", ["None"] if vendor == "sqlite" else []
        assert project.shell(ENQUEUE).split() == ["None", full, *kept, full]


def test_an_event_source_keeps_trying_while_the_store_cannot_be_opened(request, tmp_path):
    (tmp_path / "broken").write_text("This is no database." * 100)
    with new_project(request, tmp_path, "sqlite") as project:
        project.configure(store=str(tmp_path / "broken"))
        assert project.shell(FOLLOW).splitlines() == [
            "200 text/event-stream True",
            "503 application/problem+json False",
        ]
