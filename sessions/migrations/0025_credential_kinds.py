from typing import Any

from django.db import migrations, models

import sessions.models.credentials

MOVED = ("token_url", "client_id", "scope")


def move_into_options(apps: Any, schema_editor: Any) -> None:
    credentials = apps.get_model("sandboxes", "Credential").objects.using(schema_editor.connection.alias)
    for row in credentials.filter(kind="oauth2"):
        options = {name: getattr(row, name) for name in MOVED if getattr(row, name)}
        # Whether it has a refresh token is sealed. Its next renewal finds out.
        credentials.filter(pk=row.pk).update(options=options, keep_alive_at=row.renew_at)


def move_out_of_options(apps: Any, schema_editor: Any) -> None:
    credentials = apps.get_model("sandboxes", "Credential").objects.using(schema_editor.connection.alias)
    for row in credentials.filter(kind="oauth2"):
        credentials.filter(pk=row.pk).update(**{name: row.options.get(name, "") for name in MOVED})


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0024_sandbox_tokens"),
    ]

    operations = [
        migrations.AddField(
            model_name="credential",
            name="keep_alive_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="credential",
            name="methods",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="credential",
            name="options",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="credential",
            name="paths",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="credential",
            name="renewal_stopped_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="credential",
            name="swap_in",
            field=models.JSONField(default=sessions.models.credentials.only_headers),
        ),
        migrations.AddField(
            model_name="credential",
            name="preset",
            field=models.CharField(blank=True, max_length=32),
        ),
        migrations.AlterField(
            model_name="credential",
            name="kind",
            field=models.CharField(
                choices=[
                    ("static", "Static"),
                    ("oauth2", "Oauth2"),
                    ("aws", "Aws"),
                    ("github_app", "Github App"),
                    ("jwt", "Jwt"),
                ],
                max_length=16,
            ),
        ),
        migrations.RunPython(move_into_options, move_out_of_options),
        *(migrations.RemoveField(model_name="credential", name=name) for name in MOVED),
    ]
