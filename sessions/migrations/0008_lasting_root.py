from typing import Any

from django.db import migrations, models


def join_allowances(apps: Any, schema_editor: Any) -> None:
    """The root filesystem had `disk_mb` to itself, and now shares the volume's."""
    sessions = apps.get_model("sandboxes", "Session").objects
    for session in list(sessions.exclude(state="ended").only("limits", "runtime")):
        if session.runtime.get("driver", "gvisor") in ("gvisor", "microvm"):
            limits = session.limits | {"disk_mb": 2 * session.limits["disk_mb"]}
            sessions.filter(pk=session.pk).update(limits=limits)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0007_command_notices")]
    operations = [
        migrations.AddField("session", "snapshot_holders", models.JSONField(default=list)),
        migrations.AddField("session", "to_move", models.BooleanField(default=False)),
        migrations.AddIndex(
            "session",
            models.Index(condition=models.Q(("to_move", True)), fields=["to_move"], name="sessions_to_move"),
        ),
        migrations.RunPython(join_allowances, migrations.RunPython.noop),
    ]
