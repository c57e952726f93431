import uuid

from django.db import models

from sessions.models.tenants import Member, User


class Token(models.Model):
    """Acts as one member of one tenant or, with no member, as the operator. Only its hash is stored."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    member = models.ForeignKey(Member, models.CASCADE, null=True, related_name="tokens")
    name = models.CharField(max_length=100, blank=True)
    sha256 = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name or str(self.id)
