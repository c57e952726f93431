import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0014_form_submissions"),
    ]

    operations = [
        migrations.CreateModel(
            name="DeletedTenant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("slug", models.SlugField(max_length=63)),
                ("deleted_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddField(
            model_name="event",
            name="session_name",
            field=models.CharField(blank=True, max_length=100),
        ),
        migrations.AddField(
            model_name="session",
            name="metered_at",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="session",
            name="metered_cpu_seconds",
            field=models.FloatField(default=0, null=True),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="allocated_cpu_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="memory_mb_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="peak_cpus",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="peak_memory_mb",
            field=models.PositiveBigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="peak_queued",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="peak_running",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="running_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="used_cpu_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.AlterField(
            model_name="event",
            name="session",
            field=models.ForeignKey(
                db_constraint=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="events",
                to="sandboxes.session",
            ),
        ),
        migrations.AlterField(
            model_name="usagesample",
            name="tenant",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="samples",
                to="sandboxes.tenant",
            ),
        ),
        migrations.AddField(
            model_name="event",
            name="deleted_tenant",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sandboxes.deletedtenant",
            ),
        ),
        migrations.AddField(
            model_name="usagesample",
            name="deleted_tenant",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sandboxes.deletedtenant",
            ),
        ),
        migrations.CreateModel(
            name="UsageInterval",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("began", models.DateTimeField()),
                ("ended", models.DateTimeField()),
                ("running", models.PositiveSmallIntegerField(default=0)),
                ("queued", models.PositiveSmallIntegerField(default=0)),
                ("cpus", models.FloatField(default=0)),
                ("memory_mb", models.PositiveIntegerField(default=0)),
                ("used_cpu_seconds", models.FloatField(default=0)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.tenant"
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="event",
            index=models.Index(
                condition=models.Q(("deleted_tenant__isnull", False)),
                fields=["deleted_tenant"],
                name="event_of_deleted",
            ),
        ),
        migrations.AddIndex(
            model_name="usagesample",
            index=models.Index(
                condition=models.Q(("deleted_tenant__isnull", False)),
                fields=["deleted_tenant"],
                name="usagesample_of_deleted",
            ),
        ),
    ]
