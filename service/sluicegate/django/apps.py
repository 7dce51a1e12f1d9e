"""Makes `manage.py migrate` create the outbox and the store first, as a migration may enqueue."""

import asyncio
import sys
from typing import Any

from django.apps import AppConfig
from django.core.management import CommandError
from django.db import connections, router
from django.db.models.signals import pre_migrate

from sluicegate import StoreError, Unavailable
from sluicegate.django import options, services
from sluicegate.django.backend import backends
from sluicegate.django.outbox import TABLE


class Config(AppConfig):
    name = "sluicegate.django"
    label = "sluicegate"
    verbose_name = "Sluicegate"

    def ready(self) -> None:
        pre_migrate.connect(_migrate, sender=self)


def _migrate(sender: Config, using: str, verbosity: int, stdout: Any = None, **_: Any) -> None:
    own = [backend for backend in backends() if options.database(backend) == using]
    model, connection = sender.get_model("OutboxRow"), connections[using]
    is_missing = TABLE not in connection.introspection.table_names()
    # `dumpdata` and the test runner read the table wherever the routers allow it.
    if is_missing and (own or router.allow_migrate_model(using, model)):
        with connection.schema_editor() as editor:
            editor.create_model(model)
    if options.is_testing():
        return
    for backend in own:
        try:
            store = asyncio.run(services.of(backend).site.migrate())
        except (StoreError, Unavailable) as error:
            raise CommandError(f"Sluicegate: {error}") from None
        if verbosity:
            (stdout or sys.stdout).write(f"Sluicegate's store {store} is up to date.\n")
