"""Django's system checks for a backend. None of them opens the store."""

from collections.abc import Iterator
from importlib.util import find_spec

from django.apps import apps
from django.core.checks import Error
from django.core.exceptions import ImproperlyConfigured
from django.tasks.backends.base import BaseTaskBackend

import sluicegate
from sluicegate.django import options


def problems(backend: BaseTaskBackend) -> Iterator[Error]:
    setting = f"TASKS[{backend.alias!r}]"
    if not apps.is_installed("sluicegate.django"):
        yield Error(
            "'sluicegate.django' is not in INSTALLED_APPS, so there is no command to run tasks.",
            obj=setting,
            id="sluicegate.E001",
        )
    try:
        store = sluicegate.Service(**options.service_arguments(backend)).settings.store
        for name in options.imports(backend):
            if not find_spec(name):
                raise ImproperlyConfigured(f"imports: there is no module {name!r}")
    except (ImproperlyConfigured, ImportError, TypeError, ValueError) as error:
        yield Error(f"OPTIONS is not valid: {error}", obj=setting, id="sluicegate.E002")
        return
    if store.startswith(("postgres://", "postgresql://")) and not find_spec("psycopg"):
        yield Error(
            "A PostgreSQL store needs psycopg 3.",
            hint="Install sluicegate[django,postgres].",
            obj=setting,
            id="sluicegate.E003",
        )
