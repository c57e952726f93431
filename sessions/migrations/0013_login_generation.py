from typing import Any

from django.db import migrations, models


def end_logins_of_inactive_users(apps: Any, schema_editor: Any) -> None:
    """Earlier releases only refused these for as long as the user stayed inactive."""
    inactive = apps.get_model("sandboxes", "User").objects.filter(is_active=False)
    inactive.update(login_generation=1)
    apps.get_model("sandboxes", "LoginLink").objects.filter(user__in=inactive).delete()
    apps.get_model("sandboxes", "Invitation").objects.filter(invited_by__in=inactive).delete()


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0012_sealed_mirrors"),
    ]

    operations = [
        migrations.AddField(
            model_name="user",
            name="login_generation",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.RunPython(end_logins_of_inactive_users, migrations.RunPython.noop),
    ]
