from typing import Any

from django.db import migrations, models


def copy_from_the_audit_log(apps: Any, schema_editor: Any) -> None:
    uploads = apps.get_model("sandboxes", "Upload").objects
    events = apps.get_model("sandboxes", "Event").objects.filter(kind="upload_created")
    for detail in events.order_by("id").values_list("detail", flat=True):
        if folder := detail["stripped_folder"]:
            uploads.filter(pk=detail["upload"]).update(stripped_folder=folder)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0008_lasting_root")]
    operations = [
        migrations.AddField("upload", "stripped_folder", models.TextField(blank=True, default="")),
        migrations.RunPython(copy_from_the_audit_log, migrations.RunPython.noop),
    ]
