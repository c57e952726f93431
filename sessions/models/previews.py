import uuid

from django.db import models
from django.utils import timezone

from sessions.models.sessions import Session
from sessions.models.tenants import User


class Preview(models.Model):
    """A port of a session, served under a host name of its own."""

    class Access(models.TextChoices):
        MEMBERS = "members"
        LINK = "link"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.ForeignKey(Session, models.CASCADE, related_name="previews")
    # Null for every port of an E2B sandbox that takes public traffic.
    port = models.PositiveIntegerField(null=True)
    access = models.CharField(max_length=16, choices=Access)
    # Of a link's secret.
    sha256 = models.CharField(max_length=64, blank=True)
    maker = models.ForeignKey(User, models.SET_NULL, null=True, related_name="previews")
    # Not a foreign key: a link must be able to tell that its token has gone.
    token_id = models.UUIDField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)
    # When someone last opened it on purpose. Its traffic counts as activity for a while after that.
    opened_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"{self.port}-{self.id.hex}"

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()


class PreviewLogin(models.Model):
    """One browser's access to one preview. It begins as a ticket, which is traded for a cookie."""

    preview = models.ForeignKey(Preview, models.CASCADE, related_name="logins")
    user = models.ForeignKey(User, models.CASCADE, related_name="preview_logins")
    # The key of the console login that it ends with.
    login_key = models.CharField(max_length=40)
    # Of the ticket until `ticket_expires_at` is cleared, and then of the cookie.
    sha256 = models.CharField(max_length=64, unique=True)
    ticket_expires_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"{self.user} at {self.preview}"
