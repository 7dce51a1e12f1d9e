"""`apps.py` creates the table before any migration runs, since a data migration may enqueue."""

from django.db import migrations, models

MODELS = [
    migrations.CreateModel(
        "OutboxRow",
        [
            ("id", models.BigAutoField(primary_key=True, serialize=False)),
            ("backend", models.BigIntegerField()),
            ("id_hash", models.BigIntegerField(null=True, db_index=True)),
            ("key_hash", models.BigIntegerField(null=True, db_index=True)),
            ("tasks", models.BinaryField()),
        ],
        {"db_table": "sluicegate_outbox", "default_permissions": ()},
    ),
    migrations.CreateModel(
        "Task",
        [],
        {
            "proxy": True,
            "default_permissions": ("view",),
            "permissions": (("steer_task", "Can steer task"),),
        },
        bases=("sluicegate.outboxrow",),
    ),
]


class Migration(migrations.Migration):
    initial = True
    operations = (migrations.SeparateDatabaseAndState(state_operations=MODELS),)
