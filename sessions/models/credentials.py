import uuid

from django.db import models

from sessions.models.sessions import Session
from sessions.models.tenants import Tenant, User


def only_headers() -> list[str]:
    return ["header"]


class Credential(models.Model):
    """A secret that the gateway puts in place of a placeholder. Revoking it deletes the row."""

    class Kind(models.TextChoices):
        STATIC = "static"
        OAUTH2 = "oauth2"
        AWS = "aws"
        GITHUB_APP = "github_app"
        JWT = "jwt"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="credentials")
    owner = models.ForeignKey(User, models.CASCADE, related_name="credentials")
    shared = models.BooleanField(default=False)
    name = models.CharField(max_length=64)
    env = models.CharField(max_length=100)
    hosts = models.JSONField()
    username = models.CharField(max_length=200)
    kind = models.CharField(max_length=16, choices=Kind)
    # The console's preset that it was made from, if any.
    preset = models.CharField(max_length=32, blank=True)
    # The public fields of its kind that are set: see sessions.egress.kinds.
    options = models.JSONField(default=dict)
    swap_in = models.JSONField(default=only_headers)
    # Empty means any.
    methods = models.JSONField(default=list)
    paths = models.JSONField(default=list)
    # Every secret value, encrypted: see sessions.core.vault.
    sealed = models.TextField()
    # Rises with each edit, so that a renewal that began before one cannot store its result.
    version = models.PositiveIntegerField(default=1)
    created_at = models.DateTimeField(auto_now_add=True)
    last_used_at = models.DateTimeField(null=True)

    token_good_until = models.DateTimeField(null=True)
    renew_at = models.DateTimeField(null=True)
    # A claim on the renewal. A rotating refresh token works once, so two renewals must not run together.
    renewing_until = models.DateTimeField(null=True)
    renewal_failures = models.PositiveIntegerField(default=0)
    renewal_error = models.TextField(blank=True)
    # When renewal was found to have failed for good.
    renewal_stopped_at = models.DateTimeField(null=True)
    # When to use its refresh token, even if every session that holds it is asleep.
    keep_alive_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["tenant", "owner", "name"], name="one_credential_per_name"),
            models.UniqueConstraint(
                fields=["tenant", "name"],
                condition=models.Q(shared=True),
                name="one_shared_credential_per_name",
            ),
        ]

    def __str__(self) -> str:
        return self.name


class Grant(models.Model):
    """A credential given to a session. It outlives a revocation, to say what was withdrawn."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="grants")
    credential = models.ForeignKey(Credential, models.SET_NULL, null=True, related_name="grants")
    name = models.CharField(max_length=64)
    env = models.CharField(max_length=100)
    # Its withdrawal has been in a `last_resume`.
    told = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "name"], name="one_grant_per_name")]

    def __str__(self) -> str:
        return self.name
