import uuid

from django.db import models

from sessions.models.credentials import Credential
from sessions.models.nodes import Node
from sessions.models.tenants import Tenant, User


class TenantImage(models.Model):
    """One import of an image, for one tenant. A deleted one stays, hidden, until the node has erased it."""

    class State(models.TextChoices):
        IMPORTING = "importing"
        READY = "ready"
        FAILED = "failed"

    USABLE = models.Q(state=State.READY, deleted_at=None)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    # Null once its tenant is deleted.
    tenant = models.ForeignKey(Tenant, models.SET_NULL, null=True, related_name="images")
    # The one that imports it, or did.
    node = models.ForeignKey(Node, models.SET_NULL, null=True, related_name="images")
    maker = models.ForeignKey(User, models.SET_NULL, null=True, related_name="images")
    created_at = models.DateTimeField(auto_now_add=True)
    deleted_at = models.DateTimeField(null=True)

    name = models.CharField(max_length=63)
    source = models.TextField()
    credential = models.ForeignKey(Credential, models.SET_NULL, null=True, related_name="images")
    credential_name = models.CharField(max_length=64, blank=True)

    state = models.CharField(max_length=16, choices=State, default=State.IMPORTING)
    stage = models.CharField(max_length=16, default="downloading")
    downloaded_bytes = models.PositiveBigIntegerField(default=0)
    download_bytes = models.PositiveBigIntegerField(default=0)
    # What its tenant is charged, also during the import.
    size_bytes = models.PositiveBigIntegerField(default=0)
    digest = models.CharField(max_length=80, blank=True)
    manifest_digest = models.CharField(max_length=80, blank=True)
    # Of a failed import: `code`, `detail` and `host`.
    error = models.JSONField(null=True)

    def __str__(self) -> str:
        return self.name
