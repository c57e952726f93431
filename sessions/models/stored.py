import uuid

from django.db import models

from sessions.models.tenants import Tenant


class BucketKey(models.Model):
    """The key to a tenant's states in the bucket or, with no tenant, to the installation's own."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.OneToOneField(Tenant, models.CASCADE, null=True, related_name="bucket_key")
    # The key, encrypted: see sessions.core.vault.
    sealed = models.TextField()

    def __str__(self) -> str:
        return self.id.hex[:8]


class StoredState(models.Model):
    """A session, a checkpoint or an entry of the store, as it lies in the bucket. It is never overwritten."""

    class State(models.TextChoices):
        UPLOADING = "uploading"
        READY = "ready"
        ERASING = "erasing"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    # Null once its tenant is deleted, when it can only be erased.
    key = models.ForeignKey(BucketKey, models.SET_NULL, null=True, related_name="states")
    state = models.CharField(max_length=16, choices=State, default=State.UPLOADING)
    changed_at = models.DateTimeField(auto_now_add=True)
    # The earlier states in whose objects its unchanged data lies.
    needs = models.ManyToManyField("self", symmetrical=False, related_name="needed_by")
    # What its own objects take.
    size_bytes = models.PositiveBigIntegerField(default=0)

    # The instant that it shows, and its session's generation then.
    taken_at = models.DateTimeField(null=True)
    generation = models.PositiveIntegerField(default=0)
    # Whether it has a snapshot, and what that needs of a node: a `runtimes.protocol.specs.Origin`.
    memory = models.BooleanField(default=False)
    origin = models.JSONField(default=dict)
    # A restore of its snapshot has been ordered, so there is never another.
    spent = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.id.hex[:8]
