import uuid

from django.db import models

from sessions.models.tenants import User


class SecondFactor(models.Model):
    """An authenticator app. Its row is made only once the app has given a right code."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.OneToOneField(User, models.CASCADE, related_name="second_factor")
    # The seed, encrypted: see sessions.core.vault.
    sealed = models.TextField()
    # The 30-second step of the last code that was accepted. No code up to it works again.
    last_step = models.BigIntegerField()
    # Of the recovery codes that are still unused.
    recovery_hashes = models.JSONField(default=list)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"of {self.user.name}"
