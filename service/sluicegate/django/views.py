"""The dashboard and its HTTP API, behind the project's own sign-in."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.contrib.auth.views import redirect_to_login
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponseBase
from django.tasks import task_backends
from django.urls import NoReverseMatch, reverse
from django.views.decorators.cache import cache_control
from django.views.decorators.csrf import csrf_exempt

from sluicegate import Access
from sluicegate.django import gateway

_View = TypeVar("_View", bound=Callable[..., HttpResponseBase])


def _never_atomic(view: _View) -> _View:
    """Under `ATOMIC_REQUESTS`, a request that waits for a task would hold SQLite's lock."""
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return view


@_never_atomic
@csrf_exempt  # The API itself refuses a write from another site's page.
@cache_control(private=True)
def dashboard(request: HttpRequest, route: str = "", backend: str = "default") -> HttpResponseBase:
    """Only for active staff with `sluicegate.view_task` or `sluicegate.steer_task`."""
    if access := access_of(request.user):
        _release_connections()
        return gateway.answer(task_backends[backend], request, route, access)
    if not route and not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _admin_login())
    detail = "sign in as a member of staff who has the permission sluicegate.view_task"
    return gateway.problem(403, "Access denied", detail)


def access_of(user: Any) -> Access | None:
    """Steering implies reading, as changing implies viewing in the admin."""
    if not (user.is_active and getattr(user, "is_staff", False)):
        return None
    if user.has_perm("sluicegate.steer_task"):
        return Access()
    return Access(can={"read"}) if user.has_perm("sluicegate.view_task") else None


def _release_connections() -> None:
    """Django does this when the response ends, and an event stream's may never end."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def _admin_login() -> str | None:
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None
