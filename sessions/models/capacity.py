from django.db import models

from sessions.models.tenants import Tenant


class Installation(models.Model):
    """The one row of the operator's choices. Admission locks it, so that two starts cannot overcommit."""

    # These hold only what differs from the defaults.
    default_quota = models.JSONField(default=dict)
    capacity = models.JSONField(default=dict)
    worker_seen_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return "The installation"

    @classmethod
    def current(cls) -> "Installation":
        return cls.objects.get_or_create(pk=1)[0]

    @classmethod
    def locked(cls) -> "Installation":
        return cls.objects.select_for_update().get_or_create(pk=1)[0]


class UsageSample(models.Model):
    """What a tenant used at one moment."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="samples")
    at = models.DateTimeField(db_index=True)
    running = models.PositiveIntegerField()
    queued = models.PositiveIntegerField()
    sessions = models.PositiveIntegerField()
    cpus = models.FloatField()
    memory_mb = models.PositiveBigIntegerField()
    storage_mb = models.PositiveBigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "at"], name="one_sample_per_moment")]

    def __str__(self) -> str:
        return f"{self.tenant} at {self.at}"
