import uuid

from django.db import models

from sessions.models.sessions import Session


class Command(models.Model):
    """A command's record. Its output stays on the node."""

    class State(models.TextChoices):
        RUNNING = "running"
        CANCELLING = "cancelling"
        EXITED = "exited"
        TIMED_OUT = "timed_out"
        CANCELLED = "cancelled"
        UNCONFIRMED = "unconfirmed"
        LOST = "lost"

    UNFINISHED = (State.RUNNING, State.CANCELLING)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.ForeignKey(Session, models.CASCADE, related_name="commands")
    generation = models.PositiveIntegerField()
    actor = models.CharField(max_length=150)
    summary = models.TextField()
    shell = models.CharField(max_length=64, blank=True)
    # Set if it is an execution, which runs code in the kernel of this name.
    kernel = models.CharField(max_length=64, blank=True, db_default="", default="")
    user = models.CharField(max_length=16)
    created_at = models.DateTimeField(auto_now_add=True)

    state = models.CharField(max_length=16, choices=State, default=State.RUNNING)
    exit_code = models.IntegerField(null=True)
    reason = models.CharField(max_length=40, blank=True)
    duration_ms = models.PositiveBigIntegerField(null=True)
    stdout_bytes = models.PositiveBigIntegerField(default=0)
    stderr_bytes = models.PositiveBigIntegerField(default=0)

    denied_hosts = models.JSONField(default=list)
    # What was lost before it started: {kind, detail}.
    notices = models.JSONField(default=list)

    class Meta:
        indexes = [models.Index(fields=["session", "created_at"]), models.Index(fields=["state"])]

    def __str__(self) -> str:
        return self.summary
