import uuid

from django.db import models

from sessions.models.nodes import Node
from sessions.models.sessions import Session
from sessions.models.stored import Storable, StoredState
from sessions.models.tenants import Tenant, User


class Checkpoint(Storable):
    """A session's memory and files at one instant. The bytes are on its node, in the bucket, or both."""

    class Kind(models.TextChoices):
        MANUAL = "manual"
        BEFORE_ROLLBACK = "before_rollback"
        BEFORE_RECOVERY = "before_recovery"
        # These two are never listed, and last only while a copy or a template needs them.
        FORK = "fork"
        TEMPLATE = "template"

    class State(models.TextChoices):
        TAKING = "taking"
        READY = "ready"
        ERASING = "erasing"
        # The row stays, since copies name it as their parent.
        ERASED = "erased"

    LISTED = (Kind.MANUAL, Kind.BEFORE_ROLLBACK, Kind.BEFORE_RECOVERY)
    STORED = (State.TAKING, State.READY, State.ERASING)
    VISIBLE = models.Q(state=State.READY, kind__in=LISTED, deleted_at=None)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="checkpoints")
    # It may have ended, if a template or a copy still needs the checkpoint.
    session = models.ForeignKey(Session, models.CASCADE, related_name="checkpoints")
    maker = models.ForeignKey(User, models.SET_NULL, null=True, related_name="checkpoints")
    node = models.ForeignKey(Node, models.PROTECT, related_name="checkpoints")
    # False once the node that took it has given up the original.
    on_node = models.BooleanField(default=True)
    stored = models.ForeignKey(StoredState, models.PROTECT, null=True, related_name="checkpoints")
    created_at = models.DateTimeField(auto_now_add=True)
    deleted_at = models.DateTimeField(null=True)

    name = models.CharField(max_length=100, blank=True)
    kind = models.CharField(max_length=16, choices=Kind, default=Kind.MANUAL)
    state = models.CharField(max_length=16, choices=State, default=State.TAKING)
    # Whether it has memory. While it is being taken, whether that was asked for.
    memory = models.BooleanField()
    # Its memory, and the files that its session has changed since.
    size_bytes = models.PositiveBigIntegerField(default=0)
    # What it stores that no session has, nor an earlier checkpoint.
    charged_bytes = models.PositiveBigIntegerField(default=0)

    # The session's own, at that instant.
    generation = models.PositiveIntegerField()
    image = models.CharField(max_length=200)
    image_digest = models.CharField(max_length=80)
    runtime_build = models.CharField(max_length=80, blank=True)
    runtime_class = models.CharField(max_length=63)
    runtime = models.JSONField(default=dict)
    limits = models.JSONField()
    env = models.JSONField(default=dict)
    egress = models.JSONField(null=True)
    # The ids of the session's commands and terminals that are running in its memory.
    programs = models.JSONField(default=list)

    class Meta:
        indexes = [
            models.Index(fields=["session", "created_at"]),
            models.Index(fields=["state", "tenant", "charged_bytes"], name="checkpoint_sizes"),
            models.Index(
                fields=["node", "tenant", "store_at"],
                condition=models.Q(store_at__isnull=False, state="ready"),
                name="checkpoints_to_store",
            ),
        ]

    def __str__(self) -> str:
        return self.name or self.id.hex[:8]


class CheckpointCopy(models.Model):
    """A node has, or is fetching, a checkpoint that is also in the bucket."""

    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="cached_copies")
    node = models.ForeignKey(Node, models.CASCADE, related_name="checkpoint_copies")
    # From when it may be evicted. Null once it has been, until the node has erased it.
    cached_until = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["checkpoint", "node"], name="one_copy_on_a_node")]
        indexes = [models.Index(fields=["node", "cached_until"], name="cached_checkpoints")]

    def __str__(self) -> str:
        return f"{self.checkpoint_id.hex[:8]} on {self.node_id}"
