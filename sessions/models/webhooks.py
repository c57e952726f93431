import uuid

from django.db import models
from django.utils import timezone

from sessions.models.tenants import Tenant, User


class Webhook(models.Model):
    """A receiver of a tenant's events."""

    class Format(models.TextChoices):
        STANDARD = "standard"
        SLACK = "slack"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="webhooks")
    # Nothing is sent unless they still manage the tenant.
    owner = models.ForeignKey(User, models.CASCADE, related_name="webhooks")
    name = models.CharField(max_length=100, blank=True)
    # The only part of the URL that is shown again.
    host = models.CharField(max_length=261)
    # The URL and the signing secret, encrypted: see sessions.core.vault.
    sealed = models.TextField()
    kinds = models.JSONField()
    format = models.CharField(max_length=16, choices=Format)
    private = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    # The id of the last audit event that has been turned into deliveries.
    cursor = models.BigIntegerField()
    # A worker is sending to it, or it rests after a failure. Afterwards, it orders the turns.
    claimed_until = models.DateTimeField(default=timezone.now)
    # Of its latest attempt.
    error = models.TextField(blank=True)
    # The receiver has answered 410.
    gone = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name or self.host


class Delivery(models.Model):
    """One message to one webhook, with the outcome of its latest attempt."""

    class State(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"

    # Sent as webhook-id.
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries")
    kind = models.CharField(max_length=64)
    # The audit event's id.
    event = models.BigIntegerField()
    body = models.TextField()
    state = models.CharField(max_length=16, choices=State, default=State.PENDING)
    created_at = models.DateTimeField(auto_now_add=True)
    attempts = models.PositiveIntegerField(default=0)
    # Since it was made or redelivered.
    failures = models.PositiveIntegerField(default=0)
    next_attempt_at = models.DateTimeField(null=True, default=timezone.now)
    last_attempt_at = models.DateTimeField(null=True)
    status = models.PositiveIntegerField(null=True)
    error = models.TextField(blank=True)

    class Meta:
        indexes = [models.Index(fields=["webhook", "next_attempt_at"], name="due_deliveries")]

    def __str__(self) -> str:
        return f"{self.kind} to {self.webhook}"
