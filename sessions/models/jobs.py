import uuid

from django.db import models

from sessions.models.artifacts import Publication
from sessions.models.commands import Command
from sessions.models.sessions import Session


class Job(models.Model):
    """Steps that one fresh session runs, before it publishes, or is saved as a template, and ends."""

    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (State.QUEUED, State.RUNNING)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.OneToOneField(Session, models.CASCADE, related_name="job")
    publication = models.OneToOneField(Publication, models.SET_NULL, null=True, related_name="job")
    created_at = models.DateTimeField(auto_now_add=True)
    deadline = models.DateTimeField()
    builds_template = models.BooleanField(default=False)

    state = models.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    reason = models.CharField(max_length=40, blank=True)
    reason_detail = models.TextField(blank=True)
    finished_at = models.DateTimeField(null=True)
    # How many steps have begun. The session has the authority of the last of them.
    # A template's build counts saving it as one more.
    begun = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return str(self.session)


class Step(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="steps")
    number = models.PositiveIntegerField()
    name = models.CharField(max_length=100, blank=True)
    summary = models.TextField()
    # The arguments of its command.
    run = models.JSONField()
    # The next step does not wait for it, and it is still running in the template.
    background = models.BooleanField(default=False)
    egress = models.JSONField(null=True)
    credentials = models.JSONField()
    command = models.OneToOneField(Command, models.SET_NULL, null=True)
    # Safe text, kept here because the node's copy is erased with the session.
    stdout = models.TextField(blank=True)
    stderr = models.TextField(blank=True)
    truncated = models.BooleanField(default=False)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["job", "number"], name="one_step_per_number")]

    def __str__(self) -> str:
        return self.name or f"Step {self.number}"
