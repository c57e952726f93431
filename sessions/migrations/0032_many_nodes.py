import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0031_staged_artifacts"),
    ]

    operations = [
        migrations.CreateModel(
            name="ErasureHold",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("until", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="GatewayAuthority",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("fingerprint", models.CharField(max_length=64)),
                ("sealed", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="NodeOffer",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="offer",
                        serialize=False,
                        to="sandboxes.node",
                    ),
                ),
                ("offer", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="StrandedCopy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("session_id", models.UUIDField(db_index=True)),
                ("generation", models.PositiveIntegerField()),
                ("operation", models.PositiveIntegerField()),
                ("publications", models.JSONField(default=list)),
                ("error", models.TextField(blank=True)),
            ],
        ),
        migrations.RemoveField(
            model_name="node",
            name="lease_revision",
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="on_node",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="store_at",
            field=models.DateTimeField(default=django.utils.timezone.now, null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="store_error",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="store_failures",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="upload",
            field=models.UUIDField(null=True),
        ),
        migrations.AddField(
            model_name="installation",
            name="identity",
            field=models.UUIDField(default=uuid.uuid4),
        ),
        migrations.AddField(
            model_name="node",
            name="answers",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="node",
            name="builds",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="node",
            name="certified_as",
            field=models.CharField(blank=True, max_length=253),
        ),
        migrations.AddField(
            model_name="node",
            name="classes",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="node",
            name="cpu_features",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="node",
            name="disk_id",
            field=models.CharField(blank=True, max_length=32),
        ),
        migrations.AddField(
            model_name="node",
            name="lease_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="node",
            name="lost_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="node",
            name="state",
            field=models.CharField(
                choices=[
                    ("ready", "Ready"),
                    ("cordoned", "Cordoned"),
                    ("draining", "Draining"),
                    ("drained", "Drained"),
                ],
                default="ready",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="node",
            name="state_after_restart",
            field=models.CharField(
                blank=True,
                choices=[
                    ("ready", "Ready"),
                    ("cordoned", "Cordoned"),
                    ("draining", "Draining"),
                    ("drained", "Drained"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="node",
            name="url",
            field=models.CharField(blank=True, max_length=300),
        ),
        migrations.AddField(
            model_name="publication",
            name="node",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="publications",
                to="sandboxes.node",
            ),
        ),
        migrations.AddField(
            model_name="session",
            name="cached_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="gpus",
            field=models.PositiveSmallIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="session",
            name="in_bucket",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="moving",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="on_node",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="session",
            name="recovered_to",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="store_at",
            field=models.DateTimeField(default=django.utils.timezone.now, null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="store_error",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="session",
            name="store_failures",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="session",
            name="stored_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="stranded",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="upload",
            field=models.UUIDField(null=True),
        ),
        migrations.AddField(
            model_name="spare",
            name="node",
            field=models.ForeignKey(
                db_default="local",
                on_delete=django.db.models.deletion.CASCADE,
                related_name="spares",
                to="sandboxes.node",
            ),
        ),
        migrations.AlterField(
            model_name="checkpoint",
            name="kind",
            field=models.CharField(
                choices=[
                    ("manual", "Manual"),
                    ("before_rollback", "Before Rollback"),
                    ("before_recovery", "Before Recovery"),
                    ("fork", "Fork"),
                    ("template", "Template"),
                ],
                default="manual",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="tenantimage",
            name="node",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="images",
                to="sandboxes.node",
            ),
        ),
        migrations.CreateModel(
            name="BucketKey",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("sealed", models.TextField()),
                (
                    "tenant",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="bucket_key",
                        to="sandboxes.tenant",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="CheckpointCopy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("cached_until", models.DateTimeField(null=True)),
                (
                    "checkpoint",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cached_copies",
                        to="sandboxes.checkpoint",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="checkpoint_copies",
                        to="sandboxes.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ImageName",
            fields=[
                ("name", models.CharField(max_length=63, primary_key=True, serialize=False)),
                ("digest", models.CharField(blank=True, max_length=80)),
                ("size_bytes", models.PositiveBigIntegerField()),
                ("source", models.TextField(blank=True)),
                ("recipe", models.PositiveIntegerField()),
                ("chosen_at", models.FloatField()),
                (
                    "node",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="image_names",
                        to="sandboxes.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="StaleCopy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("session_id", models.UUIDField(db_index=True)),
                ("operation", models.PositiveIntegerField()),
                ("erase_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="stale_copies",
                        to="sandboxes.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="StoredState",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("uploading", "Uploading"),
                            ("ready", "Ready"),
                            ("retired", "Retired"),
                            ("erasing", "Erasing"),
                        ],
                        default="uploading",
                        max_length=16,
                    ),
                ),
                ("changed_at", models.DateTimeField(auto_now_add=True)),
                ("check_at", models.DateTimeField(null=True)),
                ("node", models.CharField(blank=True, max_length=63)),
                ("subject", models.UUIDField(null=True)),
                ("size_bytes", models.PositiveBigIntegerField(default=0)),
                ("taken_at", models.DateTimeField(null=True)),
                ("generation", models.PositiveIntegerField(default=0)),
                ("memory", models.BooleanField(default=False)),
                ("origin", models.JSONField(default=dict)),
                ("spent", models.BooleanField(default=False)),
                ("root_is_in_memory", models.BooleanField(default=False)),
                ("cpu_seconds", models.FloatField(null=True)),
                (
                    "key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="states",
                        to="sandboxes.bucketkey",
                    ),
                ),
                ("needs", models.ManyToManyField(related_name="needed_by", to="sandboxes.storedstate")),
            ],
        ),
        migrations.CreateModel(
            name="SharedEntry",
            fields=[
                ("digest", models.CharField(max_length=80, primary_key=True, serialize=False)),
                ("upload", models.UUIDField(null=True)),
                ("failed_at", models.DateTimeField(null=True)),
                ("error", models.TextField(blank=True)),
                ("needed_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "tenant",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="shared_entries",
                        to="sandboxes.tenant",
                    ),
                ),
                (
                    "stored",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="entries",
                        to="sandboxes.storedstate",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="stored",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="checkpoints",
                to="sandboxes.storedstate",
            ),
        ),
        migrations.AddField(
            model_name="session",
            name="stored",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="sessions",
                to="sandboxes.storedstate",
            ),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("state", "ready"), ("store_at__isnull", False)),
                fields=["node", "tenant", "store_at"],
                name="checkpoints_to_store",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("charged", True)), fields=["node"], name="charged_on_nodes"
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("charged", True), ("frozen_mb__isnull", False)),
                fields=["state"],
                name="frozen_sessions",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("stranded", True)), fields=["stranded"], name="stranded_sessions"
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("in_bucket", False), models.Q(("state", "ended"), _negated=True)),
                fields=["node"],
                name="unstored_sessions",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("on_node", True), models.Q(("state", "ended"), _negated=True)),
                fields=["tenant", "node"],
                name="sessions_on_nodes",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("store_at__isnull", False), models.Q(("state", "ended"), _negated=True)),
                fields=["node", "tenant", "store_at"],
                name="sessions_to_store",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("cached_until__isnull", False)),
                fields=["node", "cached_until"],
                name="cached_sessions",
            ),
        ),
        migrations.AddField(
            model_name="strandedcopy",
            name="checkpoint",
            field=models.OneToOneField(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="stranded_copy",
                to="sandboxes.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="strandedcopy",
            name="node",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="stranded_copies",
                to="sandboxes.node",
            ),
        ),
        migrations.AddIndex(
            model_name="checkpointcopy",
            index=models.Index(fields=["node", "cached_until"], name="cached_checkpoints"),
        ),
        migrations.AddConstraint(
            model_name="checkpointcopy",
            constraint=models.UniqueConstraint(fields=("checkpoint", "node"), name="one_copy_on_a_node"),
        ),
        migrations.AddIndex(
            model_name="storedstate",
            index=models.Index(
                condition=models.Q(("check_at__isnull", False)), fields=["check_at"], name="states_to_check"
            ),
        ),
        migrations.AddIndex(
            model_name="storedstate",
            index=models.Index(
                condition=models.Q(("state", "uploading")), fields=["node"], name="uploading_states"
            ),
        ),
    ]
