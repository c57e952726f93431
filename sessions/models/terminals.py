import uuid

from django.db import models

from sessions.models.sessions import Session


class Terminal(models.Model):
    """A terminal's record. Its screen and recording stay on the node."""

    class State(models.TextChoices):
        RUNNING = "running"
        EXITED = "exited"
        CLOSED = "closed"
        LOST = "lost"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.ForeignKey(Session, models.CASCADE, related_name="terminals")
    generation = models.PositiveIntegerField()
    summary = models.TextField(blank=True)
    user = models.CharField(max_length=16)
    created_at = models.DateTimeField(auto_now_add=True)

    state = models.CharField(max_length=16, choices=State, default=State.RUNNING)
    exit_code = models.IntegerField(null=True)
    reason = models.CharField(max_length=40, blank=True)

    class Meta:
        indexes = [models.Index(fields=["session", "created_at"]), models.Index(fields=["state"])]

    def __str__(self) -> str:
        return self.summary or "bash"
