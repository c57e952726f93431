from django.db import models

from sessions.models.tenants import User


class LoginLink(models.Model):
    """Signs one person in, once. Only its hash is stored."""

    user = models.ForeignKey(User, models.CASCADE, related_name="login_links")
    sha256 = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"link for {self.user}"


class PasswordAttempt(models.Model):
    """One try at a password that has not proved right, counted against one allowance."""

    # A keyed hash, since people type their password into the name field.
    allowance = models.CharField(max_length=64, db_index=True)
    at = models.DateTimeField(auto_now_add=True, db_index=True)

    def __str__(self) -> str:
        return f"attempt at {self.at}"
