import uuid
from datetime import datetime, timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

from sessions.models.nodes import Node
from sessions.models.sessions import Session


class Publication(models.Model):
    """One import of a session's /output."""

    class State(models.TextChoices):
        IMPORTING = "importing"
        DONE = "done"
        QUARANTINED = "quarantined"
        FAILED = "failed"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    session = models.ForeignKey(Session, models.CASCADE, related_name="publications")
    generation = models.PositiveIntegerField()
    actor = models.CharField(max_length=150)
    paths = models.JSONField(null=True)
    note = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    state = models.CharField(max_length=16, choices=State, default=State.IMPORTING, db_index=True)
    reason = models.CharField(max_length=40, blank=True)
    reason_detail = models.TextField(blank=True)
    # A worker holds this while it imports, and keeps extending it. Once it passes, another takes over.
    claimed_until = models.DateTimeField(null=True)
    attempts = models.PositiveIntegerField(default=0)
    # Each is {path, reason}. `skipped_count` includes those past the limit on this list.
    skipped = models.JSONField(default=list)
    skipped_count = models.PositiveIntegerField(default=0)
    # What its tenant is charged for the node's copy of /output. Null once the node has dropped that.
    copy_bytes = models.PositiveBigIntegerField(null=True)
    # The node that has taken that copy. The session may have moved since.
    node = models.ForeignKey(Node, models.SET_NULL, null=True, related_name="publications")

    class Meta:
        indexes = [
            models.Index(
                fields=["copy_bytes"], condition=models.Q(copy_bytes__isnull=False), name="undropped_copies"
            )
        ]

    def __str__(self) -> str:
        return self.note or self.id.hex[:8]


class PublishedArtifacts(models.Manager["Artifact"]):
    def get_queryset(self) -> models.QuerySet["Artifact"]:
        return super().get_queryset().filter(staged_in=None)


class Artifact(models.Model):
    """One version of one file that a session published."""

    class State(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REJECTED = "rejected"
        WITHDRAWN = "withdrawn"
        SUPERSEDED = "superseded"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    publication = models.ForeignKey(Publication, models.CASCADE, related_name="artifacts")
    session = models.ForeignKey(Session, models.CASCADE, related_name="artifacts")
    path = models.TextField()
    size = models.PositiveBigIntegerField()
    sha256 = models.CharField(max_length=64, db_index=True)
    media_type = models.CharField(max_length=100)
    # Each is {kind, detail}.
    findings = models.JSONField(default=list)
    created_at = models.DateTimeField()

    state = models.CharField(max_length=16, choices=State, default=State.PENDING, db_index=True)
    decided_by = models.CharField(max_length=150, blank=True)
    decided_at = models.DateTimeField(null=True)
    decision_note = models.TextField(blank=True)
    # Its content was erased when the retention period ended.
    expired = models.BooleanField(default=False)
    # Until its publication commits. `objects` leaves such a row out, and it goes with an abandoned transfer.
    staged_in = models.ForeignKey("Transfer", models.CASCADE, null=True, related_name="+", db_index=False)

    objects = PublishedArtifacts()
    with_staged = models.Manager()  # noqa: DJ012

    class Meta:
        indexes = [
            models.Index(fields=["session", "path"]),
            models.Index(fields=["publication", "path"]),
            models.Index(fields=["created_at"]),
            models.Index(
                fields=["staged_in"], condition=models.Q(staged_in__isnull=False), name="staged_artifacts"
            ),
        ]

    def __str__(self) -> str:
        return self.path

    @property
    def expires_at(self) -> datetime | None:
        """Retention starts at the last decision, so a late approval leaves as long to download it."""
        if self.state == self.State.PENDING:
            return None
        kept_for = timedelta(days=settings.RETENTION_DAYS)
        due = (self.decided_at or self.created_at) + kept_for
        # Earlier releases counted from the publication.
        return self.created_at + kept_for if self.expired and due > timezone.now() else due
