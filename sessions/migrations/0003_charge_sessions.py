from typing import Any

from django.db import migrations
from django.db.models import Sum


def charge(apps: Any, schema_editor: Any) -> None:
    sessions = apps.get_model("sandboxes", "Session").objects
    for session in list(sessions.exclude(state="ended").only("limits", "state")):
        memory_mb = session.limits["memory_mb"]
        sessions.filter(pk=session.pk).update(
            charged=session.state != "suspended",
            measured=False,
            cpus=session.limits["cpus"],
            memory_mb=memory_mb,
            host_memory_mb=memory_mb + memory_mb // 8 + 192,
        )
    kept = apps.get_model("sandboxes", "Artifact").objects.filter(expired=False)
    for tenant, size in kept.values_list("session__tenant").annotate(Sum("size")):
        apps.get_model("sandboxes", "Tenant").objects.filter(pk=tenant).update(artifact_bytes=size)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0002_quotas")]
    operations = [migrations.RunPython(charge, migrations.RunPython.noop)]
