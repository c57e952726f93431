from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0009_stripped_folder"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="admitted_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="frozen_mb",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="returns",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="yielded_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("returns", True)), fields=["state"], name="returning_sessions"
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("yielded_at__isnull", False)),
                fields=["yielded_at"],
                name="yielded_sessions",
            ),
        ),
    ]
