from django.db import models

from sessions.models.deleted_tenants import OutlivesTenant
from sessions.models.tenants import Tenant


class UsageSample(OutlivesTenant):
    """What a tenant held at one moment, and its totals and peaks over the five minutes from then."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, null=True, related_name="samples")
    at = models.DateTimeField(db_index=True)
    running = models.PositiveIntegerField()
    queued = models.PositiveIntegerField()
    sessions = models.PositiveIntegerField()
    cpus = models.FloatField()
    memory_mb = models.PositiveBigIntegerField()
    storage_mb = models.PositiveBigIntegerField()

    running_seconds = models.FloatField(default=0)
    allocated_cpu_seconds = models.FloatField(default=0)
    used_cpu_seconds = models.FloatField(default=0)
    memory_mb_seconds = models.FloatField(default=0)
    peak_running = models.PositiveIntegerField(default=0)
    peak_queued = models.PositiveIntegerField(default=0)
    peak_cpus = models.FloatField(default=0)
    peak_memory_mb = models.PositiveBigIntegerField(default=0)

    class Meta(OutlivesTenant.Meta):
        constraints = [models.UniqueConstraint(fields=["tenant", "at"], name="one_sample_per_moment")]

    def __str__(self) -> str:
        return f"{self.tenant_slug} at {self.at}"


class UsageInterval(models.Model):
    """A time in which one session's charge did not change. It is kept until it is added to the samples."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    began = models.DateTimeField()
    ended = models.DateTimeField()
    running = models.PositiveSmallIntegerField(default=0)
    queued = models.PositiveSmallIntegerField(default=0)
    cpus = models.FloatField(default=0)
    memory_mb = models.PositiveIntegerField(default=0)
    used_cpu_seconds = models.FloatField(default=0)

    def __str__(self) -> str:
        return f"From {self.began} to {self.ended}"
