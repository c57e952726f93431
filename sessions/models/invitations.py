import uuid

from django.db import models

from sessions.models.tenants import Role, Tenant, User


class Invitation(models.Model):
    """A link that lets one person join a tenant. Only its hash is stored, and using it deletes it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="invitations")
    role = models.CharField(max_length=16, choices=Role)
    note = models.CharField(max_length=100, blank=True)
    invited_by = models.ForeignKey(User, models.CASCADE, null=True, related_name="invitations")
    sha256 = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.role} of {self.tenant}"
