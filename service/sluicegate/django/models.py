"""The outbox's table, and the permissions of the dashboard."""

from django.db import models


class OutboxRow(models.Model):
    """Tasks that are on their way to the store. See `outbox.py`."""

    id = models.BigAutoField(primary_key=True)
    backend = models.BigIntegerField()
    id_hash = models.BigIntegerField(null=True, db_index=True)
    key_hash = models.BigIntegerField(null=True, db_index=True)
    tasks = models.BinaryField()

    class Meta:
        db_table = "sluicegate_outbox"
        default_permissions = ()


class Task(OutboxRow):
    """Names the permissions and the admin's link. The tasks themselves are in the store."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        permissions = (("steer_task", "Can steer task"),)
