"""A backend for Django's `django.tasks`, with a worker and a dashboard."""

from sluicegate.django.backend import Backend
from sluicegate.django.declarations import Task, task
from sluicegate.django.enqueuing import enqueue_many
from sluicegate.django.schedules import schedule

__all__ = ["Backend", "Task", "enqueue_many", "schedule", "task"]
