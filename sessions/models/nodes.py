from django.db import models


class Node(models.Model):
    """A daemon that runs sandboxes, and how far its journal has been read."""

    name = models.CharField(primary_key=True, max_length=63)
    journal_id = models.CharField(max_length=32, blank=True)
    journal_cursor = models.PositiveBigIntegerField(default=0)
    lease_revision = models.PositiveBigIntegerField(default=0)
    # Its host, as last seen.
    cores = models.PositiveIntegerField(default=0)
    memory_mb = models.PositiveBigIntegerField(default=0)
    disk_mb = models.PositiveBigIntegerField(default=0)
    disk_free_mb = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name


class RevokedDigest(models.Model):
    """An image or a runtime build that may not run."""

    digest = models.CharField(primary_key=True, max_length=80)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.digest
