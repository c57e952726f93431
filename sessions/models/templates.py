import uuid

from django.db import models

from sessions.models.checkpoints import Checkpoint
from sessions.models.jobs import Job
from sessions.models.tenants import Tenant, User


class Template(models.Model):
    """One version of a named starting point. A replacement is a new row, so an id never changes content."""

    class State(models.TextChoices):
        BUILDING = "building"
        READY = "ready"
        FAILED = "failed"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="templates")
    maker = models.ForeignKey(User, models.PROTECT, related_name="templates")
    name = models.CharField(max_length=100)
    labels = models.JSONField(default=dict)
    shared = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    state = models.CharField(max_length=16, choices=State, default=State.BUILDING)
    # Set once it is ready.
    checkpoint = models.ForeignKey(Checkpoint, models.RESTRICT, null=True, related_name="templates")
    # Its build, with the log and the cause of a failure. Null if it was made from a checkpoint.
    job = models.OneToOneField(Job, models.RESTRICT, null=True, related_name="template")
    # What its build was given. The session's own copy is erased when that ends.
    env = models.JSONField(default=dict)
    saves_memory = models.BooleanField(default=True)
    # The one that serves until this is ready.
    replaces = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["tenant", "maker", "name", "state"], name="one_template_per_name"
            ),
            models.UniqueConstraint(
                fields=["tenant", "name"],
                condition=models.Q(shared=True),
                name="one_shared_template_per_name",
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def source_session_id(self) -> uuid.UUID | None:
        """For one that was made from a checkpoint."""
        return self.checkpoint.session_id if self.checkpoint and not self.job_id else None
