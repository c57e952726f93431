import uuid

from django.db import models

from sessions.models.nodes import Node


class Spare(models.Model):
    """A booted sandbox that no tenant has used. The session that takes it takes its id, and the row goes."""

    class State(models.TextChoices):
        BOOTING = "booting"
        READY = "ready"
        ERASING = "erasing"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    node = models.ForeignKey(Node, models.CASCADE, db_default="local", related_name="spares")
    state = models.CharField(max_length=16, choices=State, default=State.BOOTING)
    # A digest of all that it was made with. Only a session of the same may take it.
    fit = models.CharField(max_length=64)
    cpus = models.FloatField()
    host_memory_mb = models.PositiveIntegerField()
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.id.hex[:8]
