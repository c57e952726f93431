from django.db import models
from django.utils import timezone

from sessions.models.sessions import Session
from sessions.models.tokens import Token


class Lifetime(models.Model):
    """Makes a session one that runs for a set time, and that may be paused. E2B's clients expect both."""

    class Then(models.TextChoices):
        END = "end"
        SUSPEND = "suspend"
        KEEP_FILES = "keep_files"

    session = models.OneToOneField(Session, models.CASCADE, primary_key=True, related_name="lifetime")
    seconds = models.PositiveIntegerField()
    # For END, the session's own `expires_at` is the deadline.
    then = models.CharField(max_length=16, choices=Then)
    # From this time on it is paused.
    pauses_at = models.DateTimeField(null=True)
    # Using it while it is paused resumes it.
    auto_resume = models.BooleanField()
    # How long after a pause it is deleted.
    retention_seconds = models.PositiveBigIntegerField(null=True)
    metadata = models.JSONField(default=dict)

    def __str__(self) -> str:
        return str(self.session_id)

    @property
    def paused(self) -> bool:
        return self.pauses_at is not None and self.pauses_at <= timezone.now()


class SandboxToken(models.Model):
    """Says that a token was given a sandbox's secret. A signed URL names neither, so each pair is tried."""

    lifetime = models.ForeignKey(Lifetime, models.CASCADE, related_name="sandbox_tokens")
    token = models.ForeignKey(Token, models.CASCADE, related_name="+")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["lifetime", "token"], name="one_sandbox_token"),)

    def __str__(self) -> str:
        return f"{self.token_id} for {self.lifetime_id}"
