from django.db import models

from sessions.models.tenants import User


class IdempotentRequest(models.Model):
    """Remembers which object a caller's Idempotency-Key made. It holds no reply, and so no secret."""

    user = models.ForeignKey(User, models.CASCADE)
    scope = models.CharField(max_length=63, blank=True)
    key = models.CharField(max_length=255)
    fingerprint = models.CharField(max_length=64)
    object_id = models.CharField(max_length=64, blank=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "scope", "key"], name="one_use_per_key")]

    def __str__(self) -> str:
        return self.key


class FormSubmission(models.Model):
    """A form that a browser has just sent, with the response for any repeat of it."""

    digest = models.CharField(max_length=64, primary_key=True)
    # Encrypted under a key that only the same submission yields. Empty until the response is ready.
    sealed_response = models.TextField(blank=True)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.digest
