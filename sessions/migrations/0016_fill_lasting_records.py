from datetime import timedelta
from typing import Any

from django.db import migrations
from django.db.models import F, OuterRef, Q, Subquery
from django.utils import timezone

PERIOD = timedelta(minutes=5)
# How the kinds of event begin that belong to no tenant.
OF_THE_INSTALLATION = (
    "^(backup|capacity|default_quota|image|installation|key|login|node|orphan|password|runtime|sign|user)"
)


def total_old_samples(apps: Any, schema_editor: Any) -> None:
    """Each stands for its five minutes, as it did. The last ends now, where the exact count begins."""
    samples, now = apps.get_model("sandboxes", "UsageSample").objects, timezone.now()

    def total(rows: Any, seconds: float) -> None:
        rows.update(
            running_seconds=F("running") * seconds,
            allocated_cpu_seconds=F("cpus") * seconds,
            memory_mb_seconds=F("memory_mb") * seconds,
            **{f"peak_{name}": F(name) for name in ("running", "queued", "cpus", "memory_mb")},
        )

    total(samples.filter(at__lte=now - PERIOD), PERIOD.total_seconds())
    for at in set(samples.filter(at__gt=now - PERIOD).values_list("at", flat=True)):
        total(samples.filter(at=at), max(0.0, (now - at).total_seconds()))
    sessions = apps.get_model("sandboxes", "Session").objects
    sessions.update(metered_at=now)
    sessions.filter(charged=True).update(metered_cpu_seconds=None)


def name_sessions(apps: Any, schema_editor: Any) -> None:
    name = apps.get_model("sandboxes", "Session").objects.filter(pk=OuterRef("session")).values("name")
    events = apps.get_model("sandboxes", "Event").objects
    events.filter(session__name__gt="").update(session_name=Subquery(name))


def find_deleted_tenants(apps: Any, schema_editor: Any) -> None:
    """Their events were blanked. Each goes back to its tenant if only one of them existed at the time."""
    blank = apps.get_model("sandboxes", "Event").objects.filter(tenant=None, deleted_tenant=None)
    lives = []
    for end in list(blank.filter(kind="tenant_deleted").order_by("pk")):
        slug = end.detail["slug"]
        tenant = apps.get_model("sandboxes", "DeletedTenant").objects.create(slug=slug, deleted_at=end.at)
        starts = blank.filter(kind="tenant_created", detail__slug=slug, pk__lt=end.pk)
        start = max(starts.values_list("pk", flat=True), default=0)
        blank.filter(pk__in=(start, end.pk)).update(deleted_tenant=tenant)
        lives.append((tenant, start, end.pk))
    # The operator's own tokens have no tenant either.
    theirs = blank.exclude(kind__regex=OF_THE_INSTALLATION).exclude(
        Q(kind__startswith="token_", detail__username="operator")
    )
    for tenant, start, end in lives:
        certain = theirs.filter(pk__range=(start, end))
        for other, other_start, other_end in lives:
            if other != tenant and other_start < end and start < other_end:
                certain = certain.exclude(pk__range=(other_start, other_end))
        certain.update(deleted_tenant=tenant)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0015_lasting_records")]

    operations = [
        migrations.RunPython(step, migrations.RunPython.noop)
        for step in (total_old_samples, name_sessions, find_deleted_tenants)
    ]
