"""Links the admin's index to the dashboard, for those who may open it."""

from typing import Any

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, URLPattern, path, reverse

from sluicegate.django import views
from sluicegate.django.models import Task


@admin.register(Task)
class DashboardLink(admin.ModelAdmin):  # type: ignore[type-arg]
    def get_urls(self) -> list[URLPattern]:
        return [path("", self.admin_site.admin_view(_redirect), name="sluicegate_task_changelist")]

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": bool(views.access_of(request.user) and _dashboard_url())}

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False  # The admin's own views, such as its search, have nothing to show.


def _redirect(request: HttpRequest) -> HttpResponse:
    if url := _dashboard_url():
        return HttpResponseRedirect(url)
    raise Http404("include sluicegate.django.urls in the URLconf")


def _dashboard_url() -> str | None:
    for name in ("sluicegate:dashboard", views.dashboard):
        try:
            return reverse(name)
        except NoReverseMatch:
            continue
    return None
