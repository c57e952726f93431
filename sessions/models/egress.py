import uuid

from django.db import models

from runtimes.base import request_rules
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
    # Empty means any. A preset's limits are not stored: see sessions.egress.packages.
    methods = models.JSONField(default=list)
    paths = models.JSONField(default=list)
    private = models.BooleanField(default=False)
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.preset or self.hosts[0]

    @property
    def hosts(self) -> list[str]:
        return [str(Destination(host, port)) if port else host for host, port in self.destinations]

    @property
    def limits(self) -> str:
        """Empty if it allows any request."""
        if self.preset:
            return "downloads only"
        return request_rules.describe(self.methods, self.paths) if self.methods or self.paths else ""


class Denial(models.Model):
    """How often a session was refused one destination, or one request, for one reason."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="denials")
    host = models.CharField(max_length=255)
    port = models.PositiveIntegerField()
    reason = models.CharField(max_length=32)
    # The rest of this group is for `not_permitted`. The path is as the sandbox wrote it, without the query.
    method = models.CharField(max_length=20, default="")
    path = models.CharField(max_length=500, default="")
    # What the sandbox was last told, which describes the closest rule or the credential.
    explanation = models.TextField(default="")
    # The closest rule's id. It may have been removed since.
    rule = models.UUIDField(null=True)
    # The name of the credential whose own limits refused it.
    credential = models.CharField(max_length=64, default="")
    ambiguous = models.BooleanField(default=False)
    count = models.PositiveBigIntegerField(default=0)
    first_at = models.DateTimeField()
    last_at = models.DateTimeField(db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["session", "host", "port", "reason", "method", "path"], name="one_denial_per_cause"
            )
        ]

    def __str__(self) -> str:
        return str(Destination(self.host, self.port))


class Allowance(models.Model):
    """Lets one session make one denied request. Without a method, it opens the host until it expires."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.ForeignKey(Session, models.CASCADE, related_name="allowances")
    host = models.CharField(max_length=255)
    port = models.PositiveIntegerField()
    method = models.CharField(max_length=20, default="")
    path = models.CharField(max_length=500, default="")
    private = models.BooleanField(default=False)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.method} {Destination(self.host, self.port)}{self.path}".lstrip()
