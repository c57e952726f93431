import uuid

from django.db import models

from runtimes.base.hosts import Destination
from sessions.models.sessions import Session
from sessions.models.tenants import Tenant


class EgressRule(models.Model):
    """Lets a tenant's sessions reach one host, or the hosts of a preset."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="egress_rules")
    preset = models.CharField(max_length=32, blank=True)
    # Each is [host, port]. No port means 80 and 443.
    destinations = models.JSONField()
    # What a preset tells the sandbox's tools.
    env = models.JSONField(default=dict)
    # The URLs of a preset's mirrors that hold secrets, encrypted as a credential is.
    sealed = models.TextField(blank=True, default="")
    private = models.BooleanField(default=False)
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.preset or self.hosts[0]

    @property
    def hosts(self) -> list[str]:
        return [str(Destination(host, port)) if port else host for host, port in self.destinations]


class Denial(models.Model):
    """How often a session was refused one destination for one reason."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="denials")
    host = models.CharField(max_length=255)
    port = models.PositiveIntegerField()
    reason = models.CharField(max_length=32)
    count = models.PositiveBigIntegerField(default=0)
    first_at = models.DateTimeField()
    last_at = models.DateTimeField(db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["session", "host", "port", "reason"], name="one_denial_per_cause")
        ]

    def __str__(self) -> str:
        return str(Destination(self.host, self.port))
