import uuid

from django.db import models
from django.utils import timezone

from sessions.models.nodes import Node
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
        # No row uses it, and a later state may need its objects.
        RETIRED = "retired"
        ERASING = "erasing"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    # Null once its tenant is deleted, when it can only be erased.
    key = models.ForeignKey(BucketKey, models.SET_NULL, null=True, related_name="states")
    state = models.CharField(max_length=16, choices=State, default=State.UPLOADING)
    changed_at = models.DateTimeField(auto_now_add=True)
    # When to see whether it is garbage. An upload keeps putting this off.
    check_at = models.DateTimeField(null=True)
    # The name of the node that uploads it, and the id of its session or checkpoint.
    node = models.CharField(max_length=63, blank=True)
    subject = models.UUIDField(null=True)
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
    # What its session has installed is only in that snapshot.
    root_is_in_memory = models.BooleanField(default=False)
    # If its sandbox was frozen, the CPU that it had used by then.
    cpu_seconds = models.FloatField(null=True)

    class Meta:
        indexes = [
            models.Index(
                fields=["check_at"], condition=models.Q(check_at__isnull=False), name="states_to_check"
            ),
            models.Index(fields=["node"], condition=models.Q(state="uploading"), name="uploading_states"),
        ]

    def __str__(self) -> str:
        return self.id.hex[:8]

    @property
    def is_restorable(self) -> bool:
        return self.memory and not self.spent


class Storable(models.Model):
    """A session or a checkpoint, and how far its upload has come."""

    # When to upload it, or to take over from a process that died while it did. Null if nothing is due.
    store_at = models.DateTimeField(null=True, default=timezone.now)
    # The id of the only upload that may be committed.
    upload = models.UUIDField(null=True)
    # Since the last upload that succeeded.
    store_failures = models.PositiveIntegerField(default=0)
    store_error = models.TextField(blank=True)

    class Meta:
        abstract = True


class StaleCopy(models.Model):
    """What a node has yet to erase of a session that it no longer holds."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="stale_copies")
    # Not a foreign key, since it must outlast the session's tenant.
    session_id = models.UUIDField(db_index=True)
    # The session's when the copy was given up. Its row has had a later one ever since.
    operation = models.PositiveIntegerField()
    erase_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.session_id.hex[:8]


class ErasureHold(models.Model):
    """While one lasts, no state is erased from the bucket."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    until = models.DateTimeField()

    def __str__(self) -> str:
        return self.id.hex[:8]
